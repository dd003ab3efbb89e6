"""Nothing wrong is committed, nothing is freed while in use, nothing leaks, and everything ends."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.simulation.schedule import Schedule
from transceiver.copy.checksum import Checksum
from transceiver.memory.lease import LeaseReader
from transceiver.receiving import agreement, source
from transceiver.routes.staged.inlet import StagedInflow

BATCH = BATCHES = 100


def run(seeds):
    counts = np.zeros(2, int)
    for seed in seeds:
        try:
            counts += Schedule(seed).run()
        except Exception as error:
            error.add_note(f"in Schedule({seed}).run()")
            raise
    return counts


@pytest.mark.parametrize("batch", [n if n < 3 else pytest.param(n, marks=pytest.mark.long) for n in range(BATCHES)])
def test_every_schedule_is_safe(batch):
    committed, failed = run(range(batch * BATCH, (batch + 1) * BATCH))
    assert min(committed, failed) > BATCH / 2


def test_a_seed_gives_one_schedule():
    def trace(seed):
        (schedule := Schedule(seed)).run()
        return [(r.key, r.tokens, [str(each.error) for _, each in r.transfers]) for r in schedule.requests]

    assert all(trace(seed) == trace(seed) for seed in range(10))


NO_RANDOMNESS = SimpleNamespace(token_bytes=bytes)
UNVOUCHED = property(lambda flow: flow.note is not None and flow.landed == flow.due)


@pytest.mark.parametrize(
    ("removal", "witness"),
    [
        pytest.param((LeaseReader, "holds", lambda *_: True), 676, id="lease"),
        pytest.param((agreement, "secrets", NO_RANDOMNESS), 3778, id="epoch"),
        pytest.param((source, "secrets", NO_RANDOMNESS), 1787, id="nonce"),
        pytest.param((Checksum, "add", lambda *_: None), 196, id="checksum"),
        pytest.param((StagedInflow, "complete", UNVOUCHED), 852, id="vouch"),
    ],
)
def test_it_fails_without_each_check(monkeypatch, removal, witness):
    """The `witness` is a seed that shows the fault. If a change to the protocol moves it, the search goes on."""
    run([witness])
    monkeypatch.setattr(*removal)
    with pytest.raises(AssertionError, match=r"wrong bytes|wrong note|was committed before"):
        run([witness, *range(BATCHES * BATCH)])
