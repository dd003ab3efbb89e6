"""SmolLM2 on vLLM servers, as an operator runs them: with a secret, behind a router, and called by real clients."""

import json
import os
import signal
import uuid
from types import SimpleNamespace

import openai
import pydantic
import pytest

from tests.integration.cluster import Http, free_port
from tests.transceiver.rig import eventually
from tests.vllm.checks import fresh
from tests.vllm.servers import CPU_PYTHON, OURS, SMOL, Servers, answer, post, role

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200), pytest.mark.xdist_group("serving")]

TEXT = "The history of the printing press begins, as most such stories do, with a craftsman who " * 6
MESSAGES = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "strict": True, "parameters": CITY | {"additionalProperties": False}},
    }
]
PARSERS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
PARSERS += ("--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}')


class Forecast(pydantic.BaseModel):
    sunny: bool


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The tests share these servers, and the last one kills the context server."""
    folder = tmp_path_factory.mktemp("vllm")
    (folder / "key").write_text("sesame")
    options = {"env": {"DISAGG_SECRET": uuid.uuid4().hex, "VLLM_API_KEY": "sesame"}, "tokenizer": True}
    with Servers(folder, SMOL) as servers:
        context = servers.serve(*PARSERS, connector=role("context"), lease=6, **options)
        strict, lenient = (
            servers.serve(*PARSERS, connector=role("generation", OURS | {"kv_load_failure_policy": policy}), **options)
            for policy in ("fail", "recompute")
        )
        for server in (context, strict, lenient):
            server.key = "sesame"
            server.await_start()
        limits = ("--max-output-tokens", 64, "--max-prompt-tokens", 300)
        router = servers.front([context], [strict], "--worker-key-file", folder / "key", *limits)
        expected = text_of(strict, None, "reference")
        yield SimpleNamespace(
            servers=servers, context=context, strict=strict, lenient=lenient, router=router, expected=expected
        )


def text_of(server, params, salt):
    return answer(server, TEXT, salt, max_tokens=16, kv_transfer_params=params)["choices"][0]["text"]


def client_of(http):
    return openai.OpenAI(base_url=f"{http.url}/v1", api_key="sesame", max_retries=0)


def test_smollm2_gives_the_same_text_and_the_transfer_is_counted(site):
    before = site.strict.computed_tokens()
    assert text_of(site.strict, site.context.prefill(TEXT, "a"), "a") == site.expected
    assert site.strict.computed_tokens() - before == 1
    assert site.strict.metric("vllm:disagg_transfer_bytes_total", kind="kv", route="direct") > 100 * 46080


def chat(client, **more):
    common = {"model": "m", "messages": MESSAGES, "temperature": 0, "extra_body": {"cache_salt": fresh()}}
    return client.chat.completions.create(**common | more)


def call_of(client, choice):
    (call,) = chat(client, tools=TOOLS, tool_choice=choice).choices[0].message.tool_calls[:1]
    return call.function.name, json.loads(call.function.arguments)["city"]


def streamed_call(client):
    chunks = chat(client, tools=TOOLS, tool_choice=TOOLS[0], stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    return json.loads("".join(call.function.arguments or "" for call in calls))


def after_a_tool(client):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    more = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Sun"},
    ]
    return chat(client, messages=[*MESSAGES, *more], max_tokens=8, frequency_penalty=0.5).choices[0].message.content


def schema(client):
    options = {"model": "m", "messages": MESSAGES, "temperature": 0, "extra_body": {"cache_salt": fresh()}}
    return client.chat.completions.parse(**options, response_format=Forecast).choices[0].message.parsed


def respond(client, **more):
    common = {
        "model": "m",
        "input": TEXT,
        "temperature": 0,
        "max_output_tokens": 16,
        "extra_body": {"cache_salt": fresh()},
    }
    return client.responses.create(**common | more)


USES = {
    "named tool": lambda client: call_of(client, TOOLS[0]),
    "streamed tool": streamed_call,
    "tool result": after_a_tool,
    "schema": schema,
    "responses": lambda client: respond(client).output_text,
    "streamed responses": lambda client: [
        (each.type, getattr(each, "delta", "")) for each in respond(client, stream=True)
    ],
}


@pytest.mark.parametrize("use", USES)
def test_the_openai_client_gets_through_the_router_what_one_server_gives(site, use):
    computed, transfers = site.strict.computed_tokens(), site.router.status()["transfers"]
    found = USES[use](client_of(site.router))
    assert found and found == USES[use](client_of(site.lenient))
    assert (site.strict.computed_tokens() - computed, site.router.status()["transfers"] - transfers) == (1, 1)
    assert not site.router.metric("disagg_failures_total")


def test_each_of_several_prompts_travels_and_other_choices_take_it_from_the_prefix_cache(site):
    before = site.strict.computed_tokens()
    found = answer(site.router, [TEXT, "A" + TEXT], fresh(), max_tokens=16, n=2, temperature=0.01)["choices"]
    assert [choice["text"] for choice in found[:2]] == [site.expected] * 2 and len(found) == 4
    assert site.strict.computed_tokens() - before <= 2 + 2 * 128


def test_the_routers_limits_hold_and_vllms_own_refusals_come_back_as_written(site):
    client = client_of(site.router)
    assert chat(client, extra_body={"ignore_eos": True}).usage.completion_tokens == 64
    for too_long in (
        lambda: chat(client, messages=[{"role": "user", "content": TEXT * 3}]),
        lambda: respond(client, input=TEXT * 3),
    ):
        with pytest.raises(openai.BadRequestError, match="over the limit of 300"):
            too_long()
    assert post(site.router, TEXT, "a", top_p=7) == post(site.strict, TEXT, "a", top_p=7)
    assert (
        post(site.router, TEXT, "a", kv_transfer_params={"remote_port": 9})[1]["error"]["code"]
        == "unsupported_parameter"
    )


def test_vllm_router_fronts_a_pair(site):
    port, urls = free_port(), ("--prefill", site.context.url, "--decode", site.strict.url)
    listen = ("--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port())
    program = [CPU_PYTHON.with_name("vllm-router")]
    service = site.servers.start(
        "--vllm-pd-disaggregation", *urls, *listen, program=program, env=os.environ | {"OPENAI_API_KEY": "sesame"}
    )
    theirs = Http(f"http://127.0.0.1:{port}", "sesame")
    eventually(lambda: port in [address.port for address in service.listening()], 60, pause=0.2)
    before = site.strict.computed_tokens()
    assert answer(theirs, TEXT, fresh(), max_tokens=16)["choices"][0]["text"] == site.expected
    streamed = "".join(chunk.choices[0].delta.content for chunk in chat(client_of(theirs), max_tokens=8, stream=True))
    assert site.strict.computed_tokens() - before == 2
    assert streamed == chat(client_of(site.lenient), max_tokens=8).choices[0].message.content


@pytest.mark.parametrize(
    "change",
    [{"remote_port": 9}, {"signatures": 5}, {"remote_request_id": None}, {"disagg_transfer": "x"}, "prompt"],
    ids=str,
)
def test_parameters_that_are_forged_or_for_another_prompt_load_nothing(site, change):
    def params(salt):
        return (
            site.context.prefill("A" + TEXT[3:], salt)
            if change == "prompt"
            else site.context.prefill(TEXT, salt) | change
        )

    refusals = site.strict.log().count("kv_transfer_params are")
    assert post(site.strict, TEXT, salt := fresh(), kv_transfer_params=params(salt))[0] == 500
    assert site.strict.log().count("kv_transfer_params are") == refusals + 1
    assert text_of(site.strict, None, salt) == text_of(site.lenient, params(salt), salt) == site.expected


def test_an_offer_that_nobody_collects_lapses(site):
    site.context.prefill(TEXT, "never collected")
    site.context.await_no_blocks()
    assert site.context.metric("vllm:disagg_failures_total", cause="timed_out")


def test_a_killed_context_server_gives_an_error_or_a_recompute_as_the_policy_says(site):
    params = [site.context.prefill(TEXT, salt) for salt in ("strict", "lenient")]
    site.context.signal(signal.SIGKILL)
    site.context.services[0].wait()
    assert post(site.strict, TEXT, "strict", kv_transfer_params=params[0])[0] == 500
    assert text_of(site.lenient, params[1], "lenient") == text_of(site.router, None, "strict") == site.expected
    for server in (site.strict, site.lenient):
        server.await_no_blocks()
        eventually(lambda: server.metric("vllm:disagg_failures_total", cause="peer_lost"))  # noqa: B023
