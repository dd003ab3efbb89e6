"""The bytes of one HTTP request and its answer. A client that is slow to send or to read holds nothing for long."""

import asyncio
import json
from contextlib import suppress

from aiohttp import web

from disagg.service.errors import Failure
from disagg.service.router import replies
from disagg.sizes import show_size

CLIENT_SECONDS = 60
_STREAM = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def refusal(failure: Failure, headers: dict[str, str] | None = None) -> web.Response:
    status, body = replies.error(failure)
    extra = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status, {})
    return web.json_response(body, status=status, headers=extra | (headers or {}))


class Exchange:
    def __init__(self, http: web.Request, id: str) -> None:
        self._http, self._headers = http, {"X-Request-Id": id}
        self._stream: web.StreamResponse | None = None

    async def read(self) -> bytes:
        limit = self._http.client_max_size
        too_large = Failure("too_large", f"the body is over the limit of {show_size(limit)}")
        if (self._http.content_length or 0) > limit:
            raise too_large
        try:
            return await asyncio.wait_for(self._http.read(), CLIENT_SECONDS)
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except web.RequestPayloadError:
            raise Failure("invalid_request", "the body does not match its encoding") from None
        except TimeoutError:
            raise Failure("too_slow", f"the body did not arrive in {CLIENT_SECONDS} s") from None

    async def send(self, event: replies.Json | str) -> None:
        """The headers wait for the first event, so that an earlier failure still gets its status."""
        data = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"))
        try:
            async with asyncio.timeout(CLIENT_SECONDS):
                if self._stream is None:
                    self._stream = web.StreamResponse(headers=_STREAM | self._headers)
                    await self._stream.prepare(self._http)
                await self._stream.write(f"data: {data}\n\n".encode())
        except (TimeoutError, ConnectionError):
            if self._http.transport:
                self._http.transport.abort()
            raise Failure("client_left", "the client has gone, or does not read") from None

    async def end(self, outcome: replies.Json | Failure | None) -> web.StreamResponse:
        """With the whole answer, with a failure, or with nothing more after a stream's chunks."""
        if self._stream is None:
            if isinstance(outcome, Failure):
                return refusal(outcome, self._headers)
            return web.json_response(outcome, headers=self._headers)
        with suppress(Failure):
            if isinstance(outcome, Failure):
                await self.send(replies.error(outcome)[1])
            await self.send("[DONE]")
        return self._stream
