"""The options of every subcommand that starts workers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from disagg.cli import options
from disagg.errors import DisaggError
from disagg.sizes import parse_size

if TYPE_CHECKING:
    from disagg.engine.options import Options
    from disagg.models.decoder import Model


@dataclass(frozen=True)
class EngineFlags:
    dtype: Annotated[
        str | None, Option("--dtype", metavar="DTYPE", help="By default float32 on the CPU, the model's own on a GPU.")
    ] = None
    state_dtype: options.StateDtype = None
    device: options.Device = None
    route: options.Route = options.RouteName.auto
    pool_size: Annotated[
        str | None, Option(metavar="SIZE", help="Each rank's budget for KV and state. By default it suits the device.")
    ] = None
    host_pool_size: Annotated[
        str, Option(metavar="SIZE", help="Each rank's host memory for evicted blocks and snapshots.")
    ] = "0"
    reuse: Annotated[bool, Option(help="Keep prompts' KV and state snapshots for later prompts.")] = True
    snapshot_interval: Annotated[
        int | None, Option(min=1, help="Tokens between snapshots. By default those whose KV weighs one state.")
    ] = None
    draft_tokens: Annotated[int, Option(min=0, max=32, help="Verify n-gram drafts of this length.")] = 0
    cuda_graphs: Annotated[bool, Option(help="Run answers' steps and small prefills from CUDA graphs.")] = True
    block_size: Annotated[int, Option(min=1, max=4096, help="Tokens in a KV block.")] = 16
    transfer_buffer_size: options.BufferSize = None
    max_tokens_in_buffer: Annotated[
        int | None, Option(min=1, help="Set that cap to each rank's share of a request this long.")
    ] = None
    chunk_size: Annotated[
        int | None, Option(min=1, help="Tokens of prompts in one step. By default 512 on the CPU, 8192 on a GPU.")
    ] = None
    overlap: Annotated[bool, Option(help="Let the cache leave while prefill runs.")] = True
    transfer_timeout: Annotated[float, Option(min=0.001, help="Seconds that a transfer may go without progress.")] = 600
    step_timeout: Annotated[float, Option(min=1, help="Seconds after which a step counts as hung.")] = 600
    checksum: Annotated[bool | None, Option(help="Check the UCX route's bytes. By default, over a network.")] = None

    def open(self, model: str, **more: Any) -> tuple["Model", "Options"]:
        """Mistakes in the flags show before the seconds that imports take."""
        if self.transfer_buffer_size and self.max_tokens_in_buffer:
            raise DisaggError("--transfer-buffer-size and --max-tokens-in-buffer set the same cap; give one of them")
        sizes = (self.pool_size, self.transfer_buffer_size)
        pool_bytes, buffer_bytes = (None if size is None else parse_size(size) for size in sizes)
        host_pool_bytes = parse_size(self.host_pool_size)
        dtypes = [name and options.dtype_name(name, 2) for name in (self.dtype, self.state_dtype)]

        from disagg.engine.processes import preload

        preload()
        from disagg.engine.options import Options
        from disagg.models.source import open_model

        device = options.device_name(self.device)
        return open_model(model, device, *dtypes), Options(
            device=device,
            route=self.route.value,
            pool_bytes=pool_bytes,
            host_pool_bytes=host_pool_bytes,
            block_size=self.block_size,
            reuse=self.reuse,
            snapshot_interval=self.snapshot_interval,
            buffer_bytes=buffer_bytes,
            buffer_tokens=self.max_tokens_in_buffer,
            draft_tokens=self.draft_tokens,
            cuda_graphs=self.cuda_graphs,
            chunk_tokens=self.chunk_size,
            overlap=self.overlap,
            transfer_timeout=self.transfer_timeout,
            step_timeout=self.step_timeout,
            checksum=self.checksum,
            **more,
        )
