"""The operations that take each token on its own."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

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
    return (F.rms_norm(x.float(), x.shape[-1:], eps=eps) * weight).to(x.dtype)


def add_norm(hidden: Tensor, branch: Tensor, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    hidden = hidden.add(branch, alpha=scale)
    return hidden, norm(hidden, weight, eps)


def gate(activation: Activation, gate: Tensor, x: Tensor | None = None) -> Tensor:
    opened = ACTIVATIONS[activation](gate)
    return opened if x is None else opened.mul_(x)


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
    half = len(frequencies)
    angles = positions[: len(x), None, None] * frequencies
    cos, sin = angles.cos() * factor, angles.sin() * factor
    low, high = x[..., :half], x[..., half : 2 * half]
    x[..., :half], x[..., half : 2 * half] = low * cos - high * sin, high * cos + low * sin
    return x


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
