"""Nothing wrong is committed, nothing is freed while in use, nothing leaks, and everything ends."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.simulation.schedule import Schedule
from transceiver.copy.checksum import Checksum
from transceiver.memory.lease import LeaseReader
from transceiver.receiving import agreement, source
from transceiver.routes.staged.inlet import StagedInflow

BATCH = 100


def run(seeds):
    counts = np.zeros(2, int)
    for seed in seeds:
        try:
            counts += Schedule(seed).run()
        except Exception as error:
            error.add_note(f"in Schedule({seed}).run()")
            raise
    return counts


@pytest.mark.parametrize("batch", [n if n < 3 else pytest.param(n, marks=pytest.mark.long) for n in range(100)])
def test_every_schedule_is_safe(batch):
    committed, failed = run(range(batch * BATCH, (batch + 1) * BATCH))
    assert min(committed, failed) > BATCH / 2


def test_a_welcome_from_the_senders_earlier_life_is_not_believed(monkeypatch):
    """Few schedules replay one. If a change to the protocol moves this one, search the seeds without the nonce."""
    assert run([1787]).sum()
    monkeypatch.setattr(source, "secrets", SimpleNamespace(token_bytes=bytes))
    with pytest.raises(AssertionError, match="wrong bytes"):
        run([1787])


def test_a_seed_gives_one_schedule():
    def trace(seed):
        (schedule := Schedule(seed)).run()
        return [(r.key, r.tokens, [str(each.error) for _, each in r.transfers]) for r in schedule.requests]

    assert all(trace(seed) == trace(seed) for seed in range(10))


@pytest.mark.parametrize(
    "removal",
    [
        (LeaseReader, "holds", lambda *_: True),
        pytest.param((agreement, "secrets", SimpleNamespace(token_bytes=bytes)), marks=pytest.mark.long),
        (Checksum, "add", lambda *_: None),
        (StagedInflow, "complete", property(lambda flow: flow.note is not None and flow.landed == flow.due)),
    ],
    ids=["lease", "epoch", "checksum", "vouch"],
)
def test_it_fails_without_each_check(monkeypatch, removal):
    monkeypatch.setattr(*removal)
    with pytest.raises(AssertionError, match=r"wrong bytes|wrong note|was committed before"):
        run(range(3000))
