import random

import pytest
import torch

from transceiver.errors import SetupError
from transceiver.memory.buffer import Account, TransferBuffer

CPU = torch.device("cpu")


def greedy(buffer, held, name=None, order=None):
    """A peer that always wants more."""
    account = Account(buffer)

    def granted(slot):
        held.append(slot)
        if order is not None:
            order.append((name, slot.size))
        account.request(buffer.size, granted)

    account.request(buffer.size, granted)
    return account


@pytest.mark.parametrize("cap", [64, 1000, 5 << 20, 100 << 20])
def test_slots_never_overlap_and_each_peer_is_served_in_its_own_order(cap):
    buffer, rng, held = TransferBuffer(CPU, cap), random.Random(cap), []
    served = {Account(buffer): [] for _ in range(3)}
    assert 0.9 * cap < buffer.size <= cap
    for turn in range(300):
        size, account = rng.randint(1, rng.choice([cap // 50 + 1, cap])), rng.choice(list(served))

        def granted(slot, turn=turn, size=size, account=account):
            assert slot.size == size or (0 < slot.size < size and slot.size % 16 == 0)
            held.append(slot), served[account].append(turn)

        account.request(size, granted)
    while held:
        spans = sorted((slot.address, slot.address + slot.size) for slot in held)
        edges = [buffer.address, *(edge for span in spans for edge in span), buffer.address + buffer.size]
        assert edges == sorted(edges)
        (slot := held.pop(rng.randrange(len(held)))).release()
        slot.release()
    assert all(turns == sorted(turns) for turns in served.values())
    assert sum(map(len, served.values())) == 300 and not buffer.used_bytes


def test_a_cap_too_small_for_a_chunk_is_refused():
    with pytest.raises(SetupError, match="at least 64"):
        TransferBuffer(CPU, 63)


@pytest.mark.parametrize("cap", [16 << 20, 64 << 20, 256 << 20])
def test_seven_peers_that_stall_one_after_another_still_leave_room_for_an_eighth(cap):
    buffer = TransferBuffer(CPU, cap)
    for _ in range(8):
        greedy(buffer, held := [])
        assert held and buffer.used_bytes <= buffer.size
    assert buffer.peak_bytes == buffer.used_bytes > 0.8 * cap


def test_a_late_peer_soon_gets_as_much_as_an_early_one():
    buffer, held, order = TransferBuffer(CPU), [], []
    greedy(buffer, held, "early", order), greedy(buffer, held, "late", order)
    for _ in range(100):
        held.pop(0).release()
    early, late = (sum(size for name, size in order[20:] if name == each) for each in ("early", "late"))
    assert 0.9 < early / late < 1.1


def test_a_closed_account_gets_nothing_more_and_keeps_its_slots_until_they_are_released():
    buffer, held = TransferBuffer(CPU), []
    greedy(buffer, held).close()
    assert buffer.used_bytes == sum(slot.size for slot in held) > 0
    for slot in list(held):
        slot.release()
    assert not buffer.used_bytes
