"""An OpenAI server on a thread, whose answers a test writes."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

from aiohttp import web


def chunk(text="a", **more):
    return {"choices": [{"index": 0, "text": text, **more}]}


def usage(tokens):
    return {"choices": [], "usage": {"completion_tokens": tokens}}


class FakeOpenAi:
    """`script` gives an answer's steps: a chunk, raw bytes, or seconds to wait. `reply` replaces every response."""

    def __init__(self):
        self.bodies, self.keys = [], []
        self.script = lambda tokens: [*[chunk()] * tokens, usage(tokens)]
        self.reply = None
        self.most_running, self._running = 1 << 30, 0

    async def _models(self, request):
        self.keys.append(request.headers.get("Authorization"))
        return self.reply() if self.reply else web.json_response({"data": [{"id": "served"}, {"id": "adapter"}]})

    async def _complete(self, request):
        self.keys.append(request.headers.get("Authorization"))
        self.bodies.append(body := await request.json())
        if self.reply:
            return self.reply()
        if self._running >= self.most_running:
            return web.json_response({"error": {"message": "it is full"}}, status=429)
        self._running += 1
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(request)
            for step in self.script(body["max_tokens"]):
                if isinstance(step, float):
                    await asyncio.sleep(step)
                else:
                    await response.write(step if isinstance(step, bytes) else f"data: {json.dumps(step)}\n\n".encode())
            await response.write(b"data: [DONE]\n\n")
        except ConnectionResetError:
            pass  # The client leaves its other requests once one has failed.
        finally:
            self._running -= 1
        return response

    @contextmanager
    def serving(self):
        app = web.Application()
        app.add_routes([web.get("/v1/models", self._models), web.post("/v1/completions", self._complete)])
        runner, loop = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1), asyncio.new_event_loop()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            loop.run_until_complete(runner.setup())
            loop.run_until_complete(web.SockSite(runner, listener).start())
            (thread := threading.Thread(target=loop.run_forever)).start()
            try:
                yield self
            finally:
                loop.call_soon_threadsafe(loop.stop)
                thread.join()
                loop.run_until_complete(runner.cleanup())
                loop.close()
