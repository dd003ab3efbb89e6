"""A real router in a thread, in front of gRPC servers that answer from a script."""

import asyncio
import json
import threading
import uuid
from contextlib import ExitStack

import grpc
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from disagg.service import tls
from disagg.service.errors import Failure
from disagg.service.process import listen
from disagg.service.router.api import Limits
from disagg.service.router.fleet import Fleet
from disagg.service.router.server import Router
from disagg.service.router.workers_api import WorkersApi
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.rpc import worker_pb2_grpc as stubs
from tests.integration.cluster import Http
from transceiver import Address

TEMPLATE = "{% for m in messages %}{{ raise_exception('no') if m.content == 'refuse' }}[{{ m.role }}]{{ m.content }}"
TEMPLATE += "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"


def save_language(folder, kind="bytes"):
    """Every byte is a token, either as GPT-2 writes them or as SentencePiece falls back to them."""
    if kind == "bytes":
        words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
        tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        words = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz", "<end>"]
        tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, [], byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(words), "max_position_embeddings": 1000}))
    return str(folder)


class Fake:
    """`failures` are used up, one a call. While `gate` is closed, an answer stops after `before_gate` tokens."""

    def __init__(self, role, **status):
        sender = "127.0.0.1:1/" + uuid.uuid4().hex
        defaults = {"instance": uuid.uuid4().hex, "sender": sender, "identity": "a", "max_tokens": 1000, "pool": {}}
        self.role, self.status = role, pb.StatusReply(role=role.upper(), **defaults | status)
        self.requests, self.failures, self.running = [], [], 0
        self.script, self.gate, self.before_gate, self.frozen = [40] * 1000, threading.Event(), 0, False
        self.gate.set()

    async def Status(self, request, call):
        while self.frozen:
            await asyncio.sleep(0.01)
        return self.status

    async def Prefill(self, request, call):
        await self._begin(request, request, call)
        await call.write(pb.Event(prefilled={"cached_tokens": len(request.prompt) // 2}))

    async def Generate(self, request, call):
        probe = await self._begin(request, request.prefill, call)
        flow = {"route": "ucx", "transport": "tcp", "kv_bytes": 100, "state_bytes": 7}
        self.running += 1
        try:
            for index, id in enumerate(self.script[: request.max_tokens]):
                while not probe and index >= self.before_gate and not self.gate.is_set():
                    await asyncio.sleep(0.01)
                if not index:
                    await call.write(
                        pb.Event(committed={"flows": [flow]}) if request.sender else pb.Event(prefilled={})
                    )
                last = "stop" if id in request.stop_tokens else "length" * (index + 1 == request.max_tokens)
                top = request.prefill.sampling.top_logprobs
                tops = {"top_ids": range(id, id + top), "top_logprobs": [-0.5, *[-float("inf")] * top][:top]}
                await call.write(pb.Event(token={"id": id, "logprob": -0.5, "finish_reason": last, **tops}))
                if last:
                    return
            await Failure("worker_lost", "the script has run out").end_call(call)
        finally:
            self.running -= 1

    Abort = Drain = Status

    async def _begin(self, request, prefill, call):
        if list(prefill.prompt) == [0, 0]:
            return True
        self.requests.append(request)
        if self.failures:
            await Failure(self.failures.pop(0), "as scripted").end_call(call)


class Stage(ExitStack):
    def __init__(self, language):
        super().__init__()
        self.language, self.secrets, self.loop = language, (), asyncio.new_event_loop()
        thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self.loop.call_soon_threadsafe, self.loop.stop)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(30)

    def worker(self, role, host="127.0.0.1", port=0, secrets=(), **status):
        fake = Fake(role, secret_names=[secret.name for secret in secrets], **status)

        async def start():
            fake.server = grpc.aio.server()
            stubs.add_WorkerServicer_to_server(fake, fake.server)
            fake.address = Address(host, tls.listen(fake.server, Address(host, port).endpoint, secrets))
            await fake.server.start()

        self.run(start())
        fake.kill = lambda: self.run(fake.server.stop(0))
        self.callback(fake.kill)
        return fake

    def router(self, *workers, names=None, keys=(), ready=None, **limits):
        names = names or {role: [w.address for w in workers if w.role == role] for role in ("context", "generation")}
        fleet, limits = Fleet(names, lambda: self.secrets, self.language.vocabulary), Limits(**limits)
        api = WorkersApi("m", self.language, limits)
        return self.serve(api, fleet, limits, keys, len(workers) if ready is None else ready)

    def serve(self, api, fleet, limits, keys, ready):
        listener, stop = listen(Address("127.0.0.1", 0)), asyncio.Event()
        router = Router(api, fleet, limits, keys)
        serving = asyncio.run_coroutine_threadsafe(router.serve(listener, stop), self.loop)
        http = Http(f"http://127.0.0.1:{listener.getsockname()[1]}", next(iter(keys), None))
        http.stop = lambda: self.loop.call_soon_threadsafe(stop.set)
        self.callback(serving.result, 90)
        self.callback(http.stop)
        http.await_ready(ready)
        return http
