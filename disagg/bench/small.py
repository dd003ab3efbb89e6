"""The fixed cost of a transfer: one small block by the direct route, many times in a row, between two processes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from disagg.bench.contents import Contents
from disagg.bench.workloads import Workload
from disagg.engine.messages import Crashed
from disagg.engine.processes import Children, Pipe
from disagg.errors import DisaggError
from disagg.pool import BLOCK_SIZE
from transceiver import CacheSpec, Codec, Component, Group, Layout, Receiver, Sender, Settings, Shard

_COMPONENTS = tuple(Component(name, "bfloat16", units=2, shape=(64,)) for name in "kv")
_SPEC = CacheSpec(2, (Group("attention", (0, 1), heads=2, per_token=True, components=_COMPONENTS),))
_WORKLOAD = Workload("small", _SPEC, Layout(), Layout(), BLOCK_SIZE)
_UNTIMED = 100


@dataclass(frozen=True)
class Result:
    """Each time is the mean for one transfer. Processor time counts all the threads of a process."""

    count: int
    bytes: int
    wall_seconds: float
    processor_seconds: float
    sender_processor_seconds: float
    receiver_processor_seconds: float


@dataclass(frozen=True)
class Listening:
    address: str


@dataclass(frozen=True)
class Spent:
    wall_seconds: float
    processor_seconds: float


def measure(count: int) -> Result:
    with Children(Codec(1, Listening | Spent | Crashed)) as children:
        children.start("the sender", _send, count)
        children.start("the receiver", _receive, count, children.receive_from("the sender").address)
        spent = dict(children.receive() for _ in range(2))
    sender, receiver = spent["the sender"], spent["the receiver"]
    return Result(
        count=count,
        bytes=_WORKLOAD.nbytes,
        wall_seconds=receiver.wall_seconds,
        processor_seconds=sender.processor_seconds + receiver.processor_seconds,
        sender_processor_seconds=sender.processor_seconds,
        receiver_processor_seconds=receiver.processor_seconds,
    )


def _send(pipe: Pipe, count: int) -> None:
    contents = _contents()
    contents.fill()
    sender = Sender(contents.pool.memory, Settings(route="direct"))
    pipe.send(Listening(sender.address))

    def send(key: str) -> None:
        offer = sender.offer(key, _WORKLOAD.tokens, contents.tables[0])
        offer.seal()
        offer.wait()

    _repeat(send, "untimed", _UNTIMED)
    pipe.send(_repeat(send, "timed", count))


def _receive(pipe: Pipe, count: int, sender: str) -> None:
    contents = _contents()
    receiver = Receiver(contents.pool.memory, Settings(route="direct"))

    def receive(key: str) -> None:
        incoming = receiver.expect(sender, key, _WORKLOAD.tokens)
        incoming.receive(contents.tables[0])
        incoming.wait()

    _repeat(receive, "untimed", _UNTIMED)
    contents.poison()
    spent = _repeat(receive, "timed", count)
    if not contents.intact():
        raise DisaggError("the direct route delivered wrong bytes; please report this")
    pipe.send(spent)


def _contents() -> Contents:
    torch.set_num_threads(1)
    return Contents(_WORKLOAD, Shard(_SPEC, Layout(), 0), BLOCK_SIZE, torch.device("cpu"), seed=0)


def _repeat(transfer: Callable[[str], None], prefix: str, count: int) -> Spent:
    wall, processor = time.monotonic(), time.process_time()
    for number in range(count):
        transfer(f"{prefix} {number}")
    return Spent((time.monotonic() - wall) / count, (time.process_time() - processor) / count)
