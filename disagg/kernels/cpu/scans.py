"""The two recurrences, in fp32. Tokens go in chunks: matrix products within each, and a state carried between them.

Inputs are one row's [token, head, ...]. Each returns its outputs in that form, and the state at each of `cuts`.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

CHUNK = 64


class Chunks:
    """Starts a new chunk at every cut, so that one scan passes through each state that is wanted.

    Zeros pad a short chunk: they neither decay the state nor add to it.
    """

    def __init__(self, cuts: Sequence[int]) -> None:
        self._lengths = [stop - start for start, stop in pairwise([0, *cuts])]
        self.size = min(CHUNK, max(self._lengths))
        self._gaps = [-length % self.size for length in self._lengths]
        self.at_cuts = list(accumulate(-(-length // self.size) for length in self._lengths))
        """How many chunks come before each cut."""

    def split(self, x: Tensor) -> Tensor:
        """To [chunk, head, token, dim]."""
        if any(self._gaps):
            zeros = x.new_zeros(max(self._gaps), *x.shape[1:])
            runs = zip(x.split(self._lengths), self._gaps, strict=True)
            x = torch.cat([part for run, gap in runs for part in (run, zeros[:gap])])
        return x.unflatten(0, (-1, self.size)).transpose(1, 2).contiguous()

    def join(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2).flatten(0, 1)
        if not any(self._gaps):
            return x
        return torch.cat(x.split([n for pair in zip(self._lengths, self._gaps, strict=True) for n in pair])[::2])

    def decays(self, log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each token: the decay since its chunk began, until its chunk ends, and since each earlier token in it."""
        # Differences of a long sum lose the small terms in fp32.
        total = self.split(log_decay[..., None]).double().cumsum(-2)
        between = (total - total.mT).float().clamp_(max=0).exp_().tril_()
        return total.float().exp(), (total[..., -1:, :] - total).float().exp(), between


def selective_scan(
    c: Tensor, b: Tensor, x: Tensor, log_decay: Tensor, step: Tensor, state: Tensor, cuts: Sequence[int]
) -> tuple[Tensor, list[Tensor]]:
    """Mamba2: S = decay * S + step * x b^T, and y = S c."""
    chunks = Chunks(cuts)
    x, b, c = map(chunks.split, (x * step[..., None], b, c))
    since_start, until_end, between = chunks.decays(log_decay)
    states = [state]
    for gain, kept in zip((x * until_end).mT @ b, since_start[..., -1:, :], strict=True):
        states.append(torch.addcmul(gain, kept, states[-1]))
    out = ((c @ b.mT) * between) @ x + (c * since_start) @ torch.stack(states[:-1]).mT
    return chunks.join(out), [states[count] for count in chunks.at_cuts]


def delta_scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor, cuts: Sequence[int]
) -> tuple[Tensor, list[Tensor]]:
    """The gated delta rule: S = decay * S, then S += k (rate * (v - S^T k))^T, and y = S^T q."""
    chunks = Chunks(cuts)
    q, k, v, rate = map(chunks.split, (q, k, v, rate[..., None]))
    since_start, until_end, between = chunks.decays(log_decay)
    solved = rate * torch.cat((v, k * since_start), -1)
    if chunks.size > 1:
        # Within a chunk each token's correction depends on the earlier ones, which is a unit triangular system.
        solved = torch.linalg.solve_triangular(rate * (k @ k.mT) * between, solved, upper=False, unitriangular=True)
    fresh, recalled = solved.split([v.shape[-1], k.shape[-1]], -1)
    states, corrections = [state], []
    for new, old, keys, kept in zip(fresh, recalled, (k * until_end).mT, since_start[..., -1:, :], strict=True):
        corrections.append(new - old @ states[-1])
        states.append(torch.addcmul(keys @ corrections[-1], kept, states[-1]))
    out = (q * since_start) @ torch.stack(states[:-1]) + ((q @ k.mT) * between) @ torch.stack(corrections)
    return chunks.join(out), [states[count] for count in chunks.at_cuts]
