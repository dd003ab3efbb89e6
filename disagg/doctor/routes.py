"""Cross-process access, tried for real: two processes move a cache on each route, and the bytes are compared."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from disagg.doctor.finding import Finding
from disagg.engine.messages import Crashed
from disagg.engine.processes import Children, Pipe
from disagg.errors import DisaggError
from disagg.geometry.builtin import GEOMETRIES
from disagg.geometry.config import Config
from disagg.geometry.families import describe
from disagg.geometry.kinds import Dtypes
from disagg.pool.pages import Paging
from disagg.pool.pool import Pool
from transceiver import Codec, Layout, Network, Receiver, Route, Sender, Settings, Shard

_TOKENS, _RUNS, _PATIENCE_SECONDS = 256, 3, 60
_REMEDIES = {
    "direct": "run both workers as one user in one PID namespace, with /proc mounted and no expandable CUDA segments",
    "ucx": "unset UCX_TLS and UCX_NET_DEVICES, or correct them; where process_vm_readv is denied, set UCX_TLS=^cma",
}


@dataclass(frozen=True)
class Offered:
    address: str


@dataclass(frozen=True)
class Moved:
    transport: str
    bytes_per_second: float


def findings(device: torch.device) -> Iterator[Finding]:
    routes: tuple[Route, ...] = ("direct", "ucx")
    for route in routes:
        check = f"{route} route"
        try:
            moved = _try(route, device)
        except DisaggError as error:
            yield Finding(check, str(error), "warning" if route == "direct" else "fault", _REMEDIES[route])
            continue
        detail = f"between two processes here it uses {moved.transport}, at {moved.bytes_per_second / 1e9:.2f} GB/s"
        best = "cuda_ipc" if device.type == "cuda" else "shm"
        slow = Finding(check, detail, "warning", Network.remedy(best))
        yield Finding(check, detail) if moved.transport == best else slow


def _try(route: Route, device: torch.device) -> Moved:
    with Children(Codec(1, Offered | Moved | Crashed)) as children:
        children.start("the sender", _send, route, device)
        children.start("the receiver", _receive, route, device, children.receive()[1].address)
        return children.receive()[1]


def _pool(device: torch.device) -> tuple[Pool, torch.Tensor]:
    """It holds one request. The tensor is what the sender puts in it."""
    paging = Paging(Shard(describe(Config(GEOMETRIES["Llama-3.1-8B"]), Dtypes()), Layout(), 0))
    pool = Pool(paging, paging.request_bytes(_TOKENS), device)
    return pool, torch.randint(256, pool.data.shape, dtype=torch.uint8, generator=torch.manual_seed(0)).to(device)


def _send(pipe: Pipe, route: Route, device: torch.device) -> None:
    pool, contents = _pool(device)
    pool.data.copy_(contents)
    sender, tables = Sender(pool.memory, Settings(route, timeout=_PATIENCE_SECONDS)), pool.reserve(_TOKENS)
    for run in range(_RUNS):
        sender.offer(str(run), _TOKENS, tables).seal()
    pipe.send(Offered(sender.address))
    signal.pause()


def _receive(pipe: Pipe, route: Route, device: torch.device, sender: str) -> None:
    pool, contents = _pool(device)
    receiver, tables = Receiver(pool.memory, Settings(route, timeout=_PATIENCE_SECONDS)), pool.reserve(_TOKENS)
    receipts = []
    for run in range(_RUNS):
        incoming = receiver.expect(sender, str(run), _TOKENS)
        incoming.receive(tables)
        incoming.wait()
        receipts.append(incoming.receipt)
    if not torch.equal(pool.data, contents):
        raise DisaggError("the bytes that arrived are not those that were sent")
    pipe.send(Moved(receipts[0].flows[0].transport, contents.nbytes / min(each.seconds for each in receipts)))
    signal.pause()
