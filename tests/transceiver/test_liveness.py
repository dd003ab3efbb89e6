"""Peers that die, freeze, restart or are merely busy, and offers that lapse."""

import dataclasses
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from tests.caches import unsharded
from tests.transceiver import remote
from tests.transceiver.rig import Request, Rig, eventually, free_gpu_bytes
from tests.transceiver.test_failures import all_fail
from transceiver.errors import PeerLost, TimedOut, TransferError
from transceiver.memory import sharing
from transceiver.runtime import cuda
from transceiver.sending.sender import Sender

# No deadline could end a transfer within a test, so only the heartbeat can.
PATIENT = {"source": "tp=1", "destination": "tp=1", "timeout": 1000, "lease": 1000, "liveness": 1.5}
LARGE = PATIENT | {"tokens": remote.TOKENS, "buffer_bytes": 1 << 17}
links = pytest.mark.parametrize(("route", "tls"), [("direct", {}), ("ucx", {}), ("ucx", {"UCX_TLS": "tcp,cuda_copy"})])
endings = pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])


def settings(rig, route):
    return dataclasses.replace(rig.settings, route=route, changed=bool, broken=bool)


def mapped_pools():
    """Those of other processes."""
    ours = {f"/memfd:{handle.name}" for handle in list(sharing._memfds.values())}
    mapped = {each.path.split()[0] for each in psutil.Process().memory_maps() if "memfd:transceiver" in each.path}
    return mapped - ours


def receive_from(rig, peer, key):
    request = Request(key, remote.TOKENS, unsharded(rig.spec, remote.TOKENS))
    request.incoming = [rig.receivers[0].expect(peer.receive()[1].address, key, remote.TOKENS)]
    return request


@pytest.mark.gpu
@links
@endings
def test_a_receiver_outlives_a_sender_that_stops_mid_transfer(route, tls, ending, device):
    rig = Rig("auto", device=device, **LARGE)
    with rig, remote.start(remote.sender, settings(rig, route), device, ending, tls) as peer:
        doomed = rig.receive(receive_from(rig, peer, "doomed"))
        all_fail(doomed.incoming, TransferError)
        eventually(rig.idle)
        eventually(lambda: not mapped_pools())
        request = rig.expect(rig.offer(rig.request("next")))
        request.tables = doomed.tables
        request.incoming[0].receive(doomed.tables[0])
        eventually(lambda: request.incoming[0].done)
        # Whatever a frozen sender still had on the way must land nowhere.
        if ending == signal.SIGSTOP:
            psutil.Process(peer.processes["peer"].pid).resume()
            peer.processes["peer"].join(0.3)
        rig.check(request)


@pytest.mark.gpu
@links
@endings
def test_a_sender_outlives_a_receiver_that_stops_mid_transfer(route, tls, ending, device):
    with Rig("auto", device=device, **LARGE) as rig:
        request = rig.offer(rig.request("doomed"))
        with remote.start(remote.receiver, settings(rig, route), device, ending, tls, rig.address):
            all_fail(request.offers, TransferError)
            eventually(lambda: rig.idle() and not rig.senders[0]._sessions)
            rig.check(rig.start("next"))


@pytest.mark.gpu
@pytest.mark.alone
def test_a_dead_senders_pool_and_buffer_are_freed_on_the_gpu(route, device):
    """UCX treats its first peer apart, so there are two."""
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    with Rig("auto", device=device, **LARGE) as rig:
        lavish, free = dataclasses.replace(settings(rig, route), buffer_bytes=512 << 20), free_gpu_bytes(device)
        for _ in range(2):
            with remote.start(remote.lavish_sender, lavish, device) as peer:
                rig.check(request := rig.receive(receive_from(rig, peer, str(peer.processes["peer"].pid))))
                assert {(each.route, each.transport) for each in request.incoming[0].receipt.flows} == {
                    (route, "cuda_ipc")
                }
                assert free_gpu_bytes(device) < free - (500 << 20)
            eventually(lambda: free_gpu_bytes(device) > free - (250 << 20), 10)


class BusyDevice:
    """Work that outlasts the notice of a jam, on a stream that the transceiver does not know, as UCX's are."""

    SECONDS = 2.5

    def __init__(self, device, monkeypatch):
        self._stream, self._ended = torch.cuda.Stream(device) if device.type == "cuda" else None, threading.Event()
        if self._stream:
            torch.cuda._sleep(1)
        else:
            monkeypatch.setattr(cuda, "synchronize", lambda _: self._ended.wait(20), raising=False)

    def begin(self):
        if self._stream:
            with torch.cuda.stream(self._stream):
                torch.cuda._sleep(int(self.SECONDS * 2e9))
        else:
            threading.Timer(self.SECONDS, self._ended.set).start()

    def has_ended(self):
        return self._stream.query() if self._stream else self._ended.is_set()


def outlives_a_jam(rig, rank, stop_a_peer):
    """The rank has a healthy link too, which must work afterwards."""
    rig.check(rig.start("before", 20))
    address, descriptors = rank.ucx.address, psutil.Process().num_fds()
    stop_a_peer()
    eventually(lambda: rank.ucx.address != address and rig.idle() and not rig.receivers[0]._connections)
    rig.check(rig.start("after", 20))
    gc.collect()
    assert psutil.Process().num_fds() < descriptors + 8, "a UCX worker has 10"


@pytest.mark.gpu
def test_a_sender_outlives_a_frozen_receiver_whose_shared_queue_is_full(device, monkeypatch):
    """UCX is restarted, and the slots that it held come back only once the device has finished all its work."""
    # As on a GPU, even a small message holds its slot until the receiver has answered.
    monkeypatch.setenv("UCX_RNDV_THRESH", "0")

    def fill_the_queue():
        busy = BusyDevice(device, monkeypatch)
        (offer,) = rig.offer(rig.request("doomed"), seal=False).offers
        with remote.start(remote.receiver, settings(rig, "ucx"), device, signal.SIGSTOP, {}, rig.address):
            eventually(lambda: any(reader.advanced for reader in list(offer.readers.values())))
            for tokens in range(1, remote.TOKENS):
                if not offer.done:
                    offer.advance(tokens=tokens)
                    time.sleep(0.001)
            all_fail([offer], PeerLost)
            busy.begin()
            eventually(lambda: not rig.senders[0].buffer.used_bytes)
            assert busy.has_ended()

    with Rig("ucx", device=device, **LARGE | {"buffer_bytes": 16 << 20, "liveness": 3}) as rig:
        outlives_a_jam(rig, rig.senders[0], fill_the_queue)


def test_a_receiver_outlives_a_sender_that_dies_while_it_writes_to_the_shared_queue():
    def crash():
        with remote.start(remote.crashing_sender, settings(rig, "ucx")) as peer:
            all_fail(rig.receive(receive_from(rig, peer, "doomed")).incoming, PeerLost)

    with Rig("ucx", **LARGE) as rig:
        outlives_a_jam(rig, rig.receivers[0], crash)


def test_a_loop_that_was_held_up_does_not_take_an_unread_message_for_a_jam():
    with Rig("ucx", **PATIENT) as rig:
        request, ucx = rig.start(seal=False), rig.receivers[0].ucx
        eventually(lambda: request.offers[0].readers and all(r.advanced for r in request.offers[0].readers.values()))
        address, arm = ucx.address, ucx.arm

        def held_up():
            if ucx._suspicion:
                ucx.arm = arm
                request.offers[0].seal(b"note of a")
                time.sleep(1.2)
            return arm()

        ucx.arm = held_up
        _, (other,) = rig.worker(Sender, "tp=1", rig.settings)
        rig.receivers[0].connect(other.address)
        other.close()
        rig.check(request)
        assert ucx.address == address


@links
@pytest.mark.long
def test_ten_restarts_on_one_address_leave_the_survivor_flat(route, tls, device):
    with Rig("auto", **LARGE) as rig:
        tables, used = rig.destinations[0].reserve(remote.TOKENS), []
        fixed = dataclasses.replace(settings(rig, route), ports=range(23400, 23410))
        for round in range(10):
            with remote.start(remote.sender, fixed, device, signal.SIGKILL, tls) as peer:
                rig.receivers[0].keys._keys.clear()
                (incoming,) = receive_from(rig, peer, "doomed").incoming
                incoming.receive(tables)
                all_fail([incoming], TransferError)
            request = rig.offer(rig.request(f"after {round}", 20))
            rig.check(rig.receive(rig.expect(request)))
            eventually(lambda: rig.idle() and len(rig.receivers[0]._connections) == 1)
            gc.collect()
            used.append((psutil.Process().num_fds(), psutil.Process().memory_info().rss))
        assert used[-1][0] <= used[2][0] + 2 and used[-1][1] < used[2][1] + (8 << 20), used


def test_the_copy_loop_is_compiled_before_any_lease_can_run(pytestconfig):
    program = """
from tests.transceiver.rig import Rig
from transceiver.copy.cpu import kernel as cpu
with Rig("ucx") as rig:
    before = list(cpu._run.signatures)
    rig.check(rig.start("first"))
    assert before == cpu._run.signatures != []
"""
    subprocess.run(
        [sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    )


def test_a_busy_sender_is_not_taken_for_a_dead_one(route):
    with Rig(route, **LARGE) as rig, remote.start(remote.busy_sender, settings(rig, route), 3) as peer:
        rig.check(rig.receive(receive_from(rig, peer, "slow")))


def test_a_sender_that_is_not_there_is_reported_at_once():
    with Rig("direct", **PATIENT) as rig:
        rig.senders[0].close()
        with pytest.raises(PeerLost, match="dead or frozen"):
            rig.receivers[0].connect(rig.address)


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("side", ["senders", "receivers"])
def test_a_worker_that_loses_a_rank_serves_no_more(side, lost):
    errors = []
    with Rig("direct", broken=errors.append, **PATIENT | {"source": "tp=2", "destination": "tp=2"}) as rig:
        request = rig.start(seal=False)
        eventually(lambda: all(incoming.offered for incoming in request.incoming))
        getattr(rig, side)[lost].close()
        all_fail([*request.offers, *request.incoming], TransferError)
        eventually(lambda: errors)
        with pytest.raises(PeerLost):
            getattr(rig, side)[1 - lost]._check_open()


def test_uncollected_offers_lapse_behind_one_that_is_renewed(route):
    with Rig(route, requests=3, **PATIENT | {"lease": 2}) as rig:
        renewed = rig.expect(rig.offer(rig.request("renewed")))
        for key in "ab":
            all_fail(rig.offer(rig.request(key)).offers, TimedOut, "no progress for 2 s")
        rig.check(rig.receive(renewed))
