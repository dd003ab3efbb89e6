"""What each kind of layer keeps."""

from collections.abc import Sequence
from typing import NamedTuple

from transceiver.cache import Component, Group


class Dtypes(NamedTuple):
    kv: str = "bfloat16"
    conv: str = "bfloat16"
    state: str = "float32"


def attention(
    layers: Sequence[int], dtypes: Dtypes, *, heads: int, kv_heads: int, head_dim: int, window: int = 0
) -> Group:
    components = tuple(Component(name, dtypes.kv, kv_heads, (head_dim,)) for name in ("k", "v"))
    name = "windowed attention" if window else "attention"
    return Group(name, tuple(layers), heads, per_token=True, components=components, window=window)


def mamba2(
    layers: Sequence[int], dtypes: Dtypes, *, heads: int, head_dim: int, groups: int, d_state: int, kernel: int
) -> Group:
    components = (
        Component("conv_x", dtypes.conv, heads, (kernel - 1, head_dim)),
        Component("conv_b", dtypes.conv, groups, (kernel - 1, d_state)),
        Component("conv_c", dtypes.conv, groups, (kernel - 1, d_state)),
        Component("state", dtypes.state, heads, (head_dim, d_state)),
    )
    return Group("Mamba", tuple(layers), heads, per_token=False, components=components)


def gated_delta(
    layers: Sequence[int], dtypes: Dtypes, *, heads: int, value_dim: int, key_heads: int, key_dim: int, kernel: int
) -> Group:
    components = (
        Component("conv_q", dtypes.conv, key_heads, (kernel - 1, key_dim)),
        Component("conv_k", dtypes.conv, key_heads, (kernel - 1, key_dim)),
        Component("conv_v", dtypes.conv, heads, (kernel - 1, value_dim)),
        Component("state", dtypes.state, heads, (key_dim, value_dim)),
    )
    return Group("GatedDeltaNet", tuple(layers), heads, per_token=False, components=components)
