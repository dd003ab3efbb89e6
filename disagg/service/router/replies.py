"""OpenAI's forms for an answer, a chunk of one, and an error."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from disagg.service.errors import Failure
from disagg.service.router.requests import ChatRequest, Request
from disagg.service.router.text import Language
from disagg.service.rpc import worker_pb2 as pb

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""
_STATUS = {
    **dict.fromkeys(("invalid_request", "unsupported_parameter", "too_long"), 400),
    "invalid_api_key": 401,
    **dict.fromkeys(("not_found", "model_not_found"), 404),
    "method_not_allowed": 405,
    "too_slow": 408,
    "too_large": 413,
    "overloaded": 429,
    **dict.fromkeys(("not_a_number", "internal_error"), 500),
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_encode = msgspec.json.Encoder().encode
_encode_escaped = json.JSONEncoder(separators=(",", ":")).encode


def error(failure: Failure) -> tuple[int, Json]:
    status = _STATUS.get(failure.cause, 503)
    code = "context_length_exceeded" if failure.cause == "too_long" else failure.cause
    kind = _TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": str(failure), "type": kind, "param": failure.parameter, "code": code}}


def event(data: Json) -> bytes:
    """A server-sent event. It is ASCII, since some clients split lines at Unicode's other line ends too."""
    try:
        encoded = _encode(data)
    except UnicodeEncodeError:  # An error may quote half of a surrogate pair.
        encoded = b""
    if not encoded or not encoded.isascii():
        encoded = _encode_escaped(data).encode()
    return b"data: %b\n\n" % encoded


def new_id(chat: bool) -> str:
    return f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"


class Piece(NamedTuple):
    """One token of one choice, and the text that it releases."""

    choice: int
    token: pb.Token
    offset: int
    text: str
    finish_reason: str | None


class Reply:
    def __init__(self, id: str, request: Request, language: Language) -> None:
        self._request, self._language, self._chat = request, language, isinstance(request, ChatRequest)
        self._head = {"id": id, "created": int(time.time()), "model": request.model}
        self._chunk = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}
        self._chunk |= {"choices": [], "usage": None} if request.stream_options.include_usage else {"choices": []}
        self._with_ids = request.return_token_ids or language.tokenizer is None
        self._with_logprobs = request.top is not None
        self._begun: set[int] = set()

    def whole(self, choices: Sequence[Sequence[Piece]], usage: Json) -> Json:
        kind = "chat.completion" if self._chat else "text_completion"
        texts = ["".join(piece.text for piece in pieces) for pieces in choices]
        written = [self._choice(pieces, text, "message") for pieces, text in zip(choices, texts, strict=True)]
        return self._head | {"object": kind, "choices": written, **usage}

    def events(self, pieces: Sequence[Piece]) -> bytes:
        """One for each piece."""
        events = []
        for piece in pieces:
            self._chunk["choices"] = [self._choice([piece], piece.text, "delta")]
            events.append(event(self._chunk))
        return b"".join(events)

    def last_chunk(self, usage: Json) -> Json:
        return self._chunk | {"choices": [], **usage}

    def _choice(self, pieces: Sequence[Piece], text: str, field: str) -> Json:
        last = pieces[-1]
        choice: Json = {"index": last.choice}
        if not self._chat:
            choice["text"] = text
        elif last.choice in self._begun:
            choice[field] = {"content": text}
        else:
            choice[field] = {"role": "assistant", "content": text}
            self._begun.add(last.choice)
        if self._with_ids:
            choice["token_ids"] = [piece.token.id for piece in pieces]
        choice["logprobs"] = self._logprobs(pieces) if self._with_logprobs else None
        choice["finish_reason"] = last.finish_reason
        return choice

    def _logprobs(self, pieces: Sequence[Piece]) -> Json:
        tokens = [piece.token for piece in pieces]
        chosen = [self._entry(token.id, token.logprob) for token in tokens]
        tops = [list(map(self._entry, token.top_ids, token.top_logprobs)) for token in tokens]
        if self._chat:
            return {"content": [entry | {"top_logprobs": top} for entry, top in zip(chosen, tops, strict=True)]}
        return {
            "tokens": [entry["token"] for entry in chosen],
            "token_logprobs": [entry["logprob"] for entry in chosen],
            # This form always lists the chosen token too.
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in (*top, entry)}
                for entry, top in zip(chosen, tops, strict=True)
            ],
            "text_offset": [piece.offset for piece in pieces],
        }

    def _entry(self, id: int, logprob: float) -> Json:
        data = self._language.token_bytes(id)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(data)}
