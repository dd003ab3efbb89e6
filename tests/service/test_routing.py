"""Which workers a request goes to, and what happens when they fail."""

import socket

import pytest

from disagg.service.router import dispatch, wire
from tests.integration.cluster import events_of
from tests.transceiver.rig import eventually
from transceiver import Address, Secret

OLD, NEW = Secret("the secret of old"), Secret("the secret that is new")


def ask(http, prompt=(5, 6), **more):
    return http.ask("/v1/completions", {"model": "m", "prompt": list(prompt), "max_tokens": 2, **more})


def fleet_of(stage, contexts=2, generations=2):
    workers = [stage.worker(role) for role in ["context"] * contexts + ["generation"] * generations]
    return stage.router(*workers), workers[:contexts], workers[contexts:]


def counts(workers):
    return sorted(len(worker.requests) for worker in workers)


def test_new_prompts_are_spread_and_a_shared_prefix_returns_to_its_workers(stage):
    http, contexts, generations = fleet_of(stage)
    for first in range(1, 5):
        ask(http, [first] * 40)
    assert counts(contexts) == counts(generations) == [2, 2]
    for last in range(4):
        ask(http, [1] * 39 + [last])
    assert counts(contexts) == counts(generations) == [2, 6]


def test_load_outweighs_a_cached_prefix(stage):
    http, _, generations = fleet_of(stage, 1, 2)
    for worker in generations:
        worker.before_gate = 1
        worker.gate.clear()
    streams = [http.open("/v1/completions", {"model": "m", "prompt": [1] * 40, "stream": True}) for _ in range(8)]
    assert counts(generations) == [4, 4]
    for stream in streams:
        stream.close()


def test_only_workers_of_one_model_with_a_secret_in_common_are_paired(stage):
    stage.secrets = (OLD, NEW)
    kinds = [("a", (OLD,)), ("a", (NEW,)), ("b", (NEW, OLD))]
    pairs = [[stage.worker(role, identity=i, secrets=s) for role in ("context", "generation")] for i, s in kinds]
    http = stage.router(*(worker for pair in pairs for worker in pair))
    for first in range(1, 10):
        assert ask(http, [first] * 20)[0] == 200
    for context, generation in pairs:
        assert [request.sender for request in generation.requests] == [context.status.sender] * 3
    problems = [pair["problem"] for pair in http.status()["pairs"]]
    assert problems.count(None) == 3 and problems.count("they share no secret") == 2


def test_a_worker_that_cannot_serve_this_router_is_named_and_left_out(stage):
    stage.secrets = (NEW,)
    workers = [stage.worker("generation", secrets=secrets) for secrets in ((), (OLD,))]
    workers += [stage.worker("context", secrets=(NEW,)), stage.worker("generation", secrets=(NEW,), vocabulary="x")]
    http = stage.router(names={"generation": [worker.address for worker in workers]})
    for worker, words in zip(workers, ("no secret", "no secret", "not a generation", "vocabulary"), strict=True):
        problems = {each["address"]: each["problem"] for each in http.status()["workers"]}
        assert words in problems[worker.address.endpoint]
    assert http.ask("/ready")[0] == 503


def test_the_router_follows_a_rotated_secret_and_lets_running_requests_finish(stage):
    stage.secrets = (OLD,)
    worker = stage.worker("generation", secrets=(OLD, NEW))
    http, worker.before_gate = stage.router(worker), 1
    worker.gate.clear()
    stream = http.open("/v1/completions", {"model": "m", "prompt": [1], "stream": True})
    stage.secrets = (NEW,)
    for _ in range(5):
        http.status()
    assert ask(http, max_tokens=1)[0] == 200
    worker.gate.set()
    assert list(events_of(stream))[-1]["choices"][0]["finish_reason"] == "length"


def test_a_name_is_resolved_again_as_it_changes(stage, monkeypatch):
    first = stage.worker("generation", "127.0.0.2")
    second = stage.worker("generation", "127.0.0.3", first.address.port)
    answer, real = ["127.0.0.2"], socket.getaddrinfo

    def resolve(host, *arguments, **options):
        if host != "workers.test":
            return real(host, *arguments, **options)
        if isinstance(answer, int):
            raise socket.gaierror(answer, "as scripted")
        return [entry for each in answer for entry in real(each, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    http = stage.router(names={"generation": [Address("workers.test", first.address.port)]}, ready=1)
    answer = ["127.0.0.2", "127.0.0.3"]
    http.await_ready(2)
    answer = ["127.0.0.3"]
    eventually(lambda: len(http.status()["workers"]) == 1)
    answer = socket.EAI_AGAIN
    assert [ask(http)[0] for _ in range(20)] == [200] * 20 and (first.requests, len(second.requests)) == ([], 20)
    answer = socket.EAI_NONAME
    eventually(lambda: not http.status()["workers"])
    assert "does not resolve" in http.status()["problems"][f"workers.test:{first.address.port}"]


def test_a_failed_transfer_moves_to_another_pair_and_then_is_recomputed(stage, logged):
    http, _, generations = fleet_of(stage)
    for worker in generations:
        worker.failures = ["lease_lost"]
    assert ask(http)[0] == 200
    eventually(lambda: logged("request"))
    (line,) = logged("request")
    assert line["route"] == "recompute" and [each["cause"] for each in line["fallbacks"]] == ["lease_lost"] * 2
    assert all(len({each[role] for each in line["fallbacks"]}) == 2 for role in ("context", "generation"))
    assert len({request.prefill.key for worker in generations for request in worker.requests}) == 3
    assert (http.status()["recomputes"], http.metric("disagg_failures_total", cause="lease_lost")) == (1, 2)


def test_attempts_are_bounded_and_a_hopeless_request_is_not_repeated(stage):
    http, _, generations = fleet_of(stage)
    for cause, status, attempts in (("not_a_number", 500, 1), ("peer_lost", 503, 4)):
        for worker in generations:
            worker.failures, worker.requests = [cause] * 9, []
        assert (ask(http)[0], sum(counts(generations))) == (status, attempts)


def test_refusals_cost_no_attempt_and_full_workers_give_429(stage):
    http, contexts, generations = fleet_of(stage, 4, 1)
    generations[0].gate.clear()
    for worker in contexts:
        worker.failures = ["overloaded"]
    assert ask(http)[0] == 429 and counts(contexts) == [1] * 4 and not http.status()["recomputes"]


@pytest.mark.parametrize("how", ["killed", "frozen"])
def test_a_lost_worker_is_noticed_and_its_stream_ends_with_an_error(stage, monkeypatch, how):
    monkeypatch.setattr(wire, "LIVENESS_SECONDS", 1.0)
    monkeypatch.setattr(dispatch, "WAIT_SECONDS", 0.2)
    http, (context,), (generation,) = fleet_of(stage, 1, 1)
    context.kill()
    http.await_ready(1)
    assert ask(http)[0] == 200 and http.status()["recomputes"] == 1 and http.ask("/ready")[0] == 200
    generation.before_gate = 3
    generation.gate.clear()
    stream = http.open("/v1/completions", {"model": "m", "prompt": [1], "stream": True})
    generation.kill() if how == "killed" else setattr(generation, "frozen", True)
    assert list(events_of(stream))[-1]["error"]["code"] == "worker_lost"
    eventually(lambda: http.ask("/ready")[0] == 503)
    status, body = ask(http)
    assert (status, body["error"]["code"]) == (503, "no_worker")


def test_a_request_goes_only_where_it_fits(stage):
    small, large = stage.worker("generation", max_tokens=10), stage.worker("generation", max_tokens=30)
    http = stage.router(stage.worker("context", max_tokens=20), small, large)
    assert [ask(http, [1] * tokens)[0] for tokens in (15, 16, 25, 29)] == [200, 200, 200, 400]
    assert not small.requests and [bool(request.sender) for request in large.requests] == [True, True, False]


def test_an_answer_of_no_set_length_goes_to_any_worker_and_takes_the_room_there(stage):
    workers = [stage.worker("generation", max_tokens=tokens) for tokens in (40, 50)]
    http = stage.router(*workers)
    for letter in "abcd":
        http.ask("/v1/chat/completions", {"model": "m", "messages": [{"role": "user", "content": letter}]})
    assert [[request.max_tokens for request in worker.requests] for worker in workers] == [[22, 22], [32, 32]]


def test_a_full_generation_worker_leaves_the_request_to_another(stage):
    http, _, generations = fleet_of(stage, 0, 2)
    generations[0].failures, generations[1].status.requests = ["overloaded"], 5
    http.status()
    assert ask(http)[0] == 200 and counts(generations) == [1, 1]
