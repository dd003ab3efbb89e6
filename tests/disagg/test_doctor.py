from dataclasses import replace

import pytest

from disagg.doctor.host import Host
from transceiver import Network

CUDA = [("cuda_copy", "cuda"), ("cuda_ipc", "cuda")]
PORTS = ["mlx5_0:1"]
WELL = Host(["a", "b"], True, True, [], Network([("rc_mlx5", "mlx5_0:1"), *CUDA], PORTS), 8 << 30, None)


@pytest.mark.parametrize(
    ("change", "check", "state", "remedy"),
    [
        ({"gpus": []}, "GPUs", "fault", "CUDA build"),
        ({"compiler": False}, "GPUs", "fault", "gcc"),
        ({"unconnected": [(0, 1)]}, "peer access", "warning", "nvidia-smi"),
        ({"network": Network([("rc_mlx5", "mlx5_0:1")], PORTS)}, "UCX", "fault", "cuda_copy"),
        ({"network": Network([("tcp", "eth0"), *CUDA], PORTS)}, "between hosts", "warning", "verbs"),
        ({"shared_bytes": 64 << 20}, "shared memory", "warning", "shm_size"),
        ({"locked_bytes": 8 << 20}, "locked memory", "warning", "ulimit"),
    ],
)
def test_each_fault_is_named_with_its_remedy(change, check, state, remedy):
    (finding,) = (each for each in replace(WELL, **change).findings() if each.state != "ok")
    assert (finding.check, finding.state) == (check, state) and remedy in finding.remedy


def test_a_link_needs_both_ends_and_beyond_loopback_the_secret(refused):
    assert "both ends" in refused("doctor", "--from", "127.0.0.1:1")
    assert "needs the cluster secret" in refused("doctor", "--from", "127.0.0.1:1", "--to", "192.0.2.1:1")
