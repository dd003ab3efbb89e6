"""The part of `disagg plan` that forecasts capacity."""

import math
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Option

from disagg.engine.roles import ROLES
from disagg.errors import DisaggError
from disagg.sizes import parse_rate, parse_size, show_rate, show_size
from transceiver import CacheSpec, Layout


@dataclass(frozen=True)
class CapacityFlags:
    gpu_memory: Annotated[str | None, Option(metavar="SIZE", help="Of each GPU. Gives the requests that fit.")] = None
    pool_size: Annotated[str | None, Option(metavar="SIZE", help="The workers' own, in place of that.")] = None
    weights_size: Annotated[str | None, Option(metavar="SIZE", help="Of the whole model. By default its files'.")] = (
        None
    )
    max_tokens: Annotated[int, Option(min=1, max=1 << 32, help="In each answer.")] = 256
    link_rate: Annotated[str | None, Option(metavar="RATE", help="Like 100Gbit/s or 12.5GB/s.")] = None
    requests_per_second: Annotated[float | None, Option(min=0, help="Gives the link's load.")] = None

    def forecast(
        self, model: str, spec: CacheSpec, layouts: tuple[Layout, Layout], tokens: int, moved: int, item_bytes: int
    ) -> dict[str, Any]:
        """`moved` is what one request sends. The result is empty if no flag asks for any of it."""
        result: dict[str, Any] = {"assumptions": []}
        if self.gpu_memory and self.pool_size:
            raise DisaggError("--gpu-memory and --pool-size both set the pool; give one of them")
        if self.weights_size and not self.gpu_memory:
            raise DisaggError("--weights-size counts against --gpu-memory; give that too")
        if self.gpu_memory or self.pool_size:
            self._sides(result, model, spec, layouts, tokens, item_bytes)
        if self.link_rate or self.requests_per_second is not None:
            self._link(result, moved)
        return result if result["assumptions"] else {}

    def _sides(
        self,
        result: dict[str, Any],
        model: str,
        spec: CacheSpec,
        layouts: tuple[Layout, Layout],
        tokens: int,
        item: int,
    ) -> None:
        from disagg.engine import forecast
        from disagg.engine.options import POOL_SHARE

        notes, pools = result["assumptions"], [parse_size(self.pool_size or "0")] * 2
        notes.append(f"Each request has {tokens} prompt tokens and {self.max_tokens} more, and shares no prefix.")
        notes.append("Blocks have 16 tokens, there are no drafts, and --max-batch-size x pp is at least that many.")
        if self.gpu_memory:
            weights = parse_size(self.weights_size) if self.weights_size else forecast.weight_bytes(model, item)
            pools = [forecast.default_pool(parse_size(self.gpu_memory), weights or 0, layout) for layout in layouts]
            notes.append(
                f"Each rank has a GPU, and its pool takes {POOL_SHARE['cuda']:.0%} of what is left after "
                f"{show_size(forecast.RUNTIME_BYTES)} for CUDA and an equal share of the weights."
            )
            unknown = "The weights' size is unknown, and counts as nothing: give --weights-size."
            notes.append(unknown if weights is None else f"The weights take {show_size(weights)}.")
        for role, layout, pool in zip(ROLES, layouts, pools, strict=True):
            result[role] = asdict(forecast.side(spec, layout, role, pool, tokens, self.max_tokens))

    def _link(self, result: dict[str, Any], moved: int) -> None:
        from disagg.engine import forecast

        result["assumptions"].append("Every cache travels whole, and all ranks share one link.")
        if self.requests_per_second is not None:
            if not math.isfinite(moved * self.requests_per_second):
                raise DisaggError("--requests-per-second is not a usable number; give one like 2.5")
            result["bytes_per_second"] = moved * self.requests_per_second
        if self.link_rate:
            rate = parse_rate(self.link_rate)
            result |= {"transfer_seconds": moved / rate, "buffer_bytes": forecast.buffer_bytes(rate)}
            result |= {"link_load": result["bytes_per_second"] / rate} if "bytes_per_second" in result else {}
            result["assumptions"] += [
                f"The link carries {show_rate(rate)} with no overhead, and no part of a transfer hides behind prefill.",
                f"A buffer holds {forecast.BUFFERED_SECONDS * 1e3:g} ms of the link's traffic, from 16 to 256 MiB.",
            ]


def print_forecast(forecast: dict[str, Any]) -> None:
    for role in ROLES:
        if side := forecast.get(role):
            sizes = f"{show_size(side['request_bytes'])} each in a pool of {show_size(side['pool_bytes'])}"
            remedy = "" if side["requests"] else " Give it more ranks or more memory."
            print(f"The {role} worker fits {side['requests']} requests, at {sizes}.{remedy}")
    if "transfer_seconds" in forecast:
        buffer = f"--transfer-buffer-size {forecast['buffer_bytes'] >> 20}MiB"
        print(f"A transfer takes {forecast['transfer_seconds'] * 1e3:.1f} ms. Use {buffer}.")
    if "bytes_per_second" in forecast:
        load = forecast.get("link_load")
        share = "" if load is None else f", which is {load:.1%} of the link" + ": it cannot keep up" * (load >= 1)
        print(f"The caches come to {show_rate(forecast['bytes_per_second'])}{share}.")
    if forecast:
        print("\nAssumptions:", *forecast["assumptions"], sep="\n- ")
