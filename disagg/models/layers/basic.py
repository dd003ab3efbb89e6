"""Projections, norms and the dense MLP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.errors import DisaggError
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights

Function = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Function] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


def activation(name: str) -> Function:
    if name not in _ACTIVATIONS:
        raise DisaggError(f"the activation {name!r} is not supported; use one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    @classmethod
    def rows(cls, w: Weights, shape: tuple[int, int], rows: Sequence[range] | None, bias: bool = False) -> "Linear":
        """Computes only those outputs."""
        return cls(w.read("weight", shape, rows), w.read("bias", shape[:1], rows) if bias else None)

    @classmethod
    def columns(
        cls, w: Weights, shape: tuple[int, int], columns: range | None, parallel: Parallel, bias: bool = False
    ) -> "Linear":
        """Takes only those inputs, and gives a partial sum. One rank adds the bias."""
        adds_bias = bias and parallel.tp_rank == 0
        return cls(w.read("weight", shape, columns=columns), w.read("bias", shape[:1]) if adds_bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Norm:
    """RMSNorm. Some families store its weight less one."""

    def __init__(self, w: Weights, size: int, eps: float, offset: float = 0.0) -> None:
        self._weight, self._eps = w.read("weight", (size,), dtype=torch.float32) + offset, eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self._weight.shape, self._weight, self._eps).to(x.dtype)


@dataclass(frozen=True)
class Mlp:
    gate: Linear | None
    up: Linear
    down: Linear
    act: Function

    @classmethod
    def load(
        cls, w: Weights, parallel: Parallel, hidden: int, width: int, act: str, gated: bool = True, bias: bool = False
    ) -> "Mlp":
        mine = parallel.share(width)
        return cls(
            Linear.rows(w / "gate_proj", (width, hidden), [mine], bias) if gated else None,
            Linear.rows(w / "up_proj", (width, hidden), [mine], bias),
            Linear.columns(w / "down_proj", (hidden, width), mine, parallel, bias),
            activation(act),
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.act(self.gate(x)) * self.up(x) if self.gate else self.act(self.up(x)))
