"""What part of a request's prompt travels, and what its cache depends on beside the model."""

import hashlib
import json
import uuid
from array import array
from pathlib import Path
from typing import Any

import xxhash
from vllm.logger import init_logger
from vllm.lora.utils import get_adapter_absolute_path

_log = init_logger("vllm.disagg")
_FEWEST_TOKENS = 2
"""With a drafter, vLLM can take a hybrid's prompt of one token for a step of decoding, from a state that is stale."""


def params_of(request: Any) -> dict[str, Any]:
    return params if isinstance(params := request.kv_transfer_params, dict) else {}


def travelling_tokens(request: Any) -> int:
    """All but the last, whose logits the generation server needs. Both servers come to the same answer."""
    tokens = len(request.prompt_token_ids or ()) - 1
    ends_in_media = any(each.mm_position.offset + each.mm_position.length > tokens for each in request.mm_features)
    # vLLM loads nothing for a request that wants its prompt's log-probabilities.
    if ends_in_media or request.prompt_embeds is not None or request.skip_reading_prefix_cache:
        return 0
    return tokens if tokens >= _FEWEST_TOKENS else 0


class Digests:
    def __init__(self) -> None:
        self._adapters: dict[tuple[int, str], str] = {}

    def of(self, request: Any, tokens: int) -> bytes:
        """Of those tokens, the images among them, the request's `cache_salt` and its LoRA adapter."""
        media = [(each.identifier, each.mm_position.offset) for each in request.mm_features]
        facts = [tokens, request.cache_salt, media, request.lora_request and self._adapter(request.lora_request)]
        ids = array("q", request.prompt_token_ids[:tokens])
        return hashlib.sha256(json.dumps(facts).encode() + ids.tobytes()).digest()

    def _adapter(self, adapter: Any) -> str:
        """Two servers may give one name to different adapters, so this is of its files."""
        known = adapter.lora_int_id, adapter.lora_path
        if known not in self._adapters or adapter.load_inplace:
            self._adapters[known] = _digest_of_adapter(Path(get_adapter_absolute_path(adapter.lora_path)))
        return self._adapters[known]


def _digest_of_adapter(folder: Path) -> str:
    """One that cannot be read matches no other."""
    digests = []
    try:
        for path in (folder / "adapter_config.json", *sorted(folder.glob("adapter_model.*"))):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
    except OSError as error:
        _log.warning("No cache of the adapter in %r can be transferred: %s", str(folder), error.strerror)
        return uuid.uuid4().hex
    return " ".join(digests)
