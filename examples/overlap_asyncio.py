"""Send a prompt's KV while it is still being computed, between two asyncio engines.

    python examples/overlap_asyncio.py

The context engine releases each chunk of the prompt as soon as it has written it. By the time that the prefill ends,
only the last chunk is left to move. Both engines run in this one process, and each would have its own in service.
"""

import asyncio

import torch

from transceiver import CacheSpec, Component, Group, Layout, Memory, Receiver, Sender, Shard, register, zeros

LAYERS, BLOCKS, BLOCK, TOKENS, CHUNK = 8, 256, 16, 2048, 256
PARTS = [Component(name, torch.bfloat16, units=4, shape=(64,)) for name in "kv"]
SPEC = CacheSpec(LAYERS, [Group("attention", range(LAYERS), heads=16, per_token=True, components=PARTS)])


def new_pool() -> tuple[torch.Tensor, Memory]:
    pool = zeros((LAYERS, 2, BLOCKS, BLOCK, 4, 64), torch.bfloat16)
    return pool, register(Shard(SPEC, Layout(), rank=0), {"attention": {"k": pool[:, 0], "v": pool[:, 1]}})


async def prefill(sender: Sender, pool: torch.Tensor, blocks: list[int]) -> None:
    """Offer the request as it is admitted, and give the offer its blocks chunk by chunk."""
    async with sender.offer("request", TOKENS, timeout=10) as offer:
        for start in range(0, TOKENS, CHUNK):
            written = blocks[start // BLOCK : (start + CHUNK) // BLOCK]
            await asyncio.sleep(0.02)  # The model runs here.
            pool[:, :, written] = torch.rand_like(pool[:, :, written])
            offer.extend({"attention": written})
            offer.advance(tokens=start + CHUNK)
        offer.seal(b"the first token")
        await offer  # The blocks may be used again after this.


async def take_over(receiver: Receiver, sender: str, blocks: list[int]) -> None:
    """Reserve blocks only once the request is on offer, so that the two pools never wait for each other."""
    async with receiver.expect(sender, "request", TOKENS, timeout=10) as incoming:
        await incoming.until_offered()
        incoming.receive({"attention": blocks})
        await incoming
    print(f"Decoding can start from {incoming.note.decode()}.")


async def main() -> None:
    (source, sending), (destination, receiving) = new_pool(), new_pool()
    read, written = (torch.randperm(BLOCKS)[: TOKENS // BLOCK].tolist() for _ in range(2))
    with Sender(sending) as sender, Receiver(receiving) as receiver:
        async with asyncio.TaskGroup() as engines:
            engines.create_task(prefill(sender, source, read))
            engines.create_task(take_over(receiver, sender.address, written))
        assert torch.equal(source[:, :, read], destination[:, :, written])
        print(f"All {receiver.counters.received_bytes:,} bytes are right.")


if __name__ == "__main__":
    asyncio.run(main())
