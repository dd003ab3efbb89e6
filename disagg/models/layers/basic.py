"""Projections, norms and the dense MLP."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.errors import DisaggError
from disagg.kernels.interface import Activation, Function, Kernels
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_pytorch_tanh",
}


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise DisaggError(f"the activation {name!r} is not supported; use one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


class Matrix(NamedTuple):
    """This rank's part of a projection's weight and bias."""

    weight: Tensor
    bias: Tensor | None = None


def rows(w: Weights, shape: tuple[int, int], outputs: Sequence[range] | None = None, bias: bool = False) -> Matrix:
    """Computes only those outputs."""
    return Matrix(w.read("weight", shape, outputs), w.read("bias", shape[:1], outputs) if bias else None)


def columns(w: Weights, shape: tuple[int, int], inputs: range | None, parallel: Parallel, bias: bool = False) -> Matrix:
    """Takes only those inputs, and gives a partial sum. One rank adds the bias."""
    adds_bias = bias and parallel.tp_rank == 0
    return Matrix(w.read("weight", shape, columns=inputs), w.read("bias", shape[:1]) if adds_bias else None)


def linear(w: Weights, *matrices: Matrix) -> Function:
    """One product gives the outputs of all the matrices, end to end."""
    biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
    weight = torch.cat([matrix.weight for matrix in matrices])
    return w.kernels.projection(weight, torch.cat(biases) if biases else None)


def activate(kernels: Kernels, act: Activation, wide: Tensor, gated: bool) -> Tensor:
    """In a gated MLP, the first half of the channels is the gate of the second."""
    return kernels.gate(act, *wide.tensor_split(1 + gated, -1))


class Norm:
    """RMSNorm. Some families store its weight less one."""

    def __init__(self, w: Weights, size: int, eps: float, offset: float = 0.0) -> None:
        self._weight = w.read("weight", (size,), dtype=torch.float32) + offset
        self._kernels, self._eps = w.kernels, eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.norm(x, self._weight, self._eps)

    def after_adding(self, hidden: Tensor, branch: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
        """The hidden states with the last residual branch added, and those normalised."""
        if branch is None:
            return hidden, self(hidden)
        return self._kernels.add_norm(hidden, branch, scale, self._weight, self._eps)


class Mlp:
    def __init__(self, w: Weights, ups: Sequence[Matrix], down: Matrix, act: str) -> None:
        """With two `ups`, the first is the gate."""
        self._up, self._down = linear(w, *ups), linear(w, down)
        self._kernels, self._act, self._gated = w.kernels, activation(act), len(ups) > 1

    @classmethod
    def load(
        cls, w: Weights, parallel: Parallel, hidden: int, width: int, act: str, gated: bool = True, bias: bool = False
    ) -> "Mlp":
        mine, names = parallel.share(width), ("gate_proj", "up_proj") if gated else ("up_proj",)
        ups = [rows(w / name, (width, hidden), [mine], bias) for name in names]
        return cls(w, ups, columns(w / "down_proj", (hidden, width), mine, parallel, bias), act)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(activate(self._kernels, self._act, self._up(x), self._gated))
