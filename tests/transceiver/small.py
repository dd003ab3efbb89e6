"""A sender and a receiver over tensors so small that a test can name every block."""

import itertools
from contextlib import contextmanager

import torch

from tests.transceiver.rigged import Rigged
from transceiver import (
    CacheSpec,
    Component,
    Group,
    Layout,
    Receiver,
    Sender,
    Settings,
    Shard,
    register,
    zeros,
)

PART = [Component("x", "float32", 1, [4])]
BLOCK = 4


def kv_memory(*layers, window=0):
    spec = CacheSpec(len(layers), [Group("kv", range(len(layers)), 1, True, PART, window)])
    return register(Shard(spec, Layout(), 0), {"kv": {"x": layers}})


def hybrid_memory(kv, state):
    """Each is one layer's view."""
    parts = [Component("x", "float32", 1, state.shape[2:])]
    spec = CacheSpec(2, [Group("kv", [0], 1, True, PART), Group("state", [1], 1, False, parts)])
    return register(Shard(spec, Layout(), 0), {"kv": {"x": [kv]}, "state": {"x": [state]}})


def blocks(device="cpu"):
    return torch.zeros(8, BLOCK, 1, 4, device=device)


class Ends:
    """A sender whose offers hold random numbers in its first blocks, and a receiver that fills `destination`."""

    def __init__(self, sender, receiver, source, destination, parts):
        self.parts = parts
        """The receiver's."""
        self.sender, self.receiver, self.source, self.destination = sender, receiver, source, destination
        self.offers, self._keys = [], map(str, itertools.count())

    def expect(self, tokens=2 * BLOCK, seal=False):
        self.offers.append(self.sender.offer(key := next(self._keys), tokens, [range(8)]))
        if seal:
            self.offers[-1].seal()
        return self.receiver.expect(self.sender.address, key, tokens)


@contextmanager
def connected(route="ucx", window=0, device="cpu"):
    source = (zeros(blocks().shape, torch.float32) if route == "direct" else blocks(device)).uniform_(1, 2)
    destination, settings = blocks(device), Settings(route, 4096, timeout=20)
    with (
        Sender(kv_memory(source, window=window), settings) as sender,
        Receiver(kv_memory(destination, window=window), settings, parts=(parts := Rigged())) as receiver,
    ):
        yield Ends(sender, receiver, source, destination, parts)
