"""`disagg plan`, and the geometry behind it."""

import json
import re
from contextlib import suppress

import pytest
import transformers
from huggingface_hub.errors import StrictDataclassError

from disagg.errors import DisaggError
from disagg.geometry.builtin import GEOMETRIES
from disagg.geometry.config import Config, load_config
from disagg.geometry.families import FAMILIES, describe
from disagg.geometry.kinds import Dtypes
from tests.checkpoints import CONFIGS, PUBLISHED

SIZES = [
    ("Nemotron-3-Nano", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 6144, 49_082_368),
    ("Nemotron-3-Super", "NVIDIA-Nemotron-3-Super-120B-A12B-FP8", 8192, 170_229_760),
    ("Nemotron-H-56B", "Nemotron-H-56B-Base-8K", 40960, 912_605_184),
    ("Qwen3.5-397B-A17B", "Qwen3.5-397B-A17B", 30720, 192_061_440),
    ("Qwen3.5-27B", "Qwen3.5-27B", 65536, 153_944_064),
    ("Llama-3.1-8B", "Meta-Llama-3.1-8B", 131072, 0),
    ("DeepSeek-V3", "DeepSeek-V3", 70272, 0),
    ("gpt-oss-20b", "gpt-oss-20b", 49152, 0),
]
# Layers times, for KV, 2 x heads x width x 2 bytes, and for state, its fp32 elements and its bf16 conv rows.
UNPUBLISHED = [
    ("Qwen3-Next-80B-A3B", None, 12 * 2 * 2 * 256 * 2, 36 * (32 * 128 * 128 * 4 + 3 * (16 + 16 + 32) * 128 * 2)),
    ("Qwen3.5-0.8B", None, 6 * 2 * 2 * 256 * 2, 18 * (16 * 128 * 128 * 4 + 3 * 3 * 16 * 128 * 2)),
    ("Granite-4.0-H-350M", None, 4 * 2 * 4 * 64 * 2, 28 * (48 * 32 * 128 * 4 + 3 * (48 * 32 + 2 * 128) * 2)),
    ("Falcon-H1-1.5B", None, 24 * 2 * 2 * 128 * 2, 24 * (48 * 64 * 256 * 4 + 3 * (48 * 64 + 2 * 256) * 2)),
    ("Kimi-Linear-48B-A3B", None, 7 * 576 * 2, 20 * (32 * 128 * 128 * 4 + 3 * 3 * 32 * 128 * 2)),
    ("Jamba-v0.1", None, 4 * 2 * 8 * 128 * 2, 28 * (8192 * 16 * 4 + 3 * 8192 * 2)),
    ("LFM2-1.2B", None, 6 * 2 * 8 * 64 * 2, 10 * 2 * 2048 * 2),
]
LAYOUTS = ("--context", "tp=2,pp=2", "--generation", "pp=3", "--tokens", 100)


@pytest.fixture
def plan(command):
    def run(model, *arguments):
        status, out, err = command("plan", "--model", model, *LAYOUTS, *arguments, "--json")
        assert (status, err) == (0, "")
        return json.loads(out)

    return run


@pytest.mark.parametrize(("name", "file", "kv", "state"), SIZES + UNPUBLISHED)
def test_cache_sizes(plan, name, file, kv, state):
    result = plan(name)
    assert (result["kv_bytes_per_token"], result["state_bytes"]) == (kv, state)
    assert sum(transfer["kv_bytes"] for transfer in result["transfers"]) == 100 * kv
    assert sum(transfer["state_bytes"] for transfer in result["transfers"]) == state


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published configs are not here")
@pytest.mark.parametrize(("name", "file", "kv", "state"), SIZES)
def test_a_published_config_plans_as_its_built_in_geometry(plan, name, file, kv, state):
    assert plan(PUBLISHED / f"{file}.json") == plan(name)


@pytest.mark.parametrize("family", ["falcon_h1", "kimi_linear", "jamba", "lfm2", "deepseek_v3", "gpt_oss"])
def test_a_config_as_transformers_saves_it_has_the_layers_that_transformers_sees(family, tmp_path):
    (config := transformers.CONFIG_MAPPING[family]()).save_pretrained(tmp_path)
    spec, kinds = describe(load_config(str(tmp_path)), Dtypes()), getattr(config, "layer_types", None)
    attends = [layer for layer in range(spec.layers) if not kinds or kinds[layer] not in ("linear_attention", "conv")]
    assert sorted(layer for group in spec.groups if group.per_token for layer in group.layers) == attends


def test_the_layer_lists_of_kimi_linear_count_from_1():
    flat, full = GEOMETRIES["Kimi-Linear-48B-A3B"], [4, 8, 12, 16, 20, 24, 27]
    nested = {"full_attn_layers": full, "kda_layers": sorted({*range(1, 28)} - {*full})}
    nested |= {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4}
    published = {k: v for k, v in flat.items() if not k.startswith(("linear", "layer_"))} | {
        "linear_attn_config": nested
    }
    assert describe(Config(published), Dtypes()) == describe(Config(flat), Dtypes())


def test_layers_for_drafts_count_only_when_asked_for_and_a_window_stops_growing(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GEOMETRIES["DeepSeek-V3"] | {"num_nextn_predict_layers": 1}))
    assert [plan(tmp_path, *flags)["kv_bytes_per_token"] for flags in ((), ["--mtp"])] == [61 * 1152, 62 * 1152]
    assert sum(each["kv_bytes"] for each in plan("gpt-oss-20b", "--tokens", 1000)["transfers"]) == 1128 * 24576


def test_each_component_has_its_own_dtype(plan):
    result = plan("Nemotron-3-Nano", "--kv-dtype", "fp8", "--state-dtype", "bf16")
    assert (result["kv_bytes_per_token"], result["state_bytes"]) == (3072, 23 * 2 * (64 * 64 * 128 + 3 * 6144))


def write(folder, values, quantisation=None):
    (folder / "config.json").write_text(json.dumps(values))
    if quantisation:
        (folder / "hf_quant_config.json").write_text(json.dumps(quantisation), "utf-8-sig")
    return folder


NANO, FP8 = GEOMETRIES["Nemotron-3-Nano"], {"dynamic": False, "num_bits": 8, "type": "float"}


@pytest.mark.parametrize(
    ("change", "quantisation", "dtypes"),
    [
        ({}, None, "bfloat16 bfloat16 float32"),
        ({"quantization_config": {"kv_cache_scheme": FP8}}, None, "float8_e4m3fn bfloat16 float32"),
        ({"quantization_config": {"kv_cache_quant_algo": "FP8"}}, None, "float8_e4m3fn bfloat16 float32"),
        ({}, {"quantization": {"kv_cache_quant_algo": "FP8"}}, "float8_e4m3fn bfloat16 float32"),
        ({"quantization_config": {"kv_cache_scheme": None}}, None, "bfloat16 bfloat16 float32"),
        ({}, {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}, "bfloat16 bfloat16 float32"),
        ({"quantization_config": {"kv_cache_scheme": "static"}}, None, "float8_e4m3fn bfloat16 float32"),
        ({"quantization_config": {"export": {"kv_cache_group": ["*k_proj"]}}}, None, "float8_e4m3fn bfloat16 float32"),
        ({"quantization_config": {"export": {"kv_cache_group": []}}}, None, "bfloat16 bfloat16 float32"),
        (
            {"quantization_config": {"kv_cache_scheme": FP8}, "text_config": {"quantization_config": None}},
            None,
            "float8_e4m3fn bfloat16 float32",
        ),
        ({"dtype": "half"}, None, "float16 float16 float32"),
        ({"mamba_ssm_cache_dtype": "float16"}, None, "bfloat16 bfloat16 float16"),
        ({"text_config": {"mamba_ssm_dtype": "bfloat16"}}, None, "bfloat16 bfloat16 bfloat16"),
        ({"torch_dtype": "float32", "mamba_ssm_cache_dtype": "auto"}, None, "float32 float32 float32"),
        ({"dtype": "float16", "text_config": {"dtype": None}}, None, "float16 float16 float32"),
    ],
)
def test_declared_dtypes_count_unless_a_flag_overrides_them(plan, command, tmp_path, change, quantisation, dtypes):
    kv, conv, state = dtypes.split()
    flags, result = (
        ("--kv-dtype", kv, "--dtype", conv, "--state-dtype", state),
        plan(write(tmp_path, NANO | change, quantisation)),
    )
    assert result["kv_bytes_per_token"] == 3072 * {"float8_e4m3fn": 1, "float32": 4}.get(kv, 2)
    assert result == plan("Nemotron-3-Nano", *flags) == plan(tmp_path / "config.json")
    assert result["dtypes"] == {"kv": kv, "conv": conv, "state": state}
    assert (
        f"KV in {kv}, conv windows in {conv} and recurrent state in {state}"
        in command("plan", "--model", tmp_path, *LAYOUTS)[1]
    )
    assert plan(tmp_path, "--dtype", "bf16", "--state-dtype", "fp32") == plan("Nemotron-3-Nano")


def test_a_declared_dtype_that_we_cannot_count_needs_its_flag(plan, refused, tmp_path):
    write(tmp_path, NANO, {"quantization": {"kv_cache_quant_algo": "NVFP4"}})
    assert "hf_quant_config.json declares KV in NVFP4" in refused("plan", "--model", tmp_path, *LAYOUTS)
    assert plan(tmp_path, "--kv-dtype", "fp8")["kv_bytes_per_token"] == 3072


@pytest.mark.skipif(not (PUBLISHED / "more").exists(), reason="the published configs are not here")
@pytest.mark.parametrize(("name", "kv"), [("Kimi-K2.5-NVFP4.json", 61 * 576), ("Nemotron-3-Nano-NVFP4", 3072)])
def test_a_published_checkpoint_with_fp8_kv_counts_one_byte_a_value(plan, name, kv):
    assert plan(PUBLISHED / "more" / name)["kv_bytes_per_token"] == kv


def test_a_mistral_with_layer_types_keeps_its_full_layers(plan, tmp_path):
    values = CONFIGS["ministral"] | {"model_type": "mistral"}
    assert sum(each["kv_bytes"] for each in plan(write(tmp_path, values))["transfers"]) == (40 + 40 + 100) * 64


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"kimi_k2"}))
def test_a_key_that_is_left_out_or_null_means_what_it_does_to_transformers(family):
    """Or else the config is refused. It is never read as another cache."""
    kind = transformers.CONFIG_MAPPING[family + "_text" * family.startswith("qwen3_5")]
    whole = kind().to_dict() | {"num_attention_heads": 16, "num_key_value_heads": 1, "hidden_size": 1024}
    whole |= {"layer_types": ["conv", "full_attention"] * 16} if family.startswith("lfm2") else {}
    whole |= {"mamba_d_head": "auto"} if "mamba_d_head" in whole else {}
    whole |= {"layer_types": ["mamba", "attention"] * 16} if family == "granitemoehybrid" else {}
    compared = 0
    for key in (key for key in whole if re.search("head|layer|window|mamba|conv|linear|ssm|groups|lora", key)):
        for values in ({k: v for k, v in whole.items() if k != key}, whole | {key: None}):
            try:
                ours = describe(Config(values), Dtypes())
            except DisaggError:
                continue
            with suppress(StrictDataclassError, TypeError):
                assert ours == describe(Config(kind.from_dict(dict(values)).to_dict()), Dtypes()), key
                compared += 1
    assert compared >= 2


def test_a_window_that_is_not_in_force_changes_nothing(plan, tmp_path):
    llama = GEOMETRIES["Llama-3.1-8B"] | {"sliding_window": 4096}
    for off in ({"use_sliding_window": False}, {"max_position_embeddings": 4096}, {"sliding_window": None}):
        assert plan(write(tmp_path, llama | off)) == plan("Llama-3.1-8B")


def test_nemotron_may_call_its_layers_layer_types(plan, tmp_path):
    assert plan(write(tmp_path, NANO | {"layer_types": ["mamba", "attention", "moe"]}))["kv_bytes_per_token"] == 1024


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
        ({"model_type": "deepseek_v32"}, "'deepseek_v32' is not supported; use one of llama"),
        ({"kv_lora_rank": 512}, "has kv_lora_rank, which changes the cache"),
        ({"sliding_window": 512}, "has sliding_window, which changes the cache and is not supported for nemotron_h"),
        ({"attention_chunk_size": 8192}, "has attention_chunk_size"),
        ({"num_kv_shared_layers": 2}, "has num_kv_shared_layers"),
        ({"per_layer_config": {"5": {"num_key_value_heads": 4}}}, "has per_layer_config"),
        ({"is_causal": False}, "has is_causal=false"),
        ({"mamba_ssm_cache_dtype": "int8"}, "give --state-dtype"),
        ({"model_type": "llama", "layer_types": ["mamba"]}, "'mamba' in layer_types"),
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
