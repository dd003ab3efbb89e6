"""Several requests at once."""

import json
import time
from functools import partial

import psutil
import pytest
import torch

from disagg.engine import messages as m
from disagg.engine.pair import Answer
from disagg.errors import DisaggError
from tests.integration import patched, spoil

pytestmark = pytest.mark.workers


@pytest.mark.parametrize("name", [pytest.param("nemotron-moe", marks=pytest.mark.gpu), "qwen3-next"])
def test_requests_that_join_a_running_batch_answer_as_they_do_alone(workers, checkpoint, name):
    prompts = [workers.prompt(tokens, seed=tokens) for tokens in (33, 1, 90, 16, 47, 5)]
    target = patched.slowed(spoil.run_in_nan)
    with workers.start_for_both_routes(checkpoint(name), "tp=2", "pp=2", target, buffer_bytes=2048) as pair:
        for _ in pair.each_route():
            alone = [workers.check(pair, prompt, 12) for prompt in prompts]
            runners = [pair.submit(workers.prompt(3), 500, ignore_eos=True, label="slow") for _ in range(4)]
            while any(len(runner.tokens) < 3 for runner in runners):
                pair.poll()
            together = [pair.submit(prompt, 12, ignore_eos=True) for prompt in prompts]
            for prompt, answer, single in zip(prompts, together, alone, strict=True):
                pair.wait(answer)
                assert max(token.batch_size for token in answer.tokens) > 1
                assert workers.gap(pair, prompt, answer) < workers.tolerance
                if workers.dtype == "float32":
                    expected = pytest.approx([token.logprob for token in single.tokens], abs=1e-4)
                    assert [token.logprob for token in answer.tokens] == expected
            for runner in runners:
                pair.abort(runner)
                with pytest.raises(DisaggError, match="aborted"):
                    pair.wait(runner)
                assert workers.gap(pair, workers.prompt(3), runner) < workers.tolerance


@pytest.mark.parametrize("name", [pytest.param("qwen3.5-moe", marks=pytest.mark.gpu), "nemotron-dense", "ministral"])
def test_prompts_that_share_steps_with_each_other_and_with_answers_answer_as_alone(workers, checkpoint, name):
    """One worker does both phases, with a step of answers launched before the last one's tokens are known."""
    prompts = [tuple(workers.prompt(tokens, seed=tokens)) for tokens in (400, 33, 1, 90, 16, 3, 47)]
    with workers.start(checkpoint(name), "tp=1", "tp=2", spoil.run_in_nan, chunk_tokens=48) as pair:

        def ask(salt, prompts):
            """Each one's answer, and the order in which they began."""
            answers, begun = {f"{salt}{len(prompt)}": Answer("") for prompt in prompts}, []
            requests = (m.Generate(key, "", prompt, key, 10, ()) for key, prompt in zip(answers, prompts, strict=True))
            pair.children.pipes["generation rank 0"].send(*requests)
            while any(len(answer.tokens) < 10 for answer in answers.values()):
                if isinstance(event := pair.children.receive()[1], m.Token):
                    begun += [] if answers[event.key].tokens else [event.key]
                    answers[event.key].tokens.append(event)
            return list(answers.values()), begun

        alone = [ask("alone", [prompt])[0][0] for prompt in prompts]
        together, begun = ask("together", prompts)
        assert begun[-1] == "together400" and max(token.batch_size for each in together for token in each.tokens) > 3
        for prompt, answer, single in zip(prompts, together, alone, strict=True):
            assert workers.gap(pair, prompt, answer) < workers.tolerance
            if workers.dtype == "float32":
                expected = pytest.approx([token.logprob for token in single.tokens], abs=1e-4)
                assert [token.logprob for token in answer.tokens] == expected


@pytest.mark.gpu
def test_both_stages_of_a_pipeline_are_busy_at_once(workers, checkpoint, tmp_path):
    target, options = partial(patched.run_traced, tmp_path), {"chunk_tokens": 40, "cuda_graphs": False}
    with workers.start(checkpoint("granite"), "pp=2", "pp=2", target, **options) as pair:
        started, prompts = time.monotonic(), [workers.prompt(80, seed) for seed in range(4)]
        answers = [pair.submit(prompt, 16, ignore_eos=True) for prompt in prompts]
        for prompt, answer in zip(prompts, answers, strict=True):
            assert workers.gap(pair, prompt, pair.wait(answer)) < workers.tolerance
    for role in ("context", "generation"):
        traces = [map(json.loads, (tmp_path / f"{role}-{rank}").read_text().splitlines()) for rank in (0, 1)]
        first, second = ([span for span in trace if span[0] > started] for trace in traces)
        overlapping = [a for a in first if any(max(a[0], b[0]) < min(a[1], b[1]) for b in second)]
        print(f"{role}: {len(overlapping)} of the first stage's {len(first)} steps ran beside one of the second's")
        assert len(overlapping) > len(first) / 2


@pytest.mark.gpu
def test_a_worker_says_when_its_ranks_share_a_gpu_and_nccl_has_a_log(workers, checkpoint, caplog, tmp_path):
    if workers.device != "cuda" or torch.cuda.device_count() > 1:
        pytest.skip("needs a host with one GPU")
    with workers.start(checkpoint("granite"), "tp=2", "tp=1", partial(patched.run_with_log, tmp_path / "log")):
        assert "the context worker has 2 ranks on this host but only 1 GPU" in caplog.text
        assert "generation worker has" not in caplog.text
    assert ("NCCL INFO" in (tmp_path / "log").read_text()) == workers.multi_gpu


def test_blocks_given_up_at_a_commit_are_reused_even_if_a_rank_hears_of_it_late(workers, checkpoint):
    """Twins arrive together, and keep one copy once both are committed. The next request gets the other's pages."""
    target, prompt = patched.slowed(patched.run_with_a_late_verdict), tuple(workers.prompt(200))
    with workers.start(checkpoint("granite"), "tp=1", "tp=2", target) as pair:
        twins = [pair._answers.setdefault(key, Answer(key)) for key in ("slow a", "slow b")]
        pair.children.pipes["context rank 0"].send(*(m.Prefill(twin.key, prompt, "") for twin in twins))
        while not all(twin.prefill for twin in twins):
            pair.poll()
        sender = pair.listening["context"].address
        pair.children.pipes["generation rank 0"].send(*(m.Generate(t.key, sender, prompt, "", 20, ()) for t in twins))
        while not all(twin.tokens for twin in twins):
            pair.poll()
        workers.check(pair, workers.prompt(200, 1))
        assert all(workers.gap(pair, prompt, pair.wait(twin)) < workers.tolerance for twin in twins)


def test_requests_take_turns_in_pools_that_fit_one(workers, checkpoint):
    folder = checkpoint("nemotron-moe")
    with workers.start_for_both_routes(folder, "tp=2", "pp=2", max_batch_size=1, expected_tokens=(64,)) as pair:
        for _ in pair.each_route():
            prompts = [workers.prompt(56, seed) for seed in range(4)]
            answers = [pair.submit(prompt, 8, ignore_eos=True) for prompt in prompts]
            pair.abort(answers[2])
            for prompt, answer in zip(prompts, answers, strict=True):
                if answer is answers[2]:
                    with pytest.raises(DisaggError):
                        pair.wait(answer)
                else:
                    assert workers.gap(pair, prompt, pair.wait(answer)) < workers.tolerance
            assert [ended.live_bytes for ended in answers[-1].ended.values()] == [0, 0]


@pytest.mark.gpu
def test_an_idle_worker_does_not_spin(workers, checkpoint):
    with workers.start(checkpoint("granite"), "tp=2", "tp=1", route="ucx") as pair:
        workers.check(pair, workers.prompt(20))
        ranks = [psutil.Process(process.pid) for process in pair.children.processes.values()]
        time.sleep(0.5)
        before = [sum(rank.cpu_times()[:2]) for rank in ranks]
        time.sleep(1)
        assert all(sum(rank.cpu_times()[:2]) - used < 0.15 for rank, used in zip(ranks, before, strict=True))


@pytest.mark.parametrize(
    ("name", "context", "generation", "route"),
    [
        pytest.param("nemotron-dense", "tp=4,attention_dp=2", "tp=4,attention_dp=4", "direct", marks=pytest.mark.gpu),
        ("qwen3-next", "tp=1", "tp=2,pp=2,attention_dp=2", "ucx"),
    ],
)
def test_replicas_hold_whole_requests_and_idle_ones_keep_step(workers, checkpoint, name, context, generation, route):
    options = {"route": route, "draft_tokens": 2, "chunk_tokens": 48}
    with workers.start(checkpoint(name), context, generation, patched.slowed(spoil.run_in_nan), **options) as pair:
        prompts = [workers.prompt(tokens, seed=tokens) + [7, 8] * 3 for tokens in (70, 1, 33, 50, 20)]
        answers = [pair.submit(prompt, 12, ignore_eos=True, label="slow") for prompt in prompts]
        for prompt, answer in zip(prompts, answers, strict=True):
            assert workers.gap(pair, prompt, pair.wait(answer)) < workers.tolerance
        layout = pair.layouts["generation"]
        held = [{flow.destination % layout.tp for flow in answer.transfer.flows} for answer in answers]
        assert all(len(ranks) == 1 for ranks in held) and set().union(*held) == set(range(layout.tp))
        assert max(token.batch_size for answer in answers for token in answer.tokens) > 1
        again = pair.wait(pair.submit(prompts[0], 12, ignore_eos=True))
        assert workers.gap(pair, prompts[0], again) < workers.tolerance
        assert again.prefill.cached_tokens == again.transfer.kept_tokens == 64


def test_offers_stay_pinned_and_two_orders_of_arrival_do_not_deadlock(workers, checkpoint, route):
    """Each pool fits one request. The second presses on the first's offer, which is asked for last."""
    folder, prompts = checkpoint("granite"), {key: tuple(workers.prompt(60, ord(key))) for key in "ab"}
    with workers.start(folder, "tp=1", "tp=1", route=route, max_batch_size=1, expected_tokens=(64,)) as pair:
        answers = {key: pair._answers.setdefault(key, Answer(key)) for key in prompts}
        for key in "ab":
            pair.children.send("context rank 0", m.Prefill(key, prompts[key], ""))
        while not answers["a"].prefill:
            pair.poll()
        for key in "ba":
            request = m.Generate(key, pair.listening["context"].address, prompts[key], "", 4, ())
            pair.children.send("generation rank 0", request)
            time.sleep(0.2)
        for key, answer in answers.items():
            assert workers.gap(pair, prompts[key], pair.wait(answer)) < workers.tolerance


def test_nothing_of_a_failed_transfer_is_cached_and_a_hung_step_ends_the_worker(workers, checkpoint):
    options = {"route": "ucx", "checksum": True, "step_timeout": 5}
    with workers.start(checkpoint("granite"), "tp=1", "pp=2", patched.run_with_faults, **options) as pair:
        prompt = workers.prompt(70)
        with pytest.raises(DisaggError, match="checksum"):
            pair.wait(pair.submit(prompt, 4, salt="s", label="damage"))
        assert workers.check(pair, prompt, salt="s").transfer.kept_tokens == 0
        with pytest.raises(DisaggError, match="a step has hung"):
            pair.wait(pair.submit(prompt, 4, label="hang"))


@pytest.mark.timeout(60)
def test_a_collective_that_hangs_in_the_warm_up_meets_the_steps_deadline(workers, checkpoint):
    with pytest.raises(DisaggError, match=r"context rank .: the warm-up step has hung for 1 s"):
        workers.start(checkpoint("granite"), "tp=2", "tp=1", patched.run_with_a_hung_collective, step_timeout=1)
