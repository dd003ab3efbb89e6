import random

import pytest
import torch

from transceiver.errors import SetupError
from transceiver.memory.buffer import TransferBuffer

CPU = torch.device("cpu")


@pytest.mark.parametrize("cap", [64, 1000, 5 << 20, 100 << 20])
def test_slots_never_overlap_and_every_waiter_is_served_in_turn(cap):
    buffer, rng, held, served = TransferBuffer(CPU, cap), random.Random(cap), [], []
    assert 0.9 * cap < buffer.data.nbytes <= cap
    for turn in range(300):
        size = rng.randint(1, rng.choice([cap // 50 + 1, cap]))
        buffer.request(size, lambda slot, turn=turn: (held.append(slot), served.append(turn)))
    while held:
        spans = sorted((slot.address, slot.address + slot.size) for slot in held)
        edges = [buffer.address, *(edge for span in spans for edge in span), buffer.address + buffer.data.nbytes]
        assert edges == sorted(edges)
        held.pop(rng.randrange(len(held))).release()
    assert served == list(range(300)) and not buffer.used_bytes


def test_a_cap_too_small_for_a_chunk_is_refused():
    with pytest.raises(SetupError, match="at least 64"):
        TransferBuffer(CPU, 63)


def test_a_late_transfer_alternates_with_a_long_one():
    buffer, held, order = TransferBuffer(CPU, 64), [], []

    def stream(name):
        def granted(slot):
            held.append(slot)
            order.append(name)
            buffer.request(16, granted)

        buffer.request(16, granted)

    stream("a")
    stream("b")
    for _ in range(6):
        slot = held.pop(0)
        slot.release()
        slot.release()
    assert "".join(order) == "aaaa" + "ababab"
