"""The options of every subcommand that starts workers."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from disagg.cli import options
from disagg.engine.flags import Flags
from disagg.errors import DisaggError

if TYPE_CHECKING:
    from disagg.engine.options import Options
    from disagg.models.decoder import Model


@dataclass(frozen=True)
class _ModelFlags:
    dtype: Annotated[
        str | None, Option("--dtype", metavar="DTYPE", help="By default float32 on the CPU, the model's own on a GPU.")
    ] = None
    state_dtype: options.StateDtype = None
    device: options.Device = None


@dataclass(frozen=True)
class EngineFlags(Flags, _ModelFlags):
    def open(self, model: str, **more: Any) -> tuple["Model", "Options"]:
        """Mistakes in the flags show before the seconds that imports take."""
        if self.buffer_bytes is not None and self.buffer_tokens:
            raise DisaggError("--transfer-buffer-size and --max-tokens-in-buffer set the same cap; give one of them")
        dtypes = [name and options.dtype_name(name, 2) for name in (self.dtype, self.state_dtype)]

        from disagg.engine.processes import preload

        preload()
        from disagg.engine.options import Options
        from disagg.models.source import open_model

        device = options.device_name(self.device)
        flags = {field.name: getattr(self, field.name) for field in fields(Flags)}
        return open_model(model, device, *dtypes), Options(device=device, **flags, **more)
