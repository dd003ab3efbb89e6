"""The generation worker's scheduler, with transfers that end when the test says so."""

from types import SimpleNamespace

from disagg.engine import messages as m
from disagg.engine.generation import GenerationScheduler
from disagg.engine.options import Options
from disagg.engine.sizing import Sizing
from tests.caches import hybrid
from transceiver.layout import Layout


def offered(prompts, blocks, max_tokens):
    spec, options, transfers = hybrid("A"), Options(), {}
    sizing = Sizing(spec, Layout(), "generation", options, blocks * 16 * spec.kv_bytes_per_token)
    scheduler = GenerationScheduler(sizing, options, lambda event: None, transfers)
    for key, prompt in prompts.items():
        scheduler.submit(m.Generate(key, "context:1", tuple(prompt), "", max_tokens, ()))
        note = m.CODEC.encode(m.Token(key, 0, 0.0))
        transfers[key] = SimpleNamespace(offered=True, done=False, error=None, receipt=((), 0), ended_at=0, note=note)

    def step():
        step = scheduler.next_step()
        scheduler.ran(step, [[(0, 0.0, (), ())]] * len(step.rows))
        for admit in step.admit:
            transfers[admit.key].done = True
        return step

    return step


def test_a_request_is_admitted_as_soon_as_a_commit_lets_it_share():
    step = offered({"a": range(1600), "b": range(1600)}, blocks=200, max_tokens=500)
    assert [step().admit, step().admit] == [(m.Admit("a", 1600, 0),), (m.Admit("b", 1600, 1600),)]


def test_a_long_request_and_many_short_ones_take_turns():
    step = offered({"long": range(50000)} | {str(n): [n] * 50 for n in range(31)}, blocks=4000, max_tokens=9)
    step()
    batches = [step().rows for _ in range(4)]
    assert all(len(rows) * max(row.start for row in rows) <= 2 * 50100 for rows in batches)
    assert len({row.key for rows in batches[:2] for row in rows}) == 32
