"""One request on a pair of vLLM servers, both called at once, or on a generation server alone."""

import json
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import ExitStack, aclosing
from functools import partial

from google.protobuf import json_format

from disagg.service.errors import Failure
from disagg.service.router.attempt import Attempt, Chunk
from disagg.service.router.exchange import Refused
from disagg.service.router.fleet import Need
from disagg.service.router.replies import Json
from disagg.service.router.vllm import answers
from disagg.service.router.vllm.body import Body
from disagg.service.router.vllm.wire import Vllm, wire_of
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.vllm_params import MAX_TOKENS, PROMPTS, TRANSFER

Hear = Callable[[pb.Event | Chunk], None]


class Relay:
    def __init__(self, body: Body, adapter: str | None, headers: Mapping[str, str], most_tokens: int) -> None:
        """With no `adapter`, each server is asked for its model by its own name for it."""
        self._body, self._adapter, self._headers = body, adapter, headers
        self._most_tokens = most_tokens
        # Only the servers can count the prompt's tokens, and they refuse one that is too long.
        self.need = Need(body.hashes(), 0, 1)
        self.prompt_tokens = 0
        self._offered = False

    async def run(self, attempt: Attempt) -> AsyncGenerator[Chunk, None]:
        generation, prefill, self._offered = wire_of(attempt.generation), None, False
        if self._adapter and self._adapter not in generation.adapters:
            raise Failure("rejected", "it lacks that adapter")
        params: Json = {MAX_TOKENS: self._most_tokens}
        with ExitStack() as engines:
            if attempt.context:
                context, call = wire_of(attempt.context), {TRANSFER: uuid.uuid4().hex, PROMPTS: len(self._body.prompts)}
                source = engines.enter_context(context.engine())
                prefill = partial(self._prefill, context, source, {"do_remote_decode": True, **call})
                params |= context.tickets[source] | call
            # vLLM would spread a call's choices over its engines, and each would ask for the same offer.
            destination = engines.enter_context(generation.engine()) if self._body.choices > 1 else None
            generate = partial(self._generate, generation, destination, params)
            async with aclosing(attempt.run(prefill, generate)) as outputs:
                async for chunks in outputs:
                    if attempt.prefilled and not self._offered:
                        attempt.committed = None
                    for chunk in chunks:
                        yield chunk

    async def _prefill(self, server: Vllm, engine: int, params: Json, hear: Callable[[pb.Event], None]) -> None:
        body = self._body.for_context(self._adapter or server.model, params)
        async with server.post(self._body.path, body, self._headers, engine) as response:
            if response.status != 200:
                failure = await answers.failure(response, "worker_error")
                # It may lack an adapter or an earlier response. The generation server has the last word.
                raise Failure("rejected", str(failure)) if isinstance(failure, Refused) else failure
            answer = answers.parsed(await response.read())
        if ticket := answer.get("kv_transfer_params"):
            server.check_ticket(engine, ticket)
        self._offered = bool(ticket)
        self.prompt_tokens, cached, _ = answers.usage(answer)
        hear(pb.Event(prefilled={"cached_tokens": cached}))

    async def _generate(self, server: Vllm, engine: int | None, params: Json, hear: Hear) -> None:
        body, loads = self._body.for_generation(self._adapter or server.model, params), TRANSFER in params
        cause = "transfer_error" if loads else "worker_error"
        async with server.post(self._body.path, body, self._headers, engine) as response:
            if response.status != 200:
                raise await answers.failure(response, cause)
            if response.content_type != "text/event-stream":
                data = await response.read()
                answer = answers.parsed(data)
                self.prompt_tokens, cached, tokens = answers.usage(answer)
                flows = (answer.get("kv_transfer_params") or {}).get("flows")
                hear(_committed(flows) if loads else pb.Event(prefilled={"cached_tokens": cached}))
                hear(Chunk(data, tokens, last=True, whole=True))
                return
            async with aclosing(answers.chunks(response, cause)) as chunks:
                async for chunk in chunks:
                    if loads:
                        loads = False
                        hear(pb.Event(committed={}))
                    hear(chunk)


def _committed(flows: list[Json] | None) -> pb.Event:
    """A connector of a later release may say more of a flow."""
    return json_format.ParseDict({"committed": {"flows": flows}}, pb.Event(), ignore_unknown_fields=True)


async def probe(attempt: Attempt) -> None:
    """No server can have the cache of a prompt with a new salt."""
    body = {"prompt": [0, 0, 0], "max_tokens": 1, "cache_salt": uuid.uuid4().hex}
    async with aclosing(Relay(Body("/v1/completions", json.dumps(body).encode()), None, {}, 1).run(attempt)) as chunks:
        await anext(chunks)
    if not (attempt.committed and attempt.committed.flows):
        raise Failure("incompatible", "the generation server loads no cache; see its log and its --kv-transfer-config")
