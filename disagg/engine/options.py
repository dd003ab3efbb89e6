"""What a worker is started with."""

from dataclasses import dataclass

from disagg.engine.flags import BATCH_SIZE, Flags
from transceiver import DEFAULT_BUFFER_BYTES, MIN_BUFFER_BYTES, Secret, Shard

POOL_SHARE = {"cpu": 0.25, "cuda": 0.7}
"""Of the memory that is free after the weights and a warm-up. The rest is for activations and transfer buffers."""

CHUNK_TOKENS = {"cpu": 512, "cuda": 8192}


@dataclass(frozen=True, kw_only=True)
class Options(Flags):
    """The engine's flags, and what each command works out for itself."""

    device: str = "cpu"
    first_gpu: int = 0
    expected_tokens: tuple[int, ...] = ()
    """The length of every request to come, if that is known. The default pool is then no larger than they can fill."""
    max_batch_size: int = BATCH_SIZE
    """Requests in one step. A worker admits that many for each stage."""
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
