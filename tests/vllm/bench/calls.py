"""A client that times a first token, from one server or from a pair in each way of calling it.

Where it calls two servers itself, it is a proxy that costs nothing.
"""

import asyncio
import json
import time
import uuid

from disagg.service.vllm_params import ADDRESS, TRANSFER
from tests.vllm.servers import PREFILL


class Client:
    def __init__(self, session, generation, context, router):
        self.session, self.generation, self.context, self.router = session, generation, context, router
        self.standing = None

    async def first_token(self, way, prompt, tokens=2, **more):
        """When the call began, when its first token came, and that token's choice."""
        id, prompt = uuid.uuid4().hex, json.dumps(prompt)
        if way == "at once" and not self.standing:
            self.standing = await self.standing_ticket()
        began, prefill, params = time.monotonic(), None, None
        if way == "in turn":
            params = await self.prefill(id, prompt, PREFILL)
        elif way == "at once":
            params = self.standing | {TRANSFER: id}
            prefill = asyncio.create_task(self.prefill(id, prompt, PREFILL | {TRANSFER: id}))
            await asyncio.sleep(0)
        server = {"router": self.router, "alone": self.context}.get(way, self.generation)
        more |= {"kv_transfer_params": params} if params else {}
        (arrived, choice), *_ = [each async for each in self.stream(server, id, prompt, tokens, **more)]
        if prefill:
            await prefill
        return began, arrived, choice

    async def standing_ticket(self):
        """NIXL's push connector has only the address to go by too, and pairs two calls by their request id."""
        ticket = await self.prefill(uuid.uuid4().hex, "[5, 6, 7]", PREFILL | {ADDRESS: True})
        return ticket | {"remote_block_ids": [], "remote_prefill_cached_tokens": None}

    async def prefill(self, id, prompt, params):
        async with self.post(self.context, id, prompt, {"max_tokens": 1, "kv_transfer_params": params}) as response:
            assert response.status == 200, await response.text()
            return (await response.json())["kv_transfer_params"]

    async def stream(self, server, id, prompt, tokens, **more):
        async with self.post(server, id, prompt, {"max_tokens": tokens, "stream": True} | more) as response:
            assert response.status == 200, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    arrived, event = time.monotonic(), json.loads(line.removeprefix(b"data: "))
                    assert "choices" in event, event
                    yield arrived, event["choices"][0]

    def post(self, server, id, prompt, more):
        fields = {"model": "m", "temperature": 0, "ignore_eos": True, "return_tokens_as_token_ids": True}
        fields |= {"cache_salt": id} | more
        body, headers = f'{json.dumps(fields)[:-1]}, "prompt": {prompt}}}', {"X-Request-Id": id}
        return self.session.post(f"{server.url}/v1/completions", data=body, headers=headers)
