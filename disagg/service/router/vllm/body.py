"""A client's request on its way to vLLM. The router reads only what it must, and each value keeps its bytes."""

import codecs
import re
from typing import Any

import msgspec

from disagg.service.errors import Failure
from disagg.service.router.prefixes import prefix_hashes
from disagg.service.router.replies import Json

LENGTHS = {
    "/v1/completions": "max_tokens",
    "/v1/chat/completions": "max_completion_tokens",
    "/v1/responses": "max_output_tokens",
}
"""Each path, and its field for the length of the answer."""
_LENGTH_FIELDS = ("min_tokens", *LENGTHS.values())
_ANSWER_FIELDS = ("n", "stream", "stream_options", "store", *_LENGTH_FIELDS)
"""None of these changes the prompt, so the context server is not given them."""
_ADDRESSES = ("kv_transfer_params", "ec_transfer_params")
_PROMPT_FIELDS = ("model", "cache_salt", "tools", "instructions", "messages", "input", "prompt")
_SEVERAL_PROMPTS = re.compile(rb'\[\s*["\[]')
_BLOCK_BYTES, _HASHED_BLOCKS = 256, 2048
_NULL = msgspec.Raw(b"null")


class Body:
    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.fields: dict[str, msgspec.Raw] = _decode(data.removeprefix(codecs.BOM_UTF8), dict[str, msgspec.Raw])
        for name in filter(self.value, _ADDRESSES):
            raise Failure("unsupported_parameter", f"{name!r} is the router's to set; leave it out", name)
        if self.value("background"):
            raise Failure(
                "unsupported_parameter", "the router cannot fetch a 'background' answer; leave it out", "background"
            )
        prompt = self.fields.get("prompt", _NULL)
        several = _SEVERAL_PROMPTS.match(memoryview(prompt))
        self.prompts: list[msgspec.Raw] = _decode(prompt, list[msgspec.Raw]) if several else [prompt]
        self.choices = len(self.prompts) * max(self._number("n"), 1)

    def value(self, name: str) -> Any:
        return _decode(self.fields.get(name, _NULL), Any)

    def check_length(self, most: int) -> None:
        for name in (name for name in _LENGTH_FIELDS if self._number(name) > most):
            raise Failure("invalid_request", f"{name} is over the limit of {most}", name)
        # vLLM tells the connector nothing of a beam search, so only the request itself can bound one.
        if self.value("use_beam_search") and not any(map(self._number, LENGTHS.values())):
            raise Failure("invalid_request", f"a beam search needs {LENGTHS[self.path]}", "use_beam_search")

    def hashes(self) -> list[int]:
        """Of the prompt's text, since only the servers know the tokens."""
        text = b"".join(self.fields.get(name, b"") for name in _PROMPT_FIELDS)[: _BLOCK_BYTES * _HASHED_BLOCKS]
        return prefix_hashes(text, block=_BLOCK_BYTES)

    def for_context(self, model: str, params: Json) -> bytes:
        """It asks for one token, and for nothing to be kept."""
        given: Json = {name: value for name, value in self.fields.items() if name not in _ANSWER_FIELDS}
        given |= {"store": False} if self.path == "/v1/responses" else {}
        return msgspec.json.encode(given | {"model": model, LENGTHS[self.path]: 1, "kv_transfer_params": params})

    def for_generation(self, model: str, params: Json) -> bytes:
        return msgspec.json.encode(self.fields | {"model": model, "kv_transfer_params": params})

    def _number(self, name: str) -> int:
        """vLLM takes a number in quotes too, and it is vLLM that refuses what is no number."""
        try:
            return int(float(self.value(name) or 0))
        except (TypeError, ValueError, OverflowError):
            return 0


def _decode(data: bytes | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise Failure("invalid_request", f"the body is not a valid JSON object: {error}") from error
