"""`disagg bench serve --url` against a fake server, and its parts with no server at all."""

import asyncio
import json
import math
import socket
import statistics
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from aiohttp import web

from disagg.bench.serving.figures import Answer, summarize
from disagg.bench.serving.load import Load
from disagg.bench.serving.search import Limits, Trial, highest_rate
from disagg.bench.serving.stream import Stream
from tests.disagg.fake_openai import FakeOpenAi, chunk, usage

KEY = "not-for-printing"
QUICK = ("--rate", "inf", "--requests", 3, "--tokens", 40, "--max-tokens", 4)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("DISAGG_API_KEY", raising=False)
    with FakeOpenAi().serving() as server:
        yield server


@pytest.fixture
def bench(command, server):
    def run(*flags):
        status, out, err = command("bench", "serve", "--url", server.url, *QUICK, *flags, "--json")
        assert not status, err
        assert KEY not in out + err
        return json.loads(out, parse_constant=pytest.fail)

    return run


def test_a_seed_fixes_log_uniform_lengths_and_one_pattern_of_arrivals():
    load = Load(2, 2000, 100, 8, 10000)
    lengths = load.lengths()
    assert min(lengths) >= 100 and max(lengths) <= 10000 and 850 < statistics.median(lengths) < 1150
    assert lengths == replace(load, rate=5).lengths() != replace(load, seed=1).lengths()
    assert load.arrivals() == pytest.approx([2 * each for each in replace(load, rate=4).arrivals()])
    assert load.arrivals()[-1] == pytest.approx(1000, rel=0.1)
    assert set(replace(load, rate=math.inf).arrivals()) == {0}


@pytest.mark.parametrize(
    ("chunks", "times"),
    [
        ([chunk()] * 5, [1, 2, 3, 4, 5]),
        ([chunk(""), chunk(), chunk(""), chunk("abcd"), chunk("", finish_reason="length"), usage(5)], [2, 4]),
        ([chunk("", token_ids=[]), chunk("", token_ids=[1]), chunk("", token_ids=[1] * 4), usage(5)], [2, 3]),
        ([chunk("")] * 4 + [usage(5)], [1, 2, 3, 4]),
        ([chunk("")] * 7 + [usage(5)], [2, 3, 4, 5, 6]),
        ([chunk("abcde") | {"usage": {"completion_tokens": 5}}], [1]),
    ],
)
def test_only_chunks_with_tokens_are_timed_however_the_bytes_are_cut(chunks, times):
    stream = Stream(0, 5)
    for now, each in enumerate(chunks, 1):
        for byte in f": alive\r\ndata:{json.dumps(each)}\r\n\r\n".encode():
            stream.feed(bytes([byte]), now)
    assert (answer := stream.finish()) == Answer(0, times, 5)
    assert summarize([answer]).between_tokens_seconds == (times[-1] - times[0]) / 4


def test_the_figures_count_tokens_and_not_chunks():
    figures = summarize([Answer(0, [1, 2, 9], 5), Answer(1, [4, 20], 5)])
    assert (figures.first_token_seconds, figures.between_tokens_seconds, figures.all_done_seconds) == (2, 3, 20)
    assert (figures.median_gap_seconds, figures.tokens_per_second, figures.requests_per_second) == (7, 0.5, 0.1)
    assert 15 < figures.between_tokens_p99_seconds <= 16


def test_two_runs_have_the_same_lengths_and_share_no_prefix(bench, server):
    output = bench("--tokens", "20-400", "--url", f"{server.url}/v1/")
    assert (output["model"], output["rate"], output["longest_prompt_tokens"]) == ("served", "inf", 400)
    assert bench("--tokens", "20-400", "--model", "other")["results"][0]["all_done_seconds"] > 0
    assert [body["model"] for body in server.bodies] == ["served"] * 7 + ["other"] * 7
    prompts = [body["prompt"] for body in server.bodies]
    assert sorted(map(len, prompts[:7])) == sorted(map(len, prompts[7:]))
    assert len({tuple(prompt[:8]) for prompt in prompts}) == 14 and max(map(max, prompts)) < 100


def test_an_opening_chunk_is_not_the_first_token(bench, server):
    server.script = lambda tokens: [chunk(""), 0.1, chunk(), 0.09, chunk("abc"), usage(tokens)]
    (result,) = bench()["results"]
    assert result["first_token_seconds"] >= 0.1 and result["all_done_seconds"] >= 0.19
    assert result["tokens_per_second"] == pytest.approx(4 * result["requests_per_second"])


def test_the_key_comes_from_a_file_or_the_environment_and_is_never_printed(
    bench, refused, server, tmp_path, monkeypatch
):
    (tmp_path / "key").write_text(f"{KEY}\nanother\n")
    bench("--api-key-file", tmp_path / "key")
    monkeypatch.setenv("DISAGG_API_KEY", KEY)
    bench()
    assert set(server.keys) == {f"Bearer {KEY}"}
    for status in (400, 401):
        server.reply = lambda status=status: web.json_response({"error": f"{KEY} is wrong"}, status=status)
        assert KEY not in refused("bench", "serve", "--url", server.url)


def test_it_prints_a_table_and_imports_no_torch(server):
    code = "import sys; sys.modules['torch'] = None; from disagg.cli.main import main; main()"
    arguments = [sys.executable, "-c", code, "bench", "serve", "--url", server.url, *map(str, QUICK)]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert not done.returncode and "all at once" in done.stdout and "All done" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([chunk(), usage(1)], "gave 1 of the 4 tokens"),
        ([chunk(), chunk()], "after 2 chunks, and gave no usage"),
        ([usage(4)], "no token"),
        ([chunk(), {"error": {"message": "a rank died"}}], "a rank died"),
        ([b"data: <html>\n\n"], "not a completion's"),
        ([{"choices": [3]}], "not a completion's"),
        ([chunk(), 30.0], "no progress for 0.5 s"),
        ([chunk(""), 0.02] * 1000, "no progress for 0.5 s"),
    ],
)
def test_a_bad_answer_is_one_line(refused, server, steps, words):
    server.script = lambda _: steps
    assert words in refused("bench", "serve", "--url", server.url, *QUICK, "--timeout", 0.5)


@pytest.mark.parametrize(
    ("reply", "flags", "words"),
    [
        ({"status": 401}, (), "needs an API key"),
        ({"status": 404, "text": '{"error": {"message": "no such model"}}'}, ("--model", "x"), "404 (no such model)"),
        ({"status": 429}, ("--model", "x"), "lower --rate"),
        ({"status": 302, "headers": {"Location": "/v1/models"}}, (), "answered 302"),
        ({"text": "<html>"}, (), "lists no model"),
        ({"text": "<html>"}, ("--model", "x"), "not a stream"),
    ],
)
def test_a_bad_reply_is_one_line(refused, server, reply, flags, words):
    server.reply = lambda: web.Response(**reply)
    assert words in refused("bench", "serve", "--url", server.url, *flags)


def test_a_port_that_refuses_is_silent_or_speaks_something_else_is_one_line(refused, server):
    def greet():
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"hello there\r\n\r\n")

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        arguments = ("bench", "serve", "--url", f"http://127.0.0.1:{listener.getsockname()[1]}", "--timeout")
        assert "Connection refused" in refused(*arguments, 5)
        listener.listen()
        threading.Thread(target=greet).start()
        assert "does not speak HTTP" in refused(*arguments, 5)
        assert "no progress" in refused(*arguments, 0.1)
    assert "TLS" in refused("bench", "serve", "--url", server.url.replace("http", "https"))
    assert "404" in refused("bench", "serve", "--url", f"{server.url}/elsewhere")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        *((("--url", url), "not an HTTP address") for url in ("", "127.0.0.1:1", "http://", "http://127.0.0.1:x")),
        *((("--tokens", text), "100-16000") for text in ("0", "9-3", "many", "1-")),
        (("--rate", "nan"), "--rate"),
        (("--first-token-limit", "inf"), "finite"),
        (("--pool-size", "1GiB"), "starts no workers"),
    ],
)
def test_a_mistake_in_the_flags_is_one_line(refused, server, flags, words):
    assert words in refused("bench", "serve", "--url", server.url, *flags)


def test_a_password_in_the_url_is_not_repeated_and_limits_need_a_url(refused, server):
    assert KEY not in refused("bench", "serve", "--url", server.url.replace("//", f"//me:{KEY}@"))
    assert "give --url" in refused("bench", "serve", "--first-token-limit", 1)


@pytest.mark.parametrize("capacity", [-1, 0, 0.2, 1, 7, 300, 1e9, math.inf])
def test_the_search_ends_just_below_the_capacity(capacity):
    tried = []

    async def attempt(rate):
        tried.append(rate)
        return Trial(rate, rate <= capacity, figures=summarize([Answer(0, [0.5, 1], 2)]))

    best = asyncio.run(highest_rate(attempt))
    assert len(tried) < 20
    if capacity < 0:
        assert best is None
    else:
        assert min(capacity, 1024) / 1.05 <= best.rate <= capacity


def test_each_limit_is_held_at_the_percentile():
    answers = [Answer(0, [1, 2], 2)] * 9 + [Answer(0, [5, 9], 2)]
    assert Limits(1, 1, 80).judge(1, answers).kept and Limits(None, 4, 100).judge(1, answers).kept
    assert not Limits(1, None, 99).judge(1, answers).kept and not Limits(5, 1, 99).judge(1, answers).kept


def test_the_command_says_when_every_rate_or_none_keeps_the_limits(bench, command, server):
    server.script = lambda tokens: [0.01, *[chunk()] * tokens]
    assert bench("--first-token-limit", 60)["highest_rate"] == "inf"
    assert bench("--first-token-limit", 0.001)["highest_rate"] is None
    _, out, _ = command("bench", "serve", "--url", server.url, *QUICK, "--first-token-limit", 0.001)
    assert "No rate keeps the limits at p90" in out


def test_a_rate_at_which_requests_are_turned_away_misses_the_limits(bench, server):
    server.script, server.most_running = lambda tokens: [0.05, *[chunk()] * tokens], 4
    output = bench("--between-tokens-limit", 60, "--requests", 8)
    assert output["trials"][0]["figures"] is None and 0 < output["highest_rate"] < math.inf
