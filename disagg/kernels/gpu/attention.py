"""Flash attention through the block tables.

A program takes a tile of a prompt, or a stretch of the keys that one token of an answer sees. Stretches keep the GPU
busy when answers are few and long, and a second kernel joins their results.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.common import COUNT, FIRST, START, TABLES, T, lanes, shared_bytes
from disagg.pool.batch import Batch
from disagg.pool.index import TILE
from disagg.pool.views import Blocks

_MOST_STRETCHES, _FEWEST_STRETCHES, _ALL_STRETCHES = 32, 4, 1024
_SHORTEST_STRETCH = tl.constexpr(128)


class Tiling(NamedTuple):
    """What one program takes at a time."""

    tokens: int
    heads: int
    keys: int
    warps: int
    stages: int


def attend(q: Tensor, k: Tensor, v: Tensor, reads: Tensor, scale: float, blocks: Blocks, batch: Batch) -> Tensor:
    index, out = batch.index, q.new_empty(q.shape)
    (tokens, heads, dim), (kv_heads, _, size, _) = q.shape, blocks.shape
    bundle, line_bytes = heads // len(reads), lanes(dim) * q.element_size()
    where = blocks.memory, blocks.offset, index.rows, index.pages, blocks.page
    layout = index.rows.shape[1], blocks.group, blocks.memory.shape[1], blocks.pages, size, dim, lanes(dim, 16)
    strides = *k.stride()[:2], *v.stride()[:2]
    _store[(tokens,)](k, v, index.owners, index.positions, *strides, *where, *layout, kv_heads, lanes(kv_heads))

    def launch(tiles: Tensor, tiling: Tiling, into: Tensor, sums: Tensor | None, stretches: int) -> None:
        head_lanes = lanes(tiling.heads, 16 // tiling.tokens)
        sizes = heads, bundle, blocks.window, tiling.tokens, tiling.heads, head_lanes, tiling.keys
        _attend[heads // tiling.heads * len(tiles), stretches](
            *(q, into, sums, reads, tiles, scale * math.log2(math.e), *q.stride()[:2], *where, *layout, *sizes),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    if batch.shape.prompts:
        launch(index.tiles, _for_prompts(bundle, line_bytes, shared_bytes(q.device)), out, None, 1)
    if singles := batch.shape.answer_tokens:
        stretches = min(max(_ALL_STRETCHES // singles, _FEWEST_STRETCHES), _MOST_STRETCHES)
        partial = q.new_empty(singles, heads, stretches, dim, dtype=torch.float32)
        sums = q.new_empty(singles, heads, stretches, dtype=torch.float32)
        launch(index.singles, _for_answers(bundle, line_bytes), partial, sums, stretches)
        _join[singles, heads](partial, sums, index.singles, out, stretches, heads, dim, lanes(dim), _MOST_STRETCHES)
    return out


def _for_prompts(bundle: int, line_bytes: int, room: int) -> Tiling:
    """The queries, and a few stages of keys and values, must fit in shared memory."""
    lines = room // line_bytes
    if lines < 400:
        return Tiling(TILE, 1, 32 if lines >= 256 else 16, 4, 2 if lines >= 160 else 1)
    heads = math.gcd(bundle, 2)
    return Tiling(TILE, heads, 64, 4 * heads, 3 if lines >= 640 else 2)


def _for_answers(bundle: int, line_bytes: int) -> Tiling:
    return Tiling(1, bundle, min(max(16384 // line_bytes, 16), 64), 4, 3)


@triton.jit(do_not_specialize=["page"])
def _store(
    k: T,
    v: T,
    owners: T,
    positions: T,
    k_token: T,
    k_head: T,
    v_token: T,
    v_head: T,
    memory: T,
    offset: T,
    rows: T,
    pages: T,
    page: T,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    PAGES: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(owners + token)
    if row < 0:
        return
    position = tl.load(positions + token)
    table = pages + tl.load(rows + row * COLUMNS + TABLES + GROUP) + page
    head, channel = tl.arange(0, HEAD_LANES)[:, None], tl.arange(0, LANES)[None, :]
    inside = (head < HEADS) & (channel < DIM)
    keys = memory + offset + tl.load(table + position // BLOCK * PAGES).to(tl.int64) * PAGE
    keys += (head * 2 * BLOCK + position % BLOCK) * DIM + channel
    tl.store(keys, tl.load(k + token * k_token + head * k_head + channel, mask=inside), mask=inside)
    tl.store(keys + BLOCK * DIM, tl.load(v + token * v_token + head * v_head + channel, mask=inside), mask=inside)


@triton.jit(do_not_specialize=["page"])
def _attend(
    q: T,
    out: T,
    sums: T,
    reads: T,
    tiles: T,
    scale: T,
    q_token: T,
    q_head: T,
    memory: T,
    offset: T,
    rows: T,
    pages: T,
    page: T,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    PAGES: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    HEADS: tl.constexpr,
    BUNDLE: tl.constexpr,
    WINDOW: tl.constexpr,
    TOKENS: tl.constexpr,
    TOGETHER: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # A prompt's last tiles see the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, first_head = tiles + 2 * (program // (HEADS // TOGETHER)), program % (HEADS // TOGETHER) * TOGETHER
    if tl.load(tile) < 0:
        return
    row, place = rows + tl.load(tile) * COLUMNS, tl.load(tile + 1)
    count = tl.minimum(tl.load(row + COUNT) - place, TOKENS)
    start = tl.load(row + START) + place
    lane, channel = tl.arange(0, TOKENS * HEAD_LANES), tl.arange(0, LANES)
    token, head = (tl.load(row + FIRST) + place + lane // HEAD_LANES).to(tl.int64), first_head + lane % HEAD_LANES
    real = (lane // HEAD_LANES < count) & (lane % HEAD_LANES < TOGETHER)
    inside = real[:, None] & (channel < DIM)[None, :]

    oldest, stop = tl.maximum(start + 1 - WINDOW, 0) if WINDOW else start * 0, start + count
    if sums is not None:
        length = tl.maximum(tl.cdiv(stop - oldest, tl.num_programs(1) * KEYS) * KEYS, _SHORTEST_STRETCH)
        oldest += tl.program_id(1) * length
        stop = tl.minimum(stop, oldest + length)
        result = (token * HEADS + head) * tl.num_programs(1) + tl.program_id(1)
        if oldest >= stop:
            tl.store(sums + result, float("-inf"), mask=real)
            return
    else:
        result = token * HEADS + head

    queries = tl.load(q + (token * q_token + head * q_head)[:, None] + channel[None, :], mask=inside, other=0.0)
    keys = memory + offset + tl.load(reads + first_head // BUNDLE) * (2 * BLOCK * DIM)
    table, positions = pages + tl.load(row + TABLES + GROUP) + page, start + lane // HEAD_LANES
    total = tl.zeros((TOKENS * HEAD_LANES, LANES), tl.float32)
    peak = tl.full((TOKENS * HEAD_LANES,), -1e30, tl.float32)
    weight = tl.zeros((TOKENS * HEAD_LANES,), tl.float32)
    # Every query of a prompt's tile sees all the keys before that tile, and those need no mask.
    plain = oldest
    if sums is None and not WINDOW:
        plain = start // KEYS * KEYS
        for first in range(0, plain, KEYS):
            scores, values = _scores(queries, keys, table, first, stop, PAGE, PAGES, BLOCK, DIM, LANES, KEYS, False)
            total, peak, weight = _absorb(scores * scale, values, total, peak, weight)
    for first in range(plain, stop, KEYS):
        scores, values = _scores(queries, keys, table, first, stop, PAGE, PAGES, BLOCK, DIM, LANES, KEYS, True)
        at = first + tl.arange(0, KEYS)[None, :]
        seen = (at <= positions[:, None]) & (at < stop)
        if WINDOW:
            seen &= at > positions[:, None] - WINDOW
        total, peak, weight = _absorb(tl.where(seen, scores * scale, float("-inf")), values, total, peak, weight)
    tl.store(out + result[:, None] * DIM + channel[None, :], total / weight[:, None], mask=inside)
    if sums is not None:
        tl.store(sums + result, peak + tl.log2(weight), mask=real)


@triton.jit
def _scores(
    queries: T,
    keys: T,
    table: T,
    first: T,
    stop: T,
    PAGE: tl.constexpr,
    PAGES: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    MAY_END: tl.constexpr,
) -> T:
    """Those of the next keys, and their values. Past `stop` lie a page's old bytes, whose NaN would survive a mask."""
    at, channel = first + tl.arange(0, KEYS), tl.arange(0, LANES)[None, :]
    if MAY_END:
        at = tl.minimum(at, stop - 1)
    lines = (keys + tl.load(table + at // BLOCK * PAGES).to(tl.int64) * PAGE + at % BLOCK * DIM)[:, None] + channel
    if DIM == LANES:
        k, v = tl.load(lines), tl.load(lines + BLOCK * DIM)
    else:
        k, v = (
            tl.load(lines, mask=channel < DIM, other=0.0),
            tl.load(lines + BLOCK * DIM, mask=channel < DIM, other=0.0),
        )
    return tl.dot(queries, tl.trans(k)), v


@triton.jit
def _absorb(scores: T, values: T, total: T, peak: T, weight: T) -> T:
    """One step of an online softmax, in base 2."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    total = tl.dot(weights.to(values.dtype), values, total * kept[:, None])
    return total, higher, weight * kept + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["stretches"])
def _join(
    partial: T,
    sums: T,
    singles: T,
    out: T,
    stretches: T,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    STRETCH_LANES: tl.constexpr,
) -> None:
    if tl.load(singles + 2 * tl.program_id(0)) < 0:
        return
    result = (tl.program_id(0) * HEADS + tl.program_id(1)).to(tl.int64)
    stretch, channel = tl.arange(0, STRETCH_LANES), tl.arange(0, LANES)
    logs = tl.load(sums + result * stretches + stretch, mask=stretch < stretches, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    written = (logs != float("-inf"))[:, None] & (channel < DIM)[None, :]
    values = tl.load(
        partial + (result * stretches + stretch[:, None]) * DIM + channel[None, :], mask=written, other=0.0
    )
    tl.store(
        out + result * DIM + channel, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0), mask=channel < DIM
    )
