"""OpenAI's forms for an answer, a chunk of one, and an error."""

import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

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


def error(failure: Failure) -> tuple[int, Json]:
    status = _STATUS.get(failure.cause, 503)
    code = "context_length_exceeded" if failure.cause == "too_long" else failure.cause
    kind = _TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": str(failure), "type": kind, "param": failure.parameter, "code": code}}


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
        self._begun: set[int] = set()

    def whole(self, choices: Sequence[Sequence[Piece]], usage: Json) -> Json:
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": [self._choice(each, "message") for each in choices], **usage}

    def chunk(self, pieces: Sequence[Piece], usage: Json | None = None) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        usage = usage or ({"usage": None} if self._request.stream_options.include_usage else {})
        return self._head | {"object": kind, "choices": [self._choice([piece], "delta") for piece in pieces], **usage}

    def _choice(self, pieces: Sequence[Piece], field: str) -> Json:
        index, text = pieces[0].choice, "".join(piece.text for piece in pieces)
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        choice = {"index": index, **({field: role | {"content": text}} if self._chat else {"text": text})}
        if self._request.return_token_ids or self._language.tokenizer is None:
            choice["token_ids"] = [piece.token.id for piece in pieces]
        logprobs = None if self._request.top is None else self._logprobs(pieces)
        return choice | {"logprobs": logprobs, "finish_reason": pieces[-1].finish_reason}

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
