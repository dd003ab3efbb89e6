"""`make bench-vllm`: this connector beside vLLM's NIXL connector.

Only one pair of servers is up at a time, as each of NIXL's ranks keeps a core busy even while it is idle.
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

from tests import checkpoints
from tests.vllm.servers import MODELS, OURS, SMOL, Servers, free_port

RUNS, LENGTHS, ROLES = 11, (128, 1024), ("kv_producer", "kv_consumer")
# Nemotron-3-Nano's cache for each layer, and a quarter of its layers, behind small weights.
HYBRID = MODELS["nemotron"] | {"hybrid_override_pattern": "MM*MMM*M", "mamba_num_heads": 64, "mamba_head_dim": 64}
HYBRID |= {"n_groups": 8, "ssm_state_size": 128, "num_key_value_heads": 2, "head_dim": 128}
METHODS = {
    "disagg": (OURS, "vllm:disagg_transfer_seconds_sum"),
    "nixl": ({"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}, "vllm:nixl_xfer_time_seconds_sum"),
}


def start(servers, connector, role, flags):
    # NIXL's connector needs the conv windows this way round.
    env = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
    env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
    flags = ("--dtype", "float32", "--no-enable-prefix-caching", *flags)
    return servers.serve(*flags, connector=connector | {"kv_role": role}, env=env)


def sample(context, generation, metric, prompt):
    """The transfer's seconds, the generation call's, and its token."""
    params = context.prefill(prompt, "s")
    before, computed = generation.metric(metric), generation.computed_tokens()
    began = time.perf_counter()
    answer = generation.answer(prompt, "s", max_tokens=1, kv_transfer_params=params)
    seconds = time.perf_counter() - began
    assert generation.computed_tokens() - computed <= 1
    return generation.metric(metric) - before, seconds, answer["choices"][0]["logprobs"]["tokens"][0]


def compare(name, folder, model, *flags):
    answers = {method: [] for method in METHODS}
    for method, (connector, metric) in METHODS.items():
        with Servers(folder, model) as servers:
            pair, rng = [start(servers, connector, role, flags) for role in ROLES], random.Random(0)
            for server in pair:
                server.await_start()
            for tokens in LENGTHS:
                runs = [sample(*pair, metric, rng.choices(range(256), k=tokens)) for _ in range(1 + RUNS)][1:]
                answers[method] += [run[2] for run in runs]
                spreads = (statistics.quantiles([1e3 * run[i] for run in runs]) for i in range(2))
                transfer, first = (f"{median:.1f} ms ({low:.1f} to {high:.1f})" for low, median, high in spreads)
                print(f"{name}, {tokens} tokens, {method}: transfer {transfer}, first token {first}", flush=True)
    assert answers["disagg"] == answers["nixl"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        compare("hybrid", Path(folder), checkpoints.save(HYBRID, Path(folder) / "model"), "--skip-tokenizer-init")
        compare("SmolLM2", Path(folder), SMOL)
