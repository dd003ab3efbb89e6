"""The public API, as an engine's author uses it."""

import asyncio
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import transceiver
from disagg.geometry import kinds
from tests.caches import hybrid
from tests.transceiver.rig import Rig, eventually
from tests.transceiver.test_failures import all_fail
from transceiver import (
    CacheSpec,
    Cancelled,
    Component,
    Group,
    Incompatible,
    Layout,
    Receiver,
    Sender,
    Settings,
    SetupError,
    Shard,
    TransferError,
    register,
    zeros,
)
from transceiver.copy import convert
from transceiver.layouts.cache import DTYPES

ROOT = Path(__file__).parents[2]
SPEC = CacheSpec(1, [Group("g", [0], 2, True, [Component("x", "float32", 2, [4])])])


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def memory_of(tensor):
    return register(Shard(SPEC, Layout(), 0), {"g": {"x": [tensor]}})


def test_the_page_names_the_whole_api_and_its_example_loads_no_model_or_serving_code():
    page = (ROOT / "docs/library.md").read_text()
    assert all(getattr(transceiver, name) and re.search(f"[`(]{name}[`(]", page) for name in transceiver.__all__)
    code = re.search("```python\n(.*?)```", page, re.DOTALL)[1]
    loaded = python("-c", code + "import sys; print(*sys.modules)").split()
    assert not {"disagg", "transformers", "grpc", "aiohttp", "safetensors"} & set(loaded)


def test_a_transformers_hybrid_goes_on_in_another_process():
    assert "after the transfer" in python(ROOT / "examples/transformers_hybrid.py")


def test_two_asyncio_engines_move_a_prompt_chunk_by_chunk():
    assert "All 16,777,216 bytes are right" in python(ROOT / "examples/overlap_asyncio.py")


@pytest.mark.gpu
def test_two_token_major_pools_join_into_a_head_major_one(device):
    assert "{0: 'direct', 1: 'direct'}" in python(ROOT / "examples/join_pools.py", device.type, 256)


@pytest.mark.parametrize("route", ["ucx", "direct"])
def test_only_memory_that_can_be_mapped_goes_directly_and_transfers_can_be_awaited(route):
    source = (zeros([3, 2, 4, 5], torch.float32) if route == "direct" else torch.zeros(3, 2, 4, 5)).uniform_()
    source, destination = source.permute(0, 3, 1, 2), torch.zeros(9, 1, 2, 4)

    async def both(sender, receiver):
        offers = [sender.offer(key, 5, [torch.tensor([2])]) for key in "ab"]
        incoming, unwanted = (receiver.expect(sender.address, key, 5) for key in "ab")
        incoming.receive([range(4, 9)])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(incoming), 0.05)
        offers[0].seal(b"note")
        unwanted.cancel()
        outcomes = await asyncio.gather(incoming, offers[0], incoming, unwanted, return_exceptions=True)
        assert outcomes[:3] == [None] * 3 and isinstance(outcomes[3], Cancelled)
        return incoming

    with Sender(memory_of(source)) as sender, Receiver(memory_of(destination)) as receiver:
        incoming = asyncio.run(both(sender, receiver))
    assert torch.equal(destination[4:, 0], source[2]) and incoming.receipt.flows[0].route == route


@pytest.mark.parametrize(("head", "token"), [(1 << 29, 4), (1 << 26, 9 << 23)])
def test_heads_and_tokens_that_lie_gigabytes_apart(head, token):
    source = torch.empty_strided((1, 8, 2, 4), (1, token, head, 1)).uniform_()
    destination = torch.zeros(1, 8, 2, 4)
    with Sender(memory_of(source)) as sender, Receiver(memory_of(destination)) as receiver:
        sender.offer("a", 8, [[0]]).seal()
        (incoming := receiver.expect(sender.address, "a", 8)).receive([[0]])
        incoming.wait()
    assert torch.equal(source, destination)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"g": {"x": [torch.zeros(3, 2, 5, 4)]}}, r"shape \[3, 2, 5, 4\]; view it as \[block, token, 2, 4\]"),
        ({"g": {"x": [torch.zeros(3, 5, 2, 4).half()]}}, "is torch.float16, and the cache's description says float32"),
        ({"g": {"x": [torch.zeros(1, 5, 2, 4).expand(3, -1, -1, -1)]}}, "is expanded"),
        ({"g": {"x": torch.zeros(3, 5, 2, 4)}}, "has 3 tensors; give one for each of its 1 layers"),
        ({"g": {"y": []}}, "'y' is none of this cache's g components"),
        ({"h": {}}, "'h' is none of this cache's groups"),
    ],
)
def test_tensors_that_do_not_match_the_description_are_refused(tensors, words):
    with pytest.raises(SetupError, match=words):
        register(Shard(SPEC, Layout(), 0), tensors)


@pytest.mark.parametrize("old", DTYPES)
@pytest.mark.parametrize("new", DTYPES)
def test_a_conversion_is_automatic_only_if_every_value_survives_it(old, new):
    values = torch.rand(9999) * 300 if old == "float32" else convert.table(old, "float32", torch.device("cpu"))
    values = values.view(torch.float32)[values.view(torch.float32).isfinite()]
    assert DTYPES[old].within(DTYPES[new]) == torch.equal(values.to(getattr(torch, new)).float(), values)


def test_a_widening_happens_by_itself_and_a_rounding_only_by_name(route):
    wide, narrow = (hybrid(dtypes=kinds.Dtypes(dtype)) for dtype in ("float32", "bfloat16"))
    for spec, other, lossy in ((narrow, wide, ()), (wide, narrow, ("float32->bfloat16",))):
        with Rig(route, spec, other=other, lossy=lossy) as rig:
            rig.check_alone(rig.start())
    with Rig(route, wide, other=narrow, lossy=("float32->float16",)) as rig:
        all_fail(rig.start().incoming, Incompatible, r"lossy=\('float32->bfloat16',\)")
    with pytest.raises(SetupError, match="lossy is of type str"):
        Settings(lossy="float32->bfloat16")


def test_fp8_kv_is_never_taken_without_its_scales(route):
    scaled = kinds.attention([0, 1], kinds.Dtypes("float8_e4m3fn"), heads=4, kv_heads=2, head_dim=8, scales=True)
    with Rig(route, CacheSpec(2, [scaled]), other=hybrid("AA")) as rig:
        all_fail(rig.start().incoming, Incompatible, "attention.components differs")


@pytest.mark.parametrize("side", [0, 1])
def test_ranks_that_name_different_replicas_commit_nothing(route, side):
    with Rig(route, source="tp=2,attention_dp=2", destination="tp=2,attention_dp=2") as rig:
        request = rig.request()
        for rank, (holder, sender) in enumerate(zip(rig.sources, rig.senders, strict=True)):
            sender.offer("a", 40, holder.reserve(40), 0 if side else 1 - rank).seal()
        for rank, (holder, incoming) in enumerate(zip(rig.destinations, rig.expect(request).incoming, strict=True)):
            incoming.receive(holder.reserve(40), replica=side * (1 - rank))
        all_fail(request.incoming, TransferError, "disagree on the replica")


def test_layers_for_drafts_wait_for_the_seal(route):
    spec = hybrid("A")
    spec = replace(spec, groups=[*spec.groups, kinds.for_drafts(replace(spec.groups[0], layers=[1]))])
    with Rig(route, spec, "tp=1", "tp=1") as rig:
        request = rig.start(seal=False)
        request.offers[0].advance(layers=1)
        eventually(lambda: rig.destinations[0].written_bytes() == 40 * spec.groups[0].nbytes)
        request.offers[0].seal(b"note of a")
        rig.check_alone(request)


def test_numpy_numbers_serve_and_other_wrong_types_are_refused_at_once():
    with Rig("ucx", source="tp=1", destination="tp=1") as rig:
        request = rig.request()
        request.tokens, request.replicas = np.int32(40), (np.int64(0), torch.tensor(0))
        rig.check(rig.receive(rig.expect(rig.offer(request)), np.int64(16)), 16)
        offer = rig.offer(rig.request("b"), seal=False).offers[0]
        mistakes = [lambda: offer.seal("text"), lambda: offer.advance(1.0), lambda: Settings(identity={"revision": 3})]
        for mistake in (*mistakes, lambda: rig.receivers[0].expect(rig.address, 7, 40)):
            with pytest.raises(SetupError):
                mistake()
    assert Component("x", "float32", np.int64(2), torch.Size([4])) == SPEC.groups[0].components[0]
