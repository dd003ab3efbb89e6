"""Whole transfers between layouts, on both routes and over each link."""

import itertools
import time

import pytest
import torch

from disagg.geometry.kinds import Dtypes
from tests.caches import hybrid
from tests.transceiver import remote
from tests.transceiver.rig import Rig, eventually, random_case
from tests.transceiver.rigged import WAYS, route_of
from transceiver.receiving.receiver import Receiver
from transceiver.sending.sender import Sender

pytestmark = pytest.mark.gpu


@pytest.fixture
def rig(way, device):
    if (way, device.type) == ("direct", "cuda"):
        pytest.skip("CUDA IPC needs two processes, as in test_random_caches_and_layouts_between_processes")
    if (way, device.type) == ("unmapped", "cuda"):
        pytest.skip("one process cannot map its own GPU memory, so `ucx` covers this")
    return lambda *arguments, **options: Rig(way, *arguments, device=device, **options)


@pytest.mark.parametrize("seed", range(12))
def test_random_caches_and_layouts(rig, way, seed):
    with rig(**random_case(seed + 100 * WAYS.index(way))) as workers:
        for key in "ab":
            workers.check_alone(request := workers.start(key))
            for holder in workers.destinations:
                holder.poison()
        names = [{group.name for group in each.groups} for each in (workers.spec, workers.other)]
        assert set(request.incoming[0].groups) == names[0] & names[1]
        eventually(workers.idle)


@pytest.mark.long
@pytest.mark.parametrize("first", range(24, 36, 6))
def test_random_caches_and_layouts_between_processes(way, device, first):
    """One seed gives both processes the same caches. The bytes come from the other's senders."""
    seeds = range(first, first + 6)
    with remote.start(remote.random_senders, way, device, seeds) as peer:
        for seed in seeds:
            with Rig(way, device=device, **random_case(seed)) as workers:
                workers.address = peer.receive_from("peer").address
                workers.check_alone(request := workers.receive(workers.expect(workers.request())))
                assert {flow.route for each in request.incoming for flow in each.receipt.flows} == {route_of(way)}
            peer.send("peer", remote.Up(workers.address))


@pytest.mark.parametrize("places", [("cpu", "cuda"), ("cuda", "cpu")])
def test_between_host_and_gpu_memory(device, places):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    sending, receiving = (device if place == "cuda" else torch.device("cpu") for place in places)
    with Rig("auto", device=sending, receiving_device=receiving, checksum=True) as workers:
        workers.check_alone(request := workers.start())
        assert {flow.route for flow in request.incoming[0].receipt.flows} == {"ucx"}


def test_two_kv_heads_go_from_tp_1_to_tp_4_and_back(rig):
    with rig(hybrid("AA", heads=8, kv_heads=2), "tp=1", "tp=4") as workers:
        there = workers.start()
        workers.check_alone(there)
        senders = []
        for holder, tables in zip(workers.destinations, there.tables, strict=True):
            senders.append(Sender(holder.memory, workers.settings, senders[0].address if senders else None))
            workers.enter_context(senders[-1]).offer("back", there.tokens, tables).seal()
        (home,), (receiver,) = workers.worker(Receiver, "tp=1", workers.settings)
        incoming, tables = receiver.expect(senders[0].address, "back", there.tokens), home.reserve(there.tokens)
        incoming.receive(tables)
        incoming.wait()
        home.check(there.whole, tables)


@pytest.mark.parametrize(("source", "destination"), list(itertools.product([1, 2, 4], repeat=2)))
@pytest.mark.parametrize("groups", [1, 2])
def test_recurrent_state_between_every_tp_pair(rig, groups, source, destination):
    with rig(hybrid("MD", groups=groups), f"tp={source}", f"tp={destination}") as workers:
        workers.check_alone(workers.start())


def test_a_ratio_that_does_not_divide(rig):
    with rig(hybrid("MAD", heads=6, kv_heads=2, groups=3), "tp=2", "tp=3") as workers:
        workers.check_alone(workers.start())


@pytest.mark.parametrize("held_back", range(3))
def test_uneven_stages_are_not_ready_while_one_is_held_back(rig, held_back):
    with rig(hybrid("MAMMMAM"), "layers=3+2+2", "layers=4+3") as workers:
        request = workers.start(seal=False)
        for stage, offer in enumerate(request.offers):
            if stage != held_back:
                offer.seal(b"note of a")
        eventually(lambda: any(holder.written_bytes() for holder in workers.destinations))
        time.sleep(0.1)
        assert not any(transfer.done for transfer in (*request.incoming, *request.offers))
        request.offers[held_back].seal(b"note of a")
        workers.check_alone(request)


def test_stages_that_hold_no_cache(rig):
    with rig(hybrid("-MA-"), "pp=4", "layers=1+2+1") as workers:
        workers.check_alone(workers.start())


def test_a_sender_with_state_and_no_kv_releases_too(rig):
    with rig(hybrid("MA"), "tp=4", "tp=1") as workers:
        request = workers.start()
        workers.check_alone(request)
        flows = request.incoming[0].receipt.flows
        assert [bool(flow.kv_bytes) for flow in flows] == [True, False, True, False]
        assert all(flow.state_bytes for flow in flows)
        eventually(workers.idle)


def test_three_dtypes_in_one_transfer(rig):
    with rig(hybrid("MAMA", dtypes=Dtypes("float8_e4m3fn", "bfloat16", "float32"))) as workers:
        workers.check_alone(workers.start())


def test_only_what_the_receiver_lacks_travels(rig):
    with rig() as workers:
        request = workers.receive(workers.expect(workers.offer(workers.request())), have=19)
        workers.check(request, have=19)
        assert sum(flow.kv_bytes for flow in request.incoming[0].receipt.flows) == 21 * workers.spec.kv_bytes_per_token


def test_tokens_and_then_layers_leave_as_they_become_ready(rig):
    with rig(hybrid("MAMA"), "tp=1", "tp=1") as workers:
        request, (landing,) = workers.start(seal=False), workers.destinations
        kv, state = workers.spec.kv_bytes_per_token, workers.spec.state_bytes
        request.offers[0].advance(layers=2, through=20)
        eventually(lambda: landing.written_bytes() == 10 * kv)
        request.offers[0].advance(tokens=20)
        eventually(lambda: landing.written_bytes() == 20 * kv)
        request.offers[0].advance(layers=2, through=40)
        eventually(lambda: landing.written_bytes() == 30 * kv)
        request.offers[0].advance(layers=2)
        eventually(lambda: landing.written_bytes() == 30 * kv + state // 2)
        request.offers[0].advance(layers=4)
        eventually(lambda: landing.written_bytes() == 40 * kv + state)
        assert not request.incoming[0].done
        request.offers[0].seal(b"note of a")
        workers.check_alone(request)


def test_concurrent_transfers_share_one_small_buffer(rig):
    with rig(requests=32, buffer_bytes=1024, receiving={"buffer_bytes": 3000}) as workers:
        requests = [workers.offer(workers.request(str(n), 1 + n)) for n in range(32)]
        for request in reversed(requests):
            workers.receive(workers.expect(request))
        for request in requests:
            workers.check(request)
        eventually(workers.idle)
