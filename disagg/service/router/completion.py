"""One completion request: its prompts, a dispatch for each choice, and their tokens as text."""

import asyncio
import random
from array import array
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np

from disagg.service.errors import Failure
from disagg.service.router.api import Limits
from disagg.service.router.attempt import Attempt
from disagg.service.router.dispatch import Dispatch
from disagg.service.router.fleet import Need
from disagg.service.router.prefixes import prefix_hashes
from disagg.service.router.replies import Json, Piece
from disagg.service.router.requests import ChatRequest, CompletionRequest, Request
from disagg.service.router.text import Language, Transcript
from disagg.service.rpc import worker_pb2 as pb

MAX_LOGPROBS = 1 << 18
"""In one answer that is not streamed. Writing it out holds up the router."""
_DEFAULT_TOKENS = 16
_QUICK_TOKENS = 1 << 15
_seeds = random.SystemRandom()

Emit = Callable[[list[Piece]], Awaitable[None]]


class Choice(NamedTuple):
    """The answer must have room for `need.max_tokens`, and gets up to `most_tokens` if its worker has that room."""

    number: int
    request: pb.GenerateRequest
    need: Need
    most_tokens: int
    new_transcript: Callable[[], Transcript]

    @property
    def prompt_tokens(self) -> int:
        return self.need.prompt_tokens

    async def run(self, attempt: Attempt) -> AsyncGenerator[list[Piece], None]:
        """Yields the tokens that are waiting, up to the one that completes a stop string."""
        self.request.max_tokens = min(self.most_tokens, attempt.generation.status.max_tokens - self.prompt_tokens)
        transcript = self.new_transcript()
        async with aclosing(attempt.tokens(self.request)) as outputs:
            async for tokens in outputs:
                yield [self._piece(token, transcript) for token in tokens if not transcript.stopped]
                if transcript.stopped:
                    return

    def _piece(self, token: pb.Token, transcript: Transcript) -> Piece:
        offset, reason = transcript.length, token.finish_reason
        text = "" if reason == "stop" else transcript.add(token.id)
        if reason:
            text += transcript.finish()
        return Piece(self.number, token, offset, text, "stop" if transcript.stopped else reason or None)


def choices_of(request: Request) -> int:
    return request.n * (len(request.prompt) if isinstance(request, CompletionRequest) else 1)


def is_quick(request: Request) -> bool:
    """Whether it has only token ids, and not too many. A thread would then only delay it."""
    if not isinstance(request, CompletionRequest) or any(isinstance(each, str) for each in request.prompt):
        return False
    return request.n * sum(map(len, request.prompt)) <= _QUICK_TOKENS


def prepare(request: Request, language: Language, limits: Limits) -> list[Choice]:
    """Run it in a thread, unless the request `is_quick`."""
    chat = isinstance(request, ChatRequest)
    most = request.max_tokens or min(limits.max_output_tokens, limits.max_output_tokens if chat else _DEFAULT_TOKENS)
    if most > limits.max_output_tokens:
        raise Failure("invalid_request", f"max_tokens is over the limit of {limits.max_output_tokens}", "max_tokens")
    if request.top is not None and not request.stream and choices_of(request) * most * (1 + request.top) > MAX_LOGPROBS:
        message = f"the answer could have over {MAX_LOGPROBS} log-probabilities; stream it, or lower max_tokens"
        raise Failure("invalid_request", message, "logprobs")
    limit = min(limits.max_prompt_tokens or language.context_length, language.context_length - 1)
    seed = _seeds.getrandbits(64) if request.seed is None else request.seed
    stops = language.stop_tokens(request.stop) + (language.end_of_turn if chat and not request.ignore_eos else [])
    sampling = {"temperature": request.temperature, "top_p": request.top_p, "top_k": max(request.top_k, 0)}
    sampling["top_logprobs"] = request.top or 0
    new_transcript = partial(Transcript, language, request.stop, continues=not chat)
    jobs: list[Choice] = []
    for prompt in _prompts(request, language, limit):
        need = Need(prefix_hashes(tuple(prompt), request.cache_salt), len(prompt), request.max_tokens or 1)
        _check(prompt, need.max_tokens, language, limit)
        given = {"prompt": prompt, "salt": request.cache_salt, "sampling": sampling}
        first = pb.GenerateRequest(prefill=given, ignore_eos=request.ignore_eos, stop_tokens=stops)
        for index in range(request.n):
            call = deepcopy(first) if index else first
            call.prefill.sampling.seed = (seed + (index << 48)) % (1 << 64)
            jobs.append(Choice(len(jobs), call, need, min(most, language.context_length - len(prompt)), new_transcript))
    return jobs


def _prompts(request: Request, language: Language, limit: int) -> list[list[int]]:
    if isinstance(request, ChatRequest):
        return [language.encode_chat([message.for_template() for message in request.messages], limit)]
    assert isinstance(request, CompletionRequest)
    return [language.encode(each, limit) if isinstance(each, str) else each for each in request.prompt]


def _check(prompt: list[int], max_tokens: int, language: Language, limit: int) -> None:
    if not prompt:
        raise Failure("invalid_request", "the prompt is empty; give at least one token", "prompt")
    if len(prompt) > limit:
        raise Failure("too_long", f"a prompt of {len(prompt)} tokens is over the limit of {limit}", "prompt")
    if len(prompt) + max_tokens > language.context_length:
        message = f"a prompt of {len(prompt)} tokens and {max_tokens} more is too long for this model's context"
        raise Failure("too_long", f"{message} of {language.context_length}", "max_tokens")
    if not _in_vocabulary(prompt, language.words):
        message = f"a token id is outside the vocabulary; use ids from 0 to {language.words - 1}"
        raise Failure("invalid_request", message, "prompt")


def _in_vocabulary(prompt: list[int], words: int) -> bool:
    """This takes a fifth of the time of `min` and `max`."""
    try:
        return bool(np.asarray(array("I", prompt)).max() < words)
    except OverflowError:
        return False


class Completion:
    def __init__(self, request: Request, dispatches: list[Dispatch]) -> None:
        self._request, self.dispatches = request, dispatches

    async def run(self, emit: Emit) -> None:
        """`emit` gets each choice's pieces as they come. A choice that fails ends them all."""
        tasks = [asyncio.create_task(_follow(dispatch, emit)) for dispatch in self.dispatches]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def usage(self) -> Json:
        firsts = self.dispatches[:: self._request.n]
        prompt, answer = sum(each.prompt_tokens for each in firsts), sum(each.generated for each in self.dispatches)
        counts = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": sum(d.cached_tokens for d in firsts)}}}


async def _follow(dispatch: Dispatch, emit: Emit) -> None:
    async with aclosing(dispatch.outputs()) as outputs:
        async for pieces in outputs:
            await emit(pieces)
