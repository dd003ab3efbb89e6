"""The generation worker's scheduler, with steps and transfers that end when the test says so."""

from types import SimpleNamespace

import pytest

from disagg.engine import messages as m
from disagg.engine.generation import GenerationScheduler
from disagg.engine.options import Options
from disagg.engine.sizing import Sizing
from tests.caches import hybrid
from transceiver import Layout


class Worker:
    def __init__(self, blocks=20000, layout="tp=1", **options):
        spec, options = hybrid("AA"), Options(**options)
        sizing = Sizing(spec, Layout.parse(layout), "generation", options, blocks * 16 * spec.kv_bytes_per_token)
        self.events, self.transfers, self.running = [], {}, []
        self.scheduler = GenerationScheduler(sizing, options, lambda *new: self.events.extend(new), self.transfers)

    def compute(self, key, prompt, max_tokens=1, stop=()):
        self.scheduler.submit(m.Generate(key, "", tuple(prompt), "", max_tokens, stop))

    def offer(self, key, prompt, max_tokens):
        self.scheduler.submit(m.Generate(key, "context:1", tuple(prompt), "", max_tokens, ()))
        fields = {"receipt": ((), 0), "ended_at": 0, "note": m.CODEC.encode(m.Token(key, 0, 0.0))}
        self.transfers[key] = SimpleNamespace(offered=True, done=False, error=None, **fields)

    def send(self):
        steps = list(self.scheduler.steps())
        self.running += [step for step in steps if step.rows]
        return steps

    def commit(self):
        for transfer in self.transfers.values():
            transfer.done = True

    def finish(self, token=5):
        """Ends the oldest running step, and gives its rows' lengths."""
        rows = self.running.pop(0).rows
        self.scheduler.ran([m.Sample(token, 0.0)] * sum(row.samples for row in rows))
        return {row.key: len(row.ids) for row in rows}

    def step(self):
        self.send()
        return self.finish()

    def tokens(self, key):
        return [event.id for event in self.events if isinstance(event, m.Token) and event.key == key]


def test_a_request_is_admitted_as_soon_as_a_commit_lets_it_share():
    worker = Worker(blocks=200)
    for key in "ab":
        worker.offer(key, range(1600), 500)
    assert [step.admit for step in worker.send()] == [(m.Admit("a", 1600, 0),)]
    worker.transfers["a"].done = True
    assert worker.send()[0].admit == (m.Admit("b", 1600, 1600),)


def test_a_long_answer_and_many_short_ones_share_a_step():
    worker = Worker()
    for key, prompt in ({"long": range(50000)} | {str(n): [n] * 50 for n in range(31)}).items():
        worker.offer(key, prompt, 9)
    worker.send()
    worker.commit()
    assert len(worker.step()) == 32


def test_a_short_prompt_does_not_wait_for_a_long_one():
    worker = Worker(chunk_tokens=2048)
    worker.compute("long", range(125000))
    assert worker.step() == {"long": 2048}
    worker.compute("short", [1, 2, 3])
    assert [worker.step(), worker.step()] == [{"long": 2048}, {"long": 2045, "short": 3}]
    assert worker.tokens("short") == [5]


def test_short_prompts_that_never_stop_coming_do_not_starve_a_long_one():
    worker = Worker(chunk_tokens=100)
    worker.compute("long", range(1000))
    for turn in range(20):
        for number in range(4):
            worker.compute(f"{turn} {number}", [5000 + 4 * turn + number] * 40)
        assert sum(worker.step().values()) == 100
    assert worker.tokens("long") == [5]


def test_prompts_of_one_length_end_one_after_another():
    worker = Worker(chunk_tokens=200)
    for number in range(4):
        worker.compute(str(number), [number] * 100)
    assert [worker.step(), worker.step()] == [{"0": 100, "1": 100}, {"2": 100, "3": 100}]


def test_twins_compute_their_prompt_once_and_hold_nobody_up():
    worker = Worker(chunk_tokens=1000)
    for key, prompt in {"a": range(1601), "b": range(1601), "c": [7] * 10}.items():
        worker.compute(key, prompt)
    assert [worker.step() for _ in range(3)] == [{"a": 990, "c": 10}, {"a": 611}, {"b": 1}]


@pytest.mark.parametrize(("stop", "expected"), [((), [0, 8, 9]), ((8,), [0, 8])])
def test_the_next_step_is_sent_before_its_token_is_known(stop, expected):
    worker = Worker()
    worker.compute("a", range(20), 3, stop)
    worker.send()
    worker.finish(token=0)
    assert [(step.rows[0].start, step.rows[0].ids) for step in worker.send()] == [(20, (0,)), (21, (-1,))]
    worker.finish(token=8)
    assert not any(step.rows for step in worker.send())
    worker.finish(token=9)
    assert worker.tokens("a") == expected and worker.events[-1] == m.Ended("a", None, 0)


def test_a_first_token_leaves_at_the_commit_while_steps_run():
    worker = Worker()
    worker.compute("busy", range(5000))
    worker.offer("a", range(100), 9)
    worker.send()
    worker.commit()
    worker.send()
    assert worker.running and worker.tokens("a") == [0]


def test_each_stage_has_a_step_of_its_own_answers():
    worker = Worker(layout="pp=2")
    for number in range(6):
        worker.offer(str(number), [number] * 20, 9)
    worker.send()
    worker.commit()
    for _ in range(6):
        worker.send()
        first, second = ({row.key for row in step.rows} for step in worker.running)
        assert len(first) == len(second) == 3 and not first & second
        worker.finish()


def test_a_short_prompt_does_not_wait_for_long_ones_that_begin_as_it_does():
    worker = Worker(chunk_tokens=2048)
    for number in range(3):
        worker.compute(str(number), [*range(64), *[100 + number] * 50000])
    worker.step()
    worker.compute("short", [*range(64), *[7] * 10])
    assert [worker.step(), worker.step()][-1] == {"0": 2038, "short": 10}


def test_prompts_that_only_wait_hold_nothing_and_a_cached_one_counts_as_short():
    worker = Worker(chunk_tokens=2048, max_batch_size=4)
    worker.compute("earlier turn", range(2048))
    worker.step()
    for number in range(32):
        worker.compute(str(number), [5000 + number] * 2049 * 2)
    assert [admit.key for step in worker.send() for admit in step.admit] == ["0"]
    worker.compute("next turn", range(2058))
    worker.finish()
    assert worker.send()[0].admit[0] == m.Admit("next turn", 2058, 2048)


def test_offers_that_never_stop_coming_do_not_starve_a_prompt_of_memory():
    worker = Worker(blocks=100, reuse=False)
    worker.offer("first", range(800), 3)
    worker.send()
    worker.compute("long", range(1500))
    for turn in range(8):
        worker.send()
        worker.offer(str(turn), [turn] * 320, 3)
        for key in (admitted for admitted in worker.transfers if admitted in worker.scheduler._holdings):
            worker.transfers[key].done = True
        worker.step()
    assert worker.tokens("long") == [5] and worker.tokens("0")
