"""`disagg bench serve`"""

import json
import tempfile
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from disagg.cli import options
from disagg.cli.engine import EngineFlags
from disagg.cli.groups import with_groups
from disagg.cli.output import print_table
from disagg.cli.serve import start
from transceiver.layout import Layout

_HEADINGS = ("Setup", "First token", "p99", "Between tokens", "p99", "Requests/s", "Tokens/s", "Transfer's share")


@with_groups
def serve(
    engine: EngineFlags,
    model: Annotated[str | None, Option(help="By default a seeded model with Qwen3-Next-80B-A3B's cache.")] = None,
    context: options.Context = "tp=1",
    generation: options.Generation = "tp=1",
    rate: Annotated[float, Option(min=0.001, help="Requests a second, at random intervals.")] = 1.0,
    requests: Annotated[int, Option(min=1, max=4096, help="How many to send.")] = 32,
    tokens: Annotated[int, Option(min=1, help="In each prompt.")] = 512,
    max_tokens: Annotated[int, Option(min=2, help="In each answer.")] = 32,
    max_batch_size: options.BatchSize = 32,
    as_json: options.Json = False,
) -> None:
    """Time streamed answers from a pair of workers, and from one generation worker that does both phases."""
    source, destination = Layout.parse(context), Layout.parse(generation)
    from disagg.engine.processes import preload

    preload()
    from disagg.bench import prefill, serving, transfer

    load = serving.Load(rate, requests, tokens, max_tokens)
    with tempfile.TemporaryDirectory(prefix="disagg-") as folder:
        if not model:
            prefill.save_model(folder, tokens + max_tokens)
        opened, settings = engine.open(model or folder, max_batch_size=max_batch_size)
        settings = replace(settings, expected_tokens=(tokens + max_tokens,) * min(requests, 2 * max_batch_size))
        results = [
            serving.measure(opened, {"context": source, "generation": destination}, settings, load, start),
            serving.measure(opened, {"generation": destination}, settings, load, start),
        ]
    hardware = transfer.hardware(settings.device)
    if as_json:
        return print(json.dumps({"hardware": hardware, **asdict(load), "results": list(map(asdict, results))}))
    print(
        f"{requests} requests of {tokens} and {max_tokens} tokens, {rate:g} a second, on {hardware}. Times are medians."
    )
    rows = []
    for r in results:
        times = r.first_token_seconds, r.first_token_p99_seconds, r.between_tokens_seconds, r.between_tokens_p99_seconds
        rates = f"{r.requests_per_second:.2f}", f"{r.tokens_per_second:.1f}"
        rows.append((r.setup, *(f"{t * 1e3:.1f} ms" for t in times), *rates, f"{r.transfer_share:.1%}"))
    print_table(_HEADINGS, rows, 1)
