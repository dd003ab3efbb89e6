"""The two ends of a UCX link as programs, so that each can have its own namespaces and environment."""

import json
import sys

import torch

from tests.transceiver.rigged import Rigged
from transceiver import CacheSpec, Component, Group, Incompatible, Layout, Receiver, Sender, Settings, Shard, register

SPEC = CacheSpec(1, [Group("kv", [0], 1, True, [Component("x", "float32", 1, [256])])])
BLOCKS, BLOCK = 16, 4096


def memory_of(tensor):
    return register(Shard(SPEC, Layout(), 0), {"kv": {"x": [tensor]}})


def send(contents):
    with Sender(memory_of(contents), Settings("ucx")) as sender:
        sender.offer("a", BLOCKS * BLOCK, [range(BLOCKS)]).seal()
        print(sender.address, flush=True)
        sys.stdin.read()


def receive(contents, required, way):
    address, destination, refusal = input(), torch.zeros_like(contents), None
    with Receiver(memory_of(destination), Settings("ucx"), parts=(parts := Rigged(way))) as receiver:
        (incoming := receiver.expect(address, "a", BLOCKS * BLOCK)).receive([range(BLOCKS)])
        incoming.wait()
        assert torch.equal(destination, contents)
        checksum = parts.prepared[0].checks
    with Receiver(memory_of(destination), Settings("ucx", transport=required), parts=Rigged(way)) as picky:
        try:
            picky.connect(address)
        except Incompatible as error:
            refusal = str(error)
    link = {
        "mapped": not parts.links_opened,
        "transport": incoming.receipt.flows[0].transport,
        "checksum": checksum,
        "refusal": refusal,
    }
    print(json.dumps(link | {"GB/s": round(contents.nbytes / incoming.receipt.seconds / 1e9, 2)}))


if __name__ == "__main__":
    device, role, *more = sys.argv[1:]
    numbers = torch.rand(BLOCKS, BLOCK, 1, 256, generator=torch.manual_seed(0)).to(device)
    {"send": send, "receive": receive}[role](numbers, *more)
