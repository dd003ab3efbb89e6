"""The router in front of scripted vLLM servers: what they are sent, and what comes back."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from disagg.service.vllm_params import MAX_TOKENS, PROMPTS, TRANSFER
from tests.service.fake_vllm import FakeVllm, event, front
from tests.transceiver.rig import eventually

CHAT = "/v1/chat/completions"
BODY = {
    "model": "m",
    "messages": [{"role": "tool", "content": "é \U0001f600"}],
    "tools": [{"new": [1.5, None]}],
    "n": 1,
}
ROLE = event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
WORD = event({"choices": [{"delta": {"reasoning": '\n\ndata: [DONE]\n\n"choices":[{'}}]})
DONE, FAULT = b"data: [DONE]\n\n", event({"error": {"message": "Internal server error", "code": 500}})
CREATED = event({"type": "response.created", "response": {}}, "response.created")
DELTA = event({"type": "response.output_text.delta"}, "response.output_text.delta")
COMPLETED = event({"type": "response.completed"}, "response.completed")


@pytest.fixture
def site(stage):
    context, generation = FakeVllm(stage, "context"), FakeVllm(stage, "generation")
    http = front(stage, context, generation, max_output_tokens=50, max_requests=4)
    return SimpleNamespace(context=context, generation=generation, http=http)


def sent(call):
    return {name: value for name, value in call.items() if name not in ("path", "headers", "kv_transfer_params")}


def test_a_request_reaches_both_servers_at_once_as_it_was_written(site):
    body = BODY | {"max_tokens": 9, "min_tokens": 3, "stream_options": {}}
    site.context.gate.clear()
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(site.http.ask, CHAT, body)
        eventually(lambda: site.context.calls and site.generation.calls)
        site.context.gate.set()
        assert asked.result()[0] == 200
    (first,), (second,) = site.context.calls, site.generation.calls
    assert sent(second) == body | {"model": "theirs"} and first["path"] == second["path"] == CHAT
    assert sent(first) == {
        "model": "theirs",
        "messages": BODY["messages"],
        "tools": BODY["tools"],
        "max_completion_tokens": 1,
    }
    ours, theirs = first["kv_transfer_params"], second["kv_transfer_params"]
    assert ours[TRANSFER] == theirs[TRANSFER] and (theirs[PROMPTS], theirs[MAX_TOKENS]) == (1, 50)
    assert (
        theirs["remote_engine_id"] == f"{site.context.start} 0"
        and second["headers"]["Authorization"] == "Bearer sesame"
    )
    assert site.http.status()["transfers"] == 1 and site.http.metric("disagg_transfer_bytes_total") == 107


@pytest.mark.parametrize(
    ("path", "scripted", "tokens"),
    [
        (CHAT, (200, b'{ "new" : "field", "usage": {"completion_tokens": 3}}'), 3),
        (CHAT, (422, b'{"error": {"message": "in its own words"}}'), 0),
        (CHAT, [ROLE, WORD[:9], WORD[9:-1], WORD[-1:] + WORD, DONE], 3),
        ("/v1/responses", [CREATED, DELTA, DELTA, COMPLETED], 2),
    ],
)
def test_the_answer_comes_back_byte_for_byte(site, logged, path, scripted, tokens):
    site.generation.script.append(scripted)
    status, expected = scripted if isinstance(scripted, tuple) else (200, b"".join(scripted))
    with site.http.open(path, BODY) as response:
        assert (response.status, response.read()) == (status, expected) and response.headers["X-Request-Id"]
    eventually(lambda: logged("request"))
    assert logged("request")[0]["outcome"] == ("ok" if status == 200 else "invalid_request")
    assert logged("request")[0]["completion_tokens"] == tokens and len(site.generation.calls) == 1


@pytest.mark.parametrize(
    ("role", "failure"),
    [
        ("generation", (500, b"not JSON")),
        ("generation", [ROLE, FAULT, DONE]),
        ("generation", [CREATED, event({"type": "error", "message": "no"}, "error")]),
        ("generation", [ROLE, None]),
        ("context", (500, b"{}")),
        ("context", (404, b"{}")),
    ],
)
def test_a_failure_before_the_first_token_is_retried_and_never_seen(site, role, failure):
    if role == "context":
        site.generation.gate.clear()
        site.generation.script.append([ROLE, WORD, DONE])
    getattr(site, role).script.insert(0, failure)
    site.generation.script.append([ROLE, WORD, DONE])
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(lambda: site.http.open(CHAT, BODY).read())
        eventually(lambda: any(TRANSFER not in call["kv_transfer_params"] for call in site.generation.calls))
        site.generation.gate.set()
        assert asked.result() == ROLE + WORD + DONE
    assert (site.http.status()["transfers"], site.http.status()["recomputes"]) == (0, 1)


@pytest.mark.parametrize(
    ("events", "outcome"),
    [([ROLE, event({"error": {"code": 400}})], "invalid_request"), ([ROLE, WORD, FAULT], "worker_error")],
)
def test_an_error_in_a_stream_is_passed_on_and_counted(site, events, outcome):
    site.generation.script.append([*events, DONE])
    assert site.http.open(CHAT, BODY).read() == b"".join(events) + DONE
    eventually(lambda: site.http.metric("disagg_requests_total", outcome=outcome) == 1)


def test_an_answer_that_the_router_cannot_read_is_an_error_and_no_hang(site, caplog):
    site.generation.script += [(200, b'{"usage": 5}')] * 3
    assert site.http.ask(CHAT, BODY, timeout=20)[0] == 500
    caplog.clear()


def test_a_stream_that_breaks_off_ends_with_an_error_between_two_events(site):
    site.generation.script.append([ROLE, WORD, WORD[:20], None])
    with site.http.open(CHAT, BODY) as response:
        rest = response.read().removeprefix(ROLE + WORD).removesuffix(DONE)
    assert json.loads(rest.removeprefix(b"data: "))["error"]["code"] == "worker_lost"


def test_a_client_that_leaves_aborts_both_calls(site):
    site.context.gate.clear(), site.generation.gate.clear()
    with pytest.raises(OSError):
        site.http.open(CHAT, BODY, timeout=0.5)
    assert site.context.calls and site.generation.calls
    eventually(lambda: not site.context.running and not site.generation.running)


@pytest.mark.parametrize(
    ("more", "status", "code"),
    [
        ({"kv_transfer_params": {"remote_host": "192.0.2.1"}}, 400, "unsupported_parameter"),
        ({"ec_transfer_params": {"host": "192.0.2.1"}}, 400, "unsupported_parameter"),
        ({"background": True}, 400, "unsupported_parameter"),
        ({"use_beam_search": True}, 400, "invalid_request"),
        ({"max_completion_tokens": 51}, 400, "invalid_request"),
        ({"max_tokens": "51"}, 400, "invalid_request"),
        ({"n": "5"}, 400, "invalid_request"),
        ({"prompt": ["a", "b", "c"], "n": 2}, 400, "invalid_request"),
        ({"model": "theirs"}, 404, "model_not_found"),
        (b"[]", 400, "invalid_request"),
        (b"[" * 100000, 400, "invalid_request"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_the_router_refuses_reaches_no_server(site, more, status, code):
    found, answer = site.http.ask(CHAT, more if isinstance(more, bytes) else BODY | more)
    assert (found, answer["error"]["code"]) == (status, code) and not site.context.calls + site.generation.calls


@pytest.mark.parametrize("limit", [11, 12])
def test_a_server_counts_the_prompt_for_the_routers_limit(stage, limit):
    http = front(stage, FakeVllm(stage, "generation"), max_prompt_tokens=limit)
    bodies = {CHAT: BODY, "/v1/responses": {"input": "a"}, "/v1/completions": {"prompt": [[1], [1] * 12]}}
    assert {http.ask(path, body)[0] for path, body in bodies.items()} == {400 if limit == 11 else 200}


def test_an_adapter_is_listed_and_keeps_its_name(site):
    assert [model["id"] for model in site.http.ask("/v1/models")[1]["data"]] == ["m", "adapter"]
    site.http.ask(CHAT, BODY | {"model": "adapter"})
    assert site.context.calls[0]["model"] == site.generation.calls[0]["model"] == "adapter"


def test_an_adapter_that_only_some_servers_have_goes_to_those(stage):
    having, lacking = FakeVllm(stage, "generation"), FakeVllm(stage, "generation", adapter="other")
    http = front(stage, having, lacking)
    assert {http.ask(CHAT, BODY | {"model": "adapter"})[0] for _ in range(4)} == {200} and not lacking.calls


def test_each_engine_of_a_context_server_gets_prompts_and_its_own_address_is_passed_on(stage):
    context, generation = FakeVllm(stage, "context", engines=3), FakeVllm(stage, "generation")
    http = front(stage, context, generation)
    context.gate.clear()
    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            pool.submit(http.ask, CHAT, BODY)
        eventually(lambda: len(context.calls) == len(generation.calls) == 3)
        context.gate.set()
    engines = {call["kv_transfer_params"][TRANSFER]: call["headers"]["X-data-parallel-rank"] for call in context.calls}
    told = {
        params[TRANSFER]: params["remote_engine_id"][-1]
        for params in (c["kv_transfer_params"] for c in generation.calls)
    }
    assert engines == told and sorted(told.values()) == ["0", "1", "2"]


def test_a_context_server_that_has_restarted_is_asked_for_its_address_again(site):
    site.context.start = "again"
    eventually(lambda: site.http.ask(CHAT, BODY) and "again" in str(site.generation.calls[-1]), pause=0.05)


@pytest.mark.parametrize("role", ["context", "generation"])
def test_a_server_without_the_connector_is_named(stage, role):
    servers = [FakeVllm(stage, each, connector=each != role) for each in ("context", "generation")]
    http = front(stage, *servers, ready=1 if role == "context" else 2)
    eventually(lambda: "--kv-transfer-config" in json.dumps(http.status()))


def test_prompts_that_begin_alike_go_to_the_same_server(stage):
    servers = [FakeVllm(stage, "generation") for _ in range(2)]
    http = front(stage, *servers)
    for index in range(6):
        http.ask("/v1/completions", {"seed": index, "prompt": "aab"[index % 3] * 1000 + str(index)})
    assert sorted("".join(call["prompt"][0] for call in each.calls) for each in servers) == ["aaaa", "bb"]
