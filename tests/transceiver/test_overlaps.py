"""Views and tables that share memory are refused, and those that do not are taken."""

import itertools
import math
import random

import pytest
import torch

from disagg.geometry.builtin import GEOMETRIES
from disagg.geometry.config import load_config
from disagg.geometry.families import describe
from disagg.geometry.kinds import Dtypes
from disagg.pool.pages import Paging
from tests.transceiver.rig import Rig
from tests.transceiver.small import BLOCK, blocks, connected, hybrid_memory, kv_memory
from transceiver import (
    CacheSpec,
    Component,
    Group,
    Layout,
    Receiver,
    Sender,
    Settings,
    SetupError,
    Shard,
    register,
)
from transceiver.memory import overlap
from transceiver.memory.memory import Memory


def test_a_table_that_names_a_block_twice_is_refused_and_the_transfer_can_go_on(route):
    with connected(route) as ends:
        incoming = ends.expect(seal=True)
        for have in (0, BLOCK):
            with pytest.raises(SetupError, match="block 3 of the kv table shares memory with another entry"):
                incoming.receive([[3, 3]], have)
        with pytest.raises(SetupError, match="block 5 of the kv table shares memory"):
            ends.sender.offer("twice", 2 * BLOCK, [[5, 5]])
        assert not ends.destination.any()
        incoming.receive([[3, 6]])
        incoming.wait()
        assert torch.equal(ends.destination[[3, 6]], ends.source[:2])


def test_two_live_transfers_may_share_a_prefix_but_no_block_that_either_writes(route):
    with connected(route) as ends, Receiver(ends.receiver.memory) as other:
        first, second = ends.expect(), ends.expect()
        first.receive([[0, 1]], have=BLOCK)
        for rival in (second, other.expect(ends.sender.address, "never offered", 2 * BLOCK)):
            with pytest.raises(SetupError, match="block 1 of the kv table is in use by another transfer"):
                rival.receive([[2, 1]])
        with pytest.raises(SetupError, match="block 0 of the kv table is in use by another transfer"):
            second.receive([[0, 2]])
        second.receive([[0, 2]], have=BLOCK)
        first.close()
        (third := ends.expect(seal=True)).receive([[0, 1]], have=BLOCK)
        ends.offers[1].seal()
        second.wait(), third.wait()
        assert not ends.destination[0].any() and torch.equal(ends.destination[[1, 2]], ends.source[[1, 1]])


def test_entries_that_are_never_used_may_repeat():
    with connected(window=BLOCK) as ends:
        both = [ends.expect(3 * BLOCK), ends.expect(3 * BLOCK)]
        for incoming, block in zip(both, (0, 1), strict=True):
            incoming.receive([[0, 0, block, 0, 0]])
        for offer, incoming in zip(ends.offers, both, strict=True):
            offer.seal(), incoming.wait()
        assert torch.equal(ends.destination[:2], ends.source[[2, 2]])


def test_a_window_may_lie_in_a_ring_of_blocks(route):
    with connected(route, window=2 * BLOCK) as ends:
        (incoming := ends.expect(2 * BLOCK + 1, seal=True)).receive([[5, 6, 5]])
        incoming.wait()
        assert torch.equal(ends.destination[5], torch.cat([ends.source[2, :1], ends.source[0, 1:]]))
    # With one token more in the window, the oldest and the newest would have the same place.
    with connected(route, window=2 * BLOCK + 1) as ends, pytest.raises(SetupError, match="shares memory"):
        ends.expect(2 * BLOCK + 1).receive([[5, 6, 5]])


@pytest.mark.parametrize(
    "let_go", [lambda offer: offer.seal(), lambda offer: offer.advance(1)], ids=["seal", "advance"]
)
def test_a_rank_that_sends_and_receives_never_writes_what_it_has_let_go(let_go):
    with connected() as ends, Sender(ends.receiver.memory) as relay:
        onward, incoming = relay.offer("onward", BLOCK, [[4]]), ends.expect(BLOCK)
        incoming.receive([[4]])
        with pytest.raises(SetupError, match="in use by another transfer"):
            let_go(onward)
        ends.offers[0].seal(), incoming.wait(), let_go(onward)
        let_go(relay.offer("again", BLOCK, [[4]]))
        with pytest.raises(SetupError, match="in use by another transfer"):
            ends.expect(BLOCK).receive([[4]])


@pytest.mark.parametrize(
    ("views", "words"),
    [
        (lambda t: [t, t], "kv.x in layer 0 and of kv.x in layer 1 share memory"),
        (lambda t: [t[:7], t[1:]], "share memory"),
        (lambda t: [t[:, :2], t[:, 1:3]], "share memory"),
        (lambda t: [t, torch.from_numpy(t.numpy())], "share memory"),
        (lambda t: [t[:2], torch.from_numpy(t.numpy()[1:3])], "share memory"),
        (lambda t: [t.as_strided(t.shape, (12, 4, 4, 1))], "overlaps itself"),
        (lambda t: [t.as_strided(t.shape, (16, 3, 4, 1))], "overlaps itself"),
    ],
)
def test_views_that_share_memory_are_refused(views, words):
    with pytest.raises(SetupError, match=words):
        kv_memory(*views(blocks()))


@pytest.mark.parametrize("seed", range(5))
def test_random_views_are_refused_exactly_when_two_elements_meet(seed):
    rng, numbers, refusals = random.Random(seed), torch.arange(999.0), []
    for _ in range(200):
        shape = (rng.randint(1, 3), rng.randint(1, 2), 1, 4)
        strides = [rng.choice([1, 2, 3, 4, 5, 8, 16, 40]) for _ in shape]
        views = [numbers.as_strided(shape, strides, rng.choice([0, 1, 2, 4, 8, 150])) for _ in range(2)]
        try:
            refusals.append(not kv_memory(*views))
        except SetupError:
            refusals.append(True)
        assert refusals[-1] == (len(torch.stack(views).unique()) < 2 * views[0].numel())
    assert 20 < sum(refusals) < 180


@pytest.mark.parametrize(
    "views",
    [
        lambda t: (t.view(-1, BLOCK, 1, 4), t.view(-1, 1, 16)),
        lambda t: (t.view(-1, BLOCK, 1, 4), t.view(-1, 1, 48)),
        lambda t: (t.view(-1, BLOCK, 1, 4), t[8:-16].view(-1, 1, 24)),
        lambda t: (t.view(2, -1, 2, 4).transpose(0, 1)[:, :, :1], t.view(-1, 1, 32)[:, :, 4:20]),
        lambda t: (t.view(-1, 2, BLOCK, 1, 4)[:, 0], t.view(-1, 2, 1, 16)[:, 1]),
    ],
    ids=["same pages", "larger states", "shifted states", "token-major", "interleaved"],
)
def test_kv_and_state_may_share_a_buffer_but_no_bytes(views):
    kv, state = views(torch.arange(192.0))
    with Sender(hybrid_memory(kv, state), Settings("direct")) as sender:
        for block, slot in itertools.product(range(len(kv)), range(len(state))):
            if torch.isin(kv[block], state[slot]).any():
                with pytest.raises(SetupError, match="shares memory"):
                    sender.offer(f"{block} {slot}", 1, {"kv": [block], "state": [slot]})
            else:
                sender.offer(f"{block} {slot}", 1, {"kv": [block], "state": [slot]}).close()


@pytest.mark.parametrize("name", GEOMETRIES)
def test_a_real_models_pool_is_proven_apart_at_any_block_size(name):
    spec = describe(load_config(name), Dtypes())
    for layout, block_size in itertools.product(("tp=1", "tp=2,pp=2"), (1, 16, 1072, 4096)):
        paging = Paging(Shard(spec, Layout.parse(layout), 0), block_size)
        # Memory that is never touched takes no room.
        arena = torch.empty(3 * paging.page_bytes, dtype=torch.uint8)
        assert Memory(paging.shard, [arena], paging.regions(3)).arenas


@pytest.mark.parametrize("seed", range(3))
def test_large_views_of_one_tensor_are_proven_apart_in_any_order_of_axes(seed):
    rng, sizes = random.Random(seed), {"layer": 3, "part": 2, "block": 37, "token": 1072, "head": 3, "dim": 96}
    spec = CacheSpec(3, [Group("kv", range(3), 3, True, [Component(name, "bfloat16", 3, [96]) for name in "kv"])])
    for _ in range(20):
        order = rng.sample(list(sizes), len(sizes))
        padded = torch.empty([sizes[axis] + rng.randint(0, 1) for axis in order], dtype=torch.bfloat16)
        whole = padded.permute([order.index(axis) for axis in sizes])[tuple(map(slice, sizes.values()))]
        register(Shard(spec, Layout(), 0), {"kv": {"k": whole[:, 0], "v": whole[:, 1]}})
        with pytest.raises(SetupError, match="share memory"):
            register(Shard(spec, Layout(), 0), {"kv": {"k": whole[:, 0, :-1], "v": whole[:, 0, 1:]}})


@pytest.mark.parametrize("seed", range(3))
def test_one_layer_that_strays_among_many_is_refused_exactly_when_it_meets_another(seed):
    rng, numbers, refusals = random.Random(seed), torch.arange(9999.0), []
    for _ in range(100):
        sizes = {"layer": 6, "block": 3, "token": 2, "dim": 4}
        order = rng.sample(list(sizes), len(sizes))
        padded = [sizes[axis] + rng.randint(0, 2) for axis in order]
        whole = numbers[rng.randint(20, 99) :][: math.prod(padded)].view(padded)
        views = list(whole.permute([order.index(axis) for axis in sizes])[:6, :3, :2, None, :4])
        stray = views.pop(rng.randrange(6))
        views.append(numbers.as_strided(stray.shape, stray.stride(), stray.storage_offset() + rng.randint(-9, 9)))
        try:
            refusals.append(not kv_memory(*views))
        except SetupError:
            refusals.append(True)
        assert refusals[-1] == (len(torch.stack(views).unique()) < 6 * stray.numel())
    assert 10 < sum(refusals) < 95


@pytest.mark.parametrize("layer_axis", range(5))
def test_layers_that_lie_apart_are_not_compared_in_pairs(layer_axis, monkeypatch):
    compared = []
    neighbours = overlap._neighbours
    monkeypatch.setattr(overlap, "_neighbours", lambda cluster: compared.extend(neighbours(cluster)) or ())
    shape = [3, BLOCK, 1, 4]
    shape.insert(layer_axis, 300)
    kv_memory(*torch.zeros(shape).unbind(layer_axis))
    assert not compared


def test_a_state_may_not_take_the_page_of_another_transfers_kv_in_our_own_pool(route):
    with Rig(route, source="tp=1", destination="tp=1") as rig:
        first, second = rig.start("first", seal=False), rig.expect(rig.offer(rig.request("second")))
        kv, state = rig.destinations[0].reserve(40)
        state[-1] = first.tables[0][0][0]
        with pytest.raises(SetupError, match="in use by another transfer"):
            second.incoming[0].receive([kv, state])
