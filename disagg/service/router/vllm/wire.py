"""The wire to a vLLM server: its own HTTP API."""

import json
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp

from disagg.engine.roles import Role
from disagg.service.errors import Failure
from disagg.service.router.peer import Peer
from disagg.service.router.wire import LIVENESS_SECONDS, SILENT, Unreachable
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.vllm_params import ADDRESS
from transceiver import Address, Secret

_ENGINE_HEADER, _MAX_ENGINES, _GREETING_SECONDS = "X-data-parallel-rank", 1024, 120
_GREETINGS = {"context": {"do_remote_decode": True, ADDRESS: True}, "generation": None}


class Vllm:
    def __init__(self, role: Role, address: Address, key: str | None) -> None:
        self.model, self.adapters = "", list[str]()
        self.tickets: list[dict[str, Any]] = []
        """One for each of its data-parallel engines. A context server's are standing tickets."""
        self._role, self._url = role, f"http://{address.endpoint}"
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._session: aiohttp.ClientSession | None = None
        self._instance = ""
        self._running = Counter[int]()

    async def status(self, secrets: Sequence[Secret]) -> pb.StatusReply:
        if not self._session:
            # vLLM closes a connection that is idle for 5 s, and a request sent just then would be lost.
            connector, timeout = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), aiohttp.ClientTimeout()
            self._session = aiohttp.ClientSession(
                self._url, connector=connector, headers=self._headers, timeout=timeout
            )
            self._instance = ""
        session, options = self._session, _options(LIVENESS_SECONDS, raise_for_status=True)
        try:
            async with session.get("/health", **options), session.get("/v1/models", **options) as response:
                models = (await response.json())["data"]
            self.model, self.adapters = models[0]["id"], [each["id"] for each in models if each.get("parent")]
            if not self._instance:
                self.tickets, self._instance = await self._greet(session), uuid.uuid4().hex
            longest = models[0]["max_model_len"]
            return pb.StatusReply(role=self._role.upper(), instance=self._instance, max_tokens=longest)
        except TimeoutError as error:
            raise Unreachable(SILENT) from error
        except aiohttp.ClientResponseError as error:
            remedy = "; give the router its --api-key in --worker-key-file" if error.status == 401 else ""
            raise Unreachable(f"it answers with the status {error.status}{remedy}") from error
        except (aiohttp.ClientError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise Unreachable("no vLLM server answers there") from error

    @contextmanager
    def engine(self) -> Iterator[int]:
        """The one that has the fewest of this router's calls."""
        engine = min(range(len(self.tickets)), key=self._running.__getitem__)
        self._running[engine] += 1
        try:
            yield engine
        finally:
            self._running[engine] -= 1

    def check_ticket(self, engine: int, given: Mapping[str, Any]) -> None:
        """If the engine has restarted unnoticed, the next status asks for its address again."""
        if given.get("remote_engine_id") not in [
            each["remote_engine_id"] for each in self.tickets[engine : engine + 1]
        ]:
            self._instance = ""

    @asynccontextmanager
    async def post(
        self, path: str, body: bytes, headers: Mapping[str, str], engine: int | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """With no `engine`, vLLM chooses one. Leaving early aborts the request."""
        if engine is not None:
            headers = {**headers, _ENGINE_HEADER: str(engine)}
        try:
            if not self._session:
                raise aiohttp.ClientConnectionError
            async with self._session.post(path, data=body, headers=headers, allow_redirects=False) as response:
                yield response
        except aiohttp.ClientError as error:
            raise Failure.connection_broke() from error

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def _greet(self, session: aiohttp.ClientSession) -> list[dict[str, Any]]:
        """vLLM does not say how many engines it has, but it refuses the number of one that it lacks."""
        body = {"model": self.model, "prompt": [0], "max_tokens": 1, "kv_transfer_params": _GREETINGS[self._role]}
        tickets: list[dict[str, Any]] = []
        for engine in range(_MAX_ENGINES):
            options = _options(_GREETING_SECONDS, headers={_ENGINE_HEADER: str(engine)})
            async with session.post("/v1/completions", data=json.dumps(body), **options) as response:
                if engine and response.status == 400:
                    break
                response.raise_for_status()
                tickets.append((await response.json()).get("kv_transfer_params") or {})
            if self._role == "context" and "signatures" not in tickets[-1]:
                raise Unreachable("it offers no cache; give it this release's connector in --kv-transfer-config")
        return tickets


def wire_of(peer: Peer) -> Vllm:
    assert isinstance(peer.wire, Vllm)
    return peer.wire


def _options(seconds: float, **more: Any) -> dict[str, Any]:
    return {"timeout": aiohttp.ClientTimeout(seconds), "allow_redirects": False, **more}
