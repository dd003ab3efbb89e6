"""Real workers and routers that die or freeze."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.cluster import events_of
from tests.transceiver.rig import eventually, free_gpu_bytes

pytestmark = pytest.mark.cluster


@pytest.mark.gpu
@pytest.mark.timeout(600)
def test_either_side_may_die_or_freeze_in_mid_transfer_and_come_back(cluster, workers, route, checkpoint):
    # Among so many tokens two experts may tie, and rounding would then choose between them.
    cluster.model = checkpoint("nemotron-dense")
    flags = ("--route", route, "--chunk-size", 1)
    services = {role: cluster.worker(role, "tp=1", *flags) for role in ("context", "generation")}
    spare = cluster.worker("generation", "tp=1", *flags)
    router = cluster.router([services["context"]], [services["generation"], spare])
    http, seeds = router.http(), iter(range(99))
    for role in services:
        for ending in (signal.SIGKILL, signal.SIGSTOP):
            http.await_ready(3, pairs=2)
            prompts = [workers.prompt(500, next(seeds)) for _ in range(2)]

            def receiving(address=services["generation"].listen):
                return any(w["pool"]["live_bytes"] for w in http.status()["workers"] if w["address"] == address)

            with ThreadPoolExecutor() as pool:
                answers = pool.map(http.complete, prompts)
                eventually(receiving, 60, pause=0.02)
                time.sleep(0.03)  # The first of the 500 chunks cross.
                services[role].signal_all(ending)
                for prompt, choice in zip(prompts, answers, strict=True):
                    workers.verify(cluster.model, prompt, choice)
            eventually(lambda: any(line["fallbacks"] for line in router.events("request")[-2:]))
            http.await_idle()
            services[role].signal_all(signal.SIGKILL)
            services[role].wait()
            services[role] = cluster.restart(services[role])
    http.await_ready(3, pairs=2)
    transfers = http.status()["transfers"]
    workers.verify(cluster.model, [5, 6], http.complete([5, 6]))
    assert http.status()["transfers"] == transfers + 1


@pytest.mark.gpu
@pytest.mark.alone
def test_a_worker_that_dies_in_mid_transfer_leaves_its_pool_free_on_the_gpu(cluster, workers, device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    context = cluster.worker("context", "tp=1", "--chunk-size", 1, "--pool-size", "4GiB")
    (http := cluster.router([context], [cluster.worker("generation", "tp=1")]).http()).await_ready(2, pairs=1)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(http.complete, workers.prompt(500))
        eventually(lambda: all(each["pool"]["live_bytes"] for each in http.status()["workers"]), 60, pause=0.02)
        before = free_gpu_bytes(device)
        context.signal_all(signal.SIGKILL)
        answer.result()
    # A peer's mapping would keep the pool allocated. All else that the worker held is far less than this.
    eventually(lambda: free_gpu_bytes(device) > before + (3 << 30))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
def test_a_worker_that_loses_a_rank_exits_whole_and_a_router_may_restart(cluster, workers, ending):
    shared = set(os.listdir("/dev/shm"))
    context, generation = cluster.worker("context"), cluster.worker("generation", "pp=2")
    for last in (False, True):
        router = cluster.router([context], [generation])
        (http := router.http()).await_ready(2, pairs=1)
        http.await_idle()
        workers.verify(cluster.model, [5, 6], http.complete([5, 6]))
        stream = events_of(http.complete([5], 500, stream=True))
        next(stream)
        generation.ranks()[-1].send_signal(ending) if last else router.process.kill()
    assert list(stream)[-1]["error"]["code"] == "worker_lost"
    assert generation.wait() == 1 and "rank 1" in generation.log.read_text().splitlines()[-1]
    assert context.stop() == 0 and set(os.listdir("/dev/shm")) <= shared
