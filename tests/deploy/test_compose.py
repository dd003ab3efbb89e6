import json
import os
import shutil
import signal
import subprocess

import pytest

from tests.deploy.containers import DEPLOY, Container, from_compose, run
from tests.integration.cluster import START_SECONDS, Http
from tests.transceiver.rig import eventually

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1800)]


def rendered(*flags, **variables):
    command = ("docker-compose", "-f", DEPLOY / "compose.yaml", *flags, "config", "--format", "json")
    return json.loads(run(*command, env={"PATH": os.environ["PATH"], **variables}))["services"]


def vllm_flags(service, folder):
    """What the service's entry point passes to `vllm serve`. Of two flags with one name, vLLM takes the last."""
    stubs = {"vllm": 'printf "%s\\0" "$@"', "cat": "echo key"}
    for name, script in stubs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    command = [word.replace("$$", "$") for word in service["entrypoint"] + service["command"]]
    environment = service["environment"] | {"PATH": f"{folder}:{os.environ['PATH']}"}
    verb, model, *flags = run(*command, env=environment).split("\0")[:-1]
    assert (verb, model) == ("serve", environment["DISAGG_MODEL"])
    return {name: value for name, _, value in (flag.partition("=") for flag in flags)}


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


def test_vllm_on_gpus_needs_one_image_and_can_take_the_direct_route():
    services = rendered("-f", DEPLOY / "compose.vllm-cuda.yaml")
    assert {each["image"] for each in services.values()} == {"disagg:0.1.0-vllm-cuda"}
    assert [each["build"]["args"] for each in services.values() if "build" in each] == [{"VARIANT": "vllm-cuda"}]
    assert services["router"]["environment"]["DISAGG_ENGINE"] == "vllm" and services["namespaces"]["ipc"] == "shareable"
    for server in (services["context"], services["generation"]):
        assert server["pid"] == server["ipc"] == "service:namespaces" and "ports" not in server
        assert [device["count"] for device in server["deploy"]["resources"]["reservations"]["devices"]] == [-1]
    assert services["generation"]["depends_on"]["context"]["condition"] == "service_healthy"


@pytest.mark.parametrize(("name", "role"), [("context", "kv_producer"), ("generation", "kv_consumer")])
def test_vllm_gets_the_cpu_flags_only_on_the_cpu(tmp_path, name, role):
    cpu, gpu = (
        vllm_flags(rendered("-f", DEPLOY / file)[name], tmp_path)
        for file in ("compose.vllm.yaml", "compose.vllm-cuda.yaml")
    )
    assert cpu.keys() - gpu.keys() == {"--dtype", "--compilation-config", "--kv-cache-memory-bytes"}
    assert json.loads(cpu["--compilation-config"]) == {"mode": 1, "backend": "eager"}
    assert float(gpu["--gpu-memory-utilization"]) < 0.5
    transfer = json.loads(gpu["--kv-transfer-config"])
    assert (transfer["kv_role"], transfer["kv_connector_extra_config"]) == (role, {"host": name})


def test_a_vllm_server_can_have_gpus_of_its_own(tmp_path):
    variables = {"GPU_SHARE": "0.9", "GENERATION_FLAGS": "--tensor-parallel-size=2 --device-ids=1,2"}
    flags = vllm_flags(rendered("-f", DEPLOY / "compose.vllm-cuda.yaml", **variables)["generation"], tmp_path)
    assert (flags["--gpu-memory-utilization"], flags["--device-ids"]) == ("0.9", "1,2")


@pytest.mark.parametrize("override", ["compose.gpu.yaml", "compose.vllm.yaml", "compose.vllm-cuda.yaml"])
def test_prometheus_finds_the_vllm_servers_only_where_they_run(tmp_path, override):
    services = rendered("-f", DEPLOY / override, "--profile", "monitoring")
    for mount in services["prometheus"]["volumes"]:
        if mount["type"] == "bind":
            shutil.copy(mount["source"], tmp_path / mount["target"].removeprefix("/etc/prometheus/"))
    found = run("promtool", "check", "service-discovery", "--timeout=8s", tmp_path / "prometheus.yaml", "vllm")
    targets = {each["labels"]["role"]: each["labels"]["instance"] for each in json.loads(found)}
    roles = ("context", "generation") if "vllm" in override else ()
    assert targets == {role: f"{role}:{vllm_flags(services[role], tmp_path)['--port']}" for role in roles}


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
