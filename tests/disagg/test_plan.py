"""`disagg plan`, and the geometry behind it."""

import json

import pytest

from disagg.geometry.builtin import GEOMETRIES
from tests.checkpoints import PUBLISHED

SIZES = [
    ("Nemotron-3-Nano", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 6144, 49_082_368),
    ("Nemotron-3-Super", "NVIDIA-Nemotron-3-Super-120B-A12B-FP8", 8192, 170_229_760),
    ("Nemotron-H-56B", "Nemotron-H-56B-Base-8K", 40960, 912_605_184),
    ("Qwen3.5-397B-A17B", "Qwen3.5-397B-A17B", 30720, 192_061_440),
    ("Qwen3.5-27B", "Qwen3.5-27B", 65536, 153_944_064),
    ("Llama-3.1-8B", "Meta-Llama-3.1-8B", 131072, 0),
]
LAYOUTS = ("--context", "tp=2,pp=2", "--generation", "pp=3", "--tokens", 100)


@pytest.fixture
def plan(command):
    def run(model, *arguments):
        status, out, err = command("plan", "--model", model, *LAYOUTS, *arguments, "--json")
        assert (status, err) == (0, "")
        return json.loads(out)

    return run


@pytest.mark.parametrize(("name", "file", "kv", "state"), SIZES)
def test_cache_sizes(plan, name, file, kv, state):
    result = plan(name)
    assert (result["kv_bytes_per_token"], result["state_bytes"]) == (kv, state)
    assert sum(transfer["kv_bytes"] for transfer in result["transfers"]) == 100 * kv
    assert sum(transfer["state_bytes"] for transfer in result["transfers"]) == state


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published configs are not here")
@pytest.mark.parametrize(("name", "file", "kv", "state"), SIZES)
def test_a_published_config_plans_as_its_built_in_geometry(plan, name, file, kv, state):
    assert plan(PUBLISHED / f"{file}.json") == plan(name)


def test_each_component_has_its_own_dtype(plan):
    result = plan("Nemotron-3-Nano", "--kv-dtype", "fp8", "--state-dtype", "bf16")
    assert (result["kv_bytes_per_token"], result["state_bytes"]) == (3072, 23 * 2 * (64 * 64 * 128 + 3 * 6144))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(plan, tmp_path, encoding):
    text = json.dumps(GEOMETRIES["Qwen3.5-27B"], indent=2)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert plan(tmp_path) == plan("qwen3.5-27b")


def test_the_table_names_ranks_and_sizes(command):
    _, out, _ = command("plan", "--model", "Nemotron-3-Nano", *LAYOUTS)
    assert "6 attention, 23 Mamba" in out and "rank 3 (stage 1, tp 1)" in out and "46.8 MiB" in out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "deepseek_v3"}, "'deepseek_v3' is not supported; use one of llama"),
        ({"model_type": "\x1b[31m"}, r"'\x1b[31m' is not supported"),
        ({"mamba_num_heads": None}, "no mamba_num_heads"),
        ({"n_groups": "eight"}, "n_groups='eight'"),
        ({"n_groups": 7}, "64 Mamba heads cannot be shared evenly among the 7"),
        ({"hybrid_override_pattern": "M?*"}, "'?' in hybrid_override_pattern"),
        ({"hybrid_override_pattern": "M" * 5000}, "1 to 4096 layers"),
        ({"mamba_num_heads": 9, "n_groups": 1}, "tp=2 does not divide this model's 9 Mamba heads; use 1"),
    ],
)
def test_a_bad_config_is_refused(refused, tmp_path, change, cause):
    (tmp_path / "config.json").write_text(json.dumps(GEOMETRIES["Nemotron-3-Nano"] | change))
    assert cause in refused("plan", "--model", tmp_path, *LAYOUTS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not valid JSON"), ("[" * 10**5, "not valid JSON"), ("[]", "JSON object"), (" " * 2**23, "4 MiB")],
    ids=["cut", "deep", "list", "huge"],
)
def test_a_file_that_is_no_config_is_refused(refused, tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    assert cause in refused("plan", "--model", tmp_path, *LAYOUTS)


def test_mistakes_on_the_command_line(refused):
    assert "no file or folder" in refused("plan", "--model", "./nowhere", *LAYOUTS)
    assert "Nemotron-3-Nano" in refused("plan", "--model", "nemotron", *LAYOUTS)
    assert "--tokens" in refused("plan", "--model", "Llama-3.1-8B", *LAYOUTS, "--tokens", 0)
    assert "--model" in refused("plan")
    assert "use one of float32" in refused("plan", "--model", "Llama-3.1-8B", *LAYOUTS, "--dtype", "int4")
