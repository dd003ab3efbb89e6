"""What an engine needs that allocates as it goes, groups its layers as it likes and packs its own bytes."""

from contextlib import contextmanager

import pytest
import torch

from tests.transceiver.rig import Rig, eventually
from tests.transceiver.small import BLOCK, PART, blocks, connected, hybrid_memory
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
    register,
    zeros,
)
from transceiver.copy.jobs import WIDTH, Jobs
from transceiver.layouts.cache import DTYPES, ITEM_BYTES
from transceiver.layouts.plan import plan


@contextmanager
def joined(source, destination, route="auto"):
    with Sender(source, Settings(route, 4096)) as sender, Receiver(destination, Settings(route, 4096)) as receiver:
        sender.warm(), receiver.warm()
        yield sender, receiver


@pytest.mark.parametrize("late", [False, True])
def test_kv_leaves_as_its_blocks_are_given_and_the_state_comes_last(route, late):
    kv, state = (zeros(shape, torch.float32).uniform_(1, 2) for shape in (blocks().shape, (3, 1, 4)))
    new_kv, new_state = torch.zeros_like(kv), torch.zeros_like(state)
    with joined(hybrid_memory(kv, state), hybrid_memory(new_kv, new_state), route) as (sender, receiver):
        offer = sender.offer("a", 3 * BLOCK)
        if not late:
            incoming = receiver.expect(sender.address, "a", 3 * BLOCK)
            eventually(lambda: incoming.offered)
        offer.extend({"kv": [5]})
        offer.advance(BLOCK)
        if late:
            incoming = receiver.expect(sender.address, "a", 3 * BLOCK)
        incoming.receive([[0, 1, 2], [1]])
        eventually(lambda: torch.equal(new_kv[0], kv[5]))
        offer.extend({"kv": [7, 2, 6]})
        offer.advance(3 * BLOCK, layers=1)
        eventually(lambda: torch.equal(new_kv[:3], kv[[5, 7, 2]]))
        assert not new_state.any() and not incoming.done
        offer.extend([[], [2]])
        offer.seal()
        incoming.wait()
    assert torch.equal(new_state[1], state[2]) and not new_kv[3:].any()


def test_uses_ucx_says_whether_a_receiver_on_that_route_is_connected(route):
    memories = (hybrid_memory(zeros(blocks().shape, torch.float32), zeros((3, 1, 4), torch.float32)) for _ in range(2))
    with joined(*memories, route) as (sender, receiver):
        assert not sender.uses_ucx
        receiver.connect(sender.address)
        assert sender.uses_ucx == (route == "ucx")


def test_nothing_is_released_before_its_block_is_given_and_a_mistake_changes_nothing():
    with Sender(hybrid_memory(kv := blocks().uniform_(), torch.zeros(3, 1, 4))) as sender:
        offer = sender.offer("a", 2 * BLOCK)
        offer.extend({"kv": [5]})
        mistakes = {
            "kv table has 1 pages where the request needs 2": lambda: offer.advance(BLOCK + 1),
            "where the request needs 2": lambda: offer.advance(layers=1, through=BLOCK + 1),
            f"has {2 * BLOCK} tokens": lambda: offer.advance(layers=1, through=2 * BLOCK + 1),
            "shares memory with another entry": lambda: offer.extend({"kv": [5]}),
            "names a page outside": lambda: offer.extend({"kv": [8]}),
        }
        for words, mistake in mistakes.items():
            with pytest.raises(SetupError, match=words):
                mistake()
        offer.extend({"kv": [4]})
        offer.advance(layers=2, through=2 * BLOCK)
        with pytest.raises(SetupError, match="state table has 0 pages"):
            offer.seal()
        offer.extend({"state": [2]})
        offer.seal()
        new_kv = blocks()
        with Receiver(hybrid_memory(new_kv, torch.zeros(3, 1, 4))) as receiver:
            (incoming := receiver.expect(sender.address, "a", 2 * BLOCK)).receive([[0, 1], [0]])
            incoming.wait()
        assert torch.equal(new_kv[:2], kv[[5, 4]])


def test_blocks_that_an_offer_has_gained_are_claimed_until_it_ends():
    with connected() as ends, Receiver(ends.sender.memory) as beside:
        offer = ends.sender.offer("growing", 2 * BLOCK)
        for index, block in enumerate((3, 6), 1):
            offer.extend([[block]])
            offer.advance(index * BLOCK)
        incoming = beside.expect(ends.sender.address, "other", BLOCK)
        for block in (3, 6):
            with pytest.raises(SetupError, match="in use by another transfer"):
                incoming.receive([[block]])
        offer.close()
        incoming.receive([[3]])


def test_an_offer_that_is_cancelled_part_way_commits_nothing(route):
    with connected(route) as ends:
        offer = ends.sender.offer("preempted", 2 * BLOCK)
        incoming = ends.receiver.expect(ends.sender.address, "preempted", 2 * BLOCK)
        incoming.receive([[0, 1]])
        offer.extend([[4]])
        offer.advance(BLOCK)
        eventually(lambda: torch.equal(ends.destination[0], ends.source[4]))
        offer.cancel()
        with pytest.raises(Cancelled):
            incoming.wait()


def divided(tensor, *division, parts=PART):
    groups = [Group(f"kv {layers}", layers, 1, True, parts, kind="kv") for layers in division]
    views = {group.name: {"x": [tensor[layer] for layer in group.layers]} for group in groups}
    return register(Shard(CacheSpec(len(tensor), groups), Layout(), 0), views)


def test_the_two_sides_may_divide_a_kinds_layers_differently(route):
    source = zeros((3, *blocks().shape), torch.float32).uniform_(1, 2)
    destination = torch.zeros_like(source)
    with joined(divided(source, [0, 2], [1]), divided(destination, [2], [0, 1]), route) as (sender, receiver):
        sender.offer("a", BLOCK, [[1], [2]]).seal()
        incoming = receiver.expect(sender.address, "a", BLOCK)
        incoming.receive([[3], [4]])
        incoming.wait()
    assert torch.equal(destination[[0, 1, 2], [4, 4, 3]], source[[0, 1, 2], [1, 2, 1]])
    assert destination.count_nonzero() == 3 * source[0, 0].numel() and incoming.groups == ("kv",)


@pytest.mark.parametrize(("layers", "window"), [([0], 0), ([1], 4)])
def test_groups_of_one_kind_must_be_alike_and_apart(layers, window):
    with pytest.raises(SetupError, match="kind kv must be alike"):
        CacheSpec(2, [Group("a", [0], 1, True, PART, kind="kv"), Group("b", layers, 1, True, PART, window, kind="kv")])


def packed(dtype, device):
    data = zeros((1, 8, BLOCK, 1, 3 * ITEM_BYTES[dtype]), torch.uint8, device)
    return data, divided(data.view(getattr(torch, dtype)), [0], parts=[Component("x", dtype, 1, [3])])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", sorted(ITEM_BYTES.keys() - DTYPES.keys()))
def test_a_dtype_that_needs_no_conversion_travels_bit_for_bit(dtype, device):
    (source, ours), (destination, theirs) = packed(dtype, device), packed(dtype, device)
    source.random_(256)
    with Sender(ours) as sender, Receiver(theirs) as receiver:
        sender.offer("a", BLOCK, [[1]]).seal()
        incoming = receiver.expect(sender.address, "a", BLOCK)
        incoming.receive([[3]])
        incoming.wait()
    assert torch.equal(destination[0, 3], source[0, 1])


def test_bytes_are_never_taken_for_another_dtype():
    with joined(packed("uint8", "cpu")[1], packed("float8_e4m3fn", "cpu")[1]) as (sender, receiver):  # noqa: SIM117
        with pytest.raises(Incompatible, match=r"uint8 at the sender, float8_e4m3fn at the receiver; make them equal$"):
            receiver.connect(sender.address)


def test_a_transposed_state_does_not_narrow_the_copies_of_kv():
    memory = hybrid_memory(blocks(), torch.zeros(3, 1, 4, 3).transpose(2, 3))
    pieces = plan(memory.shard.spec, Layout(), Layout())[0, 0]
    assert list(Jobs(memory.shard.spec, pieces, memory.placement, None, memory.device).array[:, WIDTH]) == [16, 4]


def test_an_offer_whose_receiver_has_already_left_ends_at_once():
    with connected() as ends:
        ends.receiver.connect(ends.sender.address)
        ends.receiver.expect(ends.sender.address, "late", BLOCK).close()
        later = ends.expect()
        eventually(lambda: later.offered)
        later.close()
        eventually(lambda: ends.offers[0].done)
        assert isinstance(ends.sender.offer("late", BLOCK).error, Cancelled)


@pytest.mark.gpu
def test_a_seal_waits_for_its_own_marks_but_not_for_another_offers(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    with Rig("ucx", source="tp=1", destination="tp=1", device=device) as rig:
        slow, quick = (rig.offer(rig.request(key), seal=False) for key in ("slow", "quick"))
        torch.cuda.synchronize()
        with torch.cuda.stream(busy := torch.cuda.Stream()):
            torch.cuda._sleep(1 << 32)
            slow.offers[0].advance(tokens=1)
        with torch.cuda.stream(torch.cuda.Stream()):
            for request in (slow, quick):
                request.offers[0].seal(b"note of " + request.key.encode())
        assert quick.offers[0].mark == quick.offers[0].whole and slow.offers[0].mark != slow.offers[0].whole
        assert not busy.query()
        for request in (slow, quick):
            rig.check(rig.receive(rig.expect(request)))
