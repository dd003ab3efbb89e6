"""Workers on several hosts, and their replacement under load."""

import secrets
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import zmq

from tests import checkpoints
from tests.caches import hybrid
from tests.integration.cluster import DISAGG, Http, default_environment, free_port
from tests.integration.command import disagg
from tests.integration.network import Network
from tests.transceiver.rig import eventually
from transceiver import Layout, Secret
from transceiver.control.messages import Hello
from transceiver.parts import CODEC

pytestmark = pytest.mark.cluster

# As whoever has the sender's address might: it trusts the worker's certificate, and shows another secret's or none.
CALL = """
import grpc, sys
from disagg.service import tls
from disagg.service.rpc import worker_pb2 as pb, worker_pb2_grpc as stubs
from transceiver import Secret
target, right, wrong = sys.argv[1], Secret(sys.argv[2]), Secret("a secret, but not the cluster's")
options, trusted = [("grpc.ssl_target_name_override", tls.server_name(right))], tls.identity(right).authority
shown = [grpc.ssl_channel_credentials(trusted, *own) for own in ((), tls.identity(wrong)[1:], tls.identity(right)[1:])]
for channel in [grpc.insecure_channel(target), *(grpc.secure_channel(target, each, options) for each in shown)]:
    try:
        print(stubs.WorkerStub(channel).Status(pb.StatusRequest(), timeout=10).sender)
    except grpc.RpcError as error:
        print(error.code().name)
"""


@pytest.fixture
def network():
    with Network() as network:
        yield network


def test_workers_on_their_own_hosts_serve_only_those_with_the_secret(network, cluster, workers, tmp_path):
    front, first, second, third, outsider = (network.host() for _ in range(5))
    secret = secrets.token_hex(16)
    env = default_environment(DISAGG_SECRET=secret, DISAGG_API_KEY="sesame")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={first.ip}")
    halves = [
        cluster.worker("context", "tp=2", listen="0.0.0.0:9000", program=program, env=env)
        for rank, host in enumerate((first, second))
        for program in [(*host.prefix, *torchrun, f"--node-rank={rank}", "-m", "disagg")]
    ]
    generation = cluster.worker(
        "generation", "pp=2", listen=f"{third.ip}:9000", program=(*third.prefix, *DISAGG), env=env
    )
    router = cluster.router(
        [f"{first.ip}:9000"], [generation], "--host", front.ip, program=(*front.prefix, *DISAGG), env=env
    )
    with outsider.entered():
        http, prompt = router.http("sesame"), workers.prompt(300)
        http.await_ready(2, pairs=1)
        workers.verify(cluster.model, prompt, http.complete(prompt))
        (pair,) = http.status()["pairs"]
        assert http.status()["transfers"] == 1 and {rank["source"] for rank in pair["ranks"]} == {0, 1}
        assert [Http(http.url, key).open("/status").status for key in (None, "wrong")] == [401, 401]

        *refusals, sender = outsider.run(sys.executable, "-c", CALL, f"{first.ip}:9000", secret).stdout.split()
        assert refusals == ["UNAVAILABLE"] * 3
        port, key = sender.partition(":")[2].partition(".")[0].split("/")
        with zmq.Context() as context:
            for keys in (None, Secret("a secret, but not the cluster's").client_keys()):
                with context.socket(zmq.DEALER) as socket:
                    socket.linger = 0
                    if keys:
                        socket.curve_publickey, socket.curve_secretkey = keys
                        socket.curve_serverkey = bytes.fromhex(key)
                    socket.connect(f"tcp://{first.ip}:{port}")
                    socket.send(CODEC.encode(Hello(hybrid(), {}, Layout(), 0, b"")))
                    assert not socket.poll(1000)
        assert http.status()["workers"][0]["rejected_messages"] > 0

    if shutil.which("grpcurl"):
        name = disagg("secret", "export", tmp_path, env=env).stdout.strip()
        files = [f"-{flag}={tmp_path}/{file}.pem" for flag, file in (("cacert", "authority"), ("cert", "certificate"))]
        flags = (*files, f"-key={tmp_path}/key.pem", f"-servername={name}")
        assert "disagg.v1.Worker" in outsider.run("grpcurl", *flags, generation.listen, "list").stdout

    # Told to stop on its second host, the whole worker drains.
    halves[1].process.terminate()
    assert halves[0].await_event("worker stopped")["requests_cut_short"] == 0
    eventually(lambda: not halves[0].descendants())
    halves[1].wait()
    assert not any(secret in service.log.read_text() for service in (*halves, generation, router))


def test_ipv6_carries_everything(network, cluster, workers):
    first, second = network.host(), network.host()
    env = default_environment(DISAGG_SECRET=secrets.token_hex(16), UCX_TLS="tcp")
    options = [{"program": (*host.prefix, *DISAGG), "env": env} for host in (first, second)]
    for host in (first, second):
        host.run("ip", "address", "delete", f"{host.ip}/24", "dev", "eth0", check=True)
    cluster.worker("context", "tp=2", "--route", "ucx", "--advertise", first.ipv6, listen="[::]:9000", **options[0])
    generation = cluster.worker("generation", listen=f"[{second.ipv6}]:9000", **options[1])
    router = cluster.router([f"[{first.ipv6}]:9000"], [generation], "--host", "::1", **options[1])
    with second.entered():
        http, prompt = router.http(), workers.prompt(100)
        http.await_ready(2, pairs=1)
        workers.verify(cluster.model, prompt, http.complete(prompt))
        status = http.status()
    assert (status["transfers"], status["pairs"][0]["transport"]) == (1, "tcp")


@pytest.mark.timeout(600)
def test_under_load_every_worker_is_replaced_and_the_secret_rotated_and_no_request_fails(cluster, workers, tmp_path):
    file, old, new = tmp_path / "secret", secrets.token_hex(16), secrets.token_hex(16)
    file.write_text(old)
    services = [cluster.worker(role, "tp=1", "--secret-file", file) for role in ("context", "generation") * 2]
    router = cluster.router(services[::2], services[1::2], "--secret-file", file)
    http, done, seeds = router.http(), threading.Event(), count()
    http.await_ready(4, pairs=4)

    def client():
        answers = []
        while not done.wait(0.2):
            answers.append((prompt := workers.prompt(60, next(seeds)), http.complete(prompt, 20)))
        return answers

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            for text in (f"{old}\n{new}", new):
                file.write_text(text)
                for index, service in enumerate(services):
                    assert service.stop() == 0
                    services[index] = cluster.restart(service)
                    services[index].await_event("worker ready")
                    http.await_ready(4, pairs=4)
        finally:
            done.set()
        answers = [answer for each in clients for answer in each.result()]
    for prompt, choice in answers:
        workers.verify(cluster.model, prompt, choice)
    http.await_idle()
    eventually(lambda: len(router.events("request")) == len(answers))
    status = http.status()
    assert (status["transfers"], status["recomputes"]) == (len(answers), 0) and len(answers) > 50
    assert {tuple(worker["secret_names"]) for worker in status["workers"]} == {(Secret(new).name,)}


def test_a_rolling_upgrade_to_a_fine_tune_never_pairs_it_with_its_base(cluster, workers, tmp_path):
    """The fine-tune changes five of eight experts in fused tensors. Its own answer must come back."""
    values = checkpoints.CONFIGS["qwen3.5-moe"] | {"num_experts": 8, "moe_intermediate_size": 96}
    base = checkpoints.save(values, tmp_path / "base", save_original_format=False)
    tuned, prompt = shutil.copytree(base, tmp_path / "tuned"), workers.prompt(60)

    def tune(tensors):
        for name in (name for name in tensors if ".experts." in name):
            tensors[name][[1, 2, 3, 5, 6]] *= -1

    checkpoints.edit(tuned, tune)
    cluster.model = base
    old = cluster.worker("context")
    cluster.model = tuned
    generation, later = cluster.worker("generation", "tp=2"), f"127.0.0.1:{free_port()}"
    http = cluster.router([old, later], [generation]).http()
    http.await_ready(2)
    time.sleep(1)
    workers.verify(tuned, prompt, http.complete(prompt))
    assert http.status()["transfers"] == 0 and "differ in weights" in http.status()["pairs"][0]["problem"]
    cluster.worker("context", listen=later)
    http.await_ready(3, pairs=1)
    workers.verify(tuned, prompt, http.complete(prompt))
    assert http.status()["transfers"] == 1
