"""Damaged bytes, forged messages, greedy peers, and many failures at once."""

import ctypes
import dataclasses
import gc
import signal

import msgpack
import psutil
import pytest
import torch
import zmq

from tests.caches import POISON
from tests.transceiver import remote
from tests.transceiver.rig import Rig, eventually
from tests.transceiver.test_failures import all_fail
from tests.transceiver.test_liveness import LARGE, links, settings
from transceiver import Cancelled, Corrupted, Layout, TransferError
from transceiver.control import messages as m
from transceiver.layouts.mark import Mark
from transceiver.routes.unpacker import Unpacker
from transceiver.sending import sender

ONE = {"source": "tp=1", "destination": "tp=1"}


@pytest.mark.parametrize(
    ("tls", "ours", "theirs", "checks"),
    [
        ("tcp", None, None, True),
        ("tcp", False, None, True),
        ("tcp", False, False, False),
        ("all", None, None, False),
        ("all", True, False, True),
        ("all", None, True, True),
    ],
)
def test_the_checksum_is_on_over_a_network_or_where_either_side_wants_it(monkeypatch, tls, ours, theirs, checks):
    monkeypatch.setenv("UCX_TLS", tls)
    with Rig("ucx", checksum=ours, receiving={"checksum": theirs}, **ONE) as rig:
        rig.check(rig.start())
        (connection,) = rig.receivers[0]._connections.values()
        assert connection.links[0].route.jobs.checks == checks


@pytest.mark.parametrize("part", ["state", "KV"])
def test_a_damaged_byte_fails_its_own_transfer_on_every_rank_and_no_other(monkeypatch, part):
    unpack = Unpacker._unpack

    def damage(unpacker, flow, span, checksum, arrival, slot, error):
        # The state has the widest elements, so it comes first.
        if flow.landing.key == "damaged" and (span.start == 0 if part == "state" else span.stop == flow.expected):
            ctypes.c_uint8.from_address(slot.address + (0 if part == "state" else slot.size - 1)).value ^= 4
        unpack(unpacker, flow, span, checksum, arrival, slot, error)

    monkeypatch.setattr(Unpacker, "_unpack", damage)
    with Rig("ucx", checksum=True, requests=3) as rig:
        before, damaged, after = (rig.start(key) for key in ("before", "damaged", "after"))
        all_fail([*damaged.incoming, *damaged.offers], Corrupted)
        rig.check(before), rig.check(after)
        eventually(rig.idle)


def test_a_rank_that_hears_of_a_failure_through_the_sender_learns_its_cause():
    with Rig("ucx", source="tp=1", destination="tp=2") as rig:
        request = rig.start(seal=False)
        eventually(lambda: all(incoming.offered for incoming in request.incoming))
        with rig.receivers[1].loop.lock:
            request.incoming[1].decide(Corrupted("a wrong checksum"))
        all_fail(request.incoming, Corrupted, "a wrong checksum")


def test_a_sender_that_aborts_100_requests_frees_the_receiver_with_no_deadline(route):
    with Rig(route, tokens=2, requests=100, timeout=1000, lease=1000) as rig:
        requests = [rig.start(str(n), seal=False) for n in range(100)]
        eventually(lambda: all(incoming.offered for request in requests for incoming in request.incoming))
        for request in requests:
            request.offers[0].cancel()
        all_fail([incoming for request in requests for incoming in request.incoming], Cancelled)
        eventually(rig.idle)


def test_one_rank_that_is_late_and_another_that_fails_agree_on_every_request(route):
    with Rig(route, destination="pp=3", requests=3) as rig:
        requests = [rig.expect(rig.offer(rig.request(key))) for key in "abc"]
        for request in requests:
            request.tables = [holder.reserve(40) for holder in rig.destinations]
            request.incoming[0].receive(request.tables[0])
            request.incoming[2].cancel() if request.key == "b" else request.incoming[2].receive(request.tables[2])
        eventually(lambda: requests[1].incoming[0].done)
        assert not any(request.incoming[0].done for request in requests[::2])
        for request in requests:
            request.incoming[1].receive(request.tables[1])
        all_fail(requests[1].incoming, Cancelled)
        rig.check(requests[0]), rig.check(requests[2])


@pytest.mark.gpu
def test_a_slow_clearing_of_the_new_blocks_does_not_overtake_the_transfer(device):
    with Rig("ucx", device=device, **ONE) as rig:
        request = rig.expect(rig.offer(rig.request()))
        eventually(lambda: request.incoming[0].offered)
        if device.type == "cuda":
            torch.cuda._sleep(500_000_000)
        rig.destinations[0].memory.arenas[0].zero_()
        rig.check(rig.receive(request))


def test_old_and_forged_messages_touch_no_other_request(route):
    with Rig(route, **ONE) as rig:
        rig.check(old := rig.start("old"))
        request = rig.start("new", seal=False)
        eventually(lambda: request.incoming[0].offered)
        (channel,), id = rig.senders[0]._sessions, old.incoming[0].id
        (link,) = rig.receivers[0]._connections[rig.address].links
        before = rig.destinations[0].written_bytes()
        with rig.senders[0].loop.lock:
            for key in ("old", "new"):
                channel.send(m.Ready(key, id, Mark(40, 99), b"forged", ())), channel.send(m.Sent(key, id))
        with rig.receivers[0].loop.lock:
            link.send(m.Close("new", id, None)), link.send(m.Want("k" * 300, id))
        eventually(lambda: rig.senders[0].control.rejected == 1)
        assert not request.offers[0].done and rig.destinations[0].written_bytes() == before
        request.offers[0].seal(b"note of new")
        rig.check(request), rig.check(old)


def test_oversized_messages_are_rejected_and_counted():
    wide = msgpack.packb([1, "Renew", [[[[]] * 10_000] * 100]])
    with Rig("direct") as rig, zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(f"tcp://{rig.senders[0].control.address.endpoint}")
        for data in (wide, m.CODEC.encode(m.Want("k", bytes(m.MAX_MESSAGE_BYTES)))):
            stranger.send(data)
        eventually(lambda: rig.senders[0].control.rejected == 2)
        rig.check(rig.start())


def test_a_peer_may_wait_for_only_so_many_offers_and_a_sender_serves_only_so_many(monkeypatch):
    monkeypatch.setattr(sender, "MAX_WANTS", 3)
    monkeypatch.setattr(sender, "MAX_SESSIONS", 1)
    with Rig("direct", **ONE) as rig:
        requests = [rig.expect(rig.request(key)) for key in "abcd"]
        all_fail(requests[3].incoming, TransferError, "waits for 3 offers already")
        (holder,), (other,) = rig.worker(type(rig.receivers[0]), Layout(), rig.settings)
        all_fail([other.expect(rig.address, "e", 40)], TransferError, "takes no more")
        assert bool((holder.memory.arenas[0] == POISON).all())
        rig.check(rig.receive(rig.offer(requests[0])))


@links
@pytest.mark.long
def test_ten_restarts_of_a_receiver_leave_the_sender_flat(route, tls, device):
    with Rig("auto", **LARGE) as rig:
        tables, used = rig.sources[0].reserve(remote.TOKENS), []
        fixed = dataclasses.replace(settings(rig, route), ports=range(23410, 23420), liveness=0.5)
        rig.senders[0].control._settings = fixed
        for round in range(10):
            rig.senders[0].keys._keys.clear()
            (offer := rig.senders[0].offer("doomed", remote.TOKENS, tables)).seal()
            with remote.start(remote.receiver, fixed, device, signal.SIGKILL, tls, rig.address):
                all_fail([offer], TransferError)
            rig.check(rig.start(f"after {round}", 20))
            eventually(lambda: rig.idle() and len(rig.senders[0]._sessions) == 1)
            gc.collect()
            used.append((psutil.Process().num_fds(), psutil.Process().memory_info().rss))
        assert used[-1][0] <= used[2][0] + 2 and used[-1][1] < used[2][1] + (8 << 20), used


def test_a_cancel_during_the_handshake_still_frees_the_offer(route):
    with Rig(route, timeout=1000, lease=1000) as rig:
        request = rig.offer(rig.request())
        with rig.receivers[0].loop.lock:
            rig.expect(request).incoming[0].cancel()
        all_fail(request.offers, Cancelled)
