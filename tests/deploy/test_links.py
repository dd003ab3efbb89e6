"""What operators are told of their links, and what happens in a container's confines."""

import json
import secrets
import sys
from pathlib import Path

import pytest

from disagg.models import seeded
from tests.integration.cluster import DISAGG, Cluster, default_environment
from tests.integration.command import disagg
from tests.integration.network import Network

pytestmark = pytest.mark.deploy

RATE = 20_000_000
SMALL_SHM = ("sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"', "sh")
OWN_PROCESSES = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
DENIED = (sys.executable, Path(__file__).with_name("confined.py"))


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """Few weights, and 8 KiB of KV a token."""
    sizes = {"head_dim": 128, "num_key_value_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 128}
    seeded.build(seeded.SMALL_HYBRID | sizes).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


def test_doctor_reports_a_limited_link_and_a_worker_can_refuse_it(heavy, tmp_path, workers):
    env = default_environment(DISAGG_SECRET=secrets.token_hex(16))
    with Network() as network, Cluster(tmp_path, heavy) as cluster:
        first, second = network.host(), network.host()

        def start(role, layout, host, port, *flags):
            program = (*host.prefix, *OWN_PROCESSES, "--ipc", *SMALL_SHM, *DISAGG)
            return cluster.worker(role, layout, *flags, listen=f"{host.ip}:{port}", program=program, env=env)

        context, generation = start("context", "tp=2", first, 9000), start("generation", "tp=1", second, 9000)
        picky = start("generation", "tp=1", second, 9001, "--require-transport", "shm")
        first.limit(RATE)
        doctor = (*DISAGG, "doctor", "--from", context.address, "--to")
        link = json.loads(second.run(*doctor, generation.address, "--json", env=env, check=True).stdout)
        assert (link["route"], link["transport"]) == ("ucx", "tcp") and 0.8 < link["bytes_per_second"] / RATE < 1.05
        refusal = second.run(*doctor, picky.address, env=env)
        assert refusal.returncode == 1 and "uses tcp, and shm is required; put both ranks" in refusal.stderr
        stranger = second.run(*doctor, generation.address, env=env | {"DISAGG_SECRET": secrets.token_hex(16)})
        assert "shares no secret" in stranger.stderr

        router = cluster.router([context], [generation, picky], program=(*second.prefix, *DISAGG), env=env)
        with second.entered():
            http, prompt = router.http(), workers.prompt(1000)
            http.await_ready(3, pairs=1)
            workers.verify(heavy, prompt, http.complete(prompt))
            used, refused = http.status()["pairs"]
            assert used["transport"] == "tcp" and "shm is required" in refused["problem"]
        line = router.await_event("request")
        assert 0.8 < (line["kv_bytes"] + line["state_bytes"]) / line["moving_seconds"] / RATE < 1.2
        assert line["waiting_seconds"] > 0 and line["generation"] == generation.address


def test_a_required_transport_that_the_host_lacks_fails_the_start(heavy):
    arguments = ("--role", "context", "--model", heavy, "--listen", "127.0.0.1:0", "--require-transport", "rdma")
    result = disagg("worker", *arguments, env=default_environment(UCX_TLS="tcp"))
    assert result.returncode == 1 and "rdma is required, and UCX has only tcp here; " in result.stderr


@pytest.mark.parametrize("shared", ["the network", "IPC too"])
def test_workers_that_may_not_read_each_other_find_another_route(heavy, tmp_path, workers, shared):
    """The second case is that of two containers in one pod."""
    with Network() as network, Cluster(tmp_path, heavy) as cluster:
        host = network.host()
        own = (*OWN_PROCESSES, *("--ipc",) * (shared == "the network"), *SMALL_SHM, *DENIED)
        options = {"program": (*host.prefix, *own, *DISAGG), "env": default_environment()}
        router = cluster.router(
            [cluster.worker("context", **options)], [cluster.worker("generation", **options)], **options
        )
        with host.entered():
            http, prompt = router.http(), workers.prompt(1000)
            http.await_ready(2, pairs=1)
            workers.verify(heavy, prompt, http.complete(prompt))
            assert (http.status()["transfers"], http.status()["pairs"][0]["route"]) == (1, "ucx")
