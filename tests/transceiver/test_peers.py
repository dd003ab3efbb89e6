"""What one peer does, or fails to do, costs only its own transfers."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import transceiver
from tests.caches import hybrid, unsharded
from tests.transceiver import remote
from tests.transceiver.rig import Request, Rig, eventually
from tests.transceiver.test_failures import all_fail
from tests.transceiver.test_liveness import LARGE, PATIENT, settings
from transceiver import PeerLost, Receiver, Sender, TimedOut, TransferError
from transceiver.control.messages import Hello, Want
from transceiver.routes.staged.messages import Chunk

UNHURRIED = LARGE | {"liveness": 1000, "requests": 6}
"""Not even the heartbeat gives a peer up, so whatever commits has done so beside the one that is stalled."""


def offer_to_remote(rig, keys):
    return [rig.offer(Request(key, remote.TOKENS, unsharded(hybrid(), remote.TOKENS))) for key in keys]


@pytest.mark.gpu
@pytest.mark.parametrize("ending", [None, signal.SIGSTOP], ids=["holds the GIL", "freezes"])
def test_a_receiver_that_stalls_in_mid_transfer_holds_up_no_other(way, ending, device):
    with Rig("auto", device=device, **UNHURRIED) as rig:
        stalled = offer_to_remote(rig, "abc")
        with remote.start(remote.receiver, settings(rig, way), device, ending, way, rig.address, "abc") as peer:
            peer.receive()
            counters = rig.senders[0].counters
            if way != "direct":
                eventually(lambda: rig.senders[0].counters.buffer_used_bytes > counters.buffer_bytes // 2)
            rig.way = "auto" if way == "direct" else way
            rig.destinations, rig.receivers = rig.worker(Receiver, "tp=1", settings(rig, rig.way))
            rig.check(rig.start("healthy"))
            assert not any(request.offers[0].done for request in stalled)
            os.kill(peer.processes["peer"].pid, signal.SIGCONT), peer.send("peer", remote.Up(""))
            assert peer.receive()[1].address == "every byte is right"


def test_a_whole_worker_that_stalls_takes_no_more_than_one_rank_would():
    with Rig("ucx", hybrid("AA", heads=16, kv_heads=16), **UNHURRIED | {"destination": "tp=16", "tokens": 400}) as rig:
        for receiver in rig.receivers:
            rig.parts[receiver].hear = lambda message: None if isinstance(message, Chunk) else message
        rig.start("stalled")
        eventually(lambda: all(rig.parts[receiver].messages(Chunk) for receiver in rig.receivers))
        counters = rig.senders[0].counters
        assert counters.buffer_bytes / 2 < counters.buffer_used_bytes <= counters.buffer_bytes * 7 / 8
        rig.destinations, rig.receivers = rig.worker(Receiver, "tp=1", rig.settings)
        rig.check(rig.start("healthy"))


def test_a_receiver_gives_up_a_sender_that_answers_heartbeats_and_no_reads():
    with Rig("tcp", receiving={"timeout": 1}, **UNHURRIED) as rig:
        rig.receivers[0].connect(rig.address)
        ucx = rig.parts[rig.senders[0]].ucx
        ucx.poll, ucx.arm = lambda: None, lambda: 0.1
        all_fail(rig.receive(rig.expect(rig.offer(rig.request()), timeout=1000)).incoming, TimedOut, "no read of the")
        eventually(rig.idle)
        with pytest.raises(TimedOut, match="it answers, but UCX cannot read its buffer"):
            rig.receivers[0].connect(rig.address)


def test_a_receiver_that_closes_cleanly_fails_nothing_of_a_busy_one(way):
    with Rig(way, tokens=8, requests=300, **PATIENT) as rig:
        _, (idle,) = rig.worker(Receiver, "tp=1", rig.settings)
        idle.connect(rig.address), rig.receivers[0].connect(rig.address)
        (busy := rig.parts[rig.receivers[0]]).hold_copies()
        requests = [rig.start(str(n)) for n in range(300)]
        assert busy.is_holding.wait(20)
        idle.close()
        eventually(lambda: rig.senders[0].counters.peers == 1)
        busy.release_copies()
        for request in requests:
            rig.check(request)
        eventually(rig.idle)


@pytest.mark.gpu
def test_a_receiver_that_is_killed_with_messages_queued_ends_only_its_own_transfers(way, device):
    with Rig("auto", device=device, **LARGE | {"requests": 6}) as rig:
        healthy = rig.start("healthy", seal=False)
        doomed = offer_to_remote(rig, "abc")
        with remote.start(remote.receiver, settings(rig, way), device, signal.SIGSTOP, way, rig.address, "abc") as peer:
            peer.receive()
            eventually(lambda: len(rig.parts[rig.senders[0]].messages(Want)) >= 2)
            peer.processes["peer"].kill()
            all_fail(doomed[0].offers, PeerLost)
        healthy.offers[0].seal(b"note of healthy")
        rig.check(healthy)
        offer_to_remote(rig, ["retry"])
        with remote.start(
            remote.receiver, settings(rig, way), device, signal.SIGCONT, way, rig.address, ["retry"]
        ) as peer:
            assert [peer.receive()[1].address for _ in range(2)] == ["", "every byte is right"]


@pytest.mark.parametrize("way", ["unmapped", "tcp"])
def test_a_read_that_fails_ends_its_own_link_and_the_retry_gets_a_new_one(way):
    with Rig(way, requests=4, **PATIENT) as rig:
        (receiver,), parts = rig.receivers, rig.parts[rig.receivers[0]]
        healthy, flaky = rig.start("healthy", seal=False), rig.worker(Sender, "tp=1", rig.settings)
        rig.sources, rig.senders, rig.address = *flaky, flaky[1][0].address
        receiver.connect(rig.address)
        errors = [ConnectionError("the link has dropped")]
        parts.read_error = lambda: errors.pop() if errors else None
        doomed = rig.start("doomed")
        all_fail([*doomed.incoming, *doomed.offers], PeerLost, "the link has dropped")
        rig.check(rig.start("retry"))
        healthy.offers[0].seal(b"note of healthy")
        rig.check(healthy)
        assert parts.links_opened == 3
        eventually(rig.idle)


@pytest.mark.parametrize("slow", [Sender, Receiver])
def test_no_call_and_no_transfer_waits_for_another_peers_handshake(way, slow):
    if (way, slow) == ("direct", Sender):
        pytest.skip("the sender of the direct route compiles nothing")
    with Rig(way, **PATIENT) as rig:
        rig.receivers[0].connect(rig.address)
        compiling, compiled = threading.Event(), threading.Event()
        rank = (rig.senders if slow is Sender else rig.receivers)[0]
        rig.parts[rank].before_prepare = lambda jobs: (compiling.set(), compiled.wait(60))
        _, (new,) = rig.worker(Receiver if slow is Sender else Sender, "tp=1", rig.settings)
        receiver, sender = (new, rank) if slow is Sender else (rank, new)
        handshake = threading.Thread(target=receiver.connect, args=[sender.address])
        handshake.start()
        assert compiling.wait(20)
        rig.check(rig.start())
        assert handshake.is_alive()
        compiled.set()
        handshake.join()
        assert receiver.connect(sender.address) == {0: rig.settings.route}


def test_a_kernel_that_fails_to_compile_ends_the_handshake_at_once(way):
    def fail(jobs):
        raise RuntimeError("no compiler")

    with Rig(way, **PATIENT) as rig:
        rig.parts[(rig.receivers if way == "direct" else rig.senders)[0]].before_prepare = fail
        with pytest.raises(TransferError, match="no compiler"):
            rig.receivers[0].connect(rig.address)


def test_a_rank_may_close_in_the_middle_of_a_handshake(way):
    with Rig(way, **PATIENT) as rig:
        (receiver,), compiling = rig.receivers, threading.Event()
        rig.parts[receiver].before_prepare = lambda jobs: (
            compiling.set(),
            eventually(lambda: request.incoming[0].done),
        )
        request = rig.request()
        rig.expect(rig.offer(request))
        assert compiling.wait(20) and rig.parts[rig.senders[0]].messages(Hello)
        receiver.close()
        all_fail(request.incoming, TransferError, "the receiver's rank 0 has closed")
        eventually(lambda: not rig.senders[0].counters.peers)


def test_a_handshake_with_ten_times_the_layers_runs_at_most_ten_times_the_lines(route):
    def lines(layers):
        count = 0

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace if "transceiver" in frame.f_code.co_filename else None

        threading.settrace(trace)
        try:
            with Rig(route, hybrid("AM" * (layers // 2)), "tp=2", "tp=1", tokens=1) as rig:
                count = 0
                rig.receivers[0].connect(rig.address)
                return count
        finally:
            threading.settrace(None)

    assert lines(400) < 10 * lines(40)


READ_ONLY = """
import os, sys, torch, transceiver
from tests.transceiver.small import connected
assert transceiver.__file__.startswith(os.environ["HOME"]) and not os.access(os.environ["HOME"], os.W_OK)
with connected(device=sys.argv[1]) as ends:
    (incoming := ends.expect(seal=True)).receive([[2, 3]])
    incoming.wait()
    assert torch.equal(ends.destination[2:4], ends.source[:2])
"""


@pytest.mark.gpu
def test_the_library_works_where_its_install_and_home_are_read_only(tmp_path, pytestconfig, device):
    shutil.copytree(Path(transceiver.__file__).parent, tmp_path / "transceiver", ignore=lambda *_: ["__pycache__"])
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    # Without this capability, even root obeys the files' modes.
    obedient = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.geteuid() == 0 else []
    kept = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment = kept | {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    try:
        subprocess.run(
            [*obedient, sys.executable, "-c", READ_ONLY, device.type], check=True, env=environment, cwd=tmp_path
        )
    finally:
        subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
