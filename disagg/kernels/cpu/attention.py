"""Attention through the block tables."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.cpu.compiled import Floats, Integers, kernel, share
from disagg.pool.batch import Batch
from disagg.pool.index import COUNT, START, TABLES
from disagg.pool.views import Blocks


def attend(q: Tensor, k: Tensor, v: Tensor, reads: Tensor, scale: float, blocks: Blocks, batch: Batch) -> Tensor:
    index, out = batch.arrays, torch.empty(q.shape, dtype=q.dtype)
    tables, tokens = index.rows[:, TABLES + blocks.group], int(index.rows[:, COUNT].sum())
    positions = index.positions[:tokens]
    pages = index.pages[tables[index.owners[:tokens]] + blocks.entries(positions)]
    blocks.write(pages, positions, torch.stack((k[:tokens], v[:tokens]), 2))
    # numba has no 16-bit floats.
    in_place = batch.shape.answers if q.dtype == torch.float32 else 0
    if in_place:
        answers, bundled = int(index.rows[:in_place, COUNT].sum()), (len(reads), -1)
        layer = (blocks.offset, blocks.shape[2], blocks.page, blocks.pages, blocks.window)
        queries, results = (each.unflatten(1, bundled).numpy() for each in (q[:answers] * scale, out))
        where = np.stack((positions[:answers], tables[index.owners[:answers]]), 1)
        work = int(positions[:answers].sum()) * 2 * q[0].numel()
        share(_attend_in_place, work, queries, blocks.memory.numpy(), layer, reads.numpy(), where, index.pages, results)
    for (first, count, start), table in zip(
        index.rows[in_place:, : START + 1].tolist(), tables[in_place:], strict=True
    ):
        if count:
            oldest = max(start + 1 - blocks.window, 0) if blocks.window else 0
            keys, values = blocks.read(index.pages[table:], oldest, start + count)[:, reads]
            out[first : first + count] = _attend_to(q[first : first + count], keys, values, scale, blocks.window)
    return out


def _attend_to(q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
    """The queries are those of the last keys."""
    count, length = len(q), keys.shape[1]
    q, keys, values = q.transpose(0, 1)[None], keys[None], values[None]
    if count == length and not 0 < window < length:
        out = F.scaled_dot_product_attention(q, keys, values, is_causal=True, scale=scale, enable_gqa=True)
        return out[0].transpose(0, 1)
    # With the queries reversed, each line of the mask is the one before moved by a key, so one line holds them all.
    line = torch.full((count + length,), -torch.inf, dtype=q.dtype)
    line[max(length - window, 0) if window else 0 : length] = 0
    mask = line.as_strided((count, length), (1, 1))
    out = F.scaled_dot_product_attention(q.flip(2), keys, values, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1).flip(0)


@kernel
def _attend_in_place(
    part: int,
    parts: int,
    q: Floats,
    memory: Floats,
    layer: tuple[int, int, int, int, int],
    reads: Integers,
    tokens: Integers,
    pages: Integers,
    out: Floats,
) -> None:
    """`q` and `out` are [token, bundle, head, dim]. `tokens` has each one's position, and where its table begins."""
    offset, size, page, per_block, window = layer
    _, bundles, heads, dim = q.shape
    for job in range(part, len(tokens) * bundles, parts):
        token, bundle = divmod(job, bundles)
        stop, table = tokens[token, 0] + 1, tokens[token, 1] + page
        oldest = max(stop - window, 0) if window else 0
        queries, results = q[token, bundle], out[token, bundle]
        weights = np.empty((heads, stop - oldest), np.float32)
        start = offset + reads[bundle] * 2 * size * dim
        for block in range(oldest // size, -(-stop // size)):
            keys = memory[pages[table + block * per_block], start : start + size * dim].reshape(size, dim)
            for at in range(max(block * size, oldest), min(block * size + size, stop)):
                for head in range(heads):
                    score = np.float32(0)
                    for channel in range(dim):
                        score += queries[head, channel] * keys[at - block * size, channel]
                    weights[head, at - oldest] = score
        for line in weights:
            line[:] = np.exp(line - line.max())
            line /= line.sum()
        results[:] = 0
        start += size * dim
        for block in range(oldest // size, -(-stop // size)):
            values = memory[pages[table + block * per_block], start : start + size * dim].reshape(size, dim)
            for at in range(max(block * size, oldest), min(block * size + size, stop)):
                for head in range(heads):
                    weight = weights[head, at - oldest]
                    for channel in range(dim):
                        results[head, channel] += weight * values[at - block * size, channel]
