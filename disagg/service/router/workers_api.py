"""OpenAI's API in front of our own workers, which know only token ids."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial

from disagg.service.router import replies
from disagg.service.router.api import Asked, Dispatcher, Limits, unknown_model
from disagg.service.router.completion import Completion, choices_of, is_quick, prepare
from disagg.service.router.exchange import Exchange, Outcome
from disagg.service.router.requests import ChatRequest, CompletionRequest, Request
from disagg.service.router.text import Language

_KINDS: dict[str, type[Request]] = {"/v1/completions": CompletionRequest, "/v1/chat/completions": ChatRequest}


class WorkersApi:
    def __init__(self, name: str, language: Language, limits: Limits) -> None:
        self.name, self.paths = name, list(_KINDS)
        self._language, self._limits = language, limits
        self._tokenizing = ThreadPoolExecutor(4)

    def models(self) -> list[str]:
        return [self.name]

    def read(self, path: str, body: bytes) -> Asked:
        request = _KINDS[path].read(body)
        if request.model != self.name:
            raise unknown_model(self.name)
        return Asked(choices_of(request), partial(self._answer, request))

    async def _answer(self, request: Request, exchange: Exchange, dispatch: Dispatcher) -> Outcome:
        if is_quick(request):
            jobs = prepare(request, self._language, self._limits)
        else:
            jobs = await asyncio.wrap_future(self._tokenizing.submit(prepare, request, self._language, self._limits))
        completion = Completion(request, list(map(dispatch, jobs)))
        reply = replies.Reply(exchange.id, request, self._language)
        if not request.stream:
            return await _whole(completion, reply)
        await completion.run(lambda pieces: exchange.write(reply.events(pieces)))
        if request.stream_options.include_usage:
            await exchange.send(reply.last_chunk(completion.usage()))
        return None


async def _whole(completion: Completion, reply: replies.Reply) -> replies.Json:
    choices: list[list[replies.Piece]] = [[] for _ in completion.dispatches]

    async def keep(pieces: list[replies.Piece]) -> None:
        for piece in pieces:
            # The token itself would keep its whole message alive, with the tokens of every other request.
            choices[piece.choice].append(piece._replace(token=deepcopy(piece.token)))

    await completion.run(keep)
    return await asyncio.to_thread(reply.whole, choices, completion.usage())
