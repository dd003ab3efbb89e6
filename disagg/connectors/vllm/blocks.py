"""Which of a request's blocks hold its cache, in each of vLLM's cache groups."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.kv_cache_interface import MambaSpec, SlidingWindowSpec


def is_state(spec: Any) -> bool:
    return isinstance(spec, MambaSpec)


def window_of(spec: Any) -> int:
    """How many earlier tokens the next one attends to, or 0 if this group keeps them all."""
    return max(spec.sliding_window - 1, 1) if isinstance(spec, SlidingWindowSpec) else 0


def first_token(spec: Any, tokens: int) -> int:
    return max(tokens - window, 0) if (window := window_of(spec)) else 0


def holding(spec: Any, blocks: Sequence[Any], tokens: int) -> Sequence[Any]:
    """Of a state's blocks, those before it are null or earlier states, and those after it are scratch for drafts."""
    if is_state(spec):
        return [blocks[max(len(blocks) - 1 - spec.num_speculative_blocks, 0)]]
    return blocks[: -(-tokens // spec.block_size)]
