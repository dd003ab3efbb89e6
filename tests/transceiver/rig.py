"""Real senders and receivers, with their sockets and UCX workers, all in the test's process."""

import itertools
import random
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from tests.caches import (
    Holder,
    converted,
    hybrid,
    paged_memory,
    random_counterpart,
    random_layout,
    random_spec,
    strided_memory,
    unsharded,
)
from tests.transceiver.rigged import Rigged, route_of
from transceiver.layouts.cache import DTYPES
from transceiver.layouts.layout import Layout
from transceiver.receiving.receiver import Receiver
from transceiver.sending.sender import Sender
from transceiver.settings import Settings


def eventually(condition, seconds=20, pause=0.002):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)


def free_gpu_bytes(device):
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def random_case(seed):
    """A rig's options."""
    rng = random.Random(seed)
    spec = random_spec(rng)
    case = {"spec": spec, "other": random_counterpart(rng, spec), "seed": seed}
    case |= {"kind": rng.choice([paged_memory, strided_memory]), "checksum": rng.random() < 0.5}
    case |= {side: random_layout(rng, spec, 4) for side in ("source", "destination")}
    lossy = tuple(f"{old}->{new}" for old, new in itertools.product(DTYPES, repeat=2))
    return case | {"tokens": rng.randint(1, 50), "lossy": lossy}


@dataclass
class Request:
    key: str
    tokens: int
    whole: dict
    offers: list = ()
    sources: list = ()
    incoming: list = ()
    tables: list = ()
    replicas: tuple = (0, 0)


class Rig(ExitStack):
    def __init__(self, way, spec=None, source="tp=2", destination="pp=2", tokens=40, seed=0, **options):
        super().__init__()
        self.spec, self.tokens, self.rng = spec or hybrid(), tokens, random.Random(seed)
        self.device = options.pop("device", torch.device("cpu"))
        self.memory = {"kind": options.pop("kind", paged_memory), "requests": options.pop("requests", 2)}
        receiving, self.other = options.pop("receiving", {}), options.pop("other", self.spec)
        devices = self.device, options.pop("receiving_device", self.device)
        self.way, self.parts = way, {}
        """The `Rigged` parts of each rank."""
        self.settings = Settings(route_of(way), **{"buffer_bytes": 4096, "timeout": 20} | options)
        self.sources, self.senders = self.worker(Sender, source, self.settings)
        self.destinations, self.receivers = self.worker(
            Receiver, destination, replace(self.settings, **receiving), self.other, devices[1]
        )
        self.address = self.senders[0].address

    def worker(self, kind, layout, settings, spec=None, device=None):
        layout, holders, ranks = Layout.parse(str(layout)), [], []
        for rank in range(layout.ranks):
            holders.append(
                Holder.make(
                    spec or self.spec, layout, rank, self.tokens, self.rng, device or self.device, **self.memory
                )
            )
            parts, leader = Rigged(self.way), ranks[0].address if ranks else None
            ranks.append(self.enter_context(kind(holders[-1].memory, settings, leader, parts=parts)))
            self.parts[ranks[-1]] = parts
        return holders, ranks

    def request(self, key="a", tokens=None):
        tokens = tokens or self.tokens
        replicas = [self.rng.randrange(side[0].shard.layout.attention_dp) for side in (self.senders, self.receivers)]
        return Request(key, tokens, unsharded(self.spec, tokens, self.rng.randrange(2**32)), replicas=replicas)

    def offer(self, request, seal=True, write=True, timeout=None):
        request.sources = [holder.reserve(request.tokens) for holder in self.sources]
        request.offers = []
        for holder, sender, tables in zip(self.sources, self.senders, request.sources, strict=True):
            if write and sender.shard.replica == request.replicas[0]:
                holder.write(request.whole, tables)
            request.offers.append(sender.offer(request.key, request.tokens, tables, request.replicas[0], timeout))
            if seal:
                request.offers[-1].seal(b"note of " + request.key.encode())
        return request

    def expect(self, request, timeout=None):
        request.incoming = [each.expect(self.address, request.key, request.tokens, timeout) for each in self.receivers]
        return request

    def receive(self, request, have=0):
        request.tables = [holder.reserve(request.tokens) for holder in self.destinations]
        for incoming, tables in zip(request.incoming, request.tables, strict=True):
            incoming.receive(tables, have, request.replicas[1])
        return request

    def start(self, key="a", tokens=None, **options):
        return self.receive(self.expect(self.offer(self.request(key, tokens), **options)))

    def check(self, request, have=0):
        for transfer in (*request.incoming, *request.offers):
            transfer.wait()
        assert request.incoming[0].note == b"note of " + request.key.encode()
        for holder, tables in zip(self.destinations, request.tables, strict=True):
            holder.converts = self.other != self.spec
            holder.check(self.wanted(request, holder), tables, have)

    def wanted(self, request, holder):
        mine = holder.memory.shard.replica == request.replicas[1]
        return converted(request.whole, self.spec, self.other) if mine else {}

    def check_alone(self, request):
        """As `check`, and nothing else in any pool was written."""
        self.check(request)
        for holder, tables in zip(self.destinations, request.tables, strict=True):
            holder.check_nothing_else(self.wanted(request, holder), tables)

    def idle(self):
        ranks = (*self.senders, *self.receivers)
        return not any(rank.counters.open or rank.counters.buffer_used_bytes for rank in ranks)
