"""The Triton kernel that copies whole pages."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048


def copy_pages(source: Tensor, destination: Tensor, pairs: Tensor) -> None:
    """Each row of `pairs` is a source page and its destination."""
    words = source.shape[1]
    _copy[(len(pairs), triton.cdiv(words, _TILE))](source, destination, pairs, words, _TILE)


@triton.jit
def _copy(source: tl.tensor, destination: tl.tensor, pairs: tl.tensor, words: tl.tensor, TILE: tl.constexpr) -> None:
    pair = pairs + 2 * tl.program_id(0)
    word = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(source + tl.load(pair).to(tl.int64) * words + word, mask=word < words)
    tl.store(destination + tl.load(pair + 1).to(tl.int64) * words + word, values, mask=word < words)
