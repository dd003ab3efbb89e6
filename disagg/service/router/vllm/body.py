"""A client's request on its way to vLLM. The router reads the few fields that it must, and passes on all the others."""

import json
from typing import Any

from disagg.service.errors import Failure

Json = dict[str, Any]

LENGTHS = {
    "/v1/completions": "max_tokens",
    "/v1/chat/completions": "max_completion_tokens",
    "/v1/responses": "max_output_tokens",
}
"""Each path, and its field for the length of the answer."""
_LENGTH_FIELDS = ("min_tokens", *LENGTHS.values())
_ANSWER_FIELDS = ("model", "n", "stream", "stream_options", "store", "background", *_LENGTH_FIELDS)
"""None of these changes the prompt, and the two servers may be given different ones."""
_ADDRESSES = ("kv_transfer_params", "ec_transfer_params")
_PROMPT_FIELDS = ("cache_salt", "tools", "instructions", "messages", "input", "prompt")
_BLOCK_CHARACTERS, _HASHED_BLOCKS = 128, 4096


class Body:
    def __init__(self, path: str, data: bytes) -> None:
        try:
            fields = json.loads(data)
            if not isinstance(fields, dict):
                raise ValueError("it must be an object")
            # The prompt is nearly all of a body. It is written once for both servers, and it steers the choice of them.
            common = {name: fields[name] for name in _PROMPT_FIELDS if name in fields} | fields
            self._common = _members({k: v for k, v in common.items() if k not in (*_ANSWER_FIELDS, *_ADDRESSES)})
        except (ValueError, RecursionError) as error:
            raise Failure("invalid_request", f"the body is not valid JSON: {error}") from error
        for name in filter(fields.get, _ADDRESSES):
            raise Failure("unsupported_parameter", f"{name!r} is the router's to set; leave it out", name)
        self.path, self.fields = path, fields

    @property
    def prompts(self) -> list[Any]:
        """A completion may ask for several."""
        prompt = self.fields.get("prompt")
        return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]

    @property
    def choices(self) -> int:
        return len(self.prompts) * max(self._number("n"), 1)

    def check_length(self, most: int) -> None:
        for name in (name for name in _LENGTH_FIELDS if self._number(name) > most):
            raise Failure("invalid_request", f"{name} is over the limit of {most}", name)

    def hashes(self) -> list[int]:
        """As `prefix_hashes`, but of text, since only the servers know the tokens."""
        text, hashes = self._common[: _BLOCK_CHARACTERS * _HASHED_BLOCKS], [hash(str(self.fields.get("model")))]
        for start in range(0, len(text) - _BLOCK_CHARACTERS + 1, _BLOCK_CHARACTERS):
            hashes.append(hash((hashes[-1], text[start : start + _BLOCK_CHARACTERS])))
        return hashes[1:]

    def for_context(self, model: str, params: Json) -> bytes:
        """It asks for one token, and for nothing to be kept."""
        own = {"model": model, LENGTHS[self.path]: 1, "kv_transfer_params": params}
        return self._with(own | {"store": False} if self.path == "/v1/responses" else own)

    def for_generation(self, model: str, params: Json) -> bytes:
        given = {name: self.fields[name] for name in _ANSWER_FIELDS if name in self.fields}
        return self._with(given | {"model": model, "kv_transfer_params": params})

    def _with(self, own: Json) -> bytes:
        return f"{{{','.join(filter(None, (self._common, _members(own))))}}}".encode()

    def _number(self, name: str) -> int:
        """vLLM takes a number in quotes too, and it is vLLM that refuses what is no number."""
        try:
            return int(float(self.fields.get(name) or 0))
        except (TypeError, ValueError, OverflowError):
            return 0


def _members(fields: Json) -> str:
    return json.dumps(fields, separators=(",", ":"))[1:-1]
