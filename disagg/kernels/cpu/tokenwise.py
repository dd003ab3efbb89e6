"""The operations that take each token on its own."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.cpu.compiled import Floats, Integers, kernel, share
from disagg.kernels.interface import Activation, Function

ACTIVATIONS: dict[Activation, Function] = {
    "silu": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}
_LARGE_WEIGHT, _USUAL_TOKENS = 1 << 16, 16


def projection(weight: Tensor, bias: Tensor | None) -> Function:
    """BLAS rearranges a large matrix at every call, which for a few tokens takes as long as the product itself.

    oneDNN keeps it rearranged. These are the two operations through which `torch.compile` does the same.
    """
    if weight.numel() < _LARGE_WEIGHT or weight.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return partial(F.linear, weight=weight, bias=bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_TOKENS)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, dim = torch.empty(x.shape), x.shape[-1]
    lines, weights, results = (each.numpy().reshape(-1, dim) for each in (x.float().contiguous(), weight, out))
    share(_norm, out.numel(), lines, weights, eps, results)
    return out.to(x.dtype)


def add_norm(hidden: Tensor, branch: Tensor, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    hidden = hidden.add(branch, alpha=scale)
    return hidden, norm(hidden, weight, eps)


def gate(activation: Activation, gate: Tensor, x: Tensor | None = None) -> Tensor:
    opened = ACTIVATIONS[activation](gate)
    return opened if x is None else opened.mul_(x)


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
    out = x.float().contiguous()
    share(_rotate, out.numel(), out.numpy(), positions.numpy(), frequencies.numpy(), factor)
    return out.to(x.dtype)


def grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    out, start = x.new_empty(len(x), weights.shape[1]), 0
    for expert, stop in enumerate(ends.tolist()):
        if stop > start:
            torch.mm(x[start:stop], weights[expert].T, out=out[start:stop])
        start = stop
    return out


def blend(results: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    chosen = results[places].float().masked_fill_(places[..., None] < 0, 0)
    return (weights[:, None] @ chosen)[:, 0].to(results.dtype)


@kernel
def _norm(part: int, parts: int, x: Floats, weights: Floats, eps: float, out: Floats) -> None:
    for line in range(part, len(x), parts):
        squares = np.float32(0)
        for channel in range(x.shape[1]):
            squares += x[line, channel] * x[line, channel]
        factor, head = np.float32(1 / np.sqrt(squares / x.shape[1] + eps)), line % len(weights)
        for channel in range(x.shape[1]):
            out[line, channel] = x[line, channel] * factor * weights[head, channel]


@kernel
def _rotate(part: int, parts: int, x: Floats, positions: Integers, frequencies: Floats, factor: float) -> None:
    half = len(frequencies)
    for token in range(part, len(x), parts):
        for channel in range(half):
            angle = np.float32(positions[token]) * frequencies[channel]
            cos, sin = np.cos(angle) * factor, np.sin(angle) * factor
            for head in range(x.shape[1]):
                low, high = x[token, head, channel], x[token, head, half + channel]
                x[token, head, channel], x[token, head, half + channel] = low * cos - high * sin, high * cos + low * sin
