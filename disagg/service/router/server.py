"""The router's endpoints, and its life."""

import asyncio
import hmac
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from disagg.service import log
from disagg.service.errors import Failure
from disagg.service.process import frozen_heap, serving
from disagg.service.router import replies
from disagg.service.router.api import Api, Dispatcher, Limits, unknown_model
from disagg.service.router.dispatch import Dispatch, Job
from disagg.service.router.exchange import Exchange, Outcome, refusal
from disagg.service.router.fleet import Fleet
from disagg.service.router.metrics import Metrics
from disagg.service.router.peer import own_fault
from disagg.service.router.requests import MAX_CHOICES
from disagg.service.router.status import status
from transceiver import Address

_OPEN_PATHS = ("/health", "/ready")
_POLL_SECONDS, _LAST_WORDS_SECONDS = 0.05, 1
_START_SECONDS = 15
"""When everything starts together, `/ready` gives a context worker this long to follow the first generation worker."""


class Router:
    def __init__(self, api: Api, fleet: Fleet, limits: Limits, api_keys: Sequence[str]) -> None:
        self.metrics = Metrics(fleet)
        self._api, self._fleet, self._limits = api, fleet, limits
        self._keys = [key.encode(errors="surrogateescape") for key in api_keys]
        self._started, self._running = int(time.time()), 0
        self._deadlines: set[asyncio.Timeout] = set()
        self._drained_at: float | None = None
        self._turn = asyncio.Lock()
        self.metrics.running.set_function(lambda: self._running)

    async def serve(self, listener: socket.socket, stop: asyncio.Event) -> None:
        """Returns once `stop` is set and the requests have finished."""
        self.url = f"http://{Address(*listener.getsockname()[:2]).endpoint}"
        async with asyncio.TaskGroup() as tasks, serving(self._application(), listener):
            tending = tasks.create_task(self._fleet.run())
            log.event("router listening", url=self.url, model=self._api.name)
            with frozen_heap():
                await stop.wait()
            self._drained_at = asyncio.get_running_loop().time() + self._limits.drain_timeout
            log.event("router draining", requests=len(self._deadlines))
            for deadline in self._deadlines:
                deadline.reschedule(self._drained_at)
            while self._deadlines:
                await asyncio.sleep(_POLL_SECONDS)
            tending.cancel()

    @property
    def ready(self) -> bool:
        ready = self._fleet.ready()
        since = min((peer.usable_since for peer in ready if peer.role == "generation"), default=None)
        if since is None or self._drained_at:
            return False
        contexts = [peer for peer in self._fleet.peers.values() if peer.role == "context"]
        arrived = any(peer in ready or (peer.problem and peer.usable_since) for peer in contexts)
        return arrived or not self._fleet.names.get("context") or time.monotonic() > since + _START_SECONDS

    def _application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=self._limits.max_body_bytes)
        for path in self._api.paths:
            app.router.add_post(path, partial(self._complete, path))
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/status", self._status)
        app.router.add_get("/metrics", self._metrics)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        right = [hmac.compare_digest(given.strip().encode(errors="surrogateescape"), key) for key in self._keys]
        if self._keys and request.path not in _OPEN_PATHS and not (scheme.lower() == "bearer" and any(right)):
            self.metrics.requests.labels("invalid_api_key").inc()
            return refusal(Failure("invalid_api_key", "the API key is missing or wrong; send it as a bearer token"))
        try:
            return await handler(request)
        except web.HTTPNotFound:
            return refusal(Failure("not_found", f"there is no such path; see {' and '.join(self._api.paths)}"))
        except web.HTTPMethodNotAllowed as error:
            allowed = ", ".join(sorted(error.allowed_methods))
            return refusal(Failure("method_not_allowed", f"this path takes {allowed}"), {"Allow": allowed})

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _ready(self, _: web.Request) -> web.Response:
        return web.json_response({"ready": (ready := self.ready)}, status=200 if ready else 503)

    async def _status(self, _: web.Request) -> web.Response:
        await self._fleet.refresh()
        return web.json_response(status(self._fleet, self.metrics))

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self.metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, http: web.Request) -> web.Response:
        facts = {"object": "model", "created": self._started, "owned_by": "disagg"}
        models = {name: {"id": name, **facts} for name in self._api.models()}
        if "name" not in http.match_info:
            return web.json_response({"object": "list", "data": list(models.values())})
        model = models.get(http.match_info["name"])
        return web.json_response(model) if model else refusal(unknown_model(self._api.name))

    async def _complete(self, path: str, http: web.Request) -> web.StreamResponse:
        """However a request ends, it is counted once and has one line in the log."""
        id, arrived, cause = replies.new_id("chat" in path), time.monotonic(), "client_left"
        exchange, dispatches = Exchange(http, id), list[Dispatch]()

        def dispatch(job: Job) -> Dispatch:
            dispatches.append(Dispatch(self._fleet, self.metrics, job, arrived))
            return dispatches[-1]

        outcome: Outcome | Failure
        try:
            try:
                async with self._until_drained():
                    outcome = await self._answer(path, exchange, dispatch)
            except Failure as failure:
                outcome = failure
            except Exception:
                outcome = own_fault()
            # A client may hang up as soon as it has the last byte, and that is no failure.
            cause = outcome.cause if isinstance(outcome, Failure) else "ok"
            async with self._until_drained():
                await exchange.end(outcome)
        except Failure as failure:
            cause = failure.cause
        finally:
            self.metrics.requests.labels(cause).inc()
            first, *others = [each.summary() for each in dispatches] or [{}]
            first |= {"other_choices": others} if others else {}
            log.event("request", id=id, outcome=cause, seconds=round(time.monotonic() - arrived, 6), **first)
        return exchange.response

    @asynccontextmanager
    async def _until_drained(self) -> AsyncIterator[None]:
        """A drain waits for what runs in here. What begins after its deadline still has time for last words."""
        soonest = asyncio.get_running_loop().time() + _LAST_WORDS_SECONDS
        deadline = asyncio.timeout_at(self._drained_at and max(self._drained_at, soonest))
        self._deadlines.add(deadline)
        try:
            async with deadline:
                yield
        except TimeoutError:
            message = f"the router stopped, {self._limits.drain_timeout:g} s after it was told to"
            raise Failure("draining", message) from None
        finally:
            self._deadlines.remove(deadline)

    async def _answer(self, path: str, exchange: Exchange, dispatch: Dispatcher) -> Outcome:
        if self._drained_at:
            raise Failure("draining", "the router is stopping; try again")
        body = await exchange.read()
        await self._take_turn()
        choices, answer = self._api.read(path, body)
        self._admit(choices)
        self._running += choices
        try:
            return await answer(exchange, dispatch)
        finally:
            self._running -= choices

    async def _take_turn(self) -> None:
        """One request starts in a turn of the loop, so that a burst holds up neither its own first nor any token."""
        await self._turn.acquire()
        asyncio.get_running_loop().call_soon(self._turn.release)

    def _admit(self, choices: int) -> None:
        most = self._limits.max_requests
        if choices > min(most, MAX_CHOICES):
            raise Failure("invalid_request", f"n times the prompts is over the limit of {min(most, MAX_CHOICES)}", "n")
        if self._running + choices > most:
            raise Failure("overloaded", f"the router has its {most} requests; try again later")
