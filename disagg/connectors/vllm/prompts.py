"""What part of a request's prompt travels, and what its cache depends on beside the model."""

import hashlib
import json
from array import array
from typing import Any

from disagg.connectors.vllm.adapters import Adapters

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
    def __init__(self, lora_config: Any) -> None:
        self._adapters = lora_config and Adapters(lora_config)

    def of(self, request: Any, tokens: int) -> bytes:
        """Of those tokens, the images among them, the request's `cache_salt` and its LoRA adapter."""
        media = [(each.identifier, each.mm_position.offset) for each in request.mm_features]
        facts = [
            tokens,
            request.cache_salt,
            media,
            request.lora_request and self._adapters.digest(request.lora_request),
        ]
        ids = array("q", request.prompt_token_ids[:tokens])
        return hashlib.sha256(json.dumps(facts).encode() + ids.tobytes()).digest()
