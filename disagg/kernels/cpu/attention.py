"""Attention through the block tables."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from disagg.pool.batch import Batch
from disagg.pool.index import COUNT, FIRST, START, TABLES
from disagg.pool.views import Blocks
from transceiver.native import compiled

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]


def attend(q: Tensor, k: Tensor, v: Tensor, reads: Tensor, scale: float, blocks: Blocks, batch: Batch) -> Tensor:
    index, out = batch.arrays, torch.empty(q.shape, dtype=q.dtype)
    tables, tokens = index.rows[:, TABLES + blocks.group], int(index.rows[:, COUNT].sum())
    positions = index.positions[:tokens]
    pages = index.pages[tables[index.owners[:tokens]] + blocks.entries(positions)]
    blocks.write(pages, positions, torch.stack((k[:tokens], v[:tokens]), 2))
    # numba has no 16-bit floats.
    in_place = batch.shape.answers if q.dtype == torch.float32 else 0
    if in_place:
        layer = (blocks.offset, blocks.shape[2], blocks.page, blocks.pages, blocks.window)
        queries, memory = (q[: batch.shape.answer_tokens] * scale).numpy(), blocks.memory.numpy()
        rows = np.ascontiguousarray(index.rows[:in_place, [FIRST, COUNT, START, TABLES + blocks.group]])
        _attend_in_place(queries, memory, layer, reads.numpy(), rows, index.pages, out.numpy())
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


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _attend_in_place(
    q: Floats,
    memory: Floats,
    layer: tuple[int, int, int, int, int],
    reads: Integers,
    rows: Integers,
    pages: Integers,
    out: Floats,
) -> None:
    offset, size, page, per_block, window = layer
    dim, bundle = q.shape[2], q.shape[1] // len(reads)
    for first, count, start, table in rows:
        for token in range(first, first + count):
            stop = start + token - first + 1
            oldest = max(stop - window, 0) if window else 0
            weights = np.empty((bundle, stop - oldest), np.float32)
            for number, kv_head in enumerate(reads):
                queries = q[token, number * bundle : (number + 1) * bundle]
                results = out[token, number * bundle : (number + 1) * bundle]
                keys = offset + kv_head * 2 * size * dim
                for at in range(oldest, stop):
                    key = memory[pages[table + at // size * per_block + page], keys + at % size * dim :]
                    for head in range(bundle):
                        score = np.float32(0)
                        for channel in range(dim):
                            score += queries[head, channel] * key[channel]
                        weights[head, at - oldest] = score
                for head in range(bundle):
                    weights[head] = np.exp(weights[head] - weights[head].max())
                    weights[head] /= weights[head].sum()
                results[:] = 0
                for at in range(oldest, stop):
                    value = memory[pages[table + at // size * per_block + page], keys + (size + at % size) * dim :]
                    for head in range(bundle):
                        weight = weights[head, at - oldest]
                        for channel in range(dim):
                            results[head, channel] += weight * value[channel]
