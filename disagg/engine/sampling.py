"""Chooses tokens from log-probabilities.

The noise for a token depends only on the request's seed and the token's position. An answer is therefore the same
whichever worker samples it, in any batch, and with or without drafts.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from disagg.errors import DisaggError

MAX_TOP_LOGPROBS = 20
_COLDEST = 1e-5


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    top_logprobs: int = 0
    """How many of the likeliest tokens to report beside the chosen one."""

    def check(self) -> None:
        if not (0 <= self.temperature <= 100 and 0 <= self.top_p <= 1 and self.top_k >= 0):
            raise DisaggError("sampling needs a temperature from 0 to 100, top_p from 0 to 1, and top_k of 0 or more")
        if not 0 <= self.top_logprobs <= MAX_TOP_LOGPROBS:
            raise DisaggError(f"cannot report {self.top_logprobs} likeliest tokens; ask for at most {MAX_TOP_LOGPROBS}")


GREEDY = Sampling()


def choose(logprobs: Tensor, samplings: Sequence[Sampling], positions: Sequence[int], top: int) -> Tensor:
    """From [row, token, word] to [id or log-probability, row, token, the chosen word and then the `top` likeliest].

    `positions` has that of each row's first token. The log-probabilities are the model's, before any temperature.
    """
    ids = logprobs.argmax(-1, keepdim=True)
    for row, (sampling, position) in enumerate(zip(samplings, positions, strict=True)):
        if sampling.temperature >= _COLDEST:
            ids[row] = _draw(logprobs[row], sampling, position)
    if top:
        ids = torch.cat([ids, logprobs.topk(top).indices], -1)
    return torch.stack([ids.double(), logprobs.gather(-1, ids).double()])


def _draw(logprobs: Tensor, sampling: Sampling, position: int) -> Tensor:
    """The largest score after Gumbel noise is a fair draw, and a rounding error seldom changes which that is."""
    scores = logprobs.double() / sampling.temperature
    if 0 < sampling.top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        ordered = scores.sort(descending=True).values
        last = (ordered.softmax(-1).cumsum(-1) < sampling.top_p).sum(-1, keepdim=True).clamp(max=scores.shape[-1] - 1)
        scores = scores.masked_fill(scores < ordered.gather(-1, last), -torch.inf)
    noise, generator = torch.empty_like(scores), torch.Generator(scores.device)
    for offset, line in enumerate(noise):
        digest = hashlib.blake2b(f"{sampling.seed} {position + offset}".encode(), digest_size=7).digest()
        line.uniform_(generator=generator.manual_seed(int.from_bytes(digest)))
    return (scores - (-noise.log()).log()).argmax(-1, keepdim=True)
