"""vLLM's answers, as far as the router must read them: their start, their end, their length and any failure."""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress

import aiohttp

from disagg.service.errors import Failure
from disagg.service.router.attempt import Chunk
from disagg.service.router.exchange import Refused, Verbatim
from disagg.service.router.replies import Json

_END_OF_EVENT = b"\n\n"
_LAST_EVENTS = (b"data: [DONE]", b"event: response.completed", b"event: response.incomplete", b"event: response.failed")
_PREAMBLE = ("response.created", "response.in_progress")
# Quotes and line ends in an answer's own text are escaped, so it cannot look like these.
_TOKEN_SIGNS = (b'"choices":[{', b".delta\n")
_ERROR_SIGN = b'"error"'


def parsed(data: bytes) -> Json:
    with suppress(ValueError):
        if isinstance(answer := json.loads(data), dict):
            return answer
    return {}


def usage(answer: Json) -> tuple[int, int, int]:
    """The prompt's tokens, those of them that were cached, and the answer's."""
    counts = answer.get("usage") or {}
    details = counts.get("prompt_tokens_details") or counts.get("input_tokens_details") or {}
    prompt = counts.get("prompt_tokens") or counts.get("input_tokens") or 0
    return (
        prompt,
        details.get("cached_tokens") or 0,
        counts.get("completion_tokens") or counts.get("output_tokens") or 0,
    )


async def failure(response: aiohttp.ClientResponse, cause: str) -> Failure:
    """Of an answer whose status is not 200. `cause` is for a fault of the server's."""
    data, status = await response.read(), response.status
    if status in (429, 503):
        return _said("overloaded", parsed(data))
    if 400 <= status < 500 and status != 401:
        return Refused(Verbatim(data, status, response.content_type))
    return _said(cause, parsed(data))


async def chunks(response: aiohttp.ClientResponse, cause: str) -> AsyncGenerator[Chunk, None]:
    """A stream's whole events, as they come. The first wait for a token, so that a failed load can still be retried."""
    pending, begun = bytearray(), False
    async for data in response.content.iter_any():
        pending += data
        if (end := pending.rfind(_END_OF_EVENT, max(len(pending) - len(data) - 1, 0))) < 0:
            continue
        events = bytes(pending[: end + len(_END_OF_EVENT)])
        if not (begun := begun or _has_begun(events, cause)):
            continue
        del pending[: len(events)]
        if last := events[:end].rpartition(_END_OF_EVENT)[2].startswith(_LAST_EVENTS):
            events += pending + await response.content.read()
        errors = filter(None, map(_error, _events(events))) if _ERROR_SIGN in events else ()
        failure = next(("invalid_request" if error.get("code") == 400 else "worker_error" for error in errors), "")
        yield Chunk(events, sum(map(events.count, _TOKEN_SIGNS)), last, failure=failure)
        if last:
            return
    if not begun:
        raise Failure(cause, "the worker's answer broke off")
    yield Chunk(bytes(pending), 0, True)


def _events(data: bytes) -> Iterator[Json]:
    return (parsed(line.removeprefix(b"data:")) for line in data.splitlines() if line.startswith(b"data:"))


def _error(event: Json) -> Json | None:
    error = event if event.get("type") == "error" else event.get("error") or (event.get("response") or {}).get("error")
    return error if isinstance(error, dict) else None


def _has_begun(events: bytes, cause: str) -> bool:
    for event in _events(events):
        if (error := _error(event)) and error.get("code") != 400:
            raise _said(cause, {"error": error})
        if not _is_preamble(event):
            return True
    return False


def _is_preamble(event: Json) -> bool:
    """vLLM sends these before it knows how the request will end."""
    choice = (event.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    only_role = delta.get("role") and not delta.get("content") and not choice.get("finish_reason")
    return bool(only_role) or event.get("type") in _PREAMBLE


def _said(cause: str, answer: Json) -> Failure:
    error = answer.get("error")
    return Failure(cause, f"vLLM says: {str(error.get('message') if isinstance(error, dict) else error)[:500]}")
