"""`make bench-vllm`: this connector beside vLLM's NIXL connector. All four servers stay up and take turns."""

import random
import statistics
import tempfile
import time
from pathlib import Path

from tests import checkpoints
from tests.vllm.servers import MODELS, SMOL, Servers, free_port

RUNS, LENGTHS = 15, (128, 2000)
# Nemotron-3-Nano's cache for each layer, and a quarter of its layers, behind small weights.
HYBRID = MODELS["nemotron"] | {"hybrid_override_pattern": "MM*MMM*M", "mamba_num_heads": 64, "mamba_head_dim": 64}
HYBRID |= {"n_groups": 8, "ssm_state_size": 128, "num_key_value_heads": 2, "head_dim": 128}
METRICS = {"disagg": "vllm:disagg_transfer_seconds", "nixl": "vllm:nixl_xfer_time_seconds"}


def compare(name, folder, model, *flags):
    # NIXL's connector needs the conv windows this way round.
    env, rng = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}, random.Random(0)
    flags, nixl = ("--dtype", "float32", "--no-enable-prefix-caching", *flags), {"kv_connector": "NixlConnector"}
    with Servers(folder, model) as servers:
        pairs = {"disagg": [servers.serve(*flags, env=env) for _ in range(2)], "nixl": []}
        for role in ("kv_producer", "kv_consumer"):
            channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
            connector = nixl | {"kv_role": role, "kv_buffer_device": "cpu"}
            pairs["nixl"].append(servers.serve(*flags, connector=connector, env=env | channel))
        for server in (*pairs["disagg"], *pairs["nixl"]):
            server.await_start()
        for tokens in LENGTHS:
            samples = {method: [] for method in pairs}
            for _ in range(1 + RUNS):
                prompt, answers = rng.choices(range(256), k=tokens), set()
                for method, (context, generation) in pairs.items():
                    params, metric = context.prefill(prompt, "s"), METRICS[method]
                    before, computed = generation.metric(f"{metric}_sum"), generation.computed_tokens()
                    start = time.perf_counter()
                    answer = generation.answer(prompt, "s", max_tokens=1, kv_transfer_params=params)
                    seconds = time.perf_counter() - start
                    assert generation.computed_tokens() - computed <= 1
                    samples[method].append((generation.metric(f"{metric}_sum") - before, seconds))
                    answers.add(answer["choices"][0]["logprobs"]["tokens"][0])
                assert len(answers) == 1
            for method, runs in samples.items():
                spreads = (statistics.quantiles([1e3 * run[i] for run in runs[1:]]) for i in range(2))
                transfer, first = (f"{median:.1f} ms ({low:.1f} to {high:.1f})" for low, median, high in spreads)
                print(f"{name}, {tokens} tokens, {method}: transfer {transfer}, first token {first}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        compare("hybrid", Path(folder), checkpoints.save(HYBRID, Path(folder) / "model"), "--skip-tokenizer-init")
        compare("SmolLM2", Path(folder), SMOL)
