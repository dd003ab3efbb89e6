"""An HTTP server that answers as vLLM does, from a script, and a real router in front of such servers."""

import asyncio
import json
import threading
import uuid
from functools import partial

from aiohttp import web

from disagg.service.process import listen
from disagg.service.router.api import Limits
from disagg.service.router.fleet import Fleet
from disagg.service.router.vllm.api import VllmApi
from disagg.service.router.vllm.relay import probe
from disagg.service.router.vllm.wire import Vllm
from disagg.service.vllm_params import ADDRESS, TRANSFER
from transceiver import Address

FLOW = {"source": 0, "destination": 0, "route": "direct", "transport": "shm", "kv_bytes": 100, "state_bytes": 7}
FLOW["new"] = "field"
USAGE = {"prompt_tokens": 5, "completion_tokens": 3}


class FakeVllm:
    """Each of `script` answers one call: a status and a body, or a stream's pieces, where None breaks it off."""

    def __init__(self, stage, role, engines=1, connector=True, adapter="adapter"):
        self.role, self.engines, self.connector, self.start = role, engines, connector, uuid.uuid4().hex
        self.calls, self.script, self.running, self.gate = [], [], 0, threading.Event()
        self.gate.set()
        app, listener = web.Application(client_max_size=1 << 26), listen(Address("127.0.0.1", 0))
        models = [{"id": "theirs", "max_model_len": 1000}, {"id": adapter, "parent": "theirs"}]
        app.router.add_get("/{path:health|v1/models}", partial(self._say, {"data": models}))
        app.router.add_post("/tokenize", partial(self._say, {"count": 12}))
        app.router.add_post("/v1/{path:.*}", self._answer)
        self.address, runner = Address(*listener.getsockname()), web.AppRunner(app, handler_cancellation=True)

        async def start():
            await runner.setup()
            await web.SockSite(runner, listener).start()

        stage.run(start())
        stage.callback(lambda: stage.run(runner.cleanup()))

    async def _say(self, answer, _):
        return web.json_response(answer)

    async def _answer(self, http):
        body, engine = await http.json(), int(http.headers.get("X-data-parallel-rank", 0))
        if engine >= self.engines:
            return web.json_response({}, status=400)
        if body.get("prompt") not in ([0], [0, 0, 0]):
            self.calls.append(body | {"path": http.path, "headers": dict(http.headers)})
            self.running += 1
            try:
                while not self.gate.is_set():
                    await asyncio.sleep(0.01)
                if self.script:
                    return await self._scripted(http, self.script.pop(0))
            finally:
                self.running -= 1
        params, told = body["kv_transfer_params"] or {}, None
        if self.connector and (ADDRESS in params or TRANSFER in params):
            ticket = {"remote_engine_id": f"{self.start} {engine}", "signatures": [], "do_remote_prefill": True}
            told = ticket if self.role == "context" else {"flows": [FLOW]}
        return web.json_response({"usage": USAGE, "kv_transfer_params": told})

    async def _scripted(self, http, entry):
        if isinstance(entry, tuple):
            return web.Response(status=entry[0], body=entry[1], content_type="application/json")
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(http)
        for piece in entry:
            await asyncio.sleep(0.005)
            http.transport.abort() if piece is None else await stream.write(piece)
        return stream


def event(value, name=None):
    return (
        f"event: {name}\n" if name else ""
    ).encode() + f"data: {json.dumps(value, separators=(',', ':'))}\n\n".encode()


def front(stage, *servers, ready=None, **limits):
    names = {role: [each.address for each in servers if each.role == role] for role in ("context", "generation")}
    fleet, limits = Fleet(names, tuple, "", partial(Vllm, key="sesame"), probe), Limits(**limits)
    return stage.serve(VllmApi("m", fleet, limits), fleet, limits, (), len(servers) if ready is None else ready)
