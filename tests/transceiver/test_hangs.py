"""What could only wait for ever, or for a deadline, ends at once and says why."""

import asyncio
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from tests.transceiver.rig import Rig, eventually
from tests.transceiver.test_failures import all_fail
from tests.transceiver.test_liveness import PATIENT
from transceiver import (
    CacheSpec,
    Component,
    Group,
    Layout,
    LeaseLost,
    Receiver,
    Sender,
    Settings,
    SetupError,
    Shard,
    TransferError,
    register,
)
from transceiver.control import messages
from transceiver.copy.cpu import kernel

pytestmark = pytest.mark.timeout(60)


def explode(*_):
    raise RuntimeError("a bug")


@pytest.fixture
def logged_bug(caplog):
    """The test must have logged the traceback, which any other test may not."""
    yield
    records = caplog.get_records("call")
    assert {str(record.exc_info[1]) for record in records if record.exc_info} == {"a bug"}
    records.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("side", ["senders", "receivers"])
@pytest.mark.parametrize(
    ("way", "part"),
    [(way, f"real_control.{method}") for way in ("direct", "ucx") for method in ("poll", "arm", "tick")]
    + [("tcp", "ucx.poll"), ("tcp", "ucx.arm")],
)
def test_an_exception_in_a_ranks_loop_ends_its_transfers_and_calls_broken(side, part, way, device, logged_bug):
    device = torch.device("cpu") if way == "direct" else device  # CUDA IPC needs two processes.
    errors = []
    with Rig(way, device=device, requests=3, broken=errors.append, **PATIENT) as rig:
        requests = [rig.start(key, seal=False) for key in "ab"]
        eventually(lambda: all(request.incoming[0].offered for request in requests))
        (rank,), (source, method) = getattr(rig, side), part.split(".")
        setattr(getattr(rig.parts[rank], source), method, explode)
        all_fail([each for r in requests for each in (*r.offers, *r.incoming)], TransferError, "RuntimeError: a bug")
        eventually(lambda: errors)
        with pytest.raises(TransferError, match="a bug"):
            rig.start("next")
        assert len(errors) == 1


def test_the_other_ranks_and_later_callers_learn_of_a_failed_loop(route, logged_bug):
    errors = []
    with Rig(route, broken=errors.append, **PATIENT | {"source": "tp=2"}) as rig:
        rig.parts[rig.senders[0]].real_control.poll = explode
        eventually(lambda: len(errors) == 2)
        with pytest.raises(TransferError, match="dead or frozen"):
            rig.receivers[0].connect(rig.address)


def test_a_callback_that_raises_in_the_middle_of_a_copy_leaves_no_transfer_open(route, logged_bug):
    errors = []
    with Rig(route, broken=errors.append, **PATIENT) as rig:
        request = rig.start(seal=False)
        eventually(lambda: request.incoming[0].offered)
        rig.parts[rig.receivers[0]].after_copy = explode
        request.offers[0].advance(tokens=20)
        all_fail([*request.incoming, *request.offers], TransferError, "a bug")
        eventually(lambda: errors)


def test_an_engine_whose_changed_raises_is_told_that_it_will_hear_no_more(logged_bug):
    errors = []
    with Rig("direct", receiving={"changed": explode, "broken": errors.append}, **PATIENT) as rig:
        all_fail(rig.start(seal=False).incoming, TransferError, "a bug")
        eventually(lambda: errors)


@pytest.mark.filterwarnings("error")
def test_a_callback_that_calls_exit_is_a_failure_like_any_other(logged_bug):
    def leave(*error):
        told.extend(error)
        sys.exit("a bug")

    told = []
    with Rig("direct", receiving={"changed": leave, "broken": leave}, **PATIENT) as rig:
        request = rig.start(seal=False)
        all_fail([*request.incoming, *request.offers], TransferError, "SystemExit: a bug")
        eventually(lambda: told)


def test_a_message_that_trips_a_bug_ends_only_its_own_peers_transfers(logged_bug):
    with Rig("direct", **PATIENT) as rig:
        healthy = rig.start(seal=False)
        eventually(lambda: healthy.incoming[0].offered)
        _, (other,) = rig.worker(Receiver, "tp=1", rig.settings)
        other.connect(rig.address)
        rig.parts[rig.senders[0]].hear = lambda message: explode() if getattr(message, "key", 0) == "odd" else message
        all_fail([other.expect(rig.address, "odd", 40)], TransferError, "a bug")
        healthy.offers[0].seal(b"note of a")
        rig.check(healthy)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_rank_refuses_every_call_after_a_fork_and_its_parent_goes_on(route):
    with Rig(route, **PATIENT) as rig:
        request = rig.expect(rig.offer(rig.request(), seal=False))
        (sender,), (receiver,), (offer,), (incoming,) = rig.senders, rig.receivers, request.offers, request.incoming
        calls = [
            lambda: sender.offer("b", 40, request.sources[0]),
            lambda: receiver.expect(rig.address, "b", 40),
            lambda: receiver.connect(rig.address),
            lambda: incoming.receive(rig.destinations[0].reserve(40)),
            lambda: incoming.offered,
            lambda: incoming.done,
            lambda: sender.counters,
            incoming.wait_offered,
            lambda: next(incoming.__await__()),
            *(offer.advance, offer.seal, offer.wait, offer.cancel, incoming.wait, incoming.close),
            *(sender.close, receiver.close),
        ]
        if not (child := os.fork()):
            refused = 0
            try:
                threading.Timer(10, os._exit, [0]).start()
                for call in calls:
                    with pytest.raises(SetupError, match="before a fork"):
                        call()
                    refused += 1
            finally:
                os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(calls)
        offer.seal(b"note of a")
        asyncio.run(asyncio.wait_for(rig.receive(request).incoming[0], 20))
        rig.check(request)


IN_A_CHILD = """
import os, signal, torch
from tests.transceiver.test_hangs import Receiver, Sender, tiny_blocks
torch.set_num_threads(2)
with Sender(tiny_blocks(1)[1]):
    if not (child := os.fork()):
        signal.alarm(20)
        Receiver(tiny_blocks(1)[1]).close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.long
def test_a_forked_child_can_make_a_rank_of_its_own(pytestconfig):
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    subprocess.run([sys.executable, "-c", IN_A_CHILD], check=True, env=environment)


def tiny_blocks(count, layers=1):
    spec = CacheSpec(layers, [Group("kv", range(layers), 1, True, [Component("x", "float8_e5m2", 1, [1])])])
    data = torch.randint(100, (layers, count, 1, 1, 1), dtype=torch.uint8)
    return data, register(Shard(spec, Layout(), 0), {"kv": {"x": data.view(torch.float8_e5m2)}})


def test_the_largest_offer_arrives_and_a_larger_one_is_refused_at_once():
    table = np.arange((4 << 20) + 1)
    (source, sending), (destination, receiving), most = tiny_blocks(len(table)), tiny_blocks(len(table)), 7 << 19
    with Sender(sending) as sender, Receiver(receiving) as receiver:
        for tokens in (len(table), most + 1):
            with pytest.raises(SetupError, match=f"an offer takes at most {most}; use larger blocks"):
                sender.offer("k" * 256, tokens, [table])
        sender.offer("k" * 256, most, [table]).seal(bytes(messages.MAX_NOTE_BYTES))
        (incoming := receiver.expect(sender.address, "k" * 256, most)).receive([table])
        incoming.wait()
    assert torch.equal(source[:, :most], destination[:, :most])


@pytest.mark.parametrize("kind", [Sender, Receiver])
@pytest.mark.parametrize("identity", [{"weights": "x" * (16 << 20)}, dict.fromkeys(map(str, range(20_000)), "")])
def test_a_handshake_too_large_for_a_message_is_refused_at_the_start(kind, identity):
    with pytest.raises(SetupError, match="too large for one message"):
        kind(tiny_blocks(1)[1], Settings(identity=identity))


def test_many_small_copies_behind_a_large_one_do_not_nest(monkeypatch):
    """Each one's end starts the next, and the copier makes a small copy at once."""
    run, large, finish = kernel.run, threading.Event(), threading.Event()

    def slowly(copy, *part):
        if copy.span.tokens > 2:
            large.set(), finish.wait(20)
        return run(copy, *part)

    monkeypatch.setattr(kernel, "run", slowly)
    with Rig("direct", tokens=10_000, requests=4, **PATIENT) as rig:
        first = rig.start("large")
        assert large.wait(20)
        small = [rig.start(str(n), 2, seal=False) for n in range(150)]
        eventually(lambda: all(request.incoming[0].offered for request in small))
        for request in small:
            request.offers[0].advance(tokens=1)
            request.offers[0].seal(b"note of " + request.key.encode())
        eventually(lambda: len(rig.parts[rig.receivers[0]].messages(messages.Ready)) == 300)
        finish.set()
        for request in (first, *small):
            rig.check(request)


def test_an_engine_may_receive_its_next_transfer_in_changed():
    def receive_next():
        if waiting and started[-1].incoming[0].done:
            started.append(waiting.pop())
            rig.receive(started[-1])

    waiting, started = [], []
    with Rig("direct", tokens=2, requests=200, receiving={"changed": receive_next}, **PATIENT) as rig:
        requests = [rig.expect(rig.offer(rig.request(str(n)))) for n in range(200)]
        eventually(lambda: all(request.incoming[0].offered for request in requests))
        started.append(requests[0]), waiting.extend(requests[1:])
        rig.receive(requests[0])
        for request in requests:
            rig.check(request)


def test_a_lease_is_revoked_even_if_the_news_cannot_be_sent():
    with Rig("direct", **PATIENT) as rig:
        request = rig.expect(rig.offer(rig.request()))
        request.incoming[0].wait_offered()
        control = rig.parts[rig.senders[0]].real_control
        post = control.post
        control.post = lambda channel, data: explode() if b"Revoked" in data else post(channel, data)
        with pytest.raises(RuntimeError, match="a bug"):
            request.offers[0].cancel()
        assert request.offers[0].done
        all_fail(rig.receive(request).incoming, LeaseLost)
