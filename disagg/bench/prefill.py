"""What a feature costs a cold prefill, and how long the wait after it is: real workers, with it off and then on."""

import random
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from disagg.engine.options import Options
from disagg.engine.pair import Pair
from disagg.geometry.builtin import GEOMETRIES
from disagg.models import seeded
from disagg.models.source import open_model
from transceiver import Layout

GEOMETRY = "Qwen3-Next-80B-A3B"
# The real model's cache behind far fewer weights. Its prefill is shorter, which leaves less to hide behind.
_WEIGHTS = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "num_experts": 0}


@dataclass(frozen=True)
class Result:
    """Medians. `wait_seconds` runs from the end of prefill to the commit."""

    on: bool
    bytes: int
    prefill_seconds: float
    wait_seconds: float
    runs: int


def save_model(folder: str, context_length: int) -> None:
    values = GEOMETRIES[GEOMETRY] | _WEIGHTS | {"max_position_embeddings": context_length}
    seeded.build(values, spread=0.02).to(torch.bfloat16).save_pretrained(folder)


def measure(
    feature: str, context: Layout, generation: Layout, tokens: int, options: Options, runs: int
) -> list[Result]:
    """`feature` names a flag in the options. Both pairs of workers stay up and take turns, so drift affects both."""
    rng, samples = random.Random(0), defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="disagg-") as folder, ExitStack() as running:
        save_model(folder, tokens + 1)
        model = open_model(folder, options.device, "bfloat16")
        pairs = {}
        for on in (False, True):
            flag: dict[str, Any] = {feature: on}
            settings = replace(options, max_batch_size=1, expected_tokens=(tokens + 1,) * 2, **flag)
            pairs[on] = running.enter_context(Pair(model, context, generation, settings)).start()
        for _, (on, pair) in product(range(1 + runs), pairs.items()):
            answer = pair.wait(pair.submit(rng.choices(range(model.config.vocab_size), k=tokens), 1))
            assert answer.prefill and answer.transfer
            samples[on].append(
                (answer.prefill.ended - answer.prefill.started, answer.transfer.at - answer.prefill.ended)
            )
            size = sum(flow.kv_bytes + flow.state_bytes for flow in answer.transfer.flows)
    return [
        Result(on, size, statistics.median(t[0] for t in times[1:]), statistics.median(t[1] for t in times[1:]), runs)
        for on, times in samples.items()
    ]
