"""What each kind of layer keeps."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from transceiver import Component, Group

BUNDLE = 32
"""Where a layer is sharded by channel, this many count as one head, so that copies have long runs."""


class Dtypes(NamedTuple):
    kv: str = "bfloat16"
    conv: str = "bfloat16"
    state: str = "float32"


def attention(
    layers: Sequence[int],
    dtypes: Dtypes,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int = 0,
    scales: bool = False,
) -> Group:
    """With `scales`, as fp8 needs, each head has a factor for its K and one for its V at every token."""
    components = [Component(name, dtypes.kv, kv_heads, (head_dim,)) for name in ("k", "v")]
    components += [Component(name, "float32", kv_heads, (1,)) for name in ("k_scale", "v_scale") if scales]
    name = "windowed attention" if window else "attention"
    return Group(name, tuple(layers), heads, per_token=True, components=tuple(components), window=window)


def latent(layers: Sequence[int], dtypes: Dtypes, *, heads: int, width: int) -> Group:
    """MLA. Every head reads the one latent, so every rank holds it."""
    return Group("MLA", tuple(layers), heads, per_token=True, components=(Component("latent", dtypes.kv, 1, (width,)),))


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


def kda(layers: Sequence[int], dtypes: Dtypes, *, heads: int, head_dim: int, kernel: int) -> Group:
    sizes = {"heads": heads, "value_dim": head_dim, "key_heads": heads, "key_dim": head_dim, "kernel": kernel}
    return replace(gated_delta(layers, dtypes, **sizes), name="KDA")


def short_conv(layers: Sequence[int], dtypes: Dtypes, *, width: int, kernel: int) -> Group:
    bundle = gcd(width, BUNDLE)
    window = Component("conv", dtypes.conv, width // bundle, (kernel - 1, bundle))
    return Group("short conv", tuple(layers), window.units, per_token=False, components=(window,))


def mamba1(layers: Sequence[int], dtypes: Dtypes, *, width: int, d_state: int, kernel: int) -> Group:
    conv = short_conv(layers, dtypes, width=width, kernel=kernel)
    state = Component("state", dtypes.state, conv.heads, (width // conv.heads, d_state))
    return replace(conv, name="Mamba1", components=(*conv.components, state))


def for_drafts(group: Group) -> Group:
    """Layers for multi-token prediction, which are numbered on from the model's last."""
    return replace(group, name=f"draft {group.name}", optional=True)
