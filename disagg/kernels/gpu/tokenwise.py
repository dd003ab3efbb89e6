"""The small operations, each in one launch. They take strided views, so a projection's outputs need no copy."""

from functools import partial

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.common import T, activate, lanes
from disagg.kernels.interface import Activation, Function

_ELEMENTS = 2048
"""In one program, unless a norm's own row is longer."""


def projection(weight: Tensor, bias: Tensor | None) -> Function:
    return partial(F.linear, weight=weight, bias=bias)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch_norm(x, None, None, 0.0, weight, eps)


def add_norm(hidden: Tensor, branch: Tensor, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = hidden.new_empty(hidden.shape)
    return total, _launch_norm(hidden, branch.contiguous(), total, scale, weight, eps)


def gate(activation: Activation, gate: Tensor, x: Tensor | None = None) -> Tensor:
    out, (heads, dim) = gate.new_empty(gate.shape), _heads(gate)
    strides = *_strides(gate), *_strides(gate if x is None else x)
    _gate[len(gate), -(-heads * dim // _ELEMENTS)](gate, x, out, *strides, heads, dim, activation, _ELEMENTS)
    return out


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
    heads, half = x.shape[1], len(frequencies)
    _rotate[(len(x),)](x, positions, frequencies, float(factor), *_strides(x), heads, half, lanes(heads), lanes(half))
    return x


def _heads(x: Tensor) -> tuple[int, int]:
    return x.shape[1] if x.ndim == 3 else 1, x.shape[-1]


def _strides(x: Tensor) -> tuple[int, int]:
    """From token to token, and from head to head."""
    return x.stride(0), x.stride(1) if x.ndim == 3 else 0


def _launch_norm(
    x: Tensor, branch: Tensor | None, total: Tensor | None, scale: float, weight: Tensor, eps: float
) -> Tensor:
    out, (heads, dim) = x.new_empty(x.shape), _heads(x)
    together = min(lanes(heads), max(_ELEMENTS // lanes(dim), 1))
    sizes = heads, dim, weight.ndim > 1, together, lanes(dim)
    warps = 8 if lanes(dim) > _ELEMENTS else 4
    _norm[len(x), -(-heads // together)](
        x, branch, total, weight, out, float(scale), eps, *_strides(x), *sizes, num_warps=warps
    )
    return out


@triton.jit
def _norm(
    x: T,
    branch: T,
    total: T,
    weight: T,
    out: T,
    scale: T,
    eps: T,
    token_stride: T,
    head_stride: T,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BY_HEAD: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_LANES + tl.arange(0, HEAD_LANES)[:, None]
    channel = tl.arange(0, LANES)[None, :]
    inside = (head < HEADS) & (channel < DIM)
    place = (token * HEADS + head) * DIM + channel
    values = tl.load(x + token * token_stride + head * head_stride + channel, mask=inside, other=0.0).to(tl.float32)
    if branch is not None:
        added = values + scale * tl.load(branch + place, mask=inside, other=0.0).to(tl.float32)
        tl.store(total + place, added, mask=inside)
        values = added
    weights = tl.load(weight + head * (DIM if BY_HEAD else 0) + channel, mask=inside, other=0.0)
    tl.store(out + place, values * tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * weights, mask=inside)


@triton.jit
def _gate(
    gate: T,
    x: T,
    out: T,
    gate_token: T,
    gate_head: T,
    x_token: T,
    x_head: T,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * LANES + tl.arange(0, LANES)
    head, channel, inside = place // DIM, place % DIM, place < HEADS * DIM
    values = tl.load(gate + token * gate_token + head * gate_head + channel, mask=inside, other=0.0)
    values = activate(values.to(tl.float32), ACTIVATION)
    if x is not None:
        values *= tl.load(x + token * x_token + head * x_head + channel, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * (HEADS * DIM) + place, values, mask=inside)


@triton.jit
def _rotate(
    x: T,
    positions: T,
    frequencies: T,
    factor: T,
    token_stride: T,
    head_stride: T,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, HEAD_LANES)[:, None], tl.arange(0, LANES)[None, :]
    angles = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + channel, mask=channel < HALF, other=0.0)
    cos, sin = tl.cos(angles) * factor, tl.sin(angles) * factor
    lows, inside = x + token * token_stride + head * head_stride + channel, (head < HEADS) & (channel < HALF)
    low, high = tl.load(lows, mask=inside).to(tl.float32), tl.load(lows + HALF, mask=inside).to(tl.float32)
    # Several threads may have read one element, and only one of them writes it.
    tl.debug_barrier()
    tl.store(lows, low * cos - high * sin, mask=inside)
    tl.store(lows + HALF, high * cos + low * sin, mask=inside)
