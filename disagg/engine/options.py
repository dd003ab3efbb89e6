"""What a worker is started with."""

from dataclasses import dataclass

from disagg.pool.pages import BLOCK_SIZE
from transceiver import DEFAULT_BUFFER_BYTES, MIN_BUFFER_BYTES, Route, Secret, Shard

POOL_SHARE = {"cpu": 0.25, "cuda": 0.7}
"""Of the memory that is free after the weights and a warm-up. The rest is for activations and transfer buffers."""

CHUNK_TOKENS = {"cpu": 512, "cuda": 8192}


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    route: Route = "auto"
    first_gpu: int = 0
    pool_bytes: int | None = None
    """For each rank. By default a share of the device's free memory."""
    expected_tokens: tuple[int, ...] = ()
    """The length of every request to come, if that is known. The default pool is then no larger than they can fill."""
    host_pool_bytes: int = 0
    block_size: int = BLOCK_SIZE
    reuse: bool = True
    snapshot_interval: int | None = None
    buffer_bytes: int | None = None
    buffer_tokens: int | None = None
    """Sets the transfer buffer to this rank's share of a request that long."""
    max_batch_size: int = 32
    """Requests in one step. A worker admits that many for each stage."""
    draft_tokens: int = 0
    cuda_graphs: bool = True
    chunk_tokens: int | None = None
    """The most tokens of prompts in one step. By default it suits the device."""
    overlap: bool = True
    """Let the cache leave while prefill runs."""
    transfer_timeout: float = 600.0
    step_timeout: float = 600.0
    checksum: bool | None = None
    host: str = "127.0.0.1"
    """This and the next four are the transceiver's settings of the same names."""
    advertise: str | None = None
    ports: range | None = None
    secrets: tuple[Secret, ...] = ()
    transport: str | None = None
    port: int = 0
    """Where the worker serves. Ranks on other hosts are told rank 0's."""

    @property
    def step_tokens(self) -> int:
        return self.chunk_tokens or CHUNK_TOKENS[self.device]

    def buffer_cap(self, shard: Shard) -> int:
        if self.buffer_tokens:
            return max(MIN_BUFFER_BYTES, shard.request_bytes(self.buffer_tokens))
        return DEFAULT_BUFFER_BYTES[self.device] if self.buffer_bytes is None else self.buffer_bytes
