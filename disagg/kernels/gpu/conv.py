"""The causal convolution of three sections, with their windows in the pool.

The program that has a row's first token writes all that row's saves. No other reads a window that it overwrites: later
tiles begin past the window, and a row with a draft saves nothing to its own state.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.common import COUNT, FIRST, FIRST_SAVE, START, STOP_SAVE, TABLES, T, activate, in_state, lanes
from disagg.kernels.interface import Filter
from disagg.pool.batch import Batch
from disagg.pool.index import TILE
from disagg.pool.views import Part


def convolve(x: Tensor, filter: Filter, windows: Sequence[Part], batch: Batch) -> list[Tensor]:
    index, memory = batch.index, windows[0].memory
    outs = [x.new_empty(len(x), window.shape[0], window.shape[2]) for window in windows]
    inputs = x, x.stride(0), filter.taps, filter.bias, memory, index.rows, index.saves, index.pages
    sections = [size for out in outs for size in (*out.shape[1:], lanes(out.shape[2]))]
    taps, units = len(filter.taps), sum(out.shape[1] for out in outs)
    layout = index.rows.shape[1], windows[0].group, memory.shape[1], taps, lanes(taps - 1), filter.activation
    for tiles, tokens, warps in (index.tiles, TILE, 8), (index.singles, 1, 1):
        if len(tiles):
            _convolve[(len(tiles) * units,)](
                *(tiles, *inputs, *outs, *(window.offset for window in windows)),
                *(*sections, filter.normalised, *layout, tokens),
                num_warps=warps,
            )
    return outs


@triton.jit
def _convolve(
    tiles: T,
    x: T,
    stride: T,
    taps: T,
    bias: T,
    memory: T,
    rows: T,
    saves: T,
    pages: T,
    out_a: T,
    out_b: T,
    out_c: T,
    offset_a: T,
    offset_b: T,
    offset_c: T,
    UNITS_A: tl.constexpr,
    DIM_A: tl.constexpr,
    LANES_A: tl.constexpr,
    UNITS_B: tl.constexpr,
    DIM_B: tl.constexpr,
    LANES_B: tl.constexpr,
    UNITS_C: tl.constexpr,
    DIM_C: tl.constexpr,
    LANES_C: tl.constexpr,
    NORMALISED: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    TAPS: tl.constexpr,
    WINDOW_LANES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    START_B: tl.constexpr = UNITS_A * DIM_A
    START_C: tl.constexpr = START_B + UNITS_B * DIM_B
    CHANNELS: tl.constexpr = START_C + UNITS_C * DIM_C
    tile = tiles + 2 * (tl.program_id(0) // (UNITS_A + UNITS_B + UNITS_C))
    unit = tl.program_id(0) % (UNITS_A + UNITS_B + UNITS_C)
    if tl.load(tile) < 0:
        return
    work = x, stride, taps, bias, memory, rows + tl.load(tile) * COLUMNS, tl.load(tile + 1), saves, pages
    # fmt: off
    if unit < UNITS_A:
        _unit(work, out_a, offset_a, unit, 0, UNITS_A, DIM_A, LANES_A, NORMALISED > 0,
              CHANNELS, COLUMNS, GROUP, PAGE, TAPS, WINDOW_LANES, ACTIVATION, TOKENS)
    elif unit < UNITS_A + UNITS_B:
        _unit(work, out_b, offset_b, unit - UNITS_A, START_B, UNITS_B, DIM_B, LANES_B, NORMALISED > 1,
              CHANNELS, COLUMNS, GROUP, PAGE, TAPS, WINDOW_LANES, ACTIVATION, TOKENS)
    else:
        _unit(work, out_c, offset_c, unit - UNITS_A - UNITS_B, START_C, UNITS_C, DIM_C, LANES_C, NORMALISED > 2,
              CHANNELS, COLUMNS, GROUP, PAGE, TAPS, WINDOW_LANES, ACTIVATION, TOKENS)
    # fmt: on


@triton.jit
def _unit(
    work: T,
    out: T,
    offset: T,
    unit: T,
    FIRST_CHANNEL: tl.constexpr,
    UNITS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    NORMALISED: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    TAPS: tl.constexpr,
    WINDOW_LANES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    x, stride, taps, bias, memory, row, place, saves, pages = work
    first, start = tl.load(row + FIRST).to(tl.int64), tl.load(row + START)
    lane = tl.arange(0, LANES)[None, :]
    channel = FIRST_CHANNEL + unit * DIM + lane
    inputs, table = x + first * stride + channel, pages + tl.load(row + TABLES + GROUP)
    # The window's lines hold the tokens just before the row's first, so the token at -1 is the one before this.
    window_end = offset + (unit + 1) * ((TAPS - 1) * DIM) + lane

    token = place + tl.arange(0, TOKENS)[:, None]
    inside = (token < tl.load(row + COUNT)) & (lane < DIM)
    total = tl.zeros((TOKENS, LANES), tl.float32) + tl.load(bias + channel, mask=lane < DIM, other=0.0)
    for tap in tl.static_range(TAPS):
        source = token + tap - (TAPS - 1)
        values = tl.load(inputs + source.to(tl.int64) * stride, mask=inside & (source >= 0), other=0.0)
        total += values.to(tl.float32) * tl.load(taps + tap * CHANNELS + channel, mask=lane < DIM, other=0.0)
    if (start > 0) & (place < TAPS - 1):
        for line in tl.static_range(TAPS - 1):
            old = in_state(memory, table, window_end + (line - (TAPS - 1)) * DIM, lane < DIM, PAGE)
            weights = tl.load(taps + (line - token) * CHANNELS + channel, mask=inside & (token <= line), other=0.0)
            total += tl.load(old, mask=lane < DIM, other=0.0).to(tl.float32) * weights
    total = tl.where(lane < DIM, activate(total, ACTIVATION), 0.0)
    if NORMALISED:
        total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
    tl.store(out + ((first + token) * UNITS + unit) * DIM + lane, total, mask=inside)

    if place == 0:
        back = tl.arange(0, WINDOW_LANES)[:, None] - (TAPS - 1)
        kept = (back < 0) & (lane < DIM)
        for number in range(tl.load(row + FIRST_SAVE), tl.load(row + STOP_SAVE)):
            save = saves + number * (1 + COLUMNS - TABLES)
            at = tl.load(save) + back
            new = tl.load(inputs + at.to(tl.int64) * stride, mask=kept & (at >= 0), other=0.0)
            stays = kept & (at < 0) & (start + at >= 0)
            stayed = tl.load(in_state(memory, table, window_end + at * DIM, stays, PAGE), mask=stays, other=0.0)
            # The window may be the one that other threads have been reading.
            tl.debug_barrier()
            window = in_state(memory, pages + tl.load(save + 1 + GROUP), window_end + back * DIM, kept, PAGE)
            tl.store(window, tl.where(at < 0, stayed.to(tl.float32), new.to(tl.float32)), mask=kept)
