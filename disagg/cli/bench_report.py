"""What both forms of `disagg bench serve` print."""

import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from disagg.bench.serving.figures import Figures
    from disagg.bench.serving.load import Load
    from disagg.bench.serving.search import Trial

HEADINGS = ("First token", "p99", "Between tokens", "p99 gap", "All done", "Requests/s", "Tokens/s")


def describe(load: "Load") -> str:
    longest = f" to {load.longest_prompt_tokens}" if load.longest_prompt_tokens else ""
    return f"{load.requests} requests of {load.prompt_tokens}{longest} and {load.answer_tokens} tokens"


def describe_rate(rate: float) -> str:
    return {math.inf: "all at once", 0: "one at a time"}.get(rate, f"{rate:.4g} a second")


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms"


def cells(figures: "Figures") -> tuple[str, ...]:
    return (
        milliseconds(figures.first_token_seconds),
        milliseconds(figures.first_token_p99_seconds),
        milliseconds(figures.between_tokens_seconds),
        milliseconds(figures.between_tokens_p99_seconds),
        f"{figures.all_done_seconds:.2f} s",
        f"{figures.requests_per_second:.2f}",
        f"{figures.tokens_per_second:.1f}",
    )


def with_rate(record: "Load | Trial") -> dict[str, Any]:
    """Its fields for JSON, which has no infinity."""
    return asdict(record) | {"rate": "inf" if math.isinf(record.rate) else record.rate}


def print_json(fields: dict[str, Any]) -> None:
    print(json.dumps(fields, allow_nan=False))
