"""A sender or a receiver in a process of its own. Most kill or freeze themselves in the middle of a transfer."""

import ctypes
import os
import random
import select
import signal
import time
from dataclasses import dataclass

import torch

from disagg.engine.processes import Children
from tests.caches import Holder, hybrid, paged_memory, unsharded
from tests.transceiver.rig import Rig, random_case
from tests.transceiver.rigged import Rigged
from transceiver.control.codec import Codec
from transceiver.control.messages import Want
from transceiver.layouts.layout import Layout
from transceiver.receiving.receiver import Receiver
from transceiver.routes.staged.messages import Taken
from transceiver.sending.sender import Sender

TOKENS = 4000


@dataclass(frozen=True)
class Up:
    address: str


def holder(device, requests=1):
    return Holder.make(hybrid(), Layout(), 0, TOKENS, random.Random(0), device, kind=paged_memory, requests=requests)


def start(target, *arguments):
    children = Children(Codec(1, Up))
    children.start("peer", target, *arguments)
    return children


def random_senders(pipe, way, device, seeds):
    for seed in seeds:
        with Rig(way, device=device, **random_case(seed)) as rig:
            request = rig.offer(rig.request())
            pipe.send(Up(rig.address))
            for offer in request.offers:
                offer.wait()
            pipe.receive()


def sender(pipe, settings, device, ending, way):
    """It stops with its offer half released. On the staged route some chunks have been announced and not yet taken."""
    held, parts = holder(device), Rigged(way)
    parts.hear = lambda message: signal.raise_signal(ending) if isinstance(message, Taken) else message
    rank, tables = Sender(held.memory, settings, parts=parts), held.reserve(TOKENS)
    held.write(unsharded(hybrid(), TOKENS), tables)
    rank.offer(f"doomed {os.getpid()}", TOKENS, tables).advance(tokens=TOKENS // 2)
    pipe.send(Up(rank.address))
    while not parts.messages(Want) or way != "direct":
        time.sleep(0.01)
    time.sleep(0.1)
    signal.raise_signal(ending)


def lavish_sender(pipe, settings, device):
    """Its pool has 500 MiB or more."""
    held = Holder.make(hybrid(), Layout(), 0, TOKENS, random.Random(0), device, requests=1024)
    rank, tables = Sender(held.memory, settings), held.reserve(TOKENS)
    assert sum(arena.nbytes for arena in held.memory.arenas) >= 500 << 20
    held.write(unsharded(hybrid(), TOKENS), tables)
    rank.offer(str(os.getpid()), TOKENS, tables).seal(b"note of %d" % os.getpid())
    pipe.send(Up(rank.address))
    signal.pause()


def receiver(pipe, settings, device, ending, way, address, keys=("doomed",)):
    """It stops as its first bytes are about to land. With no signal as `ending`, it holds the GIL until it is told."""
    held, parts = holder(device, len(keys)), Rigged(way)

    def stop(copy):
        parts.before_copy = lambda copy: None
        pipe.send(Up(""))
        signal.raise_signal(ending) if ending else hold_the_gil_until_readable(pipe.end.fileno())

    parts.before_copy = stop
    rank = Receiver(held.memory, settings, parts=parts)
    transfers = [(rank.expect(address, key, TOKENS), held.reserve(TOKENS)) for key in keys]
    for incoming, tables in transfers:
        incoming.receive(tables)
    for incoming, tables in transfers:
        incoming.wait()
        held.check(unsharded(hybrid(), TOKENS), tables)
    pipe.send(Up("every byte is right"))
    signal.pause()


def hold_the_gil_until_readable(descriptor):
    ctypes.PyDLL(None).poll((ctypes.c_int * 2)(descriptor, select.POLLIN), 1, 60_000)


def busy_sender(pipe, settings, seconds):
    """It holds the GIL, and so stalls the transceiver's loop, between its offer and its seal."""
    held, parts = holder(torch.device("cpu")), Rigged()
    rank, tables = Sender(held.memory, settings, parts=parts), held.reserve(TOKENS)
    held.write(unsharded(hybrid(), TOKENS), tables)
    offer = rank.offer("slow", TOKENS, tables)
    pipe.send(Up(rank.address))
    while not parts.messages(Want):
        time.sleep(0.01)
    ctypes.PyDLL(None).sleep(seconds)
    offer.seal(b"note of slow")
    signal.pause()
