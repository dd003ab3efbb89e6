"""The router's HTTP API, as a client sees it."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from disagg.service.router import exchange
from tests.integration.cluster import events_of
from tests.transceiver.rig import eventually

ASK = {"model": "m", "prompt": [5, 6, 7, 8]}
CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture
def worker(stage):
    return stage.worker("generation")


@pytest.fixture
def http(stage, worker):
    return stage.router(stage.worker("context"), worker, max_body_bytes=1 << 20, max_output_tokens=500)


@pytest.fixture
def client(http):
    return openai.OpenAI(base_url=f"{http.url}/v1", api_key="none", max_retries=0)


def test_a_chat_goes_through_the_template_and_ends_at_the_end_of_turn(client, worker, language):
    worker.script = [*language.encode("né 😀", 99), *language.end_of_turn, 40]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "x"}, {"role": "user", "content": parts}]
    answer = client.chat.completions.create(model="m", messages=messages, logprobs=True, top_logprobs=2)
    (choice,) = answer.choices
    assert language.backend.decode(list(worker.requests[0].prefill.prompt)) == "[system]x[user]a\nb[assistant]"
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "né 😀", "stop")
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content) == "né 😀<end>".encode()
    assert [top.logprob for top in choice.logprobs.content[0].top_logprobs] == [-0.5, -9999]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (29, 9, 38)
    assert answer.usage.prompt_tokens_details.cached_tokens == 14 and worker.requests[0].max_tokens == 500
    # A client sends back the message that it got.
    client.chat.completions.create(model="m", messages=[*messages, choice.message.model_dump()])


def test_a_stream_holds_back_a_stop_string_and_aborts_the_worker(client, worker, language):
    worker.script, worker.before_gate = language.encode("a<b 😀<>" + "c" * 50, 99), 12
    worker.gate.clear()
    options = {"stop": ["<>", "zz"], "stream": True, "stream_options": {"include_usage": True}, "max_tokens": 50}
    *chunks, last = client.completions.create(**ASK, **options)
    assert [chunk.choices[0].text for chunk in chunks] == ["a", "", "<b", " ", "", "", "", "😀", "", ""]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 9 + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], 10)
    eventually(lambda: not worker.running)


def test_each_prompt_gets_n_choices_with_seeds_of_their_own(client, worker):
    answer = client.completions.create(model="m", prompt=["ab", "cde"], n=2, seed=-1, top_p=0.5, logprobs=0)
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 64)
    assert answer.choices[3].logprobs.text_offset == list(range(16))
    samplings = [request.prefill.sampling for request in worker.requests]
    assert len({each.seed for each in samplings}) == 2 and {(s.temperature, s.top_p) for s in samplings} == {(1, 0.5)}


def test_what_cannot_be_honoured_is_refused_by_name_and_reaches_no_worker(http, worker):
    unsupported = {"frequency_penalty": 0.5, "logit_bias": {"5": 1}, "echo": True, "best_of": 2, "suffix": "x"}
    unsupported |= {"sender": "127.0.0.1:9", "kv_transfer_params": {"remote_host": "127.0.0.1"}, "max_token": 3}
    wrong = [("temperature", -1), ("temperature", "1"), ("temperature", float("nan")), ("max_tokens", 0), ("n", 129)]
    wrong += [("max_tokens", 501), ("max_tokens", True), ("logprobs", 21), ("stop", [""]), ("stop", ["x"] * 17)]
    wrong += [("prompt", p) for p in ("", [], [[]], [257], [-1], [1.5], [True], [1, "a"], {}, "\ud800", [1 << 70])]
    wrong += [("prompt", "a" * 1000), ("prompt", "a" * 900_000), ("cache_salt", "\ud800"), ("seed", 1 << 64)]
    for name, value in [*unsupported.items(), *wrong]:
        status, body = http.ask("/v1/completions", ASK | {name: value})
        assert (status, body["error"]["type"]) == (400, "invalid_request_error"), (name, body)
        assert name in f"{body['error']['param']} {body['error']['message']}", body
    image = [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/"}}]
    chats = [{"tools": [{}]}, {"response_format": {"type": "json_object"}}, {"top_logprobs": 1}, {"messages": []}]
    chats += [{"messages": [{"role": "user", "content": content}]} for content in (image, None, "refuse", "\ud800")]
    chats += [{"messages": [{"role": "tool", "content": ""}]}, {"max_tokens": 1, "max_completion_tokens": 2}]
    for extra in chats:
        assert http.ask("/v1/chat/completions", CHAT | extra)[0] == 400, extra
    for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b"1" * 5000):
        assert http.ask("/v1/completions", body)[0] == 400
    long = {"prompt": [5] * 990, "max_tokens": 16}
    assert http.ask("/v1/completions", ASK | long)[1]["error"]["code"] == "context_length_exceeded"
    assert http.ask("/v1/completions", ASK | {"model": "other"})[1]["error"]["code"] == "model_not_found"
    assert (http.ask("/v1/embeddings", ASK)[0], http.ask("/v1/completions")[0]) == (404, 405)
    assert not worker.requests


def test_values_that_ask_for_nothing_are_accepted(http):
    neutral = {"frequency_penalty": 0.0, "logit_bias": None, "echo": False, "stop": None, "user": "u", "top_p": 1}
    assert http.ask("/v1/completions", b"\xef\xbb\xbf" + json.dumps(ASK | neutral).encode())[0] == 200


def test_a_large_or_slow_body_is_refused_without_waiting_for_it(http, monkeypatch):
    monkeypatch.setattr(exchange, "CLIENT_SECONDS", 0.2)
    for length, status in ((1 << 30, b"413"), (10, b"408")):
        with socket.create_connection(("127.0.0.1", int(http.url.rpartition(":")[2])), 10) as connection:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n{" % length)
            assert connection.recv(4096).split()[1] == status


def test_a_client_that_leaves_as_its_body_arrives_starts_no_work(http, worker, logged):
    worker.gate.clear()
    body = json.dumps(ASK).encode()
    request = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    for length in (len(request), len(request) - 1) * 20:
        with socket.create_connection(("127.0.0.1", int(http.url.rpartition(":")[2])), 10) as connection:
            connection.sendall(request[:length])
    eventually(lambda: [line["outcome"] for line in logged("request")] == ["client_left"] * 40)
    eventually(lambda: not worker.running)
    assert not logged("fault")


def test_a_key_guards_everything_but_the_probes(stage, worker):
    http = stage.router(worker, keys=["first", "second"])
    for path, body in (("/v1/completions", ASK), ("/v1/models", None), ("/status", None), ("/metrics", None)):
        assert [http.open(path, body, key=key).status for key in ("wrong", "é", "second")] == [401, 401, 200]
    http.key = None
    assert [http.open(path).status for path in ("/health", "/ready", "/v1/models")] == [200, 200, 401]
    client = openai.OpenAI(base_url=f"{http.url}/v1", api_key="first")
    assert [model.id for model in client.models.list()] == [client.models.retrieve("m").id] == ["m"]


def test_overload_gets_429_and_a_client_that_leaves_makes_room(stage, worker, logged):
    http, worker.before_gate = stage.router(worker, max_requests=2), 1
    worker.gate.clear()
    streams = [http.open("/v1/completions", ASK | {"stream": True}) for _ in range(2)]
    refused = http.open("/v1/completions", ASK)
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    streams[0].close()
    eventually(lambda: worker.running == 1)
    worker.gate.set()
    assert http.ask("/v1/completions", ASK)[0] == 200 and len(list(events_of(streams[1]))) == 16
    eventually(
        lambda: sorted(line["outcome"] for line in logged("request")) == ["client_left", "ok", "ok", "overloaded"]
    )


def test_a_draining_router_finishes_what_it_can_and_tells_the_rest(stage, worker):
    http, worker.before_gate = stage.router(worker, drain_timeout=1.5), 1
    worker.gate.clear()
    with ThreadPoolExecutor() as pool:
        quick = pool.submit(http.ask, "/v1/completions", ASK | {"max_tokens": 2})
        slow = http.open("/v1/completions", ASK | {"stream": True})
        eventually(lambda: worker.running == 2)
        http.stop()
        eventually(lambda: http.ask("/ready")[0] == 503)
        assert http.ask("/v1/completions", ASK)[0] == 503
        worker.before_gate = 2
        assert quick.result()[0] == 200
    assert list(events_of(slow))[-1]["error"]["code"] == "draining"


def test_a_request_has_one_log_line_and_its_figures_but_no_text(http, logged, caplog):
    with http.open("/v1/completions", ASK | {"prompt": "private words", "cache_salt": "private salt"}) as response:
        id = response.headers["X-Request-Id"]
    http.ask("/v1/completions", ASK | {"private key": 1})
    eventually(lambda: len(logged("request")) == 2)
    line = logged("request")[0]
    assert (line["id"], line["route"], line["transport"], line["kv_bytes"]) == (id, "ucx", "tcp", 100)
    assert {"context", "generation", "first_token_seconds", "waiting_seconds", "moving_seconds"} <= line.keys()
    assert "private" not in json.dumps(logged("request")) + caplog.text
    assert http.metric("disagg_transfer_bytes_total", kind="state", route="ucx", transport="tcp") == 7
    assert http.metric("disagg_cached_tokens_total", role="context") == 6
    assert http.metric("disagg_requests_total", outcome="unsupported_parameter") == 1
    assert http.metric("disagg_time_to_first_token_seconds_count") == http.status()["transfers"] == 1


def test_a_stop_that_is_a_special_token_stops_the_answer(http, worker, language):
    worker.script = [*language.encode("ab", 9), *language.end_of_turn, 40, 40]
    (choice,) = http.ask("/v1/completions", ASK | {"stop": "<end>"})[1]["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")
    assert http.ask("/v1/completions", ASK | {"stop": "a<end>"})[0] == 400


def test_a_drain_waits_for_an_answer_that_its_client_is_slow_to_read(stage, worker, logged):
    http, body = stage.router(worker), CHAT | {"logprobs": True, "top_logprobs": 20, "max_tokens": 900}
    assert http.ask("/v1/chat/completions", body | {"n": 20})[1]["error"]["param"] == "logprobs"
    response = http.open("/v1/chat/completions", body | {"n": 12})
    http.stop()
    time.sleep(2.5)
    assert len(logged("request")) == 1 and len(json.load(response)["choices"]) == 12
