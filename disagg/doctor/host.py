"""GPUs, UCX, shared memory and locked memory, as this process finds them."""

import os
import resource
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import torch

from disagg.doctor.finding import Finding
from disagg.sizes import show_size
from transceiver import DEFAULT_BUFFER_BYTES, Network

_SHARED_BYTES = {False: 32 << 20, True: 1 << 30}
"""With one GPU or none, and with several. Pools and buffers do not count against /dev/shm, but UCX and NCCL do."""


@dataclass(frozen=True)
class Host:
    gpus: Sequence[str]
    driver: bool
    compiler: bool
    unconnected: Sequence[tuple[int, int]]
    """Pairs of GPUs with no peer access."""
    network: Network
    shared_bytes: int
    locked_bytes: int | None
    """None is no limit."""

    @classmethod
    def look(cls) -> "Host":
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        return cls(
            gpus=[f"{card.name} ({show_size(card.total_memory)})" for card in cards],
            driver=Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != "",
            compiler=any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))),
            unconnected=[p for p in combinations(range(len(cards)), 2) if not torch.cuda.can_device_access_peer(*p)],
            network=Network.look(),
            shared_bytes=shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0,
            locked_bytes=None if locked == resource.RLIM_INFINITY else locked,
        )

    def findings(self) -> list[Finding]:
        return [*self._gpus(), self._ucx(), self._between_hosts(), self._shared(), self._locked()]

    def _gpus(self) -> Iterator[Finding]:
        if self.driver and not self.gpus:
            remedy = "install a CUDA build of PyTorch that the driver supports, or use the CUDA image"
            yield Finding("GPUs", "there is an NVIDIA driver, and PyTorch sees no GPU", "fault", remedy)
        elif self.gpus and not self.compiler:
            yield Finding("GPUs", "Triton needs a C compiler, and there is none", "fault", "install gcc")
        else:
            yield Finding("GPUs", ", ".join(self.gpus) or "none, so workers run on the CPU")
        if self.unconnected:
            detail = "none between GPUs " + ", ".join(f"{a} and {b}" for a, b in self.unconnected)
            yield Finding("peer access", detail, "warning", "check `nvidia-smi topo -p2p r`, and ACS and the IOMMU")
        else:
            yield Finding("peer access", "between every two GPUs" if len(self.gpus) > 1 else "needs two GPUs")

    def _ucx(self) -> Finding:
        devices = defaultdict(list)
        for transport, device in self.network.devices:
            devices[transport].append(device)
        detail = ", ".join(f"{name} ({' '.join(each)})" for name, each in devices.items())
        if self.network.error:
            return Finding("UCX", self.network.error, "fault", "unset UCX_TLS and UCX_NET_DEVICES, or correct them")
        if self.gpus and "cuda_copy" not in devices:
            return Finding("UCX", f"no CUDA transport among {detail}", "fault", "add cuda_copy,cuda_ipc to UCX_TLS")
        return Finding("UCX", detail)

    def _between_hosts(self) -> Finding:
        kinds = self.network.transports
        ports = ", ".join(self.network.rdma_ports)
        if "rdma" in kinds:
            return Finding("between hosts", f"RDMA, on {ports}")
        if ports:
            detail = f"UCX does not use the RDMA ports {ports}, so caches would go over TCP"
            return Finding("between hosts", detail, "warning", Network.remedy("rdma"))
        if "tcp" not in kinds:
            return Finding("between hosts", "UCX has neither RDMA nor TCP", "warning", Network.remedy("tcp"))
        remedy = "pair workers on one host, or give the host (and the container) an RDMA device"
        return Finding("between hosts", "there is no RDMA device, so caches go over TCP", "warning", remedy)

    def _shared(self) -> Finding:
        detail = f"/dev/shm has {show_size(self.shared_bytes)} free"
        if self.shared_bytes >= _SHARED_BYTES[len(self.gpus) > 1]:
            return Finding("shared memory", detail)
        remedy = "give it 1 GiB: shm_size in compose, or an emptyDir with medium: Memory in Kubernetes"
        return Finding("shared memory", detail, "warning", remedy)

    def _locked(self) -> Finding:
        if self.locked_bytes is None:
            return Finding("locked memory", "no limit")
        detail = f"at most {show_size(self.locked_bytes)}"
        if not self.network.rdma_ports:
            return Finding("locked memory", f"{detail}, which matters only to RDMA")
        if self.locked_bytes >= 2 * max(DEFAULT_BUFFER_BYTES.values()):
            return Finding("locked memory", detail)
        remedy = "run `ulimit -l unlimited`; in compose set ulimits.memlock to -1, in Kubernetes the runtime's limit"
        return Finding("locked memory", f"{detail}, and RDMA pins the transfer buffer", "warning", remedy)
