"""The parts that a simulated rank is given: its loop, sockets, copier and link. Nothing happens until it is picked."""

import ctypes
import threading
from collections import defaultdict, deque
from functools import partial
from itertools import count
from types import SimpleNamespace

from transceiver import Address, Incompatible, PeerLost, SetupError
from transceiver.control import messages as m
from transceiver.copy.cpu import kernel
from transceiver.errors import ProtocolError
from transceiver.links.interface import Link
from transceiver.links.mapped import MappedLinker
from transceiver.parts import CODEC, Parts


class World:
    """Each queue is something that happens in order: one way of a connection, a copier, a loop, a read."""

    def __init__(self, rng):
        self.rng, self.now, self.faults = rng, 0.0, {}
        self.queues, self.nodes, self.buffers = defaultdict(deque), {}, {}
        self.history, self.serial = defaultdict(list), count()
        self.faulty, self.link = False, rng.choice(["mapped", "shm", "tcp"])

    def happens(self, fault):
        return fault in self.faults and self.rng.random() < self.faults[fault]

    def later(self, queue, node, action):
        self.queues[queue].append((node, action))

    def step(self):
        """Returns False if nothing is left to happen."""
        if not self.queues:
            return False
        key = self.rng.choice(list(self.queues))
        node, action = self.queues[key].popleft()
        if not self.queues[key]:
            del self.queues[key]
        if node.alive:
            action()
            # A slot that has been given back may hold anything from then on.
            if node.buffer and not node.buffer.used_bytes:
                ctypes.memset(node.buffer.address, 0xEE, node.buffer.size)
        return True

    def tick(self, seconds):
        self.now += seconds
        for node in list(self.nodes.values()):
            if node.alive:
                node.loop.tick()

    def node(self, port):
        """A rank's process. One that restarts has the same port, and none of the old one's connections."""
        node = self.nodes[port] = SimpleNamespace(port=port, alive=True, ends=[], world=self, buffer=None)
        return node

    def kill(self, node):
        node.alive = False
        for end in list(node.ends):
            end.drop()


class Loop:
    def __init__(self, node, tick):
        self.node, self.tick, self.lock, self._deferred = node, tick, threading.RLock(), deque()
        node.loop = self

    def start(self):
        pass

    finish_offloaded = start

    def offload(self, work, done=lambda outcome: None):
        def run():
            try:
                outcome = work()
            except Exception as error:
                assert self.node.world.faulty, error
                outcome = error
            later(partial(done, outcome))

        later = partial(self.node.world.later, next(self.node.world.serial), self.node)
        later(run)

    def serial(self, function, *arguments):
        function(*arguments)

    def soon(self, action):
        self._deferred.append(action)
        self.node.world.later(self, self.node, self.flush)

    def flush(self):
        while self._deferred:
            self._deferred.popleft()()


class End:
    """Of a connection. It serves as the `Channel`."""

    def __init__(self, node, handler, called):
        self.node, self.handler, self.called, self.other, self.open = node, handler, called, None, True
        self.watched = not called
        node.ends.append(self)

    def send(self, message):
        if not (self.open and self.other):
            return
        world, data = self.node.world, CODEC.encode(message)
        past, copies = world.history[self.node.port, self.other.node.port], [data]
        if not isinstance(message, m.Join):
            copies = [data] * (0 if world.happens("drop") else 1 + world.happens("repeat"))
            # Even from an earlier life of either rank.
            stale = world.happens("replay") and [
                each for each in past if each[0] == getattr(message, "key", type(message))
            ]
            copies += [world.rng.choice(stale or past)[1]] if past and stale is not False else []
            past.append((getattr(message, "key", type(message)), data))
        for each in copies:
            queue = next(world.serial) if world.happens("reorder") else self
            world.later(queue, self.other.node, partial(self.other.hear, each))

    def hear(self, data):
        """As `Control` does."""
        try:
            if self.open:
                self.handler(self, CODEC.decode(data))
                self.watched = True
        except Incompatible as error:
            refusal = m.Refused(m.Failure.of(error))
            self.send(refusal) if self.called else self.handler(self, refusal)
        except (ProtocolError, SetupError):
            assert self.node.world.faulty

    def drop(self):
        """The other end notices after it has read what was on the way."""
        if self.open:
            self.open = False
            self.node.ends.remove(self)
            if self.other:
                self.node.world.later(self, self.other.node, self.other.lose)

    def lose(self):
        """`Control` watches a caller only once it has accepted a message from it."""
        if self.open:
            self.drop()
            if self.watched:
                self.handler(self, m.Refused(m.Failure.of(PeerLost("the peer is dead"))))


class Control:
    def __init__(self, node, handler):
        self.node, self.address, self.rejected = node, Address("127.0.0.1", node.port), 0
        self.node.handler = handler

    def dial(self, address, handler):
        world, end = self.node.world, End(self.node, handler, called=False)
        if (peer := world.nodes[address.port]).alive:
            end.other = End(peer, peer.handler, called=True)
            end.other.other = end
        else:
            world.later(end, self.node, end.lose)
        return end

    def hang_up(self, end):
        end.drop()

    def tick(self):
        pass

    close = tick


class Copier:
    """A copy happens in two halves, so that anything else may happen in its middle. Some are done at once."""

    def __init__(self, node):
        self._world, self._later = node.world, partial(node.world.later, self, node)
        self.after_caller = partial(node.world.later, (self, "caller"), node)

    def after_copies(self, done):
        self._later(partial(done, None))

    def copy(self, copy, done):
        def run(half):
            value = kernel.run(copy, half, 2)
            if copy.checksum:
                copy.checksum.add(value)

        at_once = self not in self._world.queues and self._world.rng.random() < 0.2
        for action in (partial(run, 0), partial(run, 1), partial(done, None)):
            action() if at_once else self._later(action)

    def prepare(self, *_):
        pass

    follow_caller = close = prepare


class SlowLink(Link):
    """Reads end in any order. One from a dead sender fails or stalls, and any other gets whatever is there."""

    def __init__(self, node, sender):
        self.transport, self._node, self._sender, self._reads, self._open = node.world.link, node, sender, [], True

    def read(self, offset, slot, done):
        world = self._node.world
        later = partial(world.later, next(world.serial), self._node)

        def end(error):
            if end in self._reads:
                self._reads.remove(end)
                done(error)

        def move():
            if end not in self._reads:
                return
            assert slot.units, "a read is using a slot that was given back"
            if not self._open or world.happens("break") or (not self._sender.alive and world.rng.random() < 0.5):
                later(partial(end, ConnectionError("the link is down")))
            elif self._sender.alive:
                data = bytearray(ctypes.string_at(self._sender.buffer.address + offset, slot.size))
                if self.transport == "tcp" and world.happens("damage"):
                    data[world.rng.randrange(len(data))] ^= 1 << world.rng.randrange(8)
                ctypes.memmove(slot.address, bytes(data), slot.size)
                later(partial(end, None))

        self._reads.append(end)
        later(move)

    def close(self):
        self._open = False
        for end in self._reads:
            self._node.world.later(self, self._node, partial(end, ConnectionError("the link is closed")))


class SlowLinker:
    name = "slow"

    def __init__(self, node):
        self._node, self.card = node, b"%d" % next(node.world.serial)
        node.world.buffers[self.card] = node

    def open(self, card, size):
        return SlowLink(self._node, self._node.world.buffers[card])

    def close(self):
        pass


class SimulatedParts(Parts):
    def __init__(self, node):
        self._node = node

    def loop(self, device, tick, failed):
        return Loop(self._node, tick)

    def control(self, settings, loop, handler):
        return Control(self._node, handler)

    def copier(self, memory, loop):
        return Copier(self._node)

    def linkers(self, settings, loop, buffer, host):
        self._node.buffer = buffer
        return [MappedLinker(buffer) if self._node.world.link == "mapped" else SlowLinker(self._node)]
