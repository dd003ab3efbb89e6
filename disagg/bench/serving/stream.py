"""Reads one streamed completion: which of its chunks held tokens, and how many tokens there were."""

import json
from typing import Any

from disagg.bench.serving.figures import Answer

_LONGEST_LINE = 1 << 24


class BadAnswer(Exception):
    """Its text says what the server did, and the remedy. It may quote the server."""


class Stream:
    def __init__(self, due: float, asked_tokens: int) -> None:
        self._due, self._asked_tokens = due, asked_tokens
        self._unfinished_line = b""
        self._filled: list[float] = []
        """When each chunk with text or token ids came."""
        self._blank: list[float] = []
        self._usage_tokens: int | None = None

    @property
    def progress(self) -> int:
        """It grows while tokens may be coming, and not with a server's endless signs of life."""
        return len(self._filled) + min(len(self._blank), self._asked_tokens)

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        if len(self._unfinished_line) > _LONGEST_LINE:
            raise BadAnswer("sent a line that never ends; give the URL of an OpenAI server")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                try:
                    self._read(json.loads(payload), now)
                except (ValueError, TypeError, AttributeError, RecursionError):
                    raise BadAnswer(
                        "sent a chunk that is not a completion's; give the URL of an OpenAI server"
                    ) from None

    def finish(self) -> Answer:
        times, asked = self._token_times(), self._asked_tokens
        if not times:
            raise BadAnswer("ended an answer with no token; see its log")
        if self._usage_tokens is None and len(times) < asked:
            raise BadAnswer(
                f"ended an answer of {asked} tokens after {len(times)} chunks, and gave no usage; "
                "see its log, and check that it honours ignore_eos and stream_options.include_usage"
            )
        tokens = asked if self._usage_tokens is None else self._usage_tokens
        if tokens < asked:
            raise BadAnswer(
                f"gave {tokens} of the {asked} tokens asked for; "
                "check that it honours ignore_eos, or lower --tokens or --max-tokens to fit its context"
            )
        return Answer(self._due, times, tokens)

    def _read(self, chunk: dict[str, Any], now: float) -> None:
        if chunk.get("error") or chunk.get("object") == "error":
            raise BadAnswer(f"failed a request ({error_message(chunk)}); see its log")
        if (tokens := (chunk.get("usage") or {}).get("completion_tokens")) is not None:
            self._usage_tokens = int(tokens)
        for choice in chunk.get("choices") or ():
            filled = choice.get("text") or choice.get("token_ids")
            (self._filled if filled else self._blank).append(now)

    def _token_times(self) -> list[float]:
        """A server with no tokenizer has only blank chunks. Any beyond its tokens close and open the answer."""
        if self._filled:
            return self._filled
        if len(self._blank) > self._asked_tokens:
            return self._blank[-self._asked_tokens - 1 : -1]
        return self._blank


def error_message(body: Any) -> str:
    """Servers nest it in several ways."""
    while isinstance(body, dict):
        body = body.get("error") or body.get("message") or body.get("detail")
    return str(body or "it gave no reason")
