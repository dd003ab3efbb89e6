"""Damaged bytes, forged messages, greedy peers, and many failures at once."""

import ctypes
import dataclasses
import signal

import msgpack
import pytest
import torch
import zmq

from tests.caches import POISON
from tests.transceiver import remote
from tests.transceiver.rig import Rig, eventually
from tests.transceiver.test_failures import all_fail
from tests.transceiver.test_liveness import LARGE, resources, settings
from transceiver import Address, Cancelled, Corrupted, Layout, TransferError
from transceiver.control import messages as m
from transceiver.layouts.mark import Mark
from transceiver.parts import CODEC
from transceiver.routes.staged.messages import Chunk, Taken, Vouch
from transceiver.sending import sender, session

ONE = {"source": "tp=1", "destination": "tp=1"}


@pytest.mark.parametrize(
    ("way", "ours", "theirs", "checks"),
    [
        ("tcp", None, None, True),
        ("tcp", False, None, True),
        ("tcp", False, False, False),
        ("unmapped", None, None, True),
        ("ucx", None, None, False),
        ("ucx", True, False, True),
        ("ucx", None, True, True),
    ],
)
def test_the_checksum_is_on_unless_the_buffer_is_mapped_or_where_either_side_wants_it(way, ours, theirs, checks):
    with Rig(way, checksum=ours, receiving={"checksum": theirs}, **ONE) as rig:
        rig.check(rig.start())
        assert [jobs.checks for parts in rig.parts.values() for jobs in parts.prepared] == [checks, checks]


@pytest.mark.parametrize("way", ["ucx", "tcp"])
@pytest.mark.parametrize("part", ["state", "KV"])
def test_a_damaged_byte_fails_its_own_transfer_on_every_rank_and_no_other(way, part):
    def damage(copy):
        # The state has the widest elements, so it comes first.
        start, stop = copy.span.start, copy.span.stop
        is_last = stop == copy.jobs.span(copy.span.tokens, copy.span.since, copy.span.until).stop
        if copy.span.tokens == 39 and (start == 0 if part == "state" else is_last):
            ctypes.c_uint8.from_address(copy.buffer + (0 if part == "state" else stop - start - 1)).value ^= 4

    with Rig(way, checksum=True, requests=3) as rig:
        rig.parts[rig.senders[1]].after_copy = damage
        before, damaged, after = rig.start("before"), rig.start("damaged", 39), rig.start("after")
        all_fail([*damaged.incoming, *damaged.offers], Corrupted)
        rig.check(before), rig.check(after)
        eventually(rig.idle)


def test_a_rank_that_hears_of_a_failure_through_the_sender_learns_its_cause():
    with Rig("ucx", source="tp=1", destination="tp=2") as rig:
        rig.parts[rig.receivers[0]].hear = lambda message: None if isinstance(message, m.Report) else message
        request = rig.start(seal=False)
        eventually(lambda: all(incoming.offered for incoming in request.incoming))
        request.incoming[1].cancel()
        all_fail(request.incoming, Cancelled, "by the receiver's rank 1")


@pytest.mark.parametrize(
    "forgery", [{"offset": 4096}, {"offset": -16}, {"offset": 8}, {"start": 16}, {"stop": 1 << 40}]
)
def test_a_chunk_out_of_the_buffer_or_out_of_turn_is_refused(forgery):
    with Rig("ucx", **ONE) as rig:
        parts = rig.parts[rig.receivers[0]]
        parts.hear = lambda message: dataclasses.replace(message, **forgery) if type(message) is Chunk else message
        all_fail(rig.start().incoming, TransferError, "does not continue the transfer")
        assert not rig.destinations[0].written_bytes()
        eventually(rig.idle)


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
        sending, receiving = rig.parts[rig.senders[0]], rig.parts[rig.receivers[0]]
        id, before = sending.messages(m.Want)[0].id, rig.destinations[0].written_bytes()
        for key in ("old", "new"):
            sending.tell_peer(m.Ready(key, id, Mark(40, 99), b"forged", ()))
        sending.tell_peer(Vouch(id, 0))
        for forged in (m.Close("new", id, None), m.Want("k" * 300, id), *[Taken(id, 0)] * (route == "ucx")):
            receiving.tell_peer(forged)
        eventually(lambda: rig.senders[0].counters.rejected_messages == 1)
        assert not request.offers[0].done and rig.destinations[0].written_bytes() == before
        request.offers[0].seal(b"note of new")
        rig.check(request), rig.check(old)


def test_oversized_messages_are_rejected_and_counted():
    wide = msgpack.packb([1, "Renew", [[[[]] * 10_000] * 100]])
    with Rig("direct") as rig, zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(f"tcp://{Address.parse(rig.address).endpoint}")
        for data in (wide, CODEC.encode(m.Want("k", bytes(m.MAX_MESSAGE_BYTES)))):
            stranger.send(data)
        eventually(lambda: rig.senders[0].counters.rejected_messages == 2)
        rig.check(rig.start())


def test_a_peer_may_wait_for_only_so_many_offers_and_a_sender_serves_only_so_many(monkeypatch):
    monkeypatch.setattr(session, "MAX_WANTS", 3)
    monkeypatch.setattr(sender, "MAX_SESSIONS", 1)
    with Rig("direct", **ONE) as rig:
        requests = [rig.expect(rig.request(key)) for key in "abcd"]
        all_fail(requests[3].incoming, TransferError, "waits for 3 offers already")
        (holder,), (other,) = rig.worker(type(rig.receivers[0]), Layout(), rig.settings)
        all_fail([other.expect(rig.address, "e", 40)], TransferError, "takes no more")
        assert bool((holder.memory.arenas[0] == POISON).all())
        rig.check(rig.receive(rig.offer(requests[0])))


@pytest.mark.long
def test_ten_restarts_of_a_receiver_leave_the_sender_flat(way, device):
    with Rig("auto", **LARGE) as rig:
        tables, used = rig.sources[0].reserve(remote.TOKENS), []
        fixed = dataclasses.replace(settings(rig, way), ports=range(23410, 23420))
        for round in range(10):
            (offer := rig.senders[0].offer(key := f"doomed {round}", remote.TOKENS, tables)).seal()
            with remote.start(remote.receiver, fixed, device, signal.SIGKILL, way, rig.address, [key]):
                all_fail([offer], TransferError)
            rig.check(rig.start(f"after {round}", 20))
            eventually(lambda: rig.idle() and rig.senders[0].counters.peers == 1)
            used.append(resources(rig))
        assert used[-1][0] <= used[2][0] + 2 and used[-1][1] < used[2][1] + (8 << 20), used


def test_a_cancel_during_the_handshake_still_frees_the_offer(route):
    with Rig(route, timeout=1000, lease=1000) as rig:
        request = rig.offer(rig.request())
        with rig.parts[rig.receivers[0]].real_loop.lock:
            rig.expect(request).incoming[0].cancel()
        all_fail(request.offers, Cancelled)
