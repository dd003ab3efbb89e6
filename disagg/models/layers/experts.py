"""Routed experts. Each rank holds a range of them, whole."""

from collections.abc import Callable

import torch
from torch import Tensor

from disagg.models.layers.basic import Linear, activation
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights

Router = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Gives each token its experts' weights and numbers."""
_LONGEST_DECODE = 33
"""A token and the longest draft."""


def softmax_router(w: Weights, experts: int, hidden: int, top: int, renormalise: bool = True) -> Router:
    gate = Linear.rows(w, (experts, hidden), None)

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        weights, chosen = gate(x).float().softmax(-1).topk(top)
        return (weights / weights.sum(-1, keepdim=True) if renormalise else weights), chosen

    return route


def sigmoid_router(
    w: Weights, experts: int, hidden: int, top: int, *, groups: int, top_groups: int, renormalise: bool, scale: float
) -> Router:
    """Chooses by biased scores, within the groups whose two best are highest, and weighs by the plain scores."""
    gate = Linear(w.read("weight", (experts, hidden), dtype=torch.float32))
    bias = w.read("e_score_correction_bias", (experts,), dtype=torch.float32)

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        scores = gate(x.float()).sigmoid()
        biased = (scores + bias).unflatten(-1, (groups, -1))
        if top_groups < groups:
            losers = biased.topk(2).values.sum(-1).topk(groups - top_groups, largest=False).indices
            biased = biased.scatter(-2, losers[..., None].expand(*losers.shape, experts // groups), -torch.inf)
        chosen = biased.flatten(-2).topk(top).indices
        weights = scores.gather(-1, chosen)
        return (weights / (weights.sum(-1, keepdim=True) + 1e-20) if renormalise else weights) * scale, chosen

    return route


class Experts:
    def __init__(
        self, w: Weights, parallel: Parallel, count: int, hidden: int, width: int, act: str, gated: bool = True
    ) -> None:
        self._count, self._mine, self._width = count, parallel.share(count), width
        self._act, self._gated = activation(act), gated
        names = ("gate_proj", "up_proj") if gated else ("up_proj",)
        # Checkpoints hold one tensor for all the experts, with gate and up joined, or a tensor for each.
        if "down_proj" in w:
            self._ups = w.read(
                "gate_up_proj" if gated else "up_proj", (count, len(names) * width, hidden), [self._mine]
            )
            self._downs = w.read("down_proj", (count, hidden, width), [self._mine])
        else:
            ups = w.stack([f"{index}.{name}.weight" for index in self._mine for name in names], (width, hidden))
            self._ups = ups.view(len(self._mine), len(names) * width, hidden)
            self._downs = w.stack([f"{index}.down_proj.weight" for index in self._mine], (hidden, width))

    def __call__(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        tokens, weights, chosen = x.flatten(0, -2), weights.flatten(0, -2), chosen.flatten(0, -2)
        run = self._by_choice if _decoding_on_gpu(x) and len(self._mine) == self._count else self._by_expert
        return run(tokens, weights, chosen).view_as(x).to(x.dtype)

    def _by_expert(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        out = torch.zeros_like(tokens, dtype=torch.float32)
        choices = chosen.flatten().argsort().split(chosen.flatten().bincount(minlength=self._count).tolist())
        for local, index in enumerate(self._mine):
            if len(choices[index]):
                rows = choices[index] // chosen.shape[-1]
                result = self._mlp(tokens[rows], self._ups[local], self._downs[local])
                out.index_add_(0, rows, result * weights.flatten()[choices[index], None])
        return out

    def _by_choice(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Gathers each token's experts. No shape depends on the routing, so a CUDA graph can hold this."""
        out = torch.zeros_like(tokens, dtype=torch.float32)
        for weight, experts in zip(weights.T, chosen.T, strict=True):
            out += self._mlp(tokens[:, None], self._ups[experts], self._downs[experts])[:, 0] * weight[:, None]
        return out

    def _mlp(self, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        wide = x @ up.mT
        return (
            self._act(wide[..., : self._width]) * wide[..., self._width :] if self._gated else self._act(wide)
        ) @ down.mT


def _decoding_on_gpu(x: Tensor) -> bool:
    return x.is_cuda and x.shape[1] <= _LONGEST_DECODE
