"""A link is named for what carries its bytes, and has its checksum unless it maps the sender's buffer."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.integration.command import started
from tests.transceiver.rig import Rig
from transceiver.links import network


@pytest.mark.parametrize(
    ("carriers", "device", "name"),
    [
        (["cma"], "cpu", "shm"),
        (["rc_mlx5", "rc_mlx5"], "cuda", "rdma"),
        (["srd", "tcp"], "cpu", "tcp"),
        (["cuda_ipc"], "cuda", "cuda_ipc"),
        (["cuda_copy", "tcp"], "cuda", "tcp"),
        (["unheard_of"], "cpu", "other"),
        ([], "cpu", "other"),
    ],
)
def test_a_link_is_named_for_the_slowest_transport_that_carried_its_first_read(carriers, device, name):
    assert network.slowest(carriers, device) == name


def test_no_link_uses_the_shared_queues_that_a_dead_peer_could_jam(monkeypatch):
    """If the first variable reached UCX, it would answer reads through those queues, and the link would be `shm`."""
    monkeypatch.setenv("UCX_MM_ERROR_HANDLING", "y")
    monkeypatch.setenv("UCX_TLS", "sysv,posix,tcp")
    with Rig("unmapped", source="tp=1", destination="tp=1") as rig:
        rig.check(request := rig.start())
        assert request.incoming[0].receipt.flows[0].transport == "tcp"


EXPANDABLE = ("env", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
POD = ("unshare", "--pid", "--ipc", "--fork", "--mount-proc", "--kill-child")
NO_SHM = ("env", "UCX_TLS=tcp,cuda_copy")
OURS = {"cma": "shm", "tcp": "tcp", "cuda_ipc": "cuda_ipc"}


def largest_reads_go_by(log):
    """The last row of each of UCX_PROTO_INFO's tables is for the largest reads."""
    lanes = re.findall(r"(?:inter|intra)-node cfg#\d+ \| remote memory read.*?inf \|[^|]*\|([^|]*)\|", log, re.DOTALL)
    return OURS[re.findall(r"(\w+)/", lanes[-1])[-1]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("wrapper", "way", "on_cpu", "on_gpu"),
    [
        ((), "ucx", ("shm", True), ("cuda_ipc", True)),
        ((), "unmapped", ("shm", False), ("cuda_ipc", False)),
        (NO_SHM, "ucx", ("tcp", False), ("tcp", False)),
        (POD, "ucx", ("tcp", False), (None, None)),
        (EXPANDABLE, "ucx", None, ("cuda_ipc", True)),
    ],
    ids=["plain", "unmapped", "tcp", "pod", "expandable"],
)
def test_a_link_between_processes_is_named_for_what_carries_it(device, tmp_path, wrapper, way, on_cpu, on_gpu):
    """Each case gives the transport, and whether the buffer is mapped. In a pod, both depend on the GPU's driver."""
    if not (expected := on_gpu if device.type == "cuda" else on_cpu):
        pytest.skip("needs a GPU")
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    environment = os.environ | {"UCX_PROTO_INFO": "y", "PYTHONPATH": os.pathsep.join(sys.path)}
    program = (sys.executable, "-m", "tests.transceiver.link_ends", device.type)
    best = network.WITHIN_HOST[device.type]
    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("a"))
        options = {"env": environment, "stdin": subprocess.PIPE}
        sender = stack.enter_context(
            started("send", program=(*wrapper, *program), stderr=subprocess.DEVNULL, **options)
        )
        receiver = stack.enter_context(started("receive", best, way, program=program, stderr=log, **options))
        output = receiver.communicate(sender.stdout.readline())[0]
        sender.communicate()
    assert receiver.returncode == 0, (tmp_path / "log").read_text()[-4000:]
    link = json.loads(output)
    carried = best if link["mapped"] else largest_reads_go_by((tmp_path / "log").read_text())
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU", link, "carried by:", carried)
    assert expected in ((link["transport"], link["mapped"]), (None, None))
    assert (link["transport"], link["checksum"]) == (carried, not link["mapped"])
    assert link["refusal"] is None if carried == best else f"uses {carried}, and {best} is required" in link["refusal"]
