import json
import os
import signal
import subprocess

import pytest

from tests.deploy.containers import DEPLOY, Container, from_compose, run
from tests.integration.cluster import START_SECONDS, Http
from tests.transceiver.rig import eventually

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1800)]


def rendered(*flags):
    command = ("docker-compose", "-f", DEPLOY / "compose.yaml", *flags, "config", "--format", "json")
    return json.loads(run(*command, env={"PATH": os.environ["PATH"]}))["services"]


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("monitoring", [False, True])
def test_every_variant_is_accepted_and_publishes_only_on_loopback(gpu, monitoring):
    services = rendered(*("-f", DEPLOY / "compose.gpu.yaml") * gpu, *("--profile", "monitoring") * monitoring)
    assert ("grafana" in services) == monitoring
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", ())} == {"127.0.0.1"}
    binds = [v["source"] for each in services.values() for v in each.get("volumes", ()) if v["type"] == "bind"]
    assert all(map(os.path.isfile, binds))
    variant = services["secrets"]["build"]["args"]["VARIANT"]
    assert variant == ("cuda" if gpu else "cpu") and services["router"]["image"].endswith(variant)
    for worker in (services["context"], services["generation"]) * gpu:
        assert worker["pid"] == worker["ipc"] == "service:namespaces" and worker["ulimits"]["memlock"] == -1


@pytest.mark.parametrize("engine", ["disagg", "vllm"])
def test_its_services_answer_a_request_and_stop_cleanly(site, models, check_answer, tmp_path, engine):
    services = rendered(*("-f", DEPLOY / "compose.vllm.yaml") * (engine == "vllm"))
    hosts = {name: site.network.host() for name in ("context", "generation", "router")}
    (volumes := tmp_path / "volumes").mkdir()
    (volumes / "models").symlink_to(models)
    keys = []
    for _ in range(2):
        assert site.launch(hosts["router"], from_compose(services["secrets"], volumes)).wait() == 0
        keys.append((volumes / "api-key/key").read_text().strip())
    assert keys[0] == keys[1]

    def healthy(name):
        kind, *command = services[name]["healthcheck"]["test"]
        assert kind == "CMD" and running[name].process.poll() is None, running[name].log.read_text()
        try:
            return (
                not hosts[name]
                .run(*site.command(Container(services[name]["image"], command, [])), timeout=8)
                .returncode
            )
        except subprocess.TimeoutExpired:
            return False

    for name, host in hosts.items():
        site.name(host, name)
    running = {name: site.launch(host, from_compose(services[name], volumes)) for name, host in hosts.items()}
    eventually(lambda: all(map(healthy, running)), 3 * START_SECONDS, pause=3)
    with site.network.host().entered():
        http = Http(f"http://{hosts['router'].ip}:{services['router']['ports'][0]['target']}", keys[0])
        pair = check_answer(http)
    # Containers that share no namespace can only use TCP, and the status says so.
    assert (pair["route"], pair["transport"]) == ("ucx", "tcp")
    running["generation"].signal_all(signal.SIGKILL)
    eventually(lambda: not healthy("router"), pause=0.5)
    assert [site.terminate(running[name]) for name in ("router", "context")] == [0, 0]
