"""A mistaken call to the library is refused by name, and never commits."""

import asyncio
import itertools
import random
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from tests.transceiver.rig import Rig, eventually
from tests.transceiver.test_failures import gate  # noqa: F401
from transceiver import (
    CacheSpec,
    Cancelled,
    Component,
    Group,
    Layout,
    Receiver,
    Secret,
    Sender,
    Settings,
    SetupError,
    Shard,
    TransferError,
    register,
    zeros,
)

PART = [Component("x", "float32", 1, [4])]
BLOCK = 4


def kv_memory(*layers, window=0):
    spec = CacheSpec(len(layers), [Group("kv", range(len(layers)), 1, True, PART, window)])
    return register(Shard(spec, Layout(), 0), {"kv": {"x": layers}})


def hybrid_memory(kv, state):
    """Each is one layer's view."""
    parts = [Component("x", "float32", 1, state.shape[2:])]
    spec = CacheSpec(2, [Group("kv", [0], 1, True, PART), Group("state", [1], 1, False, parts)])
    return register(Shard(spec, Layout(), 0), {"kv": {"x": [kv]}, "state": {"x": [state]}})


def blocks(device="cpu"):
    return torch.zeros(8, BLOCK, 1, 4, device=device)


class Ends:
    """A sender whose offers hold random numbers in its first blocks, and a receiver that fills `destination`."""

    def __init__(self, sender, receiver, source, destination):
        self.sender, self.receiver, self.source, self.destination = sender, receiver, source, destination
        self.offers, self._keys = [], map(str, itertools.count())

    def expect(self, tokens=2 * BLOCK, seal=False):
        self.offers.append(self.sender.offer(key := next(self._keys), tokens, [range(8)]))
        if seal:
            self.offers[-1].seal()
        return self.receiver.expect(self.sender.address, key, tokens)


@contextmanager
def connected(route="ucx", window=0, device="cpu"):
    source = (zeros(blocks().shape, torch.float32) if route == "direct" else blocks(device)).uniform_(1, 2)
    destination, settings = blocks(device), Settings(route, 4096, timeout=20)
    with (
        Sender(kv_memory(source, window=window), settings) as sender,
        Receiver(kv_memory(destination, window=window), settings) as receiver,
    ):
        yield Ends(sender, receiver, source, destination)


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


def test_a_rank_that_sends_and_receives_never_writes_what_it_has_sealed():
    with connected() as ends, Sender(ends.receiver.memory) as relay:
        onward, incoming = relay.offer("onward", BLOCK, [[4]]), ends.expect(BLOCK)
        incoming.receive([[4]])
        with pytest.raises(SetupError, match="in use by another transfer"):
            onward.seal()
        ends.offers[0].seal(), incoming.wait(), onward.seal()
        relay.offer("again", BLOCK, [[4]]).seal()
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


def test_a_state_may_not_take_the_page_of_another_transfers_kv_in_our_own_pool(route):
    with Rig(route, source="tp=1", destination="tp=1") as rig:
        first, second = rig.start("first", seal=False), rig.expect(rig.offer(rig.request("second")))
        kv, state = rig.destinations[0].reserve(40)
        state[-1] = first.tables[0][0][0]
        with pytest.raises(SetupError, match="in use by another transfer"):
            second.incoming[0].receive([kv, state])


MOVES = {
    "resize_": lambda tensor: tensor.resize_(1 << 20),
    "share_memory_": lambda tensor: tensor.share_memory_() if tensor.is_cpu else pytest.skip("moves only host memory"),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "set_": lambda tensor: tensor.set_(tensor.clone()),
}


@pytest.mark.gpu
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("side", ["source", "destination"])
def test_storage_that_has_moved_ends_open_transfers_and_refuses_new_ones(side, move, device):
    with connected(device=device) as ends:
        incoming, later = ends.expect(seal=side == "source"), ends.expect()
        if side == "destination":
            incoming.receive([[0, 1]])
        MOVES[move](getattr(ends, side))
        with pytest.raises(SetupError, match="storage has moved"):
            ends.expect() if side == "source" else later.receive([[2, 3]])
        incoming.receive([[0, 1]]) if side == "source" else ends.offers[0].seal()
        with pytest.raises(TransferError, match="storage has moved"):
            incoming.wait()


def test_the_tensor_that_a_view_was_cut_from_is_watched_too():
    whole = torch.zeros(2, 8, BLOCK, 1, 4)
    with Sender(kv_memory(*whole)) as sender:
        whole.data = whole.clone()
        with pytest.raises(SetupError, match="storage has moved"):
            sender.offer("a", 1, [[0]])


async def after_a_timeout(incoming, seconds):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(incoming, seconds)


async def after_a_cancel_before_the_first_step(incoming):
    task = asyncio.ensure_future(incoming)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def after_two_cancels(incoming):
    async def waiting():
        await incoming

    task = asyncio.create_task(waiting())
    for _ in range(2):
        await asyncio.sleep(0.01)
        task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def after_async_with(incoming):
    async with incoming as same:
        assert same is incoming


leavings = pytest.mark.parametrize(
    "leave",
    [
        lambda incoming: after_a_timeout(incoming, 0.05),
        lambda incoming: after_a_timeout(incoming, 0),
        after_a_cancel_before_the_first_step,
        after_two_cancels,
        after_async_with,
    ],
    ids=["timeout", "no time left", "early cancel", "two cancels", "async with"],
)


@leavings
def test_nothing_is_written_after_an_await_has_ended(route, leave):
    with connected(route) as ends:
        (incoming := ends.expect()).receive([[0, 1]])
        eventually(lambda: incoming.offered)
        asyncio.run(leave(incoming))
        assert incoming.done and isinstance(incoming.error, Cancelled)
        ends.offers[0].seal()
        eventually(lambda: ends.offers[0].done)
        assert ends.offers[0].error and not ends.destination.any()


@leavings
def test_a_cancelled_await_outlasts_the_copy_that_is_writing_its_blocks(gate, leave):  # noqa: F811
    with connected("direct") as ends:
        (incoming := ends.expect(seal=True)).receive([[0, 1]])
        assert gate.wait(20)
        threading.Timer(0.2, gate.open.set).start()
        asyncio.run(leave(incoming))
        assert gate.open.is_set() and incoming.done and isinstance(incoming.error, Cancelled)


def test_async_with_keeps_a_transfer_that_has_committed():
    async def move(ends):
        async with ends.expect(seal=True) as incoming, ends.offers[0] as offer:
            incoming.receive([[0, 1]])
            await asyncio.gather(incoming, offer)
        return incoming.error, offer.error

    with connected() as ends:
        assert asyncio.run(move(ends)) == (None, None) and torch.equal(ends.destination[:2], ends.source[:2])


async def callback():
    pass


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "ports": ["9100-9110", (9100, 9110), 9100, range(0), range(9100, 9110, 2), range(65530, 65540), range(10**12)],
        "secrets": ["a secret of enough characters", ["a secret of enough characters"], None],
        "checksum": ["false", "true", 0, 1],
        "buffer_bytes": ["16MiB", 1e9, True],
        "timeout": ["60", None, True, float("nan")],
        "lease": ["60", 0],
        "liveness": ["5", float("inf"), 1e-4],
        "host": [None, "", 0, b"127.0.0.1"],
        "advertise": [("host", 1), ""],
        "route": [None, "UCX", ["ucx"]],
        "transport": ["nvlink", True],
        "lossy": ["", True, [("float32", "bfloat16")]],
        "identity": ["digest", None, {"revision": 3}],
        "changed": [None, callback, threading.Event()],
        "broken": [callback],
        "clock": [1.0],
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_of_the_wrong_type_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(SetupError, match=name) as refusal:
            Settings(**{name: value})
        assert "enough characters" not in str(refusal.value)


def test_a_setting_that_can_mean_only_one_thing_is_understood():
    secret, conversion = Secret("a secret of enough characters"), "float32->bfloat16"
    given = Settings(ports=[9100, 9101], secrets=secret, lossy=iter([conversion]), timeout=np.float32(2))
    assert (given.ports, given.secrets, given.lossy, given.timeout) == (range(9100, 9102), (secret,), (conversion,), 2)


def test_other_arguments_of_the_wrong_kind_are_refused_by_name():
    memory, spec = kv_memory(blocks()), CacheSpec(1, [Group("kv", [0], 1, True, PART)])
    with Sender(memory) as sender:
        mistakes = {
            "'typo' is none of this cache's groups": lambda: sender.offer("a", 1, {"kv": [0], "typo": [1]}),
            "tables is of type int": lambda: sender.offer("a", 1, 3),
            "not a flat list": lambda: sender.offer("a", 1, [[[0, 1]]]),
            "not a flat list of block numbers": lambda: sender.offer("a", 1, [[1.0]]),
            "tokens is of type bool": lambda: sender.offer("a", True, [[0]]),
            "settings is of type dict": lambda: Sender(memory, {}),
            "memory is of type Tensor": lambda: Sender(blocks()),
            "cannot advertise": lambda: Sender(memory, Settings(advertise="localhost:9000")),
            "not on a GPU": lambda: Sender(memory, Settings("direct", transport="cuda_ipc")),
            "layout is of type str": lambda: Shard(spec, "tp=1", 0),
            "shape is of type int": lambda: Component("x", "float32", 1, 4),
            "a secret is of type bytes": lambda: Secret(bytes(32)),
            "is of type ndarray": lambda: kv_memory(blocks().numpy()),
        }
        for words, mistake in mistakes.items():
            with pytest.raises(SetupError, match=words):
                mistake()
