"""SmolLM2 on vLLM servers, as an operator runs them: with a secret, behind the router, and with things going wrong."""

import json
import signal
import subprocess
import uuid
from types import SimpleNamespace

import openai
import pytest

from tests.integration.cluster import events_of
from tests.transceiver.rig import eventually
from tests.vllm.servers import OURS, SMOL, VLLM, Servers

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

TEXT = "The history of the printing press begins, as most such stories do, with a craftsman who " * 6
MESSAGES = [{"role": "user", "content": "Say hi in Chinese with emoji"}]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The tests share these servers, and the last one kills the context server."""
    folder = tmp_path_factory.mktemp("vllm")
    (folder / "key").write_text("sesame")
    env = {"DISAGG_SECRET": uuid.uuid4().hex, "VLLM_API_KEY": "sesame"}
    flags = ("--dtype", "float32", "--enable-prompt-tokens-details")
    with Servers(folder, SMOL) as servers:
        context = servers.serve(*flags, connector=OURS | {"kv_role": "kv_producer"}, env=env, lease=6)
        strict, lenient = (
            servers.serve(
                *flags, connector=OURS | {"kv_role": "kv_consumer", "kv_load_failure_policy": policy}, env=env
            )
            for policy in ("fail", "recompute")
        )
        for server in (context, strict, lenient):
            server.key = "sesame"
            server.await_start()
        router = servers.router([context], [strict], "--engine", "vllm", "--worker-key-file", folder / "key")
        router.http().await_ready(2, pairs=1)
        expected = strict.answer(TEXT, "reference", max_tokens=16)["choices"][0]["text"]
        yield SimpleNamespace(context=context, strict=strict, lenient=lenient, router=router, expected=expected)


def text_of(server, params, salt):
    return server.answer(TEXT, salt, max_tokens=16, kv_transfer_params=params)["choices"][0]["text"]


def test_smollm2_gives_the_same_text_and_the_transfer_is_counted(site):
    before = site.strict.computed_tokens()
    assert text_of(site.strict, site.context.prefill(TEXT, "a"), "a") == site.expected
    assert site.strict.computed_tokens() - before == 1
    assert site.strict.metric("vllm:disagg_transfer_bytes_total", kind="kv", route="direct") > 100 * 46080


def test_the_router_fronts_them(site):
    http = site.router.http()
    routed, alone = (openai.OpenAI(base_url=f"{each.url}/v1", api_key="sesame") for each in (http, site.lenient))
    options = {
        "model": "m",
        "messages": MESSAGES,
        "temperature": 0,
        "max_tokens": 12,
        "logprobs": True,
        "top_logprobs": 2,
    }
    (expected,), before = alone.chat.completions.create(**options).choices, site.strict.computed_tokens()
    chunks = [chunk.choices[0] for chunk in routed.chat.completions.create(**options, stream=True)]
    assert "".join(chunk.delta.content for chunk in chunks) == expected.message.content
    for chunk, token in zip(chunks, expected.logprobs.content, strict=True):
        found = [top.logprob for top in chunk.logprobs.content[0].top_logprobs]
        assert found == pytest.approx([top.logprob for top in token.top_logprobs], abs=1e-3)
    answer = routed.chat.completions.create(
        model="m", messages=[{"role": "user", "content": "Say yes."}], temperature=0
    )
    assert answer.choices[0].finish_reason == "stop" and site.strict.computed_tokens() - before == 2
    status = http.status()
    assert (status["transfers"], status["recomputes"], status["pairs"][0]["route"]) == (2, 0, "direct")
    assert http.complete([5])["token_ids"] and http.status()["recomputes"] == 1


@pytest.mark.parametrize(
    "change", [{"remote_port": 9}, {"signatures": 5}, {"remote_request_id": None}, "prompt"], ids=str
)
def test_parameters_that_are_forged_or_for_another_prompt_load_nothing(site, change):
    salt = uuid.uuid4().hex
    params = (
        site.context.prefill("A" + TEXT[1:], salt) if change == "prompt" else site.context.prefill(TEXT, salt) | change
    )
    assert site.strict.post(TEXT, salt, kv_transfer_params=params)[0] == 500
    assert text_of(site.lenient, params, salt) == site.expected
    assert "kv_transfer_params are" in site.strict.service.log.read_text()


def test_a_request_that_the_generation_server_rejects_frees_the_offer_before_its_lease_lapses(site):
    before, params = (
        site.context.metric("vllm:disagg_failures_total", cause="cancelled"),
        site.context.prefill(TEXT, "r"),
    )
    assert site.strict.post(TEXT, "r", max_tokens=9999, kv_transfer_params=params)[0] == 400
    site.context.await_no_blocks()
    assert site.context.metric("vllm:disagg_failures_total", cause="cancelled") == before + 1


def test_clients_that_leave_hold_no_block(site):
    site.context.prefill(TEXT, "never collected")
    http = site.router.http()
    for index in range(8):
        body = {"model": "m", "prompt": TEXT, "max_tokens": 500, "ignore_eos": True, "cache_salt": str(index)}
        with pytest.raises(OSError):
            http.open("/v1/completions", body, timeout=0.05 * 1.6**index)
    with http.complete(TEXT, 500, stream=True) as stream:
        next(events_of(stream))
    site.context.await_no_blocks(), site.strict.await_no_blocks()
    assert http.complete(TEXT, 16, cache_salt="3")["text"] == site.expected


def test_a_killed_context_server_gives_an_error_or_a_recompute_as_the_policy_says(site):
    params = [site.context.prefill(TEXT, salt) for salt in ("strict", "lenient")]
    site.context.service.signal_all(signal.SIGKILL)
    site.context.service.wait()
    assert site.strict.post(TEXT, "strict", kv_transfer_params=params[0])[0] == 500
    assert text_of(site.lenient, params[1], "lenient") == site.expected
    assert site.router.http().complete(TEXT, 16, cache_salt="strict")["text"] == site.expected
    for server in (site.strict, site.lenient):
        server.await_no_blocks()
        eventually(lambda: server.metric("vllm:disagg_failures_total", cause="peer_lost"))  # noqa: B023


REFUSALS = """
import json, sys, torch, vllm
from types import SimpleNamespace as Some
from vllm.v1.kv_cache_interface import SlidingWindowSpec
from disagg.errors import DisaggError
def refusal(action):
    try:
        action()
    except DisaggError as error:
        return str(error)
checked, vllm.__version__ = vllm.__version__, "0.99.0"
found = [refusal(lambda: __import__("disagg.connectors.vllm"))]
vllm.__version__ = checked
from disagg.connectors.vllm import memory, settings
def config(extra={}, device="cpu"):
    parallel = Some(decode_context_parallel_size=1, prefill_context_parallel_size=1, data_parallel_size=1)
    return Some(parallel_config=parallel, speculative_config=None, lora_config=None,
                device_config=Some(device_type=device),
                cache_config=Some(cache_dtype="auto"),
                kv_transfer_config=Some(kv_connector="DisaggConnector", kv_connector_extra_config=extra))
for each in (config(device="cuda"), config({"rout": "ucx"}), config({"checksum": "no"}), config({"host": "192.0.2.1"})):
    found.append(refusal(lambda: settings.read_settings(each)))
window = SlidingWindowSpec(block_size=32, num_kv_heads=1, head_size=32, dtype=torch.float32, sliding_window=64)
found.append(refusal(lambda: memory._group(None, Some(kv_cache_spec=window, layer_names=["layers.0"]), 0)))
found.append(refusal(lambda: memory._attention(torch.zeros(2, 32, 32, 64).transpose(1, 2), window, None, None)))
print(json.dumps(found))
"""


def test_what_has_not_been_checked_is_refused_by_name():
    result = subprocess.run([VLLM.with_name("python"), "-c", REFUSALS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    words = ("0.99.0", "the cuda back end", "'route'", "type bool", "cluster secret", "a sliding window", "KV blocks")
    assert all(word in found for word, found in zip(words, json.loads(result.stdout.splitlines()[-1]), strict=True))
