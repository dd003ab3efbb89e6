"""What `disagg generate` refuses, all before any rank starts."""

import json
import shutil

import pytest
import torch

from disagg.engine.processes import Children
from disagg.models.source import open_model
from tests import checkpoints

NORM = "model.layers.1.input_layernorm.weight"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("granite"), tmp_path / "model")


@pytest.fixture
def generate(refused, folder, monkeypatch):
    monkeypatch.delattr(Children, "start")
    return lambda *more: refused("generate", "--model", folder, "--context", "tp=2", "--generation", "pp=2", *more)


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prompt-ids", "5", "--context", "tp=5"], "does not divide this model's 12 attention heads; use 1, 2, 3, 4"),
        (["--prompt-ids", "5", "--generation", "pp=5"], "more than this model's 4 layers"),
        (["--prompt-ids", "5", "--prompt-ids", "5,211"], "211 is outside the vocabulary; use ids from 0 to 210"),
        (["--prompt-ids", "-1"], "-1 is outside the vocabulary"),
        (["--prompt-ids", "5,six"], "'six' in --prompt-ids"),
        (["--prompt-ids", ""], "empty"),
        (["--prompt", ""], "empty"),
        ([], "there is no prompt"),
        (["--prompt", "hello"], "no tokenizer files; give --prompt-ids"),
        (["--prompt-ids", "5," * 600], "too long for this model's 512"),
        (["--prompt-ids", "5," * 400, "--generation", "tp=1", "--pool-size", "45KiB"], "too long for the pool"),
        (
            ["--prompt-ids", "5", "--pool-size", "1MiB", "--max-batch-size", "99"],
            "for --max-batch-size 99 x pp=1 requests",
        ),
        (
            ["--prompt-ids", "5", "--pool-size", "200KiB", "--draft-tokens", "30"],
            "requests and 31 draft states",
        ),
        (["--prompt-ids", "5", "--host-pool-size", "900TiB"], "lower --host-pool-size"),
        (["--prompt-ids", "5", "--cache-salt", "a", "--cache-salt", "b"], "2 salts for 1 prompts"),
        (["--prompt-ids", "5", "--pool-size", "lots"], "cannot read the size 'lots'"),
        (["--prompt-ids", "5", "--dtype", "fp8"], "use one of float32, bfloat16, float16"),
        (["--prompt-ids", "5", "--transfer-buffer-size", "1M", "--max-tokens-in-buffer", "9"], "give one of them"),
        (["--prompt-ids", "5", "--model", "llama-3.1-8b"], "has no weights"),
    ],
)
def test_a_bad_request(generate, arguments, cause):
    assert cause in generate(*arguments)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda f: configure(f, model_type="gpt2"), "'gpt2' is not supported"),
        (lambda f: configure(f, quantization_config={"quant_method": "fp8"}), "is quantised"),
        (lambda f: configure(f, rope_parameters={"rope_type": "default", "rope_theta": "1e4"}), "mend it"),
        (lambda f: configure(f, hidden_act="mish"), "the activation 'mish'"),
        (lambda f: configure(f, shared_intermediate_size=51), "has the shape [100, 48], not [102, 48]"),
        (lambda f: checkpoints.edit(f, lambda t: t.update({NORM: t[NORM].to(torch.float8_e4m3fn)})), "is quantised"),
        (lambda f: checkpoints.edit(f, lambda t: t.pop(NORM)), f"'{NORM}' is missing"),
        (lambda f: checkpoints.edit(f, lambda t: t.update(extra=torch.ones(1))), "unexpected weight 'extra'"),
        (lambda f: (f / "model.safetensors").unlink(), "weights are missing"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "fetch the model again"),
    ],
)
def test_a_bad_checkpoint(generate, folder, spoil, cause):
    spoil(folder)
    assert cause in generate("--prompt-ids", "5")


def test_the_workers_keep_state_in_the_dtype_that_the_checkpoint_declares(folder):
    configure(folder, mamba_ssm_cache_dtype="float16")
    specs = [open_model(str(folder), "cpu", None, flag).spec for flag in (None, "float32")]
    assert [spec.fields()["Mamba.state.dtype"] for spec in specs] == ["float16", "float32"]


def test_identity_follows_weights_and_settings_but_not_the_folder(checkpoint, folder):
    def differences():
        original, copy = (open_model(str(path), "cpu").identity for path in (checkpoint("granite"), folder))
        return {name for name in original if original[name] != copy[name]}

    assert not differences()
    checkpoints.edit(folder, lambda tensors: tensors[NORM].add_(1e-3))
    configure(folder, attention_multiplier=0.1)
    assert differences() == {"weights", "config.attention_multiplier"}
