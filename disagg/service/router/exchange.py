"""The bytes of one HTTP request and its answer. A client that is slow to send or to read holds nothing for long."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from aiohttp import web

from disagg.service.errors import Failure
from disagg.service.router import replies
from disagg.sizes import show_size

CLIENT_SECONDS, _POLL_SECONDS = 60, 0.01
_FITS_BYTES = 1 << 14
"""Well under the 64 KiB that a connection buffers before a write has to wait."""
_STREAM = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Verbatim(NamedTuple):
    """An answer as a server wrote it, or the end of such a stream."""

    data: bytes
    status: int = 200
    content_type: str = "application/json"


class Refused(Failure):
    """A server has refused or failed the request, and the client gets its own words."""

    def __init__(self, answer: Verbatim, cause: str = "invalid_request") -> None:
        super().__init__(cause, f"a server answers with the status {answer.status}")
        self.answer = answer


Outcome = replies.Json | Verbatim | None
"""A whole answer, or None after all the chunks of a stream."""


def refusal(failure: Failure, headers: dict[str, str] | None = None) -> web.Response:
    status, body = replies.error(failure)
    extra = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status, {})
    return web.json_response(body, status=status, headers=extra | (headers or {}))


class Exchange:
    def __init__(self, http: web.Request, id: str) -> None:
        self.id, self._http, self._headers = id, http, {"X-Request-Id": id}
        self._stream: web.StreamResponse | None = None

    def headers(self, names: Iterable[str]) -> dict[str, str]:
        """Those of them that the client has sent, if they are plain text."""
        given = {name: self._http.headers.get(name, "") for name in names}
        return {name: value for name, value in given.items() if value and value.isascii() and value.isprintable()}

    async def read(self) -> bytes:
        limit = self._http.client_max_size
        too_large = Failure("too_large", f"the body is over the limit of {show_size(limit)}")
        if (self._http.content_length or 0) > limit:
            raise too_large
        try:
            # Not wait_for, which in Python 3.11 loses the cancellation of a client that leaves just then.
            async with asyncio.timeout(CLIENT_SECONDS):
                return await self._http.read()
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except web.RequestPayloadError:
            raise Failure("invalid_request", "the body does not match its encoding") from None
        except ConnectionError:
            raise Failure("client_left", "the client has gone") from None
        except TimeoutError:
            raise Failure("too_slow", f"the body did not arrive in {CLIENT_SECONDS} s") from None

    async def send(self, event: replies.Json) -> None:
        await self.write(replies.event(event))

    async def write(self, events: bytes) -> None:
        """The headers wait for the first event, so that an earlier failure still gets its status."""
        try:
            if self._stream is None:
                self._stream = web.StreamResponse(headers=_STREAM | self._headers)
                await self._stream.prepare(self._http)
            # A timer costs as much as the write, and nearly every write has no need of one.
            if self._buffered_bytes() + len(events) < _FITS_BYTES:
                await self._stream.write(events)
            else:
                async with asyncio.timeout(CLIENT_SECONDS):
                    await self._stream.write(events)
        except (TimeoutError, ConnectionError):
            raise self._hang_up() from None

    async def end(self, outcome: Outcome | Failure) -> None:
        outcome = outcome.answer if isinstance(outcome, Refused) else outcome
        if isinstance(outcome, Verbatim) and outcome.content_type == "text/event-stream":
            await self.write(outcome.data)
        elif isinstance(outcome, Verbatim):
            headers = self._headers | {"Content-Type": outcome.content_type}
            self._stream = web.Response(body=outcome.data, status=outcome.status, headers=headers)
        elif self._stream is not None:
            if isinstance(outcome, Failure):
                await self.send(replies.error(outcome)[1])
            await self.write(b"data: [DONE]\n\n")
        elif isinstance(outcome, Failure):
            self._stream = refusal(outcome, self._headers)
        else:
            self._stream = web.json_response(outcome, headers=self._headers)
        try:
            async with asyncio.timeout(CLIENT_SECONDS):
                await self.response.prepare(self._http)
                await self.response.write_eof()
                # The process may exit next, and only what the kernel has taken outlives it.
                while self._buffered_bytes():
                    await asyncio.sleep(_POLL_SECONDS)
        except (TimeoutError, ConnectionError):
            raise self._hang_up() from None

    @property
    def response(self) -> web.StreamResponse:
        return web.Response(status=500) if self._stream is None else self._stream

    def _buffered_bytes(self) -> int:
        transport = self._http.transport
        return transport.get_write_buffer_size() if transport else 0

    def _hang_up(self) -> Failure:
        if self._http.transport:
            self._http.transport.abort()
        return Failure("client_left", "the client has gone, or does not read")
