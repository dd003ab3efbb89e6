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
_DRAWN_AT_ONCE = 32
"""A draw takes about 50 bytes for each word of the vocabulary."""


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
    """From [sample, word] to [id or log-probability, sample, the chosen word and then the `top` likeliest].

    The log-probabilities are the model's, before any temperature. Nothing here waits for the GPU.
    """
    ids = logprobs.argmax(-1, keepdim=True)
    warm = [number for number, each in enumerate(samplings) if each.temperature >= _COLDEST]
    for drawn in (warm[start : start + _DRAWN_AT_ONCE] for start in range(0, len(warm), _DRAWN_AT_ONCE)):
        rows = _on_device(drawn, torch.int64, logprobs)
        ids[rows] = _draw(logprobs[rows], [samplings[n] for n in drawn], [positions[n] for n in drawn])
    if top:
        ids = torch.cat([ids, logprobs.topk(top).indices], -1)
    return torch.stack([ids.double(), logprobs.gather(-1, ids).double()])


def _draw(logprobs: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    """The largest score after Gumbel noise is a fair draw, and a rounding error seldom changes which that is."""
    words = logprobs.shape[-1]
    settings = [(each.temperature, each.top_p, min(each.top_k or words, words)) for each in samplings]
    temperature, top_p, top_k = _on_device(settings, torch.float64, logprobs).split(1, -1)
    scores = logprobs / temperature
    if any(p < 1 or k < words for _, p, k in settings):
        ordered = logprobs.sort(descending=True).values / temperature
        least = ordered.gather(-1, top_k.long() - 1)
        within_p = (ordered.masked_fill(ordered < least, -torch.inf).softmax(-1).cumsum(-1) < top_p) | (top_p == 1)
        least = least.maximum(ordered.gather(-1, within_p.sum(-1, keepdim=True).clamp(max=words - 1)))
        scores = scores.masked_fill(scores < least, -torch.inf)
    noise, generator = torch.empty_like(scores), torch.Generator(scores.device)
    for line, sampling, position in zip(noise, samplings, positions, strict=True):
        digest = hashlib.blake2b(f"{sampling.seed} {position}".encode(), digest_size=7).digest()
        line.uniform_(generator=generator.manual_seed(int.from_bytes(digest)))
    return (scores - (-noise.log()).log()).argmax(-1, keepdim=True)


def _on_device(values: Sequence[object], dtype: torch.dtype, like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=dtype, pin_memory=like.is_cuda).to(like.device, non_blocking=True)
