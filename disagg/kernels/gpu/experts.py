"""The experts' matrix products, and the sum of each token's results."""

from functools import cache

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.common import T, lanes

_ROWS, _COLUMNS, _DEPTH, _CHANNELS = 64, 64, 64, 1024
_FEW_ROWS = 32
"""With so few for an expert, reading its weights is all the work, and `grouped_mm` takes half as long again."""


def grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    experts, outputs, inputs = weights.shape
    aligned = x.dtype == torch.bfloat16 and outputs % 8 == inputs % 8 == 0
    if aligned and len(x) > _FEW_ROWS * experts > 0 and _has_grouped_mm(x.device):
        return F.grouped_mm(x, weights.mT, offs=ends)
    out = x.new_empty(len(x), outputs)
    _grouped[experts, -(-outputs // _COLUMNS)](x, weights, ends, out, outputs, inputs, _ROWS, _COLUMNS, _DEPTH)
    return out


def blend(results: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    (tokens, top), width = places.shape, results.shape[1]
    out, channels = results.new_empty(tokens, width), min(lanes(width), _CHANNELS)
    _blend[tokens, -(-width // channels)](results, places, weights.contiguous(), out, top, width, channels)
    return out


@cache
def _has_grouped_mm(device: torch.device) -> bool:
    """Elsewhere PyTorch loops over the experts and waits for the GPU, which a graph cannot hold."""
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


@triton.jit
def _grouped(
    x: T,
    weights: T,
    ends: T,
    out: T,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    start, stop = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    matrix = weights + (expert.to(tl.int64) * OUTPUTS + column) * INPUTS
    for first in range(start, stop, ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, INPUTS, DEPTH):
            at = done + tl.arange(0, DEPTH)
            left = tl.load(x + row * INPUTS + at[None, :], mask=(row < stop) & (at[None, :] < INPUTS), other=0.0)
            right = tl.load(matrix + at[:, None], mask=(column < OUTPUTS) & (at[:, None] < INPUTS), other=0.0)
            total = tl.dot(left, right, total)
        tl.store(out + row * OUTPUTS + column, total, mask=(row < stop) & (column < OUTPUTS))


@triton.jit
def _blend(
    results: T, places: T, weights: T, out: T, TOP: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = tl.zeros((LANES,), tl.float32)
    for choice in tl.static_range(TOP):
        place = tl.load(places + token * TOP + choice)
        width = tl.where(place < 0, 0, WIDTH)
        result = tl.load(results + place * WIDTH + channel, mask=channel < width, other=0.0)
        total += tl.load(weights + token * TOP + choice) * result.to(tl.float32)
    tl.store(out + token * WIDTH + channel, total, mask=channel < WIDTH)
