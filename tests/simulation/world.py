"""Stand-ins for a rank's loop, sockets, lane and UCX worker. Nothing happens until the schedule picks it."""

import ctypes
import threading
from collections import defaultdict, deque
from functools import partial
from itertools import count
from types import SimpleNamespace

from transceiver.control import messages as m
from transceiver.control.address import Address
from transceiver.copy.cpu import kernel as cpu
from transceiver.copy.jobs import ALIGN
from transceiver.errors import Incompatible, PeerLost, ProtocolError, SetupError
from transceiver.links.ucx.worker import Arrival


class World:
    """Each queue is something that happens in order: one way of a connection, a lane, a loop, a UCX endpoint."""

    def __init__(self, rng):
        self.rng, self.now, self.faults = rng, 0.0, {}
        self.queues, self.nodes, self.workers = defaultdict(deque), {}, {}
        self.history, self.serial = defaultdict(list), count()
        self.eager, self.transport = rng.random() < 0.3, rng.choice(["shm", "tcp"])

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
        return True

    def tick(self, seconds):
        self.now += seconds
        for node in list(self.nodes.values()):
            if node.alive:
                node.loop.tick()

    def node(self, port):
        """A rank's process. One that restarts has the same port, and none of the old one's connections."""
        node = self.nodes[port] = SimpleNamespace(port=port, alive=True, ends=[], world=self)
        return node

    def kill(self, node):
        node.alive = False
        for end in list(node.ends):
            end.drop()


class Loop:
    def __init__(self, node, tick, failed, linger, context):
        self.node, self.tick, self.lock, self.sources, self._deferred = node, tick, threading.RLock(), [], deque()
        node.loop = self

    def start(self):
        pass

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
        world, data = self.node.world, m.CODEC.encode(message)
        past, copies = world.history[self.node.port, self.other.node.port], [data]
        if not isinstance(message, m.Join):
            copies = [data] * (0 if world.happens("drop") else 1 + world.happens("repeat"))
            # Even from an earlier life of either rank.
            stale = world.happens("replay") and [each for each in past if each[0] == getattr(message, "key", 0)]
            copies += [world.rng.choice(stale or past)[1]] if past and stale is not False else []
            past.append((getattr(message, "key", None), data))
        for each in copies:
            queue = next(world.serial) if world.happens("reorder") else self
            world.later(queue, self.other.node, partial(self.other.hear, each))

    def hear(self, data):
        """As `Control` does."""
        try:
            if self.open:
                self.handler(self, m.CODEC.decode(data))
                self.watched = True
        except Incompatible as error:
            refusal = m.Refused(m.Failure.of(error))
            self.send(refusal) if self.called else self.handler(self, refusal)
        except (ProtocolError, SetupError):
            assert self.node.world.workers["faulty"]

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
    def __init__(self, settings, handler, loop):
        self.node, self.host, self.address = loop.node, "127.0.0.1", Address("127.0.0.1", loop.node.port)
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


class Lane:
    """A copy happens in two halves, so that anything else may happen in its middle."""

    def __init__(self, device, loop, check_memory):
        self._later = partial(loop.node.world.later, self, loop.node)
        self.after_caller, self.after_copies = partial(loop.node.world.later, (self, "caller"), loop.node), self._later

    def copy(self, copy, done):
        start, stop = copy.span.start, copy.span.stop
        middle = start + (stop - start) // (2 * ALIGN) * ALIGN

        def run(first, last):
            value = cpu.run(
                copy._replace(span=copy.span._replace(start=first, stop=last), buffer=copy.buffer + first - start)
            )
            if copy.tally:
                copy.tally.add(value)

        for action in (partial(run, start, middle), partial(run, middle, stop), partial(done, None)):
            self._later(action)

    def prepare(self, *_):
        pass

    follow_caller = close = prepare


class Operation:
    """A send or a receive. UCX may touch its slot until it reports."""

    def __init__(self, ucx, endpoint, slot, done):
        self.ucx, self.slot, self.done, self.ended = ucx, slot, done, False
        endpoint.operations.append(self)

    def address(self):
        assert self.slot._units or self.slot.address not in self.ucx.buffer, "UCX is using a slot that was given back"
        return self.slot.address

    def end(self, error=None):
        if not self.ended:
            self.ended = True
            self.ucx.world.later(self.ucx, self.ucx.node, partial(self.done, error))


class Ucx:
    def __init__(self, buffer, host, settings, loop, arrived, broken):
        self.node, self.world, self.arrived, self.unclaimed = loop.node, loop.node.world, arrived, []
        self.address = b"%d" % next(self.world.serial)
        self.buffer = range(buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes)
        self.world.workers[self.address] = self

    def require(self, transport):
        pass

    def connect(self, address, done):
        lane = {"shm": "sysv", "tcp": "tcp"}[self.world.transport]
        endpoint = SimpleNamespace(peer=self.world.workers[address], operations=[], open=True)
        endpoint.lanes, endpoint.protocol = (lane,), f"copy-in copy-out {lane}/device"
        self.world.later(self, self.node, partial(done, None))
        return endpoint

    def disconnect(self, endpoint):
        endpoint.open = False
        for operation in endpoint.operations:
            operation.end(ConnectionError("closed"))

    def send(self, endpoint, slot, tag, done):
        send, peer = Operation(self, endpoint, slot, done), endpoint.peer
        if not endpoint.open:
            return send.end(ConnectionError("closed"))
        send.data = ctypes.string_at(send.address(), slot.size) if self.world.eager else None
        if send.data:
            send.end()

        def arrive():
            peer.unclaimed.append(arrival := Arrival(tag, slot.size, send))
            peer.arrived(arrival)

        self.world.later((self, peer), peer.node, arrive)

    def receive(self, endpoint, arrival, slot, done):
        receive, send = Operation(self, endpoint, slot, done), arrival.message
        self.unclaimed.remove(arrival)

        def move():
            if not endpoint.open:
                receive.end(ConnectionError("closed"))
            elif send.data or (send.ucx.node.alive and not send.ended):  # Otherwise it stalls, as over shared memory.
                data = bytearray(send.data or ctypes.string_at(send.address(), arrival.size))
                if self.world.transport == "tcp" and self.world.happens("damage"):
                    data[self.world.rng.randrange(len(data))] ^= 1 << self.world.rng.randrange(8)
                ctypes.memmove(receive.address(), bytes(data), slot.size)
                receive.end()
            send.end()

        self.world.later((self, "receiving"), self.node, move)

    def discard(self, arrival):
        self.unclaimed.remove(arrival)
        arrival.message.end()

    def close(self):
        pass
