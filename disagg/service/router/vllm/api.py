"""vLLM's own API, behind the router's limits."""

import json
from collections.abc import Iterator
from contextlib import aclosing
from functools import partial
from typing import Any

from disagg.service.errors import Failure
from disagg.service.router.api import Asked, Dispatcher, Limits, unknown_model
from disagg.service.router.exchange import Exchange, Outcome, Verbatim
from disagg.service.router.fleet import Fleet
from disagg.service.router.vllm import answers
from disagg.service.router.vllm.body import LENGTHS, Body
from disagg.service.router.vllm.relay import Relay
from disagg.service.router.vllm.wire import wire_of

_PASSED_HEADERS = ("traceparent", "tracestate")


class VllmApi:
    def __init__(self, name: str, fleet: Fleet, limits: Limits) -> None:
        self.name, self.paths = name, list(LENGTHS)
        self._fleet, self._limits = fleet, limits

    def models(self) -> list[str]:
        adapters = {name for peer in self._fleet.usable("generation") for name in wire_of(peer).adapters}
        return [self.name, *sorted(adapters - {self.name})]

    def read(self, path: str, body: bytes) -> Asked:
        request = Body(path, body)
        if (model := request.fields.get("model") or self.name) not in self.models():
            raise unknown_model(self.name)
        request.check_length(self._limits.max_output_tokens)
        return Asked(request.choices, partial(self._answer, request, None if model == self.name else model))

    async def _answer(self, body: Body, adapter: str | None, exchange: Exchange, dispatch: Dispatcher) -> Outcome:
        if limit := self._limits.max_prompt_tokens:
            await self._check_prompts(body, limit)
        headers = exchange.headers(_PASSED_HEADERS) | {"X-Request-Id": exchange.id.partition("-")[2]}
        async with aclosing(
            dispatch(Relay(body, adapter, headers, self._limits.max_output_tokens)).outputs()
        ) as chunks:
            while not (chunk := await anext(chunks)).last:
                await exchange.write(chunk.data)
        return Verbatim(chunk.data) if chunk.whole else Verbatim(chunk.data, content_type="text/event-stream")

    async def _check_prompts(self, body: Body, limit: int) -> None:
        for prompt in _to_count(body):
            tokens = len(prompt["prompt"]) if isinstance(prompt.get("prompt"), list) else await self._count(prompt)
            if tokens > limit:
                raise Failure("too_long", f"a prompt of {tokens} tokens is over the limit of {limit}", "prompt")

    async def _count(self, prompt: dict[str, Any]) -> int:
        """0 if no server can."""
        for server in map(wire_of, sorted(self._fleet.usable("generation"), key=lambda peer: peer.load)):
            try:
                async with server.post(
                    "/tokenize", json.dumps(prompt | {"model": server.model}).encode(), {}
                ) as response:
                    return answers.parsed(await response.read()).get("count", 0)
            except Failure:
                continue
        return 0


def _to_count(body: Body) -> Iterator[dict[str, Any]]:
    """As vLLM's `/tokenize` takes them."""
    fields = body.fields
    if body.path == "/v1/completions":
        yield from ({"prompt": prompt} for prompt in body.prompts)
    elif body.path == "/v1/chat/completions":
        yield {name: value for name, value in fields.items() if name != "prompt"}
    else:
        parts = [fields.get(name) for name in ("instructions", "input", "tools")]
        yield {"prompt": "\n".join(_texts(parts))}


def _texts(value: Any) -> Iterator[str]:
    """All the text of a Responses request, which `/tokenize` does not take as it is."""
    pending = [value]
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case list(items):
                pending += reversed(items)
            case dict(members):
                pending += (each for name, each in members.items() if name not in ("image_url", "type"))
