"""A description takes names and PyTorch's dtypes, needs no PyTorch, and answers for any layer at once."""

import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.caches import random_layout, random_spec
from transceiver import CacheSpec, Component, Group, Layout, SetupError, Shard
from transceiver.layouts.cache import ITEM_BYTES

PARTS = [Component(name, "float32", 2, [4]) for name in "kv"]
SPEC = CacheSpec(4, [Group("attention", [0, 2], 4, True, PARTS), Group("state", [1, 3], 4, False, PARTS[:1])])
SHARD = Shard(SPEC, Layout(tp=2, pp=2), 3)


@pytest.mark.parametrize("seed", range(10))
def test_a_name_gives_what_its_group_or_component_does(seed):
    rng = random.Random(seed)
    spec = random_spec(rng)
    for shard in random_layout(rng, spec).shards(spec):
        for group in spec.groups:
            assert spec.group(group.name) is group
            for ask in (shard.layers_of, shard.heads, shard.deal, shard.layer_bytes):
                assert ask(group.name) == ask(group)
            for component in group.components:
                assert group.component(component.name) is component
                units = shard.units(group, component)
                assert units == shard.units(group.name, component.name) == shard.units(group.name, component)


@pytest.mark.parametrize("name", ["typo", 0, None, ["attention"]])
def test_an_unknown_name_is_refused_with_the_known_ones(name):
    for ask in (SPEC.group, SHARD.layers_of, SHARD.heads, SHARD.deal, SHARD.layer_bytes):
        with pytest.raises(SetupError, match="is none of this cache's groups, which are attention, state"):
            ask(name)
    with pytest.raises(SetupError, match="is none of this cache's attention components, which are k, v"):
        SHARD.units("attention", name)


def test_a_group_from_outside_the_spec_is_taken_as_it_is():
    other = replace(SPEC.group("attention"), layers=(3, 0, 2, 9), heads=8)
    assert SHARD.layers_of(other) == [3, 2, 9]
    assert SHARD.heads(other) == range(4, 8)
    assert SHARD.units(other, "v") == range(1, 2)


def test_a_layer_is_placed_by_its_kind():
    even = Group("even", [0, 2, 4, 6], 2, True, PARTS, kind="kv")
    odd = replace(even, name="odd", layers=(1, 3, 5, 7))
    draft = replace(even, name="draft", layers=(8,), kind="", optional=True)
    shard = Shard(CacheSpec(8, [even, odd, draft]), Layout(pp=2), 1)
    assert [shard.place("kv", layer) for layer in range(4, 8)] == [(0, 0), (1, 0), (0, 1), (1, 1)]
    assert shard.place("draft", 8) == (2, 0)


@pytest.mark.parametrize("name", [name for name in ITEM_BYTES if hasattr(torch, name)])
def test_a_torch_dtype_is_stored_as_its_name(name):
    assert Component("x", getattr(torch, name), 1, [4]).dtype == name


@pytest.mark.parametrize("dtype", [torch.qint8, torch.strided, torch.zeros(1), "torch.float32", "fp16", float, None])
def test_an_unknown_dtype_is_refused_with_the_known_ones(dtype):
    with pytest.raises(SetupError, match=r"x has the unknown dtype .*; use one of float32, bfloat16"):
        Component("x", dtype, 1, [4])


def test_describing_and_planning_import_no_array_library():
    script = """
import sys
from transceiver import CacheSpec, Component, Group, Layout, Shard
from transceiver.layouts import compatibility, mark, plan

spec = CacheSpec(2, [Group("kv", range(2), 2, True, [Component("k", "bfloat16", 2, [4])])])
compatibility.check_dtypes(compatibility.travelling(spec, spec), spec, ())
assert Shard(spec, Layout(tp=2), 1).units("kv", "k") == range(1, 2)
assert plan.Volume(spec, plan.plan(spec, Layout(tp=2), Layout(pp=2))[0, 0])(10) == (80, 0)
print(*{"torch", "numpy", "numba"} & set(sys.modules), end="")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == ""
