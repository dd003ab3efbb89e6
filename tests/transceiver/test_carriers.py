"""A link is named for what carries its bytes, and has its checksum unless they are proven to stay on the host."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.integration.command import started
from transceiver.links.ucx import carrier
from transceiver.links.ucx.carrier import ReceivingEnd

READ = "tag_send from cuda/GPU0 length 1048576 rendezvous zero-copy read from remote cuda_ipc/cuda"
WRITE = "rndv_send from cuda/GPU0 length 1048576 zero-copy flushed write to remote cuda_ipc/cuda"
COPY = "rndv_send from host memory length 1048576 fragmented copy-in copy-out {} 6795.5 MB/s 147.16 us"


@pytest.mark.parametrize(
    ("protocol", "lanes", "on_gpu", "maps", "transport", "checksum"),
    [
        (READ, "sysv cuda_ipc", True, True, "cuda_ipc", False),
        (READ, "tcp cuda_ipc", True, True, "cuda_ipc", True),
        (READ, "sysv rc_mlx5 cuda_ipc", True, True, "cuda_ipc", True),
        (READ, "sysv rc_mlx5 cuda_ipc", True, False, "rdma", True),
        (WRITE, "sysv cuda_ipc", True, False, "shm", True),
        (WRITE, "tcp cuda_ipc", True, False, "tcp", True),
        (COPY.format("tcp/eth0"), "tcp cuda_ipc", True, True, "tcp", True),
        (COPY.format("tcp/eth0"), "tcp srd", False, False, "tcp", True),
        (COPY.format("sysv/memory"), "sysv cuda_ipc", False, False, "shm", False),
        (COPY.format("sysv/memory"), "sysv unheard_of", False, False, "shm", True),
        ("", "tcp rc_verbs", False, False, "tcp", True),
        ("", "", False, False, "other", True),
    ],
)
def test_a_lane_that_is_only_offered_names_nothing(protocol, lanes, on_gpu, maps, transport, checksum):
    end = ReceivingEnd(on_gpu, tuple(lanes.split()), maps)
    assert carrier.transport(protocol, end.lanes, end) == transport
    assert carrier.needs_checksum(transport, end.lanes, end) == checksum


EXPANDABLE = ("env", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
POD = ("unshare", "--pid", "--ipc", "--fork", "--mount-proc", "--kill-child")
NO_SHM = {"UCX_TLS": "tcp,cuda_copy,cuda_ipc"}
OURS = {"sysv": "shm", "posix": "shm", "cma": "shm", "tcp": "tcp", "cuda_ipc": "cuda_ipc"}


def largest_messages_go_by(log):
    """The last row of each of UCX_PROTO_INFO's tables is for the largest messages.

    The table for tagged messages forecasts what the receiver will do. UCX prints more only where it does otherwise.
    """
    title, last_row = (
        r"cfg#\d+ \| (tagged message|rendezvous data \w+)(?: by ucp_tag_send\*)? ",
        r"inf \|[^|]*\|([^|]*)\|",
    )
    lanes = dict(re.findall(f"{title}.*?{last_row}", log, re.DOTALL))
    lane = lanes.get("rendezvous data send") or lanes.get("rendezvous data fetch") or lanes["tagged message"]
    return OURS[re.findall(r"(\w+)/", lane)[-1]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("wrapper", "variables", "on_cpu", "on_gpu"),
    [
        ((), {}, ("shm", False), ("cuda_ipc", False)),
        (POD, {}, ("tcp", True), (None, True)),
        (EXPANDABLE, {}, None, ("shm", True)),
        (EXPANDABLE, NO_SHM, None, ("tcp", True)),
    ],
    ids=["plain", "pod", "expandable", "expandable over tcp"],
)
def test_a_link_between_processes_is_named_as_ucx_reports_it(device, tmp_path, wrapper, variables, on_cpu, on_gpu):
    """Whether a handle opens in another PID namespace depends on the driver, so there UCX alone says what is right."""
    if not (expected := on_gpu if device.type == "cuda" else on_cpu):
        pytest.skip("needs a GPU")
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    environment = os.environ | variables | {"UCX_PROTO_INFO": "y", "PYTHONPATH": os.pathsep.join(sys.path)}
    program = (sys.executable, "-m", "tests.transceiver.link_ends", device.type)
    best = "cuda_ipc" if device.type == "cuda" else "shm"
    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("a"))
        options = {"env": environment, "stderr": log, "stdin": subprocess.PIPE}
        sender = stack.enter_context(started("send", program=(*wrapper, *program), **options))
        receiver = stack.enter_context(started("receive", best, program=program, **options))
        output = receiver.communicate(sender.stdout.readline())[0]
        sender.communicate()
    assert receiver.returncode == 0, (tmp_path / "log").read_text()[-4000:]
    link, carried = json.loads(output), largest_messages_go_by((tmp_path / "log").read_text())
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU", link, "UCX:", carried)
    assert (link["transport"], link["checksum"]) == (expected[0] or carried, expected[1])
    assert link["transport"] == carried
    assert link["refusal"] is None if carried == best else f"uses {carried}, and {best} is required" in link["refusal"]
