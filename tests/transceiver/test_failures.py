"""Cancels, deadlines, handshakes and bad messages."""

import dataclasses
import os
import threading
import time

import msgpack
import pytest
import torch
import zmq

from disagg.geometry.kinds import Dtypes
from tests.caches import POISON, hybrid
from tests.transceiver.rig import Rig, eventually
from transceiver.control import messages
from transceiver.control.address import Address
from transceiver.errors import Cancelled, Incompatible, LeaseLost, SetupError, TimedOut, TransferError
from transceiver.layouts.layout import Layout
from transceiver.memory import sharing
from transceiver.parts import CODEC
from transceiver.receiving.receiver import Receiver
from transceiver.routes.staged.messages import Chunk


def all_fail(transfers, kind, match=None):
    for transfer in transfers:
        with pytest.raises(kind, match=match):
            transfer.wait()


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("side", ["offers", "incoming"])
def test_a_cancel_on_any_rank_ends_the_transfer_on_all(way, side, rank):
    with Rig(way) as rig:
        doomed = rig.start("doomed", seal=False)
        eventually(lambda: all(incoming.offered for incoming in doomed.incoming))
        for offer in doomed.offers:
            offer.advance(tokens=30)
        getattr(doomed, side)[rank].close()
        # A copy that is under way may notice the lease before the news arrives.
        who = f"cancelled by the {'sender' if side == 'offers' else 'receiver'}'s rank {rank}"
        all_fail([*doomed.offers, *doomed.incoming], (Cancelled, LeaseLost), f"{who}|took back the blocks")
        rig.check(rig.start("next"))
        eventually(rig.idle)


def test_an_offer_that_has_ended_is_refused_at_once(route):
    with Rig(route, timeout=1000) as rig:
        request = rig.offer(rig.request())
        request.offers[1].close()
        all_fail(rig.expect(request).incoming, Cancelled)


def test_a_transfer_has_its_own_timeout_and_says_which_step_made_no_progress(route):
    def stalls(transfers, step):
        all_fail(transfers, TimedOut, f"no progress for 0.3 s, while the (sender|receiver)'s rank 0 waited for {step}")

    with Rig(route, source="tp=1", destination="tp=1", requests=6) as rig:
        rig.receivers[0].connect(rig.address)
        patient = rig.start("patient", seal=False)
        uncollected = rig.offer(rig.request("uncollected"), timeout=0.3)
        never_offered = rig.expect(rig.request("never offered"), timeout=0.3)
        unreserved = rig.expect(rig.offer(rig.request("unreserved")), timeout=0.3)
        unsealed = rig.receive(rig.expect(rig.offer(rig.request("unsealed"), seal=False), timeout=0.3))
        stalls(uncollected.offers, "a receiver to ask for it")
        stalls(never_offered.incoming, "the offer of the sender's rank 0")
        stalls(unreserved.incoming, "the caller's `receive`")
        stalls([*unsealed.incoming, *unsealed.offers], "the sender's rank 0 to release more")
        patient.offers[0].seal(b"note of patient")
        rig.check(patient)
        eventually(rig.idle)
        with pytest.raises(SetupError, match="a timeout of 0 seconds is impossible"):
            rig.expect(rig.request("hasty"), timeout=0)


def test_a_rank_that_has_landed_says_that_it_waits_for_the_others():
    with Rig("direct") as rig:
        rig.receivers[0].connect(rig.address)
        request = rig.offer(rig.request())
        leader = rig.receivers[0].expect(rig.address, "a", 40, timeout=0.5)
        leader.receive(rig.destinations[0].reserve(40))
        all_fail([leader, *request.offers], TimedOut, "waited for its worker's other ranks")


def test_a_sender_that_never_answers_times_out(route):
    with Rig(route, timeout=0.3) as rig, zmq.Context() as context, context.socket(zmq.ROUTER) as silent:
        address = f"127.0.0.1:{silent.bind_to_random_port('tcp://127.0.0.1')}"
        with pytest.raises(TimedOut, match="no handshake"):
            rig.receivers[0].connect(address)


def test_blocks_reused_during_the_read_are_never_committed(way):
    with Rig(way, source="tp=1", destination="tp=1") as rig:
        rig.receivers[0].connect(rig.address)
        reading = rig.parts[(rig.receivers if way == "direct" else rig.senders)[0]]
        reading.hold_copies()
        # The receiver is not told, as if the message were slow. Only the lease can save it.
        rig.parts[rig.receivers[0]].hear = lambda message: None if isinstance(message, messages.Revoked) else message
        request = rig.receive(rig.expect(rig.offer(rig.request()), timeout=1))
        assert reading.is_holding.wait(20)
        request.offers[0].close()
        rig.sources[0].memory.arenas[0].fill_(7)
        reading.release_copies()
        all_fail(request.incoming, LeaseLost if way == "direct" else TimedOut)


@pytest.mark.parametrize("way", ["ucx", "unmapped"])
def test_slots_that_the_sender_takes_back_during_the_read_are_never_committed(way):
    """The sender gives up a receiver that takes nothing, and the receiver does not hear of that."""
    options = {"timeout": 0.5, "checksum": False, "buffer_bytes": 1 << 20, "receiving": {"timeout": 2}}
    with Rig(way, source="tp=1", destination="tp=1", **options) as rig:
        parts, late = rig.parts[rig.receivers[0]], []

        def hear(message):
            if isinstance(message, Chunk) and not request.offers[0].done:
                return late.append(message)
            return None if isinstance(message, messages.Revoked | messages.Refused) else message

        parts.hear = hear
        request = rig.offer(rig.request())
        rig.receive(rig.expect(request))
        all_fail(request.offers, TimedOut)
        eventually(lambda: not rig.senders[0].counters.buffer_used_bytes)
        for chunk in late:
            rig.parts[rig.senders[0]].tell_peer(chunk)
        eventually(rig.destinations[0].written_bytes)
        all_fail(request.incoming, TimedOut, "waited for bytes from the sender's rank 0, by the ucx route over shm")


def test_a_cancel_waits_for_the_copy_that_is_writing_the_pool(way):
    with Rig(way, source="tp=1", destination="tp=1") as rig:
        (parts := rig.parts[rig.receivers[0]]).hold_copies()
        (incoming,) = rig.start().incoming
        assert parts.is_holding.wait(20)
        closing = threading.Thread(target=incoming.close)
        closing.start()
        time.sleep(0.1)
        assert closing.is_alive() and not incoming.done
        parts.release_copies()
        closing.join()
        all_fail([incoming], Cancelled)
        eventually(rig.idle)


def test_a_state_at_another_token_is_refused(route):
    with Rig(route) as rig:
        request = rig.offer(rig.request())
        request.tokens -= 1
        all_fail(rig.expect(request).incoming, TransferError, "at token 40, and the receiver expects 39")
        assert not any(holder.written_bytes() for holder in rig.destinations)


def test_a_key_names_one_transfer_for_one_receiver(route):
    with Rig(route) as rig:
        request = rig.start(seal=False)
        with pytest.raises(SetupError, match="has been used"):
            rig.senders[0].offer("a", 40, request.sources[0])
        with pytest.raises(SetupError, match="has been used"):
            rig.receivers[0].expect(rig.address, "a", 40)
        eventually(lambda: request.incoming[0].offered)
        _, (rival,) = rig.worker(Receiver, "tp=1", rig.settings)
        all_fail([rival.expect(rig.address, "a", 40)], TransferError, "another receiver")
        for offer in request.offers:
            offer.seal(b"note of a")
        rig.check(request)


def test_a_follower_may_expect_long_before_or_after_its_leader(route):
    with Rig(route) as rig:
        for key, order in (("a", [0, 1]), ("b", [1, 0])):
            request = rig.offer(rig.request(key))
            request.incoming = [None, None]
            for rank in order:
                request.incoming[rank] = rig.receivers[rank].expect(rig.address, key, request.tokens)
                time.sleep(0.2)
            rig.check(rig.receive(request))


def test_a_transfers_own_timeout_also_bounds_how_late_a_follower_may_expect_it():
    with Rig("direct", receiving={"timeout": 0.5}) as rig:
        request = rig.offer(rig.request())
        request.incoming = [rig.receivers[0].expect(rig.address, "a", 40, timeout=20)]
        time.sleep(0.8)
        request.incoming.append(rig.receivers[1].expect(rig.address, "a", 40, timeout=20))
        rig.check(rig.receive(request))


def test_a_follower_that_cancels_before_its_leader_expects_passes_on_why():
    with Rig("direct") as rig:
        rig.receivers[1].expect(rig.address, "a", 40).close()
        time.sleep(0.2)
        all_fail([rig.receivers[0].expect(rig.address, "a", 40)], Cancelled)


@pytest.mark.parametrize(
    ("spec", "identity", "field"),
    [
        (hybrid(), {"weights": "other"}, "weights differs: same at the sender, other at the receiver"),
        (hybrid("AMMM-MA"), {}, r"attention.layers differs: \[1, 6\] at the sender, \[0, 6\]"),
        (hybrid(dtypes=Dtypes(kv="float16")), {}, "attention.k.dtype differs: bfloat16 at the sender, float16"),
        (hybrid(groups=1), {}, "Mamba.conv_b.shape differs"),
    ],
)
def test_the_handshake_names_the_field_that_differs(route, spec, identity, field):
    with Rig(route, identity={"weights": "same"}) as rig:
        rig.offer(rig.request())
        settings = dataclasses.replace(rig.settings, identity={"weights": "same"} | identity)
        (holder,), (receiver,) = rig.worker(Receiver, "tp=1", settings, spec)
        incoming = receiver.expect(rig.address, "a", 40)
        incoming.receive(holder.reserve(40))
        all_fail([incoming], Incompatible, field)
        assert not holder.written_bytes()


def test_a_sender_of_another_version_is_named():
    with Rig("direct") as rig, zmq.Context() as context, context.socket(zmq.ROUTER) as future:
        address = f"127.0.0.1:{future.bind_to_random_port('tcp://127.0.0.1')}"
        incoming = rig.receivers[0].expect(address, "a", 40)
        future.send_multipart([future.recv_multipart()[0], msgpack.packb([99, "whatever comes next"])])
        all_fail([incoming], Incompatible, "protocol version differs: 6 here, 99 at the peer")


def test_bad_messages_are_counted_and_service_goes_on(route):
    hello = CODEC.encode(messages.Hello(hybrid("A"), {}, Layout(), 0, b""))
    junk = [b"", b"\xc1", hello[:-1], hello, msgpack.packb([1, "Want", [5, b""]]), msgpack.packb([3, "Hello", []])]
    junk += [msgpack.packb([1, "Hello", [{}, [0, 1, []], 0]]), b"\x91" * 5000]
    junk += [CODEC.encode(messages.Join({}, Layout(), 1, "elsewhere:1"))]
    with Rig(route) as rig, zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(f"tcp://{Address.parse(rig.address).endpoint}")
        for data in junk:
            stranger.send(data)
        eventually(lambda: rig.senders[0].counters.rejected_messages == len(junk))
        rig.check(rig.start())


def test_a_page_out_of_range_is_refused_on_either_side():
    with Rig("direct", source="tp=1", destination="tp=1") as rig:
        with pytest.raises(SetupError, match="names a page outside"):
            rig.senders[0].offer("mine", 1, [[10**6], [0] * 99])
        request = rig.offer(rig.request())

        def spoil(message):
            if isinstance(message, messages.Offer):
                message.tables = ((10**6).to_bytes(4, "little") + message.tables[0][4:], *message.tables[1:])
            return message

        rig.parts[rig.receivers[0]].hear = spoil
        all_fail(rig.receive(rig.expect(request)).incoming, TransferError, "offer is invalid")
        assert bool((rig.destinations[0].memory.arenas[0] == POISON).all())


def test_a_sender_that_closes_fails_its_transfers(route):
    with Rig(route, timeout=1000) as rig:
        request = rig.start(seal=False)
        eventually(lambda: request.incoming[0].offered)
        rig.senders[1].close()
        all_fail(request.incoming, Cancelled)


def test_auto_maps_where_it_can_and_falls_back_where_it_cannot(monkeypatch):
    with Rig("auto") as rig:
        assert rig.receivers[0].connect(rig.address) == {0: "direct", 1: "direct"}
    monkeypatch.setattr(os, "getpid", os.getppid)
    with Rig("auto") as rig:
        assert rig.receivers[0].connect(rig.address) == {0: "ucx", 1: "ucx"}
        rig.check(rig.start())
    with Rig("direct") as rig, pytest.raises(Incompatible, match="allow the UCX route"):
        rig.receivers[0].connect(rig.address)


def test_the_counters_follow_the_transfers(route):
    with Rig(route, source="tp=1", destination="tp=1", requests=3) as rig:
        rig.check(first := rig.start("first"))
        rig.start("open", seal=False), rig.start("cancelled", seal=False).incoming[0].close()
        (sender,), (receiver,), (flow,) = rig.senders, rig.receivers, first.incoming[0].receipt.flows
        eventually(lambda: sender.counters.failed)
        for counters in (sender.counters, receiver.counters):
            assert (counters.committed, counters.failed, counters.open, counters.peers) == (1, 1, 1, 1)
            assert counters.buffer_bytes == (4096 if route == "ucx" else 0)
        assert receiver.counters.received_bytes == flow.kv_bytes + flow.state_bytes == sender.shard.request_bytes(40)
        assert bool(sender.counters.buffer_peak_bytes) == (route == "ucx")


def test_shared_memory_is_private_and_has_no_name():
    memory = sharing.allocate(4096, torch.device("cpu"))
    status = os.fstat(sharing.export(memory).host.descriptor)
    assert (status.st_mode & 0o777, status.st_nlink) == (0o600, 0)


@pytest.mark.parametrize("commit_first", [False, True])
def test_a_follower_that_cancels_after_landing_still_agrees_with_rank_0(route, commit_first):
    with Rig(route, source="pp=2", destination="pp=2") as rig:
        request = rig.start(seal=False)
        leader, follower = request.incoming
        request.offers[1].seal(b"note of a")
        eventually(lambda: rig.parts[rig.receivers[0]].messages(messages.Report))
        if commit_first:
            # The follower cancels just as the verdict comes, and before it has taken that in.
            rig.parts[rig.receivers[1]].hear = lambda message: (follower.cancel(), message)[1]
            request.offers[0].seal(b"note of a")
            rig.check(request)
        else:
            follower.close()
            all_fail([leader, follower, *request.offers], Cancelled)
