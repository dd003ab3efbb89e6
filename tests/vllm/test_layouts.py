"""Seeded models between real vLLM servers that differ in all that they may."""

from types import SimpleNamespace

import pytest

from disagg.models import seeded
from tests.vllm.checks import BY_LAYER, TOLERANCES, agree, fresh, gap, in_turn, moved, prompt_of, spoiling_shows
from tests.vllm.servers import altered, answer

pytestmark = [pytest.mark.vllm, pytest.mark.gpu, pytest.mark.timeout(1500)]

SECTIONS = {"llama": "", "nemotron": "xbc", "granite": "xbc", "qwen3-next": "qkv"}
TRITON = ("--attention-backend", "TRITON_ATTN")
# With prefix caching, the CPU back end's Mamba2 fails on a chunk that is longer than a block.
SHORT_CHUNKS = ("--max-num-batched-tokens", 256)


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SECTIONS])
def site(request, open_servers):
    """The tp=1 server is as vLLM sets it by default, but for short chunks.

    The tp=2 server is held to UCX, is head-major, and has its conv windows the other way round. The pp=2 server has no
    prefix cache, and on a GPU it has Triton's attention with split blocks.
    """
    name = request.param
    with open_servers(name) as servers:
        dtype = "bfloat16" if servers.gpu or name == "qwen3-next" else "float32"
        flags = ("--dtype", dtype, *SHORT_CHUNKS)
        odd = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"} | ({"VLLM_KV_CACHE_LAYOUT": "LBHNC"} if servers.gpu else {})
        staged = (
            *flags,
            "--no-enable-prefix-caching",
            "--no-async-scheduling",
            *(["--block-size", 64] * (name == "llama")),
        )
        staged += TRITON if servers.gpu else ()
        staged += ("--worker-extension-cls", "tests.vllm.granite_stages.Loaded") if name == "granite" else ()
        # The CPU back end clears a hybrid's blocks as if they were never split.
        splits = servers.gpu or name == "llama"
        # With no connector too, vLLM hits a CUDA fault when two stages on one GPU decode a batch of a hybrid.
        waits = {"CUDA_LAUNCH_BLOCKING": "1"} if SECTIONS[name] else {}
        started = {
            "tp=1": servers.serve(*flags, connector=altered("ByLayer"), graphs=True),
            "tp=2": servers.serve(*flags, tp=2, connector=altered("Spoiled"), env=odd, route="ucx", checksum=True),
            "pp=2": servers.serve(*staged, pp=2, connector=altered("SplitBlocks" if splits else "Spoiled"), env=waits),
        }
        # Nemotron-H rounds least, and one of its conv sections matters least.
        most = min(TOLERANCES[dtype], 0.03) if name == "nemotron" else TOLERANCES[dtype]
        yield SimpleNamespace(name=name, servers=servers, started=started, tolerance=most)


def pair(site, *layouts):
    return [site.started[layout].await_start() for layout in layouts]


@pytest.mark.parametrize(
    ("source", "destination", "route"),
    [("tp=1", "tp=2", "ucx"), ("tp=2", "tp=1", "ucx"), ("pp=2", "tp=1", "direct"), ("tp=1", "pp=2", "direct")],
)
def test_16_requests_at_once_agree_with_one_server_and_none_is_recomputed(site, source, destination, route):
    """Through the router, where KV leaves chunk by chunk and over UCX layer by layer, and then in turn."""
    context, generation = pair(site, source, destination)
    for router in (site.servers.front([context], [generation]), None):
        answers = agree(context, generation, site.tolerance, router)[1:]
        assert {flow["route"] for each in answers for flow in each["kv_transfer_params"]["flows"]} == {route}
        assert all(bool(moved(each, "state")) == bool(SECTIONS[site.name]) for each in answers)
    assert route == "direct" or BY_LAYER in context.log()


def test_the_answer_is_that_of_transformers(site):
    prompt = prompt_of(300)
    found = in_turn(*pair(site, "tp=2", "tp=1"), prompt)["choices"][0]["logprobs"]
    tokens = [int(name.removeprefix("token_id:")) for name in found["tokens"]]
    exact = seeded.logprobs(seeded.reference(site.servers.model), prompt, tokens)
    errors = [
        abs(value - exact[at, int(name.removeprefix("token_id:"))].item())
        for at, top in enumerate(found["top_logprobs"])
        for name, value in top.items()
    ]
    print(f"gap to transformers {sum(errors) / len(errors):.2g}")
    assert sum(errors) / len(errors) < site.tolerance


def test_each_spoiled_component_exceeds_the_tolerance_several_times(site):
    names = ["k", "v", *(f"conv_{section}" for section in SECTIONS[site.name]), *["state"] * (site.name != "llama")]
    spoiling_shows(*pair(site, "tp=1", "tp=2"), names, site.tolerance)


def test_with_prefix_caching_only_missing_kv_travels_and_the_state_always_does(site):
    (context, generation), shared, salt = pair(site, "tp=1", "tp=2"), prompt_of(1700), fresh()
    prompts = [[*shared, *prompt_of(40, seed)] for seed in (1, 2, 2)]
    answers = [in_turn(context, generation, prompt, salt) for prompt in prompts]
    for prompt, found in zip(prompts, answers, strict=True):
        assert gap(found, answer(generation, prompt, fresh())) < site.tolerance
    assert len({moved(found, "state") for found in answers}) == 1
    assert moved(answers[1], "kv") < moved(answers[0], "kv") / 2
