"""Mamba2 and the gated delta rule.

A prompt goes in chunks. `fla` does the work within each chunk, and our kernel carries the state from one to the next,
since that starts in the pool's pages and must be saved there at every snapshot. An answer goes token by token.
"""

import torch
import triton
import triton.language as tl
from fla.ops.common.chunk_o import chunk_fwd_o
from fla.ops.gated_delta_rule.chunk_fwd_intra import chunk_gated_delta_rule_fwd_intra
from torch import Tensor

from disagg.kernels.gpu.common import (
    COUNT,
    FIRST,
    FIRST_CHUNK,
    FIRST_SAVE,
    START,
    STOP_SAVE,
    TABLES,
    TILE,
    T,
    in_state,
    lanes,
    shared_bytes,
)
from disagg.kernels.interface import Rule
from disagg.pool.batch import Batch
from disagg.pool.views import Part

_VALUES = 32
"""A program has that many of a head's value channels, with all its key channels."""
_LARGEST = torch.finfo(torch.float32).max


def recur(
    q: Tensor, k: Tensor, v: Tensor, step: Tensor, strength: Tensor, rule: Rule, state: Part, batch: Batch
) -> Tensor:
    index, shape = batch.index, batch.shape
    (tokens, heads, value_dim), (_, key_heads, key_dim) = v.shape, k.shape
    limits = float(rule.limits[0]), min(float(rule.limits[1]), _LARGEST)
    gates = step, strength, step.stride(0), strength.stride(0), rule.step_bias, rule.decay_rate, *limits
    where = state.memory, state.offset, index.rows, index.saves, index.pages
    values = min(lanes(value_dim, 16), _VALUES)
    sizes = heads, key_heads, key_dim, value_dim, lanes(key_dim, 16), values, rule.corrects
    layout = index.rows.shape[1], state.group, state.memory.shape[1]
    programs = heads * -(-value_dim // values)
    if shape.prompts:
        chunks = {"cu_seqlens": index.bounds, "chunk_indices": index.chunks, "use_graph": True}
        decays, strengths = (v.new_empty(1, tokens, heads, dtype=torch.float32) for _ in range(2))
        _gates_in_chunks[(len(index.chunks),)](
            *gates, index.bounds, index.chunks, decays, strengths, heads, lanes(heads), rule.corrects
        )
        recalls, fresh = None, v
        if rule.corrects:
            recalls, fresh, _ = chunk_gated_delta_rule_fwd_intra(k[None], v[None], decays, strengths, **chunks)
        states, changes = k.new_empty(1, len(index.chunks), heads, key_dim, value_dim), v.new_empty(1, *v.shape)
        inputs = k, fresh, recalls, decays, strengths, states, changes, shape.answers
        stages = 3 if lanes(key_dim) * k.element_size() * 512 <= shared_bytes(k.device) else 1
        _carry[programs, shape.prompts](*inputs, *where, *layout, *sizes, num_stages=stages)
        out = chunk_fwd_o(q[None], k[None], changes, states, decays, scale=rule.scale, **chunks)[0]
    else:
        out = torch.empty_like(v)
    if shape.answers:
        _step[programs, shape.answers](q, k, v, out, rule.scale, *gates, *where, *layout, *sizes)
    return out


@triton.jit
def _gates(gates: T, token: T, head: T, inside: T, CORRECTS: tl.constexpr) -> T:
    """The logarithm of the decay to base 2, and the strength of the write."""
    steps, strengths, step_stride, strength_stride, step_bias, decay_rate, least, most = gates
    step = tl.load(steps + token * step_stride + head, mask=inside, other=0.0).to(tl.float32)
    step += tl.load(step_bias + head + 0 * token, mask=inside, other=0.0)
    # Softplus. Where 1 + exp(step) would lose the small term, its series takes over.
    grown = tl.exp(tl.minimum(step, 20.0))
    step = tl.where(step > 20, step, tl.where(grown < 1e-2, grown * (1 - grown * (0.5 - grown / 3)), tl.log(1 + grown)))
    step = tl.where(step < least, least, tl.where(step > most, most, step))
    strength = step
    if CORRECTS:
        strength = tl.sigmoid(
            tl.load(strengths + token * strength_stride + head, mask=inside, other=0.0).to(tl.float32)
        )
    return step * tl.load(decay_rate + head + 0 * token, mask=inside, other=0.0) * 1.4426950408889634, strength


@triton.jit
def _gates_in_chunks(
    steps: T,
    strengths: T,
    step_stride: T,
    strength_stride: T,
    step_bias: T,
    decay_rate: T,
    least: T,
    most: T,
    bounds: T,
    chunks: T,
    decays_out: T,
    strengths_out: T,
    HEADS: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    CORRECTS: tl.constexpr,
) -> None:
    """Each token's decay is counted from the start of its chunk."""
    chunk = chunks + 2 * tl.program_id(0)
    segment = tl.load(chunk)
    if segment < 0:
        return
    token = (tl.load(bounds + segment) + tl.load(chunk + 1) * TILE + tl.arange(0, TILE)[:, None]).to(tl.int64)
    head = tl.arange(0, HEAD_LANES)[None, :]
    inside = (token < tl.load(bounds + segment + 1)) & (head < HEADS)
    gates = steps, strengths, step_stride, strength_stride, step_bias, decay_rate, least, most
    decay, strength = _gates(gates, token, head, inside, CORRECTS)
    tl.store(decays_out + token * HEADS + head, tl.cumsum(decay, 0), mask=inside)
    tl.store(strengths_out + token * HEADS + head, strength, mask=inside)


@triton.jit
def _my_share(
    offset: T,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CORRECTS: tl.constexpr,
) -> T:
    """This program's head and channels, and as [key, value] its elements of the state and which of them exist."""
    SHARES: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    head = tl.program_id(0) // SHARES
    key, value = tl.arange(0, KEYS), tl.program_id(0) % SHARES * VALUES + tl.arange(0, VALUES)
    within = key[:, None] * VALUE_DIM + value[None, :] if CORRECTS else key[:, None] + value[None, :] * KEY_DIM
    exists = (key < KEY_DIM)[:, None] & (value < VALUE_DIM)[None, :]
    return head, key, value, offset + head * (KEY_DIM * VALUE_DIM) + within, exists


@triton.jit(do_not_specialize=["first_row"])
def _carry(
    k: T,
    fresh: T,
    recalls: T,
    decays: T,
    strengths: T,
    states: T,
    changes: T,
    first_row: T,
    memory: T,
    offset: T,
    rows: T,
    saves: T,
    pages: T,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CORRECTS: tl.constexpr,
) -> None:
    """Writes the state before each chunk to `states`, and what each token adds at its key to `changes`."""
    row = rows + (first_row + tl.program_id(1)) * COLUMNS
    if tl.load(row + COUNT) == 0:
        return
    head, key, value, elements, exists = _my_share(offset, KEY_DIM, VALUE_DIM, KEYS, VALUES, CORRECTS)
    state = tl.zeros((KEYS, VALUES), tl.float32)
    if tl.load(row + START) > 0:
        own = in_state(memory, pages + tl.load(row + TABLES + GROUP), elements, exists, PAGE)
        state = tl.load(own, mask=exists, other=0.0).to(tl.float32)
    states += head * (KEY_DIM * VALUE_DIM) + key[:, None] * VALUE_DIM + value[None, :]
    start, chunk = tl.load(row + FIRST), tl.load(row + FIRST_CHUNK).to(tl.int64)
    for number in range(tl.load(row + FIRST_SAVE), tl.load(row + STOP_SAVE)):
        save = saves + number * (1 + COLUMNS - TABLES)
        stop = tl.load(row + FIRST) + tl.load(save)
        for first in range(start, stop, TILE):
            token = first + tl.arange(0, TILE)
            real, line = token < stop, token.to(tl.int64) * HEADS + head
            has_key, has_value = real[:, None] & (key < KEY_DIM)[None, :], real[:, None] & (value < VALUE_DIM)[None, :]
            rounded = state.to(k.dtype.element_ty)
            tl.store(states + chunk * (HEADS * KEY_DIM * VALUE_DIM), rounded, mask=exists)
            change = tl.load(fresh + line[:, None] * VALUE_DIM + value[None, :], mask=has_value, other=0.0).to(
                tl.float32
            )
            if CORRECTS:
                recall = tl.load(recalls + line[:, None] * KEY_DIM + key[None, :], mask=has_key, other=0.0)
                change -= tl.dot(recall, rounded)
            else:
                change *= tl.load(strengths + line, mask=real, other=0.0)[:, None]
            tl.store(changes + line[:, None] * VALUE_DIM + value[None, :], change, mask=has_value)
            whole = tl.load(decays + (tl.minimum(first + TILE, stop) - 1).to(tl.int64) * HEADS + head)
            change *= tl.exp2(whole - tl.load(decays + line, mask=real, other=0.0))[:, None]
            key_line = token.to(tl.int64) * KEY_HEADS + head // (HEADS // KEY_HEADS)
            keys = tl.load(k + key_line[:, None] * KEY_DIM + key[None, :], mask=has_key, other=0.0)
            state = tl.dot(tl.trans(keys), change.to(keys.dtype), state * tl.exp2(whole))
            chunk += 1
        tl.store(in_state(memory, pages + tl.load(save + 1 + GROUP), elements, exists, PAGE), state, mask=exists)
        start = stop


@triton.jit
def _step(
    q: T,
    k: T,
    v: T,
    out: T,
    scale: T,
    steps: T,
    strengths: T,
    step_stride: T,
    strength_stride: T,
    step_bias: T,
    decay_rate: T,
    least: T,
    most: T,
    memory: T,
    offset: T,
    rows: T,
    saves: T,
    pages: T,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CORRECTS: tl.constexpr,
) -> None:
    row = rows + tl.program_id(1) * COLUMNS
    count = tl.load(row + COUNT)
    if count == 0:
        return
    head, key, value, elements, exists = _my_share(offset, KEY_DIM, VALUE_DIM, KEYS, VALUES, CORRECTS)
    own = in_state(memory, pages + tl.load(row + TABLES + GROUP), elements, exists, PAGE)
    state = tl.load(own, mask=exists, other=0.0).to(tl.float32)
    gates = steps, strengths, step_stride, strength_stride, step_bias, decay_rate, least, most
    first, first_save = tl.load(row + FIRST).to(tl.int64), tl.load(row + FIRST_SAVE)
    for place in range(count):
        token = first + place
        decay, strength = _gates(gates, token, head, place < count, CORRECTS)
        key_line = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + key
        value_line = (token * HEADS + head) * VALUE_DIM + value
        keys = tl.load(k + key_line, mask=key < KEY_DIM, other=0.0).to(tl.float32)[:, None]
        queries = tl.load(q + key_line, mask=key < KEY_DIM, other=0.0).to(tl.float32)[:, None]
        change = tl.load(v + value_line, mask=value < VALUE_DIM, other=0.0).to(tl.float32)
        state *= tl.exp2(decay)
        if CORRECTS:
            change -= tl.sum(state * keys, 0)
        state += keys * (strength * change)[None, :]
        table = pages + tl.load(saves + (first_save + place) * (1 + COLUMNS - TABLES) + 1 + GROUP)
        tl.store(in_state(memory, table, elements, exists, PAGE), state, mask=exists)
        tl.store(out + value_line, tl.sum(state * queries, 0) * scale, mask=value < VALUE_DIM)
