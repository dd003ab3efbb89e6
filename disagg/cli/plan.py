"""`disagg plan`"""

import json
from typing import Annotated

from typer import Option

from disagg.cli import options
from disagg.cli.capacity import CapacityFlags, print_forecast
from disagg.cli.groups import with_groups
from disagg.cli.output import print_table
from disagg.geometry.config import load_config
from disagg.geometry.dtypes import cache_dtypes
from disagg.geometry.families import describe
from disagg.sizes import show_size
from transceiver import ITEM_BYTES, Layout, Volume
from transceiver import plan as plan_pieces


@with_groups
def plan(
    model: Annotated[str, Option(help="A folder, a config.json, a Hugging Face id or a built-in geometry.")],
    context: options.Context,
    generation: options.Generation,
    tokens: Annotated[int, Option(min=1, max=1 << 32, help="The prompt's length.")],
    capacity: CapacityFlags,
    dtype: Annotated[
        str | None, Option("--dtype", metavar="DTYPE", help="Of KV and conv windows. By default the checkpoint's.")
    ] = None,
    kv_dtype: Annotated[str | None, Option(metavar="DTYPE", help="Of KV alone, such as fp8.")] = None,
    state_dtype: options.StateDtype = None,
    mtp: Annotated[bool, Option("--mtp", help="Count the layers for multi-token prediction too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show which rank would send what to which, and what would fit. No weights are needed."""
    source, destination = Layout.parse(context), Layout.parse(generation)
    given = [name and options.dtype_name(name) for name in (kv_dtype or dtype, dtype, state_dtype)]
    config = load_config(model)
    dtypes = cache_dtypes(config, *given)
    spec = describe(config, dtypes, drafts=mtp)
    pairs = plan_pieces(spec, source, destination)
    transfers = [(*pair, *Volume(spec, pieces)(tokens)) for pair, pieces in pairs.items()]
    moved, item_bytes = sum(kv + state for *_, kv, state in transfers), ITEM_BYTES[dtypes.conv]
    forecast = capacity.forecast(model, spec, (source, destination), tokens, moved, item_bytes)
    if as_json:
        entries = [dict(zip(("source", "destination", "kv_bytes", "state_bytes"), t, strict=True)) for t in transfers]
        whole = {
            "kv_bytes_per_token": spec.kv_bytes_per_token,
            "state_bytes": spec.state_bytes,
            "dtypes": dtypes._asdict(),
        }
        return print(json.dumps(whole | {"transfers": entries} | ({"capacity": forecast} if forecast else {})))
    print(f"{spec.layers} layers: " + ", ".join(f"{len(group.layers)} {group.name}" for group in spec.groups))
    print(f"KV takes {show_size(spec.kv_bytes_per_token)} a token, and state {show_size(spec.state_bytes)} a request.")
    states = f", conv windows in {dtypes.conv} and recurrent state in {dtypes.state}" if spec.state_bytes else ""
    print(f"That is with KV in {dtypes.kv}{states}.")
    rows = [(rank_name(source, s), rank_name(destination, d), *_sizes(kv, state)) for s, d, kv, state in transfers]
    rows.append(("all", "all", *_sizes(sum(t[2] for t in transfers), sum(t[3] for t in transfers))))
    print_table((f"From context ({source})", f"To generation ({destination})", "KV", "State", "Total"), rows, 2)
    print_forecast(forecast)


def rank_name(layout: Layout, rank: int) -> str:
    dealt = f", cp {rank % layout.width // layout.tp}" * (layout.cp > 1)
    return f"rank {rank} (stage {rank // layout.width}{dealt}, tp {rank % layout.tp})"


def _sizes(kv: int, state: int) -> tuple[str, ...]:
    return show_size(kv), show_size(state), show_size(kv + state)
