"""Peers that die, freeze, restart or are merely busy, and offers that lapse."""

import dataclasses
import gc
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.caches import unsharded
from tests.transceiver import remote
from tests.transceiver.rig import Request, Rig, eventually, free_gpu_bytes
from tests.transceiver.rigged import route_of
from tests.transceiver.test_failures import all_fail
from transceiver.errors import PeerLost, TimedOut, TransferError
from transceiver.memory import sharing

# No deadline could end a transfer within a test, so only the heartbeat can.
PATIENT = {"source": "tp=1", "destination": "tp=1", "timeout": 1000, "lease": 1000, "liveness": 1.5}
LARGE = PATIENT | {"tokens": remote.TOKENS, "buffer_bytes": 1 << 17}
endings = pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])


def settings(rig, way):
    return dataclasses.replace(rig.settings, route=route_of(way), changed=bool, broken=bool)


def doomed_key(peer):
    return f"doomed {peer.processes['peer'].pid}"


def resources(rig):
    """This process's descriptors and memory."""
    for parts in rig.parts.values():
        parts.heard.clear(), parts.prepared.clear()
    time.sleep(0.2)
    gc.collect()
    return psutil.Process().num_fds(), psutil.Process().memory_info().rss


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
@endings
def test_a_receiver_outlives_a_sender_that_stops_mid_transfer(way, ending, device):
    rig = Rig("auto", device=device, **LARGE)
    with rig, remote.start(remote.sender, settings(rig, way), device, ending, way) as peer:
        doomed = rig.receive(receive_from(rig, peer, doomed_key(peer)))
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
@endings
def test_a_sender_outlives_a_receiver_that_stops_mid_transfer(way, ending, device):
    with Rig("auto", device=device, **LARGE) as rig:
        request = rig.offer(rig.request("doomed"))
        with remote.start(remote.receiver, settings(rig, way), device, ending, way, rig.address):
            all_fail(request.offers, TransferError)
            eventually(lambda: rig.idle() and not rig.senders[0].counters.peers)
            rig.check(rig.start("next"))


@pytest.mark.gpu
@pytest.mark.alone
def test_a_dead_senders_pool_and_buffer_are_freed_on_the_gpu(route, device):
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


@pytest.mark.long
def test_ten_restarts_on_one_address_leave_the_survivor_flat(way, device):
    with Rig("auto", **LARGE) as rig:
        tables, used = rig.destinations[0].reserve(remote.TOKENS), []
        fixed = dataclasses.replace(settings(rig, way), ports=range(23400, 23410))
        for round in range(10):
            with remote.start(remote.sender, fixed, device, signal.SIGKILL, way) as peer:
                (incoming,) = receive_from(rig, peer, doomed_key(peer)).incoming
                incoming.receive(tables)
                all_fail([incoming], TransferError)
            request = rig.offer(rig.request(f"after {round}", 20))
            rig.check(rig.receive(rig.expect(request)))
            eventually(lambda: rig.idle() and rig.receivers[0].counters.peers == 1)
            used.append(resources(rig))
        assert used[-1][0] <= used[2][0] + 2 and used[-1][1] < used[2][1] + (8 << 20), used


def test_no_transfer_waits_for_code_to_compile(pytestconfig):
    program = """
from numba.core import event
from tests.transceiver.rig import Rig
with Rig("ucx") as staged, Rig("direct") as direct, event.install_recorder("numba:compiler_lock") as recorder:
    staged.check(staged.start()), direct.check(direct.start())
    assert not recorder.buffer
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
            getattr(rig, side)[1 - lost].warm()


def test_uncollected_offers_lapse_behind_one_that_is_renewed(route):
    with Rig(route, requests=3, **PATIENT | {"lease": 2}) as rig:
        renewed = rig.expect(rig.offer(rig.request("renewed")))
        for key in "ab":
            all_fail(rig.offer(rig.request(key)).offers, TimedOut, "no progress for 2 s")
        rig.check(rig.receive(renewed))
