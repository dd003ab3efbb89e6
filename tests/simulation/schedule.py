"""One seeded schedule: two workers' real ranks, an engine that uses them as the docs say, and every kind of fault."""

import gc
import random
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from tests.simulation import world as fake
from transceiver import (
    CacheSpec,
    Component,
    Group,
    Incoming,
    Layout,
    Outgoing,
    Receiver,
    Sender,
    Settings,
    Shard,
    register,
    zeros,
)
from transceiver.control.messages import Begin, Verdict

FREE, SLOTS, BLOCKS, BLOCK, FP8 = 0xFF, 4, 3, 2, "float8_e5m2"
KV, STATE = ([Component("x", FP8, 2, [size])] for size in (16, 48))
SPEC = CacheSpec(2, [Group("kv", (0, 1), 2, True, KV), Group("state", (0,), 2, False, STATE)])
LAYOUTS = [Layout(), Layout(), Layout(tp=2), Layout(pp=2)]
MESSAGE_FAULTS = ("drop", "repeat", "reorder", "replay", "damage", "break")


class Rank:
    """A slot is one request's blocks and state. A free one is filled with FREE, and nothing may write to it."""

    def __init__(self, world, kind, layout, number, port, settings, leader):
        self.shard, self.node, self.free = Shard(SPEC, layout, number), world.node(port), set(range(SLOTS))
        units = len(self.shard.heads(SPEC.groups[0]))
        kv = zeros((2, SLOTS * BLOCKS, BLOCK, units, 16), torch.uint8).fill_(FREE)
        state = zeros((1, SLOTS, units, 48), torch.uint8).fill_(FREE)
        tensors = {
            group.name: {"x": [tensor[layer].view(torch.float8_e5m2) for layer in self.shard.layers_of(group)]}
            for group, tensor in zip(SPEC.groups, (kv, state), strict=True)
        }
        self.kv, self.state = kv.numpy().reshape(2, SLOTS, BLOCKS * BLOCK, units, 16), state.numpy()
        self.real = kind(register(self.shard, tensors), settings, leader, parts=fake.SimulatedParts(self.node))

    def reserve(self):
        self.free.remove(slot := min(self.free))
        self.check_untouched(slot)
        return slot, [np.arange(slot * BLOCKS, (slot + 1) * BLOCKS), [slot]]

    def release(self, slot):
        self.kv[:, slot] = self.state[:, slot] = FREE
        self.free.add(slot)

    def check_untouched(self, slot):
        assert (self.kv[:, slot] == FREE).all() and (self.state[:, slot] == FREE).all(), "a free block was written"

    def parts(self, request, slot):
        """Each is this rank's memory, and what belongs there."""
        heads = self.shard.heads(SPEC.groups[0])
        mine = slice(heads.start, heads.stop)
        parts = [(self.kv[layer, slot, : request.tokens], request.kv[layer, :, mine]) for layer in self.shard.layers]
        return parts + [(self.state[0, slot], request.state[mine])] * (0 in self.shard.layers)


class Schedule:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.world, self.requests, self.tasks = fake.World(rng), [], []
        self.layouts, self.route = (
            {kind: rng.choice(LAYOUTS) for kind in (Sender, Receiver)},
            rng.choice(["ucx", "ucx", "direct"]),
        )
        self.calm = seed % 10 == 0
        self.world.faulty, self.workers = not self.calm, {}
        for kind in self.layouts:
            self.restart(kind)

    def restart(self, kind):
        for old in getattr(self.workers.get(kind), "ranks", ()):
            self.world.kill(old.node)
        worker = self.workers[kind] = SimpleNamespace(ranks=[], broken=[], keys=set())
        clock, layout = lambda: self.world.now, self.layouts[kind]
        # The receiver's slots are not the sender's. Where nothing is damaged there is no checksum to hide a fault.
        size, checksum = 256 if kind is Sender else 160, self.world.link == "tcp"
        settings = Settings(self.route, size, 20, 12, checksum=checksum, broken=worker.broken.append, clock=clock)
        for number in range(layout.ranks):
            port, leader = 10 * (1 + (kind is Sender)) + number, worker.ranks[0].real.address if number else None
            worker.ranks.append(Rank(self.world, kind, layout, number, port, settings, leader))

    def begin(self):
        """Keys start again with the workers, as an engine's counter would."""
        sender, receiver = self.workers[Sender], self.workers[Receiver]
        if sum(not request.over for request in self.requests) >= SLOTS:
            return None
        key, tokens = (
            next(str(n) for n in range(99) if str(n) not in sender.keys | receiver.keys),
            self.rng.randint(1, 6),
        )
        data = np.random.default_rng(self.rng.getrandbits(32))
        kv, state = data.integers(0, FREE, (2, tokens, 2, 16), np.uint8), data.integers(0, FREE, (2, 48), np.uint8)
        request = SimpleNamespace(key=key, tokens=tokens, kv=kv, state=state, transfers=[], slots={}, outcomes={})
        request.receiver, request.over = receiver, False
        request.tasks = [(each, self.send(request, each)) for each in sender.ranks]
        request.tasks += [(each, self.receive(request, each, sender.ranks[0].real.address)) for each in receiver.ranks]
        sender.keys.add(key), receiver.keys.add(key)
        self.requests.append(request)
        return request

    def send(self, request, rank):
        slot, tables = rank.reserve()
        offer = rank.real.offer(request.key, request.tokens, tables)
        request.transfers.append((rank, offer))
        for stop in (self.rng.randint(0, request.tokens), None):
            yield
            if not offer.done:
                for index, (memory, truth) in enumerate(rank.parts(request, slot)):
                    if stop is None or index < len(rank.shard.layers):
                        memory[:stop] = truth[:stop]
                offer.seal(request.kv[0, 0].tobytes()) if stop is None else offer.advance(tokens=stop)
        while not offer.done:
            yield
        rank.release(slot)

    def receive(self, request, rank, sender):
        incoming = rank.real.expect(sender, request.key, request.tokens)
        request.transfers.append((rank, incoming))
        while not incoming.offered and not incoming.done:
            yield
        if not incoming.done:
            request.slots[rank], tables = rank.reserve()
            incoming.receive(tables)
        while not incoming.done:
            yield
        if not incoming.error:
            assert rank.shard.rank or incoming.note == request.kv[0, 0].tobytes(), "a wrong note was committed"
            for other in request.receiver.ranks:
                if other not in request.outcomes and other.node.alive and not request.receiver.broken:
                    assert other in request.slots, "a transfer was committed before a rank had reserved for it"
                    assert all((a == b).all() for a, b in other.parts(request, request.slots[other])), "wrong bytes"
        request.outcomes[rank] = not incoming.error
        assert len(set(request.outcomes.values())) == 1 or request.receiver.broken, "the ranks disagree"
        if rank in request.slots:
            rank.release(request.slots[rank])

    def run_engines(self, share):
        for request in self.requests:
            for entry in list(request.tasks):
                rank, task = entry
                stopped = not rank.node.alive or rank.real.error
                if stopped or (self.rng.random() < share and next(task, "ended")):
                    request.tasks.remove(entry)
            request.over = not request.tasks

    def strike(self):
        kind, what = (
            self.rng.choice([Sender, Receiver]),
            self.rng.choice(["cancel"] * 4 + ["kill", "restart", "both", "both"]),
        )
        if what == "cancel":
            live = [each for r in self.requests for rank, each in r.transfers if rank.node.alive and not each.done]
            if live:
                self.rng.choice(live).cancel()
        elif what == "kill":
            self.world.kill(self.rng.choice(self.workers[kind].ranks).node)
        else:
            for each in self.layouts if what == "both" else [kind]:
                self.restart(each)

    def supervise(self):
        for kind, worker in self.workers.items():
            if worker.broken or not all(each.node.alive for each in worker.ranks):
                self.restart(kind)

    def settle(self, seconds):
        """No more faults: all must end by itself."""
        for _ in range(seconds // 2):
            for _ in range(5000):
                self.run_engines(1)
                if not self.world.step():
                    self.run_engines(1), self.run_engines(1), self.run_engines(1)
                    if not self.world.queues:
                        break
            self.world.tick(2)
            self.supervise()

    def run(self):
        """Gives how many requests were committed, and how many failed."""
        rng, world = self.rng, self.world
        if not self.calm:
            world.faults = {fault: rng.choice([0.01, 0.05, 0.3]) for fault in MESSAGE_FAULTS if rng.random() < 0.4}
        strikes = 0 if self.calm else rng.choice([0, 0.005, 0.02, 0.05])
        for _ in range(rng.randint(50, 500)):
            if rng.random() < 0.03 and len(self.requests) < 8:
                self.begin()
            if rng.random() < strikes:
                self.strike()
            if not self.calm and rng.random() < 0.01:
                world.tick(rng.choice([0.1, 1, 1, 15]))
            if rng.random() < 0.05:
                self.supervise()
            self.run_engines(0.4)
            world.step()
        world.faults = {}
        self.settle(90)
        assert all(request.over for request in self.requests), "a transfer never ended"
        outcomes = [any(request.outcomes.values()) for request in self.requests]
        assert all(outcomes) or not self.calm, "a transfer failed for no reason"
        # A link that has lost a message shows it only when it is next used.
        assert any(self.recovers() for _ in range(4)), "the workers never recovered"
        self.check_nothing_is_left()
        return sum(outcomes), len(outcomes) - sum(outcomes)

    def recovers(self):
        request = self.begin()
        self.settle(2)
        if not request.over or not any(request.outcomes.values()):
            self.settle(60)
        return any(request.outcomes.values())

    def check_nothing_is_left(self):
        for each in (*self.workers[Sender].ranks, *self.workers[Receiver].ranks):
            counters = each.real.counters
            assert len(each.free) == SLOTS and not counters.open, "a transfer is left"
            assert not counters.buffer_used_bytes, "a slot is left"
            assert counters.peers <= len(each.node.ends), "a dead peer is left"
            for slot in range(SLOTS):
                each.check_untouched(slot)
            left = [held for held in held_by(each.real) if isinstance(held, Incoming | Outgoing | Begin | Verdict)]
            assert not left, "a transfer or a verdict is still remembered"


def held_by(rank):
    """The transceiver's objects that a rank refers to, however indirectly."""
    found, pending = {}, [rank]
    while pending:
        each = pending.pop()
        module = type(each).__module__
        is_ours = module.startswith("transceiver.") and not module.endswith((".lease", ".memory", ".jobs", ".cache"))
        if id(each) not in found and (is_ours or isinstance(each, dict | list | tuple | set | deque | partial)):
            found[id(each)] = each
            pending += gc.get_referents(each)
    return found.values()
