"""`disagg bench`"""

import json
import os
import sys
from collections.abc import Collection
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from disagg.cli import options
from disagg.cli.output import print_table, printable
from disagg.engine.flags import BufferSize, RouteName
from disagg.errors import DisaggError
from disagg.geometry.config import load_config
from disagg.geometry.families import describe
from disagg.geometry.kinds import Dtypes
from disagg.sizes import parse_size, show_size
from transceiver import Layout

app = typer.Typer(help="Measure the transceiver and the pool on this host.")


class HeldTransport(StrEnum):
    auto = "auto"
    tcp = "tcp"


@app.command()
def transfer(
    workload: Annotated[list[str] | None, Option(metavar="A|B|C|D", help="Repeat it for more. By default all.")] = None,
    model: Annotated[str | None, Option(help="Any model or geometry, in place of a workload.")] = None,
    context: Annotated[str | None, Option(metavar="LAYOUT", help="Replaces the workload's context layout.")] = None,
    generation: Annotated[str | None, Option(metavar="LAYOUT", help="Replaces its generation layout.")] = None,
    tokens: Annotated[int | None, Option(min=1, help="Replaces its length.")] = None,
    concurrent: Annotated[int, Option(min=1, max=4096, help="Transfers at once.")] = 1,
    method: Annotated[
        list[str] | None,
        Option(
            help="copy, direct, ucx, nixl, nixl-large-blocks or nixl-per-request, by default all; or ucx-checksum or "
            "ucx-unmapped."
        ),
    ] = None,
    wait: Annotated[
        list[str] | None,
        Option(help="How our receiver waits: block, the default, or as a worker or the connector. Repeat it for more."),
    ] = None,
    transport: Annotated[
        HeldTransport, Option(help="tcp holds UCX and NIXL to loopback TCP, and leaves direct out.")
    ] = HeldTransport.auto,
    runs: Annotated[int, Option(min=1, help="The most timed runs. A slow method stops at 5 once it has had 3 s.")] = 21,
    device: options.Device = None,
    buffer_bytes: BufferSize = None,
    chart: Annotated[Path | None, Option(dir_okay=False, help="Draw the results into this .png or .svg file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Time transfers between processes, beside a plain copy and NIXL, and check their bytes."""
    from disagg.engine.processes import preload

    preload()
    from disagg.bench import transfer as bench
    from disagg.bench.workloads import METHODS, ON_REQUEST, WAITS, WORKLOADS, Workload

    chosen = {name: WORKLOADS[name] for name in _among("workload", [n.upper() for n in workload or []], WORKLOADS)}
    if model:
        chosen = (chosen if workload else {}) | {model: (model, "tp=1", "tp=1", 4096)}
    methods = _among("method", method or list(METHODS), METHODS + ON_REQUEST)
    waits = _among("way to wait", wait or ["block"], WAITS)
    tcp = transport == "tcp"
    if tcp and "direct" in methods:
        methods.remove("direct")
        if not methods:
            raise DisaggError("the direct route uses no TCP; choose another --method, or leave out --transport")
    where = options.device_name(device)
    if chart and (chart.suffix.lower() not in (".png", ".svg", ".pdf") or not os.access(chart.parent, os.W_OK)):
        raise DisaggError(f"cannot draw into {str(chart)!r}; name a .png, .svg or .pdf file in a folder that exists")
    drawing = import_module("disagg.bench.chart") if chart else None
    if any(name.startswith("nixl") for name in methods) and not find_spec("nixl_cu13"):
        raise ModuleNotFoundError(name="nixl_cu13")

    cases, captions = [], {}
    for name, (geometry, source, destination, length) in chosen.items():
        source, destination, length = context or source, generation or destination, tokens or length
        spec = describe(load_config(geometry), Dtypes())
        cases.append(Workload(name, spec, Layout.parse(source), Layout.parse(destination), length, concurrent))
        if any(layout.cp * layout.attention_dp > 1 for layout in (cases[-1].context, cases[-1].generation)):
            raise DisaggError("this benchmark takes layouts of tp and pp alone; leave out cp and attention_dp")
        bench.check_fits(cases[-1], where)
        label = geometry if name == geometry else f"{name}: {geometry}"
        captions[name] = f"{label}, {source} to {destination}, {length:,} tokens"

    results = []
    for case in cases:
        starting = partial(_announce, captions[case.name])
        results += bench.measure(case, methods, where, runs, buffer_bytes, waits, tcp, starting)
    hardware = bench.hardware(where)
    if as_json:
        print(json.dumps({"hardware": hardware, "results": [asdict(result) for result in results]}))
    else:
        print(hardware)
        headings = ("Workload", "Method", "Size", "Median ms", "Quartiles", "First ms", "GB/s", "Buffer", "Growth")
        rows = [
            (
                printable(r.workload),
                r.label,
                show_size(r.bytes),
                f"{r.seconds * 1e3:.2f}",
                f"{r.low_seconds * 1e3:.2f} to {r.high_seconds * 1e3:.2f}",
                f"{r.first_seconds * 1e3:.2f}",
                f"{r.bytes / r.seconds / 1e9:.1f}",
                *map(show_size, (r.buffer_bytes, r.growth_bytes)),
            )
            for r in results
        ]
        print_table(headings, rows, 2)
    if drawing:
        drawing.draw(results, captions, hardware, chart)


@app.command()
def small(
    count: Annotated[int, Option(min=1, help="Timed transfers, one after another.")] = 100_000,
    as_json: options.Json = False,
) -> None:
    """Measure the processor time and the wall time of one small direct transfer, on the CPU."""
    from disagg.engine.processes import preload

    preload()
    from disagg.bench.small import measure

    result = measure(count)
    if as_json:
        return print(json.dumps(asdict(result)))
    print(f"The mean of {result.count:,} direct transfers of {show_size(result.bytes)}:")
    times = {
        "Processor, sender": result.sender_processor_seconds,
        "Processor, receiver": result.receiver_processor_seconds,
        "Processor, both": result.processor_seconds,
        "Wall": result.wall_seconds,
    }
    print_table(("Time", "ms"), [(name, f"{seconds * 1e3:.3f}") for name, seconds in times.items()], 1)


@app.command()
def overlap(
    context: options.Context = "tp=2",
    generation: options.Generation = "tp=1",
    tokens: Annotated[int, Option(min=1, help="The prompt's length.")] = 8192,
    runs: Annotated[int, Option(min=1, help="Timed requests, after one that is not.")] = 7,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Time prefill and the wait after it, with overlap off and on. UCX is held to TCP unless UCX_TLS is set."""
    where = options.device_name(device)
    os.environ.setdefault("UCX_TLS", "tcp,cuda_copy" if where == "cuda" else "tcp")
    _off_and_on("overlap", context, generation, tokens, where, RouteName.ucx, runs, as_json)


@app.command()
def reuse(
    context: options.Context = "tp=1",
    generation: options.Generation = "tp=1",
    tokens: Annotated[int, Option(min=1, help="The prompt's length.")] = 32768,
    runs: Annotated[int, Option(min=1, help="Timed requests, after one that is not.")] = 5,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Time a prompt that hits nothing, with prefix reuse and its snapshots off and on."""
    _off_and_on("reuse", context, generation, tokens, options.device_name(device), RouteName.auto, runs, as_json)


@app.command()
def pool(
    model: Annotated[list[str] | None, Option(help="Any model or geometry. By default three built-in hybrids.")] = None,
    pool_size: Annotated[str, Option(metavar="SIZE", help="The budget. No memory is allocated.")] = "8GiB",
    as_json: options.Json = False,
) -> None:
    """Run traffic through the pool's allocator, beside the best fixed split between KV and state."""
    from disagg.bench.pool import GEOMETRIES, measure

    results = [
        measure(name, describe(load_config(name), Dtypes()), parse_size(pool_size)) for name in model or GEOMETRIES
    ]
    if as_json:
        return print(json.dumps({"results": [asdict(result) for result in results]}))
    rows = [
        (
            printable(result.model),
            name,
            f"{side.least_fill:.1%}",
            f"{side.steps:,}",
            f"{side.hits_ample:.1%}",
            f"{side.hits_tight:.1%}",
        )
        for result in results
        for name, side in (("one budget", result.unified), ("best fixed split", result.split))
    ]
    print_table(("Model", "Pool", "Least fill at a wait", "Steps", "Hits, ample", "Hits, tight"), rows, 2)
    costs = [
        (printable(r.model), f"{blocks:,}", f"{took * 1e6:.0f}") for r in results for blocks, took in r.request_seconds
    ]
    print_table(("Model", "Blocks in the pool", "Microseconds a request"), costs, 1)


def _off_and_on(
    feature: str,
    context: str,
    generation: str,
    tokens: int,
    device: str,
    route: RouteName,
    runs: int,
    as_json: bool,
) -> None:
    layouts = Layout.parse(context), Layout.parse(generation)
    from disagg.engine.processes import preload

    preload()
    from disagg.bench.prefill import measure
    from disagg.engine.options import Options

    off, on = results = measure(feature, *layouts, tokens, Options(device=device, route=route), runs)
    if as_json:
        return print(json.dumps({"results": [asdict(result) for result in results]}))
    rows = [
        ("on" if r.on else "off", show_size(r.bytes), f"{r.prefill_seconds * 1e3:.1f}", f"{r.wait_seconds * 1e3:.1f}")
        for r in results
    ]
    print_table((feature.capitalize(), "Size", "Prefill ms", "Wait ms"), rows, 1)
    print(
        f"With {feature} on, prefill changes by {on.prefill_seconds / off.prefill_seconds - 1:+.1%}, "
        f"and the wait is {on.wait_seconds / off.wait_seconds:.0%} of what it was."
    )


def _announce(caption: str, methods: str) -> None:
    print(printable(f"{caption}: {methods}"), file=sys.stderr, flush=True)


def _among(what: str, given: list[str] | None, known: Collection[str]) -> list[str]:
    for name in given or []:
        if name not in known:
            raise DisaggError(f"there is no {what} {name[:40]!r}; use {', '.join(known)}")
    return list(dict.fromkeys(given or known))
