"""Sends a load to an OpenAI server, and turns each way in which that fails into one line."""

import asyncio
import errno
import json
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aiohttp

from disagg.bench.serving.figures import Answer
from disagg.bench.serving.load import ONE_AT_A_TIME, Load, fresh_prompt
from disagg.bench.serving.stream import BadAnswer, Stream, error_message
from disagg.errors import DisaggError

_KEEP_ALIVE_SECONDS = 2
"""Less than servers keep an idle connection, so that none is reused just as it closes."""
_LISTING_SECONDS = 15
_LONGEST_MESSAGE = 500
_WRONG_SERVER = "give the URL of an OpenAI server"


class Overloaded(DisaggError):
    """The server has turned a request away, and may take it at a lower rate."""


class Client:
    def __init__(self, url: str, vocab_size: int, api_key: str | None = None, timeout: float | None = None) -> None:
        """A request fails after `timeout` seconds without a token."""
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise DisaggError("the API key has characters that a header cannot hold; give it as plain ASCII")
        self.url = _base_url(url)
        self._vocab_size = vocab_size
        self._api_key = api_key
        self._timeout = timeout

    async def served_model(self) -> str:
        """The first that the server lists."""
        timeout = min(self._timeout or _LISTING_SECONDS, _LISTING_SECONDS)
        async with self._session() as session, self._call(session, "/v1/models", None, timeout) as (response, _):
            try:
                return str(json.loads(await response.read())["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise BadAnswer(f"lists no model; {_WRONG_SERVER}, or give --model") from None

    async def run(self, model: str, load: Load) -> list[Answer]:
        """The first request that fails ends the others."""
        bodies = [self.encode(model, tokens, load.answer_tokens) for tokens in load.lengths()]
        async with self._session() as session:
            if load.rate == ONE_AT_A_TIME:
                return [await self._ask(session, body, load.answer_tokens, time.monotonic()) for body in bodies]
            arrivals, start = load.arrivals(), time.monotonic()
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [
                        group.create_task(self._ask(session, body, load.answer_tokens, start + arrival))
                        for body, arrival in zip(bodies, arrivals, strict=True)
                    ]
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    def encode(self, model: str, prompt_tokens: int, answer_tokens: int) -> bytes:
        body = {"model": model, "prompt": fresh_prompt(prompt_tokens, self._vocab_size), "max_tokens": answer_tokens}
        body |= {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        return json.dumps(body, separators=(",", ":")).encode()

    async def _ask(self, session: aiohttp.ClientSession, body: bytes, tokens: int, due: float) -> Answer:
        await asyncio.sleep(due - time.monotonic())
        stream = Stream(due, tokens)
        async with self._call(session, "/v1/completions", body, self._timeout) as (response, deadline):
            if response.content_type != "text/event-stream":
                raise BadAnswer(f"sent {response.content_type} and not a stream of events; {_WRONG_SERVER}")
            async for data in response.content.iter_any():
                progress, now = stream.progress, time.monotonic()
                stream.feed(data, now)
                if self._timeout and stream.progress > progress:
                    deadline.reschedule(asyncio.get_running_loop().time() + self._timeout)
            return stream.finish()

    def _session(self) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        return aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout())

    @asynccontextmanager
    async def _call(
        self, session: aiohttp.ClientSession, path: str, body: bytes | None, timeout: float | None
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, asyncio.Timeout]]:
        url, method = self.url + path, "POST" if body else "GET"
        try:
            async with (
                asyncio.timeout(timeout) as deadline,
                session.request(method, url, data=body, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    kind = Overloaded if response.status == 429 else DisaggError
                    raise kind(self._line(url, await self._refusal(response)))
                yield response, deadline
        except BadAnswer as error:
            raise DisaggError(self._line(url, str(error))) from None
        except (aiohttp.ClientError, OSError) as error:
            if deadline.expired():
                remedy = "see its log, or raise --timeout" if body else "check the URL, and that the server is up"
                raise DisaggError(self._line(url, f"made no progress for {timeout:g} s; {remedy}")) from None
            raise DisaggError(self._line(url, _breakdown(error))) from None

    async def _refusal(self, response: aiohttp.ClientResponse) -> str:
        status = response.status
        if status in (401, 403):
            # The server's own words are left out, as some quote a part of the key.
            cause = "refused the API key" if self._api_key else "needs an API key"
            return f"{cause} ({status}); give the server's key by --api-key-file or DISAGG_API_KEY"
        try:
            reason = error_message(json.loads(await response.read()))
        except ValueError:
            reason = response.reason or "it gave no reason"
        if status == 404:
            remedy = "check the URL's path, and --model"
        elif status == 429:
            remedy = "lower --rate or --requests, or raise the server's limit"
        elif status >= 500:
            remedy = "see its log"
        elif status in (400, 413, 422):
            remedy = "check that --tokens, --max-tokens and --vocab-size fit its model"
        else:
            remedy = _WRONG_SERVER
        return f"answered {status} ({self._without_key(reason)[:_LONGEST_MESSAGE]}); {remedy}"

    def _line(self, url: str, text: str) -> str:
        return f"{url} {self._without_key(text)[: 2 * _LONGEST_MESSAGE]}"

    def _without_key(self, text: str) -> str:
        return text.replace(self._api_key, "***") if self._api_key else text


def _breakdown(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return "failed the TLS handshake; use http:// if it has no TLS, or name its authority in SSL_CERT_FILE"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "names a host that is not known; check the URL"
    if isinstance(error, aiohttp.ClientConnectorError):
        if error.errno == errno.EMFILE:
            return "cannot be reached, as this process has too many open files; raise `ulimit -n`, or lower --requests"
        reason = os.strerror(error.errno) if error.errno else "no connection"
        return f"cannot be reached ({reason}); check the host and port, and that the server is up"
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.InvalidURL):
        return f"does not speak HTTP; {_WRONG_SERVER}"
    return "closed the connection before it had answered; see its log, and check the URL's scheme and port"


def _base_url(url: str) -> str:
    """It may end in /v1 or /v1/completions. No error repeats it, since it may hold a password."""
    try:
        parts = urlsplit(url.strip())
        valid = (
            parts.scheme in ("http", "https") and parts.hostname and parts.hostname.encode("idna") and parts.port != 0
        )
    except ValueError:
        valid = False
    if not valid:
        raise DisaggError("--url is not an HTTP address; give one like http://127.0.0.1:8000")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise DisaggError("--url has a user, a query or a fragment; leave that out, and give a key by --api-key-file")
    path = parts.path.rstrip("/").removesuffix("/v1/completions").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"
