"""vLLM servers exchange a cache only if every weight is the same."""

import json
import shutil
import subprocess

import pytest

from tests import checkpoints
from tests.vllm.checks import gap, in_turn, prompt_of
from tests.vllm.models import MODELS
from tests.vllm.servers import CPU_PYTHON, ROOT, Servers, answer, post

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]


def test_other_files_and_another_layout_pair_and_one_changed_value_does_not(tmp_path):
    base = checkpoints.save(MODELS["llama"], tmp_path / "base")
    cut, tuned = checkpoints.save(MODELS["llama"], tmp_path / "cut", max_shard_size="200KB"), tmp_path / "tuned"
    checkpoints.edit(shutil.copytree(base, tuned), lambda tensors: tensors["lm_head.weight"][77, 5].add_(1e-3))
    with Servers(tmp_path) as servers:
        started = []
        for servers.model, tp in ((base, 1), (cut, 2), (tuned, 1)):
            started.append(servers.serve(tp=tp))
        (context, same, other), prompt = (each.await_start() for each in started), prompt_of(50)
        found = in_turn(context, same, prompt)
        assert same.computed_tokens() == 1 and gap(found, answer(same, prompt, "alone")) < 1e-3
        assert post(other, prompt, "a", kv_transfer_params=context.prefill(prompt, "a"))[0] == 500
        assert "weights differs" in other.log()


def test_servers_whose_lengths_give_them_other_rope_factors_do_not_pair(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
    values = {"model_type": "phi3", "hidden_size": 256, "pad_token_id": 0, "original_max_position_embeddings": 512}
    values["rope_parameters"] = rope | {"original_max_position_embeddings": 512}
    with Servers(tmp_path, checkpoints.save(MODELS["llama"] | values, tmp_path / "model")) as servers:
        short, long = [each.await_start() for each in (servers.serve("--max-model-len", 512), servers.serve())]
        assert post(long, prompt_of(50), "a", kv_transfer_params=short.prefill(prompt_of(50), "a"))[0] == 500
        assert "max_model_len is beyond short RoPE differs" in long.log()


CHOICES = """
import json, sys
from pathlib import Path
from disagg.connectors.vllm.identity import loaded_files
from disagg.errors import DisaggError
from vllm.config import LoadConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
files = ("b.safetensors", "model.safetensors", "consolidated.safetensors", "model.safetensors.index.json")
for added in range(len(files)):
    (folder := Path(sys.argv[1], str(added))).mkdir()
    for file in files[: added + 1]:
        (folder / file).write_text(json.dumps({"weight_map": {"x": "b.safetensors"}}))
    for name in ("auto", "hf", "safetensors"):
        loader = DefaultModelLoader(LoadConfig(load_format=name))
        theirs = loader._prepare_weights(str(folder), None, None, False, None)[1]
        assert list(map(str, loaded_files(folder, name))) == sorted(theirs), (added, name)
try:
    loaded_files(folder, "sharded_state")
except DisaggError as error:
    print(json.dumps(str(error)))
"""


def test_the_digest_is_of_the_files_that_vllm_loads(tmp_path):
    program = [CPU_PYTHON, "-c", CHOICES, tmp_path]
    result = subprocess.run(program, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert "--load-format sharded_state" in json.loads(result.stdout.splitlines()[-1])
