"""The options that several subcommands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from disagg.errors import DisaggError
from disagg.geometry.dtypes import SHORT_NAMES
from transceiver import CONVERTIBLE_DTYPES, ITEM_BYTES


class DeviceName(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


class EngineName(StrEnum):
    disagg = "disagg"
    vllm = "vllm"


class RoleName(StrEnum):
    context = "context"
    generation = "generation"


class TransportName(StrEnum):
    tcp = "tcp"
    rdma = "rdma"
    shm = "shm"
    cuda_ipc = "cuda_ipc"


Model = Annotated[str, Option(help="A folder or a Hugging Face id.")]
BatchSize = Annotated[int, Option(min=1, max=4096, help="Requests that a step has room for.")]
Context = Annotated[str, Option(metavar="LAYOUT", help="The context worker's layout: tp=2,pp=2 or layers=20+32.")]
Generation = Annotated[str, Option(metavar="LAYOUT", help="The generation worker's layout.")]
Device = Annotated[DeviceName | None, Option(help="Where models and pools live. By default a GPU, if there is one.")]
StateDtype = Annotated[
    str | None, Option(metavar="DTYPE", help="The recurrent state's. By default the checkpoint's, or float32.")
]
SecretFile = Annotated[
    Path | None, Option(metavar="FILE", help="The cluster secret, or two while they rotate. Or set DISAGG_SECRET.")
]
Json = Annotated[bool, Option("--json", help="Print JSON alone.")]


def dtype_name(text: str, narrowest: int = 1) -> str:
    """`narrowest` is the fewest bytes that an element may have."""
    name, known = (
        SHORT_NAMES.get(text.lower(), text.lower()),
        [name for name in CONVERTIBLE_DTYPES if ITEM_BYTES[name] >= narrowest],
    )
    if name not in known:
        raise DisaggError(f"the dtype {text[:40]!r} is not supported here; use one of {', '.join(known)}")
    return name


def device_name(choice: DeviceName | None) -> str:
    import torch

    if choice == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if choice == "cuda":
        raise DisaggError("PyTorch sees no CUDA GPU; use --device cpu, or install a driver and a CUDA build of PyTorch")
    return "cpu"
