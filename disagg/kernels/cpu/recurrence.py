"""Mamba2 and the gated delta rule: a prompt in chunks, and an answer token by token where its state lies."""

from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.cpu.compiled import Floats, Integers, kernel, share
from disagg.kernels.cpu.scans import delta_scan, selective_scan
from disagg.kernels.interface import Rule
from disagg.pool.batch import Batch
from disagg.pool.index import COUNT, FIRST, FIRST_SAVE, START, STOP_SAVE, TABLES
from disagg.pool.views import Part


def recur(
    q: Tensor, k: Tensor, v: Tensor, step: Tensor, strength: Tensor, rule: Rule, state: Part, batch: Batch
) -> Tensor:
    index, dtype = batch.arrays, v.dtype
    step = F.softplus(step + rule.step_bias).clamp(*rule.limits)
    log_decay, strength = step * rule.decay_rate, strength.float().sigmoid() if rule.corrects else step
    q, k, v, out = q.float() * rule.scale, k.float(), v.float(), torch.empty(v.shape)
    # numba has no 16-bit floats.
    in_place = batch.shape.answers if state.memory.dtype == torch.float32 else 0
    if in_place:
        inputs = tuple(each.numpy() for each in (q, k, v))
        gates = log_decay.exp().contiguous().numpy(), strength.contiguous().numpy()
        rows = np.ascontiguousarray(index.rows[:in_place, [FIRST, COUNT, FIRST_SAVE, TABLES + state.group]])
        where = state.memory.numpy(), state.offset, index.pages, index.saves[:, 1 + state.group].copy()
        work = 3 * batch.shape.answer_tokens * prod(state.shape)
        share(_step_in_place, work, inputs, gates, rule.corrects, where, rows, out.numpy())
    for row in index.rows[in_place:][index.rows[in_place:, COUNT] > 0]:
        mine, saves = slice(row[FIRST], row[FIRST] + row[COUNT]), index.saves[row[FIRST_SAVE] : row[STOP_SAVE]]
        before = torch.zeros(1, *state.shape)
        if row[START]:
            before = state.read(index.pages, row[None, TABLES + state.group]).float()
        queries, keys = (each[mine].repeat_interleave(v.shape[1] // k.shape[1], 1) for each in (q, k))
        scan = delta_scan if rule.corrects else selective_scan
        out[mine], after = scan(
            queries, keys, v[mine], log_decay[mine], strength[mine], before[0], saves[:, 0].tolist()
        )
        state.write(index.pages, saves[:, 1 + state.group], torch.stack(after))
    return out.to(dtype)


@kernel
def _step_in_place(
    part: int,
    parts: int,
    inputs: tuple[Floats, Floats, Floats],
    gates: tuple[Floats, Floats],
    corrects: bool,
    where: tuple[Floats, int, Integers, Integers],
    rows: Integers,
    out: Floats,
) -> None:
    """One head's state at a time passes through the processor's cache."""
    (q, k, v), (decay, strength), (memory, offset, pages, saves) = inputs, gates, where
    heads, key_dim, value_dim = v.shape[1], k.shape[2], v.shape[2]
    flat, change = np.empty(key_dim * value_dim, np.float32), np.empty(value_dim, np.float32)
    by_key, by_value = flat.reshape(key_dim, value_dim), flat.reshape(value_dim, key_dim)
    for first, count, first_save, table in rows:
        for head in range(part, heads if count else 0, parts):
            _exchange(flat, memory, pages[table:], offset + head * len(flat), False)
            for token in range(first, first + count):
                key, query = k[token, head * k.shape[1] // heads], q[token, head * k.shape[1] // heads]
                kept, result = decay[token, head], out[token, head]
                change[:] = v[token, head]
                if corrects:
                    for i in range(key_dim):
                        recalled = kept * key[i]
                        for j in range(value_dim):
                            change[j] -= recalled * by_key[i, j]
                    change *= strength[token, head]
                    result[:] = 0
                    for i in range(key_dim):
                        written, read = key[i], query[i]
                        for j in range(value_dim):
                            by_key[i, j] = kept * by_key[i, j] + written * change[j]
                            result[j] += read * by_key[i, j]
                else:
                    for j in range(value_dim):
                        written, total = strength[token, head] * change[j], np.float32(0)
                        for i in range(key_dim):
                            by_value[j, i] = kept * by_value[j, i] + written * key[i]
                            total += query[i] * by_value[j, i]
                        result[j] = total
                _exchange(flat, memory, pages[saves[first_save + token - first] :], offset + head * len(flat), True)


@kernel
def _exchange(values: Floats, memory: Floats, table: Integers, offset: int, to_pool: bool) -> None:
    done = 0
    while done < len(values):
        page, within = divmod(offset + done, memory.shape[1])
        ours, theirs = values[done:], memory[table[page], within:]
        source, target = (ours, theirs) if to_pool else (theirs, ours)
        for at in range(min(len(ours), len(theirs))):
            target[at] = source[at]
        done += len(theirs)
