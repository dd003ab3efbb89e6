"""What production turns on, each between real vLLM servers."""

import base64
import io
import json
import re
import shutil

import pytest
import torch
from PIL import Image

from tests.vllm import models
from tests.vllm.checks import BY_LAYER, MARGIN, agree, fresh, gap, in_turn, moved, prompt_of, spoiling_shows, tolerance
from tests.vllm.servers import OURS, PREFILL, altered, answer, post, role

pytestmark = [pytest.mark.vllm, pytest.mark.gpu, pytest.mark.timeout(1500)]

TRITON = ("--attention-backend", "TRITON_ATTN")
CHUNKS = ("--max-num-batched-tokens", 256)
SPOILED = altered("Spoiled")
LAYERWISE = {"connector": altered("ByLayer"), "route": "ucx"}
FP8_TOLERANCE = 0.1


def up(*started):
    return [server.await_start() for server in started]


def refused(context, generation, words, **more):
    prompt, salt = prompt_of(40), fresh()
    status, _ = post(generation, prompt, salt, kv_transfer_params=context.prefill(prompt, salt, **more), **more)
    assert status == 500 and re.search(words, generation.log())


def test_fp8_kv_travels_between_back_ends_and_other_scales_are_refused(open_servers, on_a_gpu):
    with open_servers("llama") as servers:
        fp8 = ("--kv-cache-dtype", "fp8", *CHUNKS)
        context, generation, rescaled = up(
            servers.serve(*fp8),
            servers.serve(*fp8, *TRITON, connector=SPOILED),
            servers.serve(*fp8, connector=altered("Rescaled")),
        )
        agree(context, generation, FP8_TOLERANCE, servers.front([context], [generation]))
        spoiling_shows(context, generation, "kv", FP8_TOLERANCE)
        refused(context, rescaled, r"the KV format of layer 0 differs: fp8_e4m3 with the scales \[1.0\] and \[1.0\] at")


@pytest.mark.parametrize("format", ["fp8_per_token_head", "int8_per_token_head"])
def test_scales_for_each_token_travel_with_their_kv(open_servers, on_a_gpu, format):
    with open_servers("llama") as servers:
        flags = ("--kv-cache-dtype", format, *TRITON)
        agree(*up(servers.serve(*flags), servers.serve(*flags, "--block-size", 32)), FP8_TOLERANCE)


@pytest.mark.parametrize(("model", "method"), [("llama", "eagle"), ("qwen3-next", "mtp")])
def test_a_drafter_may_be_on_either_side_and_its_kv_travels_if_it_is_on_both(open_servers, device, model, method):
    if method == "mtp" and device.type != "cuda":
        pytest.skip("vLLM's CPU back end has no drafts for GatedDeltaNet")
    with open_servers(model) as servers:
        drafter = {"method": method, "num_speculative_tokens": 2, "draft_load_config": {"load_format": "dummy"}}
        drafter |= {"model": str(models.save_eagle(servers.folder / "eagle"))} if method == "eagle" else {}
        flags = ("--speculative-config", json.dumps(drafter))
        plain, one, other = up(servers.serve(), servers.serve(*flags, **LAYERWISE), servers.serve(*flags))
        sizes = [
            moved(agree(*pair, tolerance(servers), servers.front(pair[:1], pair[1:]))[-1], "kv")
            for pair in ([plain, one], [one, plain], [one, other])
        ]
        assert sizes[0] == sizes[1] < sizes[2] and BY_LAYER in one.log()
        assert one.metric("vllm:spec_decode_num_drafts_total") and other.metric("vllm:spec_decode_num_drafts_total")


def test_only_a_window_travels_and_a_block_that_it_half_fills_is_never_a_prefix_hit(open_servers):
    with open_servers("windows") as servers:
        most, every_block = tolerance(servers), ("--prefix-cache-retention-interval", 32)
        context, generation = up(
            servers.serve(*CHUNKS, "--block-size", 64, **LAYERWISE),
            servers.serve("--block-size", 32, *every_block, connector=SPOILED),
        )
        answers = agree(context, generation, most, servers.front([context], [generation]))
        assert moved(answers[11], "kv") == moved(answers[1], "kv") / (3 * 2) * (1099 + 2 * 47)
        assert BY_LAYER in context.log()
        agree(context, generation, most)
        spoiling_shows(context, generation, "kv", most)
        # The window of 300 tokens begins at token 253. A hit on the first 288 would read its block from token 241.
        prompt, salt = prompt_of(301), fresh()
        in_turn(context, generation, prompt, salt)
        assert gap(answer(generation, prompt[:290], salt), answer(generation, prompt[:290], fresh())) < most


@pytest.mark.parametrize(
    ("model", "components"), [("mla", ["latent"]), ("kda", ["latent", "state", "conv_q", "conv_k", "conv_v"])]
)
def test_mla_and_kda_go_to_another_tp(open_servers, on_a_gpu, model, components):
    with open_servers(model) as servers:
        flags = (
            "--attention-backend",
            "TRITON_MLA",
            "--kda-prefill-backend",
            "triton",
            "--kda-decode-backend",
            "triton",
        )
        # Kimi's fused all-reduce needs CUTLASS, and GPUs with NVLink between them.
        plain = {"VLLM_KIMI_K3_GEMM_AR": "0"}
        context, generation = up(
            servers.serve(*flags, env=plain, **LAYERWISE), servers.serve(*flags, tp=2, connector=SPOILED, env=plain)
        )
        agree(context, generation, tolerance(servers), servers.front([context], [generation]))
        # Kimi's attention does not tell a connector that it has run.
        assert BY_LAYER in context.log() or model == "kda"
        spoiling_shows(context, generation, components, tolerance(servers))


def test_each_engine_of_a_data_parallel_server_sends_and_receives(open_servers, device):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("vLLM needs a GPU for each engine")
    with open_servers("llama") as servers:
        flags = ("--data-parallel-size", 2, "--api-server-count", 1, *CHUNKS)
        context, generation = up(*(servers.serve(*flags, connector=role(name)) for name in ("context", "generation")))
        router = servers.front([context], [generation])
        for way in (router, None):
            agree(context, generation, tolerance(servers), way)
        for engine in "01":
            assert context.metric("vllm:prompt_tokens_total", engine=engine) > 100
            assert generation.metric("vllm:disagg_transfer_bytes_total", engine=engine)
        assert len(answer(router, [prompt_of(50), prompt_of(50, 1)], fresh(), n=2, temperature=1)["choices"]) == 4
        assert not router.metric("disagg_failures_total")


def test_an_adapter_is_part_of_a_caches_identity(open_servers):
    with open_servers("llama") as servers:
        names = ("same", "used", "unused", "theirs")
        same, used, unused, theirs = (models.save_adapter(servers.folder / n, seed) for seed, n in enumerate(names))
        flags = ("--dtype", "bfloat16", "--enable-lora", "--max-loras", 2, "--lora-modules", f"same={same}")
        context, generation = up(
            servers.serve(*flags, f"other={used}", f"unused={unused}"),
            servers.serve(*flags, f"other={theirs}", f"unused={theirs}"),
        )
        router, prompt, most = servers.front([context], [generation]), prompt_of(40), 0.05
        assert [model["id"] for model in router.ask("/v1/models")[1]["data"]] == ["m", "other", "same", "unused"]
        agree(context, generation, most, router, model="same")
        assert (
            gap(answer(generation, prompt, fresh(), model="same"), answer(generation, prompt, fresh())) > MARGIN * most
        )
        refused(context, generation, "for another prompt, image, adapter", model="other")
        assert post(generation, prompt, "a", kv_transfer_params=context.prefill(prompt, "a"), model="same")[0] == 500
        recomputed = answer(router, prompt, fresh(), model="other")
        assert gap(recomputed, answer(generation, prompt, fresh(), model="other")) < most
        assert not recomputed["kv_transfer_params"]
        # Its files then say that it is the generation server's adapter, and what it has loaded is not.
        for name in ("used", "unused"):
            shutil.copytree(theirs, servers.folder / name, dirs_exist_ok=True)
        for name in ("other", "unused"):
            refused(context, generation, "for another prompt, image, adapter", model=name)


def look(http, colour, salt, **more):
    Image.new("RGB", (models.IMAGE_SIDE,) * 2, colour).save(picture := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what?"}]
    body = {"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    return http.ask("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 5, "cache_salt": salt} | more)


def test_an_image_is_part_of_a_caches_identity(open_servers, on_a_gpu):
    def likeliest(http, colour):
        status, found = look(http, colour, fresh())
        assert status == 200, found
        return torch.tensor([top["logprob"] for top in found["choices"][0]["logprobs"]["content"][0]["top_logprobs"]])

    with open_servers(models.save_llava) as servers:
        context, generation = up(servers.serve(tokenizer=True), servers.serve(tokenizer=True))
        router, before = servers.front([context], [generation]), generation.computed_tokens()
        red = likeliest(router, "red")
        assert generation.computed_tokens() - before == 1
        gaps = [(likeliest(generation, colour) - red).abs().mean().item() for colour in ("red", "blue")]
        print("gaps", gaps)
        assert gaps[0] < tolerance(servers) < gaps[1]
        params = look(context, "red", "a", kv_transfer_params=PREFILL)[1]["kv_transfer_params"]
        assert look(generation, "blue", "a", kv_transfer_params=params)[0] == 500
        assert "for another prompt, image" in generation.log()


def test_an_offloading_connector_stands_beside_ours(open_servers, on_a_gpu):
    offloading = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    offloading["kv_connector_extra_config"] = {"cpu_bytes_to_use": 1 << 29}
    both = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    both["kv_connector_extra_config"] = {"connectors": [OURS, offloading]}
    with open_servers("llama") as servers:
        options = {"connector": both, "env": {"VLLM_SERVER_DEV_MODE": "1"}}
        context, generation = up(servers.serve(*CHUNKS, **options), servers.serve(**options))
        router, prompt, salt = servers.front([context], [generation]), prompt_of(900), fresh()
        agree(context, generation, tolerance(servers), router)
        assert generation.metric("vllm:disagg_transfer_bytes_total")
        first = answer(router, prompt, salt)
        for server in (context, generation):
            server.await_no_blocks()
            assert server.open("/reset_prefix_cache", b"").status == 200
        before = context.computed_tokens()
        again = answer(router, prompt, salt)
        assert context.computed_tokens() - before < 100, "the context server has not loaded what it had offloaded"
        assert moved(again, "kv") == moved(first, "kv") and gap(again, first) < tolerance(servers)
