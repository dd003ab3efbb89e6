"""Seeded hybrids between real vLLM servers. The reference is the generation server doing both phases itself."""

import json
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests import checkpoints
from tests.vllm.servers import MODELS, OURS, Servers

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
SPOILED = OURS | {"kv_connector": "Spoiled", "kv_connector_module_path": "tests.vllm.spoiled"}
PIPELINE = ("--pipeline-parallel-size", 2)
# These two avoid faults of vLLM's own, which the last test shows.
WARM_UP = ("--compilation-config", '{"mode": 1, "backend": "eager"}')
SHORT_CHUNKS = ("--max-num-batched-tokens", 256, "--max-num-seqs", 16)
PAIRS = [("tp=1", "tp=2"), ("tp=2", "tp=1"), ("pp=2", "tp=2")]


@pytest.fixture(scope="module", params=[(name, caching) for name in MODELS for caching in (False, True)], ids=str)
def site(request, tmp_path_factory):
    """With prefix caching, the tp=2 server is held to UCX, and its conv windows lie the other way round."""
    name, caching = request.param
    folder = tmp_path_factory.mktemp("vllm")
    dtype = "bfloat16" if name == "qwen3-next" else "float32"
    flags = ("--skip-tokenizer-init", "--dtype", dtype, f"--{'' if caching else 'no-'}enable-prefix-caching")
    flags += SHORT_CHUNKS * (caching and name != "qwen3-next")
    odd = {"route": "ucx", "checksum": True, "env": {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}} if caching else {}
    with Servers(folder, checkpoints.save(MODELS[name], folder / "model")) as servers:
        started = {
            "tp=1": servers.serve(*flags),
            "tp=2": servers.serve(*flags, "--tensor-parallel-size", 2, connector=SPOILED, **odd),
        }
        if name != "granite":
            started["pp=2"] = servers.serve(*flags, *PIPELINE, *WARM_UP, env={"TORCHDYNAMO_DISABLE": "1"}, eager=False)
        yield SimpleNamespace(
            servers={key: each.await_start() for key, each in started.items()},
            caching=caching,
            name=name,
            tolerance=TOLERANCES[dtype],
        )


def prompt_of(tokens, seed=0):
    return random.Random(seed).choices(range(256), k=tokens)


def gap(answer, reference):
    """The mean over the likeliest 20 tokens at each position, as far as the two answers choose the same."""
    ours, theirs = (each["choices"][0]["logprobs"] for each in (answer, reference))
    errors = []
    for at, (found, expected) in enumerate(zip(ours["top_logprobs"], theirs["top_logprobs"], strict=True)):
        errors += [abs(found.get(token, min(found.values())) - value) for token, value in expected.items()]
        if ours["tokens"][at] != theirs["tokens"][at]:
            break
    return sum(errors) / len(errors)


def through(context, generation, prompt, salt=None, **more):
    salt = salt or uuid.uuid4().hex
    return generation.answer(prompt, salt, kv_transfer_params=context.prefill(prompt, salt), **more)


def moved(answer, kind):
    return sum(flow[f"{kind}_bytes"] for flow in answer["kv_transfer_params"]["flows"])


@pytest.mark.parametrize(("source", "destination"), PAIRS)
def test_16_requests_at_once_agree_with_one_server_and_none_is_recomputed(site, source, destination):
    if source not in site.servers:
        pytest.skip("vLLM cannot load Granite in stages")
    context, generation = site.servers[source], site.servers[destination]
    prompts = [
        prompt_of(tokens, tokens) for tokens in (1, 2, 3, 32, 33, 34, 65, 129, 257, 258, 513, 700, *range(90, 94))
    ]
    before = generation.computed_tokens()
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda prompt: through(context, generation, prompt), prompts))
        assert generation.computed_tokens() - before == 16
        references = list(pool.map(lambda prompt: generation.answer(prompt, uuid.uuid4().hex), prompts))
    print("largest gap", max(map(gap, answers, references)))
    assert max(map(gap, answers, references)) < site.tolerance
    routes = {flow["route"] for answer in answers[1:] for flow in answer["kv_transfer_params"]["flows"]}
    assert routes == {"ucx" if site.caching else "direct"} and all(moved(answer, "state") for answer in answers[1:])
    context.await_no_blocks(), generation.await_no_blocks()


def test_each_spoiled_component_exceeds_the_tolerance(site):
    context, generation, prompt = site.servers["tp=1"], site.servers["tp=2"], prompt_of(50)
    reference, sections = generation.answer(prompt, "reference"), "qkv" if site.name == "qwen3-next" else "xbc"
    names = ("k", "v", "state", *(f"conv_{section}" for section in sections))
    gaps = {name: gap(through(context, generation, prompt, request_id=f"spoil-{name}-x"), reference) for name in names}
    print("spoiled", gaps)
    assert min(gaps.values()) > site.tolerance


def test_with_prefix_caching_only_missing_kv_travels_and_the_state_always_does(site):
    context, generation, shared = site.servers["tp=1"], site.servers["tp=2"], prompt_of(1100)
    prompts = [[*shared, *prompt_of(40, seed)] for seed in (1, 2, 2)]
    answers = [through(context, generation, prompt, "shared") for prompt in prompts]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert gap(answer, generation.answer(prompt, uuid.uuid4().hex)) < site.tolerance
    assert len({moved(answer, "state") for answer in answers}) == 1, json.dumps(answers[0]["kv_transfer_params"])
    assert (moved(answers[1], "kv") < moved(answers[0], "kv") / 2) == site.caching


def test_vllm_by_itself_fails_without_those_two_settings_and_on_granite_in_stages(tmp_path):
    flags = ("--skip-tokenizer-init", "--dtype", "float32")
    with Servers(tmp_path, checkpoints.save(MODELS["nemotron"], tmp_path / "model")) as servers:
        cases = {
            "assert self.intermediate_tensors is not None": (*PIPELINE, "--no-enable-prefix-caching"),
            "varlen_states[last_chunk_indices_p]": ("--enable-prefix-caching",),
        }
        started = {error: servers.serve(*flags, *more, connector=None) for error, more in cases.items()}
        servers.model = checkpoints.save(MODELS["granite"], tmp_path / "granite")
        granite = servers.serve(*flags, *PIPELINE, connector=None).service
        assert granite.process.wait(600) and "KeyError: 'layers." in granite.log.read_text()
        for error, server in started.items():
            assert server.await_start().post(prompt_of(1100), "a")[0] == 500
            assert error in server.service.log.read_text()
