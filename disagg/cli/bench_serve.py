"""`disagg bench serve`"""

import math
import tempfile
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from disagg.cli import bench_report as report
from disagg.cli import options
from disagg.cli.bench_url import UrlFlags, time_server
from disagg.cli.engine import EngineFlags
from disagg.cli.groups import with_groups
from disagg.cli.output import print_table
from disagg.cli.serve import start
from disagg.engine.flags import BATCH_SIZE
from disagg.errors import DisaggError
from transceiver import Layout

if TYPE_CHECKING:
    from disagg.bench.serving.load import Load

_LAYOUT = "tp=1"


@with_groups
def serve(
    server: UrlFlags,
    engine: EngineFlags,
    model: Annotated[
        str | None,
        Option(help="By default a seeded model with Qwen3-Next-80B-A3B's cache, or the first that --url lists."),
    ] = None,
    context: options.Context = _LAYOUT,
    generation: options.Generation = _LAYOUT,
    rate: Annotated[float, Option(min=0.001, help="Requests a second, at random intervals. inf is all at once.")] = 1.0,
    requests: Annotated[int, Option(min=1, max=4096, help="How many to send.")] = 32,
    tokens: Annotated[str, Option(metavar="N[-M]", help="In each prompt. A range is log-uniform.")] = "512",
    max_tokens: Annotated[int, Option(min=2, help="In each answer.")] = 32,
    seed: Annotated[int, Option(help="Fixes the lengths and the arrivals. The prompts' tokens are always new.")] = 0,
    max_batch_size: options.BatchSize = BATCH_SIZE,
    as_json: options.Json = False,
) -> None:
    """Time streamed answers from any OpenAI server, or else from a pair of workers and from one that does both."""
    from disagg.bench.serving.load import Load, parse_lengths

    if math.isnan(rate):
        raise DisaggError("--rate is not a number; give one like 4, or inf")
    shortest, longest = parse_lengths(tokens)
    load = Load(rate, requests, shortest, max_tokens, longest, seed)
    if server.url is None:
        if server != UrlFlags():
            raise DisaggError("a key, a vocabulary, a timeout or a limit is for a running server; give --url too")
        _time_workers(engine, model, Layout.parse(context), Layout.parse(generation), max_batch_size, load, as_json)
    elif (engine, context, generation, max_batch_size) != (EngineFlags(), _LAYOUT, _LAYOUT, BATCH_SIZE):
        raise DisaggError("--url starts no workers; leave out their layouts and the engine's options")
    else:
        time_server(server, model, load, as_json)


def _time_workers(
    engine: EngineFlags,
    model: str | None,
    context: Layout,
    generation: Layout,
    max_batch_size: int,
    load: "Load",
    as_json: bool,
) -> None:
    from disagg.engine.processes import preload

    preload()
    from disagg.bench import prefill, transfer
    from disagg.bench.serving import workers

    longest = (load.longest_prompt_tokens or load.prompt_tokens) + load.answer_tokens
    with tempfile.TemporaryDirectory(prefix="disagg-") as folder:
        if not model:
            prefill.save_model(folder, longest)
        opened, settings = engine.open(model or folder, max_batch_size=max_batch_size)
        settings = replace(settings, expected_tokens=(longest,) * min(load.requests, 2 * max_batch_size))
        results = [
            workers.measure(opened, {"context": context, "generation": generation}, settings, load, start),
            workers.measure(opened, {"generation": generation}, settings, load, start),
        ]
    hardware = transfer.hardware(settings.device)
    if as_json:
        fields = [asdict(result) | asdict(result.figures) for result in results]
        for each in fields:
            del each["figures"]
        return report.print_json({"hardware": hardware, **report.with_rate(load), "results": fields})
    print(f"{report.describe(load)}, {report.describe_rate(load.rate)}, on {hardware}. Times are medians.")
    rows = [(each.setup, *report.cells(each.figures), f"{each.transfer_share:.1%}") for each in results]
    print_table(("Setup", *report.HEADINGS, "Transfer's share"), rows, 1)
