"""vLLM's own API, behind the router's limits."""

from collections.abc import Iterator
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec

from disagg.service.errors import Failure
from disagg.service.router.api import Asked, Dispatcher, Limits, unknown_model
from disagg.service.router.exchange import Exchange, Outcome, Refused, Verbatim
from disagg.service.router.fleet import Fleet
from disagg.service.router.replies import Json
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
        if (model := request.value("model") or self.name) not in self.models():
            raise unknown_model(self.name)
        request.check_length(self._limits.max_output_tokens)
        return Asked(request.choices, partial(self._answer, request, None if model == self.name else model))

    async def _answer(self, body: Body, adapter: str | None, exchange: Exchange, dispatch: Dispatcher) -> Outcome:
        if limit := self._limits.max_prompt_tokens:
            await self._check_prompts(body, limit)
        headers = exchange.headers(_PASSED_HEADERS) | {"X-Request-Id": exchange.id.partition("-")[2]}
        relay, failure = Relay(body, adapter, headers, self._limits.max_output_tokens), ""
        async with aclosing(dispatch(relay).outputs()) as chunks:
            async for chunk in chunks:
                failure = failure or chunk.failure
                if not chunk.last:
                    await exchange.write(chunk.data)
        end = Verbatim(chunk.data) if chunk.whole else Verbatim(chunk.data, content_type="text/event-stream")
        if failure:
            raise Refused(end, failure)
        return end

    async def _check_prompts(self, body: Body, limit: int) -> None:
        if "prompt_embeds" in body.fields:
            raise Failure(
                "unsupported_parameter", "the router cannot count 'prompt_embeds' for its limit", "prompt_embeds"
            )
        for prompt in _to_count(body):
            if (tokens := prompt if isinstance(prompt, int) else await self._count(prompt)) > limit:
                raise Failure("too_long", f"a prompt of {tokens} tokens is over the limit of {limit}", "prompt")

    async def _count(self, prompt: Json) -> int:
        peer = min(self._fleet.usable("generation"), key=lambda peer: peer.load, default=None)
        if not peer:
            raise Failure("no_worker", "no generation worker is ready; try again later")
        server = wire_of(peer)
        async with server.post("/tokenize", msgspec.json.encode(prompt | {"model": server.model}), {}) as reply:
            if reply.status != 200:
                raise await answers.failure(reply, "worker_error")
            return (await reply.json())["count"]


def _to_count(body: Body) -> Iterator[Json | int]:
    """Each prompt as vLLM's `/tokenize` takes it, or its length if it is token ids."""
    if body.path == "/v1/completions":
        for prompt in map(bytes, body.prompts):
            yield prompt.count(b",") + 1 if prompt.startswith(b"[") else {"prompt": msgspec.Raw(prompt)}
    elif body.path == "/v1/chat/completions":
        yield {name: value for name, value in body.fields.items() if name != "prompt"}
    else:
        yield {"prompt": "\n".join(_texts([body.value(name) for name in ("instructions", "input", "tools")]))}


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
