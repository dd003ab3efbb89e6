"""What the Triton kernels share: the index's columns, a state's addresses, and the activations."""

from functools import cache
from typing import TypeAlias

import torch
import triton
import triton.language as tl

from disagg.pool import index

T: TypeAlias = tl.tensor
"""A value within a kernel."""

FIRST = tl.constexpr(index.FIRST)
COUNT = tl.constexpr(index.COUNT)
START = tl.constexpr(index.START)
FIRST_SAVE = tl.constexpr(index.FIRST_SAVE)
STOP_SAVE = tl.constexpr(index.STOP_SAVE)
FIRST_CHUNK = tl.constexpr(index.FIRST_CHUNK)
TABLES = tl.constexpr(index.TABLES)
TILE = tl.constexpr(index.TILE)


def lanes(count: int, least: int = 1) -> int:
    """A block's side is a power of two, and in a matrix product at least 16."""
    return max(1 << (count - 1).bit_length(), least)


@cache
def shared_bytes(device: torch.device) -> int:
    """The most that one program may have. Triton's interpreter stands for an H100."""
    if device.type != "cuda":
        return 227 << 10
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


@triton.jit
def in_state(memory: T, table: T, elements: T, mask: T, PAGE: tl.constexpr) -> T:
    """The addresses of those elements of the state whose pages are listed at `table`."""
    return memory + tl.load(table + elements // PAGE, mask=mask, other=0).to(tl.int64) * PAGE + elements % PAGE


@triton.jit
def activate(x: T, NAME: tl.constexpr) -> T:
    if NAME == "silu":
        y = x * tl.sigmoid(x)
    elif NAME == "sigmoid":
        y = tl.sigmoid(x)
    elif NAME == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_pytorch_tanh":
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert((NAME == "relu") | (NAME == "relu2"))
        y = tl.where(x < 0, 0.0, x)
        if NAME == "relu2":
            y = y * y
    return y
