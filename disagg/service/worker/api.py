"""The calls of `proto/worker.proto`. Whatever could crash a rank is refused here."""

import asyncio
import hashlib
import json
import time
import uuid
from typing import Any

from disagg.engine import messages as m
from disagg.engine.launch import Launch
from disagg.engine.roles import Role
from disagg.engine.sampling import Sampling
from disagg.errors import DisaggError
from disagg.service.errors import Failure
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.worker.events import fill
from disagg.service.worker.ranks import Event, Hear, Ranks
from transceiver import PROTOCOL_VERSION, Address, Incompatible, SetupError, UsedKeys, check_peer

MAX_STOP_TOKENS = 256


class Api:
    def __init__(self, launch: Launch, role: Role, ranks: Ranks, vocabulary: str, max_queue: int) -> None:
        self.draining = asyncio.Event()
        self._launch, self._role, self._ranks, self._max_queue = launch, role, ranks, max_queue
        self._keys = UsedKeys()
        model, listening = launch.model, launch.listening[role]
        facts = json.dumps([PROTOCOL_VERSION, m.VERSION, model.spec.fields(), model.identity], sort_keys=True)
        self._constant = pb.StatusReply(
            role=role.upper(),
            layout=str(launch.layouts[role]),
            instance=uuid.uuid4().hex,
            sender=listening.address if role == "context" else "",
            identity=hashlib.sha256(facts.encode()).hexdigest()[:16],
            secret_names=[each.name for each in launch.options.secrets],
            vocabulary=vocabulary,
            max_tokens=launch.sizings[role].longest(model.config.max_position_embeddings),
            pool=pb.Pool(capacity_bytes=listening.pool_bytes),
            multiplexes=True,
        )

    async def Prefill(self, request: pb.PrefillRequest, call: Any) -> None:
        await self._serve(request, call)

    async def Generate(self, request: pb.GenerateRequest, call: Any) -> None:
        await self._serve(request, call)

    async def Abort(self, request: pb.AbortRequest, call: Any) -> pb.AbortReply:
        return pb.AbortReply(found=self._ranks.abort(request.key))

    async def Status(self, request: pb.StatusRequest, call: Any) -> pb.StatusReply:
        """Rank 0 takes part, so a frozen one gives no status."""
        seen = await self._ranks.inspect()
        status = pb.StatusReply(
            draining=self.draining.is_set(),
            requests=len(self._ranks.requests),
            pool=pb.Pool(live_bytes=seen.live_bytes, cached_bytes=seen.cached_bytes),
            buffer=pb.Buffer(
                capacity_bytes=seen.buffer_bytes, used_bytes=seen.buffer_used_bytes, peak_bytes=seen.buffer_peak_bytes
            ),
            rejected_messages=seen.rejected,
        )
        status.MergeFrom(self._constant)
        return status

    async def Drain(self, request: pb.DrainRequest, call: Any) -> pb.DrainReply:
        self.draining.set()
        return pb.DrainReply()

    def submit(self, request: pb.PrefillRequest | pb.GenerateRequest, hear: Hear) -> str:
        """Gives the request's key, or raises `Failure`."""
        command = self._admit(request)
        self._ranks.submit(command, hear)
        return command.key

    async def _serve(self, request: pb.PrefillRequest | pb.GenerateRequest, call: Any) -> None:
        try:
            await self._stream(request, call)
        except Failure as failure:
            await failure.end_call(call)

    def _admit(self, request: pb.PrefillRequest | pb.GenerateRequest) -> m.Prefill | m.Generate:
        role = "context" if isinstance(request, pb.PrefillRequest) else "generation"
        if role != self._role:
            raise Failure("wrong_role", f"this is a {self._role} worker; make this call on a {role} worker")
        if self.draining.is_set():
            raise Failure("draining", "the worker is stopping; use another")
        if len(self._ranks.requests) >= self._max_queue:
            raise Failure("overloaded", f"the worker has its {self._max_queue} requests; try again later")
        try:
            command = self._prefill(request, 1) if isinstance(request, pb.PrefillRequest) else self._generate(request)
            if command.key in self._keys:
                raise Failure("duplicate_key", "the key has been used; give each request a new one")
            self._keys.claim(command.key)
        except Incompatible as error:
            raise Failure("incompatible", str(error)) from error
        except (DisaggError, SetupError) as error:
            raise Failure("invalid_request", str(error)) from error
        return command

    def _prefill(self, request: pb.PrefillRequest, max_tokens: int) -> m.Prefill:
        if (tokens := len(request.prompt) + max_tokens) > self._constant.max_tokens:
            raise Failure("too_long", f"the request has {tokens} tokens; this worker takes {self._constant.max_tokens}")
        given, prompt = request.sampling, tuple(request.prompt)
        top_p = given.top_p if given.HasField("top_p") else 1.0
        sampling = Sampling(given.temperature, top_p, given.top_k, given.seed, given.top_logprobs)
        sampling.check()
        self._launch.check(prompt, max_tokens)
        # The pool keeps a salt for as long as its blocks.
        return m.Prefill(request.key, prompt, hashlib.sha256(request.salt.encode()).hexdigest(), sampling)

    def _generate(self, request: pb.GenerateRequest) -> m.Generate:
        prefill, sender = self._prefill(request.prefill, request.max_tokens), request.sender
        if sender:
            if not (address := Address.parse(sender)).port:
                raise DisaggError("the sender has no port; give the `sender` of a context worker's status")
            check_peer(address, self._launch.options.secrets)
        if len(request.stop_tokens) > MAX_STOP_TOKENS:
            raise DisaggError(f"there are {len(request.stop_tokens)} stop tokens; give at most {MAX_STOP_TOKENS}")
        stops = (*request.stop_tokens, *(() if request.ignore_eos else self._launch.model.stop_tokens))
        return m.Generate(
            prefill.key, sender, prefill.prompt, prefill.salt, request.max_tokens, stops, prefill.sampling
        )

    async def _stream(self, request: pb.PrefillRequest | pb.GenerateRequest, call: Any) -> None:
        arrived, events = time.monotonic(), asyncio.Queue[Event]()
        key = self.submit(request, events.put_nowait)
        try:
            while not isinstance(event := await events.get(), m.Ended):
                await call.write(fill(pb.Event(), event, arrived))
        finally:
            self._ranks.abort(key)
        if event.error:
            raise Failure(event.cause, event.error)
