"""A sender or a receiver in a process of its own. Most kill or freeze themselves in the middle of a transfer."""

import os
import random
import resource
import signal
import time
from dataclasses import dataclass

import torch

from disagg.engine.processes import Children
from tests.caches import Holder, hybrid, paged_memory, unsharded
from tests.transceiver.rig import Rig, random_case
from transceiver.control.codec import Codec
from transceiver.layouts.layout import Layout
from transceiver.links.ucx import ucp
from transceiver.receiving.incoming import Incoming
from transceiver.receiving.receiver import Receiver
from transceiver.sending.sender import Sender

TOKENS = 4000


@dataclass(frozen=True)
class Up:
    address: str


def holder(device):
    return Holder.make(hybrid(), Layout(), 0, TOKENS, random.Random(0), device, kind=paged_memory, requests=1)


def start(target, *arguments):
    children = Children(Codec(1, Up))
    children.start("peer", target, *arguments)
    return children


def random_senders(pipe, route, device, seeds):
    for seed in seeds:
        with Rig(route, device=device, **random_case(seed)) as rig:
            request = rig.offer(rig.request())
            pipe.send(Up(rig.address))
            for offer in request.offers:
                offer.wait()
            pipe.receive()


def sender(pipe, settings, device, ending, tls):
    """On the UCX route it stops with a message announced and not sent. On the direct one, with its offer half ready."""
    os.environ.update(tls)
    held = holder(device)
    rank, tables = Sender(held.memory, settings), held.reserve(TOKENS)
    held.write(unsharded(hybrid(), TOKENS), tables)
    offer = rank.offer("doomed", TOKENS, tables)
    offer.advance(tokens=TOKENS // 2)
    send, sent = ucp.send, []

    def stop_after_the_warm_up(*arguments):
        sent.append(arguments)
        if len(sent) == 4:
            os.kill(os.getpid(), ending)
        return send(*arguments)

    ucp.send = stop_after_the_warm_up
    pipe.send(Up(rank.address))
    while not offer.readers or settings.route == "ucx":
        time.sleep(0.01)
    time.sleep(0.1)
    os.kill(os.getpid(), ending)


def lavish_sender(pipe, settings, device):
    """Its pool has 500 MiB or more."""
    held = Holder.make(hybrid(), Layout(), 0, TOKENS, random.Random(0), device, requests=1024)
    rank, tables = Sender(held.memory, settings), held.reserve(TOKENS)
    assert sum(arena.nbytes for arena in held.memory.arenas) >= 500 << 20
    held.write(unsharded(hybrid(), TOKENS), tables)
    rank.offer(str(os.getpid()), TOKENS, tables).seal(b"note of %d" % os.getpid())
    pipe.send(Up(rank.address))
    signal.pause()


def crashing_sender(pipe, settings):
    """It faults while UCX copies its first chunk into the receiver's queue."""
    os.environ.update(UCX_HANDLE_ERRORS="none", UCX_ERROR_SIGNALS="")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    held = holder(torch.device("cpu"))
    rank = Sender(held.memory, settings)
    offer, send = rank.offer("doomed", TOKENS, held.reserve(TOKENS)), ucp.send
    pipe.send(Up(rank.address))
    while not offer.readers:
        time.sleep(0.01)
    ucp.send = lambda endpoint, address, size, tag: send(endpoint, 8, size, tag)
    offer.advance(tokens=2)
    signal.pause()


def receiver(pipe, settings, device, ending, tls, address):
    """It stops as its first bytes are about to land."""
    os.environ.update(tls)
    held = holder(device)
    Incoming.write = lambda *_: os.kill(os.getpid(), ending)
    rank = Receiver(held.memory, settings)
    rank.expect(address, "doomed", TOKENS).receive(held.reserve(TOKENS))
    signal.pause()


def busy_sender(pipe, settings, seconds):
    """It holds the GIL, and so stalls the transceiver's loop, between its offer and its seal."""
    import ctypes

    held = holder(torch.device("cpu"))
    rank, tables = Sender(held.memory, settings), held.reserve(TOKENS)
    held.write(unsharded(hybrid(), TOKENS), tables)
    offer = rank.offer("slow", TOKENS, tables)
    pipe.send(Up(rank.address))
    while not offer.readers:
        time.sleep(0.01)
    ctypes.PyDLL(None).sleep(seconds)
    offer.seal(b"note of slow")
    signal.pause()
