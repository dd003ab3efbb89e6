"""`disagg demo`"""

import random
import tempfile
from pathlib import Path

from disagg.cli import options
from disagg.cli.generate import describe_transfer, summary
from disagg.cli.output import loading, print_table
from disagg.cli.plan import rank_name
from disagg.engine.flags import Route, RouteName
from disagg.errors import DisaggError
from disagg.sizes import show_size
from transceiver import Layout

PROMPT_TOKENS, NEW_TOKENS, TOLERANCE = 1000, 12, 1e-3
# Few weights, but heads of a real model's size, so that the cache is worth moving.
_SIZES = {"head_dim": 128, "num_key_value_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 128}


def demo(
    context: options.Context = "tp=2",
    generation: options.Generation = "pp=2",
    route: Route = RouteName.ucx,
    device: options.Device = options.DeviceName.cpu,
) -> None:
    """Run a seeded hybrid through two workers, and compare the answer with transformers."""
    source, destination = Layout.parse(context), Layout.parse(generation)
    from disagg.engine.processes import preload

    preload()
    from disagg.engine.options import Options
    from disagg.engine.pair import Pair
    from disagg.models import seeded
    from disagg.models.source import open_model

    where = options.device_name(device)
    settings = Options(device=where, route=route, max_batch_size=1, expected_tokens=(PROMPT_TOKENS + NEW_TOKENS,))
    reference = seeded.build(seeded.SMALL_HYBRID | _SIZES)
    prompt = random.Random(0).choices(range(reference.config.vocab_size), k=PROMPT_TOKENS)
    with tempfile.TemporaryDirectory(prefix="disagg-") as folder:
        reference.save_pretrained(Path(folder))
        model = open_model(folder, where, "float32")
        kinds = " and ".join(f"{len(group.layers)} {group.name}" for group in model.spec.groups)
        print(f"A seeded Nemotron-H of {model.spec.layers} layers, {kinds}, takes a prompt of {len(prompt)} tokens.")
        with Pair(model, source, destination, settings) as pair:
            with loading() as progress:
                pair.start(progress)
            for role, layout in pair.layouts.items():
                pids = [str(process.pid) for name, process in pair.children.processes.items() if name.startswith(role)]
                print(f"The {role} worker ({layout}) is running, with the process ids {', '.join(pids)}.")
            answer = pair.wait(pair.submit(prompt, NEW_TOKENS, ignore_eos=True))

    assert answer.transfer
    rows = [
        (
            rank_name(source, f.source),
            rank_name(destination, f.destination),
            *map(show_size, (f.kv_bytes, f.state_bytes)),
        )
        for f in answer.transfer.flows
    ]
    print_table(("From context", "To generation", "KV", "State"), rows, 2)
    result = summary(answer, None)
    print(describe_transfer(result["transfer"]))
    best, tokens = seeded.logprobs(reference, prompt, result["token_ids"]).max(-1)
    gap = max(abs(ours - theirs) for ours, theirs in zip(result["logprobs"], best.tolist(), strict=True))
    print("disagg:      ", *result["token_ids"])
    print("transformers:", *tokens.tolist())
    if tokens.tolist() != result["token_ids"] or not gap <= TOLERANCE:
        raise DisaggError(f"the result differs from transformers, by {gap:.1e} in log-probability; please report this")
    print(f"The result agrees with transformers: log-probabilities differ by at most {gap:.1e}.")
