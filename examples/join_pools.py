"""Joins two ranks' token-major pools, with blocks of 16 tokens, into one head-major pool with blocks of 64.

Usage: join_pools.py [cpu|cuda] [tokens]. The KV is Qwen3-Next-80B-A3B's, and each rank is a process.
"""

import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection

import torch

from transceiver import CacheSpec, Component, Group, Layout, Receiver, Sender, Shard, register, zeros

LAYERS, HEADS, DIM, RUNS = 12, 2, 256, 11
PARTS = [Component(name, "bfloat16", units=HEADS, shape=(DIM,)) for name in "kv"]
SPEC = CacheSpec(LAYERS, [Group("attention", range(LAYERS), heads=16, per_token=True, components=PARTS)])


def head_of_cache(head: int, tokens: int, device: str) -> torch.Tensor:
    """Any process can draw it again, as [layer, K or V, token, dim]."""
    seeded = torch.Generator(device).manual_seed(head)
    return torch.rand(LAYERS, 2, tokens, DIM, generator=seeded, device=device, dtype=torch.bfloat16)


def context(rank: int, leader: str | None, tokens: int, device: str, pipe: Connection) -> None:
    pool, table = zeros((LAYERS, 2, tokens // 16, 16, 1, DIM), torch.bfloat16, device), torch.randperm(tokens // 16)
    pool[:, :, table, :, 0] = head_of_cache(rank, tokens, device).unflatten(2, (-1, 16))
    memory = register(Shard(SPEC, Layout(tp=2), rank), {"attention": {"k": pool[:, 0], "v": pool[:, 1]}})
    with Sender(memory, leader=leader) as sender:
        offers = [sender.offer(f"run {run}", tokens, [table]) for run in range(RUNS)]
        for offer in offers:
            offer.seal()
        pipe.send(sender.address)
        for offer in offers:
            offer.wait()
        pipe.recv()


def main(device: str = "cpu", length: str = "4096") -> None:
    tokens, pipes, addresses = -(-int(length) // 64) * 64, [], []
    for rank in range(2):
        ours, theirs = multiprocessing.Pipe()
        arguments = (rank, addresses[0] if rank else None, tokens, device, theirs)
        multiprocessing.get_context("spawn").Process(target=context, args=arguments, daemon=True).start()
        theirs.close()
        pipes.append(ours)
        addresses.append(ours.recv())

    # This pool has a tensor for each layer, as [block, head, K or V, token, dim].
    pools = [zeros((tokens // 64, HEADS, 2, 64, DIM), torch.bfloat16, device) for _ in range(LAYERS)]
    views = {name: [pool[:, :, part].transpose(1, 2) for pool in pools] for part, name in enumerate("kv")}
    table, seconds = torch.randperm(tokens // 64), []
    with Receiver(register(Shard(SPEC, Layout(), 0), {"attention": views})) as receiver:
        routes = receiver.connect(addresses[0])
        for run in range(RUNS):
            incoming = receiver.expect(addresses[0], f"run {run}", tokens)
            while not incoming.offered and not incoming.done:
                time.sleep(0.001)
            start = time.perf_counter()
            incoming.receive([table])
            incoming.wait()
            seconds.append(time.perf_counter() - start)
    for pipe in pipes:
        pipe.send("done")

    for head in range(HEADS):
        joined = torch.stack([pool[table, head].transpose(0, 1).flatten(1, 2) for pool in pools])
        assert torch.equal(joined, head_of_cache(head, tokens, device))
    size = tokens * SPEC.kv_bytes_per_token
    print(
        f"Every byte is right. {size / 1e6:.0f} MB by {routes} at {size / statistics.median(seconds) / 1e9:.1f} GB/s."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
