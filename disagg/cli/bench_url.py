"""`disagg bench serve --url`, which imports no PyTorch."""

import asyncio
import math
import os
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from disagg.cli import bench_report as report
from disagg.cli.output import print_table, printable
from disagg.errors import DisaggError
from disagg.service.credentials import read_lines

if TYPE_CHECKING:
    from disagg.bench.serving.client import Client
    from disagg.bench.serving.load import Load
    from disagg.bench.serving.search import Limits, Trial


@dataclass(frozen=True)
class UrlFlags:
    url: Annotated[str | None, Option("--url", metavar="URL", help="Time this server, and start no workers.")] = None
    api_key_file: Annotated[
        Path | None, Option(metavar="FILE", help="Its first line is the server's key. Or set DISAGG_API_KEY.")
    ] = None
    vocab_size: Annotated[int, Option(min=2, max=1 << 30, help="Prompts have token ids below this.")] = 100
    timeout: Annotated[float, Option(min=0.001, help="Seconds that a request may go without a token.")] = 300
    first_token_limit: Annotated[
        float | None, Option(min=1e-6, metavar="SECONDS", help="Find the highest rate that keeps this limit.")
    ] = None
    between_tokens_limit: Annotated[
        float | None, Option(min=1e-6, metavar="SECONDS", help="The same, for a request's mean time between tokens.")
    ] = None
    percentile: Annotated[float, Option(min=0, max=100, help="Of the requests, at which the limits are held.")] = 90

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise DisaggError(f"--{name.replace('_', '-')} is {value}; give a finite number")

    def api_key(self) -> str | None:
        path = self.api_key_file
        keys = read_lines(path, "API key") if path else os.environ.get("DISAGG_API_KEY", "").split()
        return keys[0] if keys else None


def time_server(flags: UrlFlags, model: str | None, load: "Load", as_json: bool) -> None:
    from disagg.bench.serving.client import Client
    from disagg.bench.serving.search import Limits

    client = Client(flags.url or "", flags.vocab_size, flags.api_key(), flags.timeout)
    model = model or asyncio.run(client.served_model())
    asyncio.run(client.run(model, load.warm_up()))
    if flags.first_token_limit or flags.between_tokens_limit:
        limits = Limits(flags.first_token_limit, flags.between_tokens_limit, flags.percentile)
        _search(client, model, load, limits, as_json)
    else:
        _time_one_rate(client, model, load, as_json)


def _time_one_rate(client: "Client", model: str, load: "Load", as_json: bool) -> None:
    from disagg.bench.serving.figures import summarize

    figures = summarize(asyncio.run(client.run(model, load)))
    if as_json:
        results = [{"setup": client.url, **asdict(figures)}]
        return report.print_json({"url": client.url, "model": model, **report.with_rate(load), "results": results})
    print(f"{report.describe(load)}, {report.describe_rate(load.rate)}, to {printable(model)}. Times are medians.")
    print_table(("Setup", *report.HEADINGS), [(client.url, *report.cells(figures))], 1)


def _search(client: "Client", model: str, load: "Load", limits: "Limits", as_json: bool) -> None:
    from disagg.bench.serving.client import Overloaded
    from disagg.bench.serving.search import Trial, highest_rate

    trials: list[Trial] = []

    async def attempt(rate: float) -> Trial:
        try:
            trial = limits.judge(rate, await client.run(model, replace(load, rate=rate)))
        except Overloaded:
            trial = Trial(rate, kept=False)
        trials.append(trial)
        print(_progress(trial, limits), file=sys.stderr, flush=True)
        return trial

    best = asyncio.run(highest_rate(attempt))
    if as_json:
        fields = {"url": client.url, "model": model, **asdict(load), "limits": asdict(limits)}
        del fields["rate"]
        fields["highest_rate"] = report.with_rate(best)["rate"] if best else None
        return report.print_json(fields | {"trials": list(map(report.with_rate, trials))})
    print(f"{report.describe(load)}, to {printable(model)}. Times are medians.")
    rows = [
        (report.describe_rate(trial.rate), "kept" if trial.kept else "missed", *report.cells(trial.figures))
        for trial in sorted(trials, key=lambda trial: trial.rate)
        if trial.figures
    ]
    print_table(("Rate", "Limits", *report.HEADINGS), rows, 2)
    print(_verdict(best, f"the limits at p{limits.percentile:g}"))


def _progress(trial: "Trial", limits: "Limits") -> str:
    rate = report.describe_rate(trial.rate)
    if trial.first_token_seconds is None or trial.between_tokens_seconds is None:
        return f"{rate}: missed, as the server turned a request away"
    first, between = map(report.milliseconds, (trial.first_token_seconds, trial.between_tokens_seconds))
    outcome = "kept" if trial.kept else "missed"
    return f"{rate}: {outcome}, at p{limits.percentile:g} first token {first} and between tokens {between}"


def _verdict(best: "Trial | None", limits: str) -> str:
    if not best:
        return f"No rate keeps {limits}: they are missed even one request at a time."
    if math.isinf(best.rate):
        return f"Every rate keeps {limits}, even all at once. Raise --requests to load the server more."
    if not best.rate:
        return f"No rate that was tried keeps {limits}, though one request at a time does."
    return f"The highest rate that keeps {limits} is {report.describe_rate(best.rate)}."
