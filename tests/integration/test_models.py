"""Every family through real workers, against transformers."""

import json
import shutil

import pytest
import torch

from disagg.engine.sampling import Sampling
from disagg.models import seeded
from tests import checkpoints
from tests.integration import spoil
from tests.integration.workers import Workers

pytestmark = pytest.mark.workers

LAYOUTS = {
    "llama": ("tp=4", "tp=1,pp=3"),
    "mistral": ("tp=2", "pp=2"),
    "ministral": ("pp=2", "tp=3"),
    "nemotron-dense": ("tp=1,layers=2+2+3", "tp=2"),
    "nemotron-moe": ("tp=2", "pp=2"),
    "nemotron-latent-moe": ("tp=2,pp=2", "tp=3"),
    "qwen3-next": ("tp=3", "tp=2,pp=2"),
    "qwen3.5": ("pp=2", "tp=4"),
    "qwen3.5-moe": ("tp=2", "pp=2"),
    "granite": ("tp=2", "layers=1+3"),
    "granite-moe": ("pp=2", "tp=3"),
}
ON_GPU = ("nemotron-moe", "qwen3.5-moe")
PUBLISHED = [
    path for family in ("Nemotron", "Qwen", "Llama") for path in sorted(checkpoints.PUBLISHED.glob(f"*{family}*.json"))
]


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.gpu] * (n in ON_GPU)) for n in LAYOUTS])
def test_logprobs_agree_and_a_spoiled_component_shows(workers, checkpoint, name):
    options = {"chunk_tokens": 70, "buffer_bytes": 20000}
    with workers.start_for_both_routes(checkpoint(name), *LAYOUTS[name], spoil.run, **options) as pair:
        for _ in pair.each_route():
            prompt = workers.prompt(150)
            clean = workers.check(pair, prompt)
            for component in {part.name for group in pair.model.spec.groups for part in group.components}:
                answer = pair.wait(pair.submit(prompt, 8, ignore_eos=True, salt=component, label=f"spoil {component}"))
                if workers.dtype == "float32":
                    assert workers.gap(pair, prompt, answer) > workers.tolerance, component
                else:  # Rounding hides some components from transformers, but not from our own clean run.
                    assert [t.logprob for t in answer.tokens] != [t.logprob for t in clean.tokens], component


@pytest.mark.parametrize("name", ["nemotron-moe", "qwen3-next"])
def test_prompts_at_the_edges_of_a_block_in_pages_full_of_nan(workers, checkpoint, name):
    with workers.start_for_both_routes(checkpoint(name), "tp=2", "pp=2", spoil.run_in_nan, chunk_tokens=16) as pair:
        for _ in pair.each_route():
            for tokens in (1, 2, 15, 16, 17):
                workers.check(pair, workers.prompt(tokens, seed=tokens))
            workers.check(pair, workers.prompt(5), max_tokens=1)


@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen3.5-moe", {"save_original_format": False}), ("nemotron-moe", {"max_shard_size": "50KB"})],
)
def test_other_ways_to_save_a_checkpoint(workers, tmp_path, name, options):
    folder = checkpoints.save(checkpoints.CONFIGS[name], tmp_path, **options)
    with workers.start(folder, "tp=2", "tp=1", block_size=5, buffer_tokens=3, overlap=False) as pair:
        workers.check(pair, workers.prompt(40))


def test_a_mistral_with_layer_types_answers_as_in_transformers(workers, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("ministral"), tmp_path / "model")
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | {"model_type": "mistral"}))
    with workers.start(folder, "tp=1", "tp=1") as pair:
        workers.check(pair, workers.prompt(100))


SHRUNK = {
    "vocab_size": 211,
    "hidden_size": 32,
    "intermediate_size": 24,
    "moe_intermediate_size": 8,
    "moe_shared_expert_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "moe_latent_size": 16,
    "n_routed_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 8,
    "mamba_num_heads": 8,
    "mamba_head_dim": 4,
    "ssm_state_size": 8,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
}


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_published_configs_load_when_shrunk_only_in_their_sizes(workers, tmp_path, path):
    values = json.loads(path.read_text())
    text = values.get("text_config", values)
    text |= {name: size for name, size in SHRUNK.items() if name in text}
    if "layer_types" in text:
        text |= {"num_hidden_layers": 8, "layer_types": text["layer_types"][:8]}
    else:
        text |= {"num_hidden_layers": 9} | {k: v[:9] for k, v in text.items() if k == "hybrid_override_pattern"}
    values.get("vision_config", {}).update(checkpoints.VISION)
    checkpoints.save(values, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(values))
    with workers.start(tmp_path, "tp=2", "pp=2") as pair:
        workers.check(pair, workers.prompt(20))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "nemotron-dense", "nemotron-moe", "qwen3.5-moe", "granite"])
def test_in_bf16_the_error_is_at_most_twice_that_of_transformers(workers, checkpoint, name):
    """Both are measured against transformers in fp32, by the median: rounding may flip a token's choice of experts."""
    if workers.device != "cuda" and name != "nemotron-moe":
        pytest.skip("bf16 is for the GPU")
    folder, in_bf16 = checkpoint(name), Workers(torch.device(workers.device), "bfloat16", workers.multi_gpu)
    exact, rounded = workers.reference(folder), seeded.reference(folder, torch.bfloat16)

    def errors(pair, label):
        ours, theirs = [], []
        prompts = [workers.prompt(150, seed) for seed in range(8)]
        answers = [pair.submit(prompt, 6, True, label, label, Sampling(top_logprobs=20)) for prompt in prompts]
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens = pair.wait(answer).tokens
            ids, top = [token.id for token in tokens], torch.tensor([token.top_ids for token in tokens])
            expected, own = (seeded.logprobs(model, prompt, ids).gather(1, top) for model in (exact, rounded))
            # The first token is chosen before the transfer.
            ours.append((torch.tensor([token.top_logprobs for token in tokens]) - expected)[1:])
            theirs.append((own - expected)[1:])
        return [float(torch.cat(each).abs().median()) for each in (ours, theirs)]

    with in_bf16.start(folder, "tp=1", "tp=1", spoil.run) as pair:
        (clean, own), (spoiled, _) = (
            errors(pair, "clean"),
            errors(pair, "spoil v" if name == "llama" else "spoil state"),
        )
    print(f"{name} in bf16: ours {clean:.4f}, transformers {own:.4f}, spoiled {spoiled:.4f}")
    assert clean <= 2 * own < spoiled
