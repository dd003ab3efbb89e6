"""Routed experts. Each rank holds a range of them, whole."""

from collections.abc import Callable

import torch
from torch import Tensor

from disagg.models.layers.basic import Matrix, activate, activation, linear, rows
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights

Router = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Gives each token its experts' weights and numbers."""


def softmax_router(w: Weights, experts: int, hidden: int, top: int, renormalise: bool = True) -> Router:
    gate = linear(w, rows(w, (experts, hidden)))

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        weights, chosen = gate(x).float().softmax(-1).topk(top)
        return (weights / weights.sum(-1, keepdim=True) if renormalise else weights), chosen

    return route


def sigmoid_router(
    w: Weights, experts: int, hidden: int, top: int, *, groups: int, top_groups: int, renormalise: bool, scale: float
) -> Router:
    """Chooses by biased scores, within the groups whose two best are highest, and weighs by the plain scores."""
    gate = linear(w, Matrix(w.read("weight", (experts, hidden), dtype=torch.float32)))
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
        mine = parallel.share(count)
        self._kernels, self._act, self._gated = w.kernels, activation(act), gated
        self._numbers = torch.arange(len(mine), dtype=torch.int32, device=w.device)
        local = [mine.index(expert) if expert in mine else len(mine) for expert in range(count)]
        self._local = torch.tensor(local, dtype=torch.int32, device=w.device)
        """Each expert's number on this rank. Those of other ranks have the number after the last."""
        names = ("gate_proj", "up_proj") if gated else ("up_proj",)
        # Checkpoints hold one tensor for all the experts, with gate and up joined, or a tensor for each.
        if "down_proj" in w:
            self._ups = w.read("gate_up_proj" if gated else "up_proj", (count, len(names) * width, hidden), [mine])
            self._downs = w.read("down_proj", (count, hidden, width), [mine])
        else:
            ups = w.stack([f"{index}.{name}.weight" for index in mine for name in names], (width, hidden))
            self._ups = ups.view(len(mine), len(names) * width, hidden)
            self._downs = w.stack([f"{index}.down_proj.weight" for index in mine], (hidden, width))

    def __call__(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """The choices are sorted by expert, with other ranks' last. No shape depends on the routing."""
        kernels, mine = self._kernels, len(self._numbers)
        experts, order = self._local[chosen.flatten()].sort()
        ends = torch.searchsorted(experts, self._numbers, right=True, out_int32=True)
        wide = kernels.grouped(x.index_select(0, order // chosen.shape[1]), self._ups, ends)
        results = kernels.grouped(activate(kernels, self._act, wide, self._gated), self._downs, ends)
        places = torch.arange(len(order), device=x.device).masked_fill_(experts == mine, -1)
        return kernels.blend(results, torch.empty_like(order).scatter_(0, order, places).view_as(chosen), weights)
