"""The engine's options, each declared once. This loads no PyTorch, so that `--help` and mistakes show at once.

A field gives its flag. From the flag follow its `DISAGG_*` variable, its key in a settings file, and its row in
`docs/commands.md`.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from disagg.pool import BLOCK_SIZE
from disagg.sizes import parse_size

BATCH_SIZE = 32


class RouteName(StrEnum):
    auto = "auto"
    ucx = "ucx"
    direct = "direct"


def _size(flag: str, help: str) -> Any:
    """An option that is written like 64MiB, and held in bytes."""
    return Option(flag, metavar="SIZE", parser=lambda size: parse_size(str(size)), help=help)


Route = Annotated[RouteName, Option(help="auto maps the sender's pool where it can, and uses UCX elsewhere.")]
BufferSize = Annotated[
    int | None,
    _size("--transfer-buffer-size", "Each rank's cap on transfer buffers: 256MiB on a GPU, 64MiB on the CPU."),
]


@dataclass(frozen=True, kw_only=True)
class Flags:
    route: Route = RouteName.auto
    pool_bytes: Annotated[
        int | None, _size("--pool-size", "Each rank's budget for KV and state. By default it suits the device.")
    ] = None
    host_pool_bytes: Annotated[
        int, _size("--host-pool-size", "Each rank's host memory for evicted blocks and snapshots.")
    ] = 0
    reuse: Annotated[bool, Option(help="Keep prompts' KV and state snapshots for later prompts.")] = True
    snapshot_interval: Annotated[
        int | None, Option(min=1, help="Tokens between snapshots. By default those whose KV weighs one state.")
    ] = None
    draft_tokens: Annotated[int, Option(min=0, max=32, help="Verify n-gram drafts of this length.")] = 0
    cuda_graphs: Annotated[bool, Option(help="Run answers' steps and small prefills from CUDA graphs.")] = True
    block_size: Annotated[int, Option(min=1, max=4096, help="Tokens in a KV block.")] = BLOCK_SIZE
    buffer_bytes: BufferSize = None
    buffer_tokens: Annotated[
        int | None,
        Option("--max-tokens-in-buffer", min=1, help="Set that cap to each rank's share of a request this long."),
    ] = None
    chunk_tokens: Annotated[
        int | None,
        Option("--chunk-size", min=1, help="Tokens of prompts in one step. By default 512 on the CPU, 8192 on a GPU."),
    ] = None
    overlap: Annotated[bool, Option(help="Let the cache leave while prefill runs.")] = True
    transfer_timeout: Annotated[float, Option(min=0.001, help="Seconds that a transfer may go without progress.")] = 600
    step_timeout: Annotated[float, Option(min=1, help="Seconds after which a step counts as hung.")] = 600
    checksum: Annotated[bool | None, Option(help="Check the UCX route's bytes. By default, over a network.")] = None
