"""What each kernel computes. A tensor's first axis is the batch's tokens, and its last is contiguous.

The outputs for a batch's padding may hold anything, and nothing that padding holds reaches the pool or another token.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from disagg.pool.batch import Batch
from disagg.pool.views import Blocks, Part

Function = Callable[[Tensor], Tensor]
Activation = Literal["silu", "relu", "relu2", "gelu", "gelu_pytorch_tanh", "sigmoid"]


class Filter(NamedTuple):
    """A causal convolution over each channel, in fp32."""

    taps: Tensor
    """[tap, channel], the oldest token's first."""
    bias: Tensor
    activation: Activation
    normalised: int
    """In that many of the first sections, each unit's output is scaled to a length of one."""


class Rule(NamedTuple):
    """How a token changes a head's state S, which maps keys to values.

    Its step is `softplus(step + step_bias)`, held within `limits`. S first decays by `exp(step * decay_rate)`.
    Mamba2 then adds `step * v` at `k`, and stores S as [value, key]. The delta rule, which `corrects`, adds
    `sigmoid(strength) * (v - S(k))` at `k`, and stores S as [key, value]. The output is `scale * S(q)`.
    """

    step_bias: Tensor
    decay_rate: Tensor
    corrects: bool
    scale: float = 1.0
    limits: Sequence[float] = (0.0, math.inf)


class Kernels(Protocol):
    def projection(self, weight: Tensor, bias: Tensor | None) -> Function:
        """A linear layer, whose weight may be kept in another form."""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMSNorm of [token, dim] or [token, head, dim]. The weight is in fp32, and may differ from head to head."""

    def add_norm(
        self, hidden: Tensor, branch: Tensor, scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """`hidden + scale * branch`, and its RMSNorm."""

    def gate(self, activation: Activation, gate: Tensor, x: Tensor | None = None) -> Tensor:
        """`activation(gate) * x`, of [token, dim] or [token, head, dim]."""

    def rotate(self, x: Tensor, positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
        """Rotary embedding of each head's first channels, as two halves. It may overwrite `x`."""

    def grouped(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Each run of rows through its own [output, input] matrix. `ends` says where the runs end."""

    def blend(self, results: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        """For each token, the weighted sum of those rows of `results`. A place of -1 adds nothing."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, reads: Tensor, scale: float, blocks: Blocks, batch: Batch
    ) -> Tensor:
        """Store `k` and `v`, and attend to each row's tokens so far.

        The query heads go in equal bundles, and `reads` has the KV head of each bundle.
        """

    def convolve(self, x: Tensor, filter: Filter, windows: Sequence[Part], batch: Batch) -> list[Tensor]:
        """Filter [token, channel] on from each row's windows, and save those. It gives [token, unit, dim] sections."""

    def recur(
        self, q: Tensor, k: Tensor, v: Tensor, step: Tensor, strength: Tensor, rule: Rule, state: Part, batch: Batch
    ) -> Tensor:
        """Apply the rule on from each row's state, and save that. Equal runs of `v`'s heads share one of `q` and `k`.

        `step` and `strength` are [token, head]. The other three are contiguous.
        """
