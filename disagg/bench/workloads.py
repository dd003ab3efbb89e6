"""What is moved, and between which layouts."""

from dataclasses import dataclass

from disagg.pool import BLOCK_SIZE
from transceiver import CacheSpec, Layout, Volume, plan

METHODS = ("copy", "direct", "ucx", "nixl", "nixl-large-blocks", "nixl-per-request")
ON_REQUEST = ("ucx-checksum", "ucx-unmapped")
WAITS = ("block", "worker", "connector")
WORKLOADS = {
    "A": ("Qwen3-Next-80B-A3B", "tp=2", "tp=1", 32768),
    "B": ("Nemotron-3-Super", "tp=1", "tp=4", 1024),
    "C": ("Nemotron-3-Nano", "tp=2,pp=2", "pp=3", 8192),
    "D": ("Llama-3.1-8B", "tp=1", "tp=1", 128),
}


@dataclass(frozen=True)
class Workload:
    name: str
    spec: CacheSpec
    context: Layout
    generation: Layout
    tokens: int
    requests: int = 1
    """That many move at once."""

    @property
    def nbytes(self) -> int:
        pairs = plan(self.spec, self.context, self.generation)
        return self.requests * sum(sum(Volume(self.spec, pieces)(self.tokens)) for pieces in pairs.values())

    def block_size(self, method: str) -> int:
        return self.large_block_size() if method in ("nixl-large-blocks", "nixl-per-request") else BLOCK_SIZE

    def large_block_size(self) -> int:
        """The fewest tokens, in whole blocks, at which a layer's KV block holds a layer's state on every rank."""
        blocks = [
            -(-shard.layer_bytes(state) // (BLOCK_SIZE * shard.layer_bytes(kv)))
            for shard in self.context.shards(self.spec) + self.generation.shards(self.spec)
            for state in self.spec.groups
            for kv in self.spec.groups
            if kv.per_token and not state.per_token
        ]
        return BLOCK_SIZE * max(blocks, default=1)
