"""An `await` ends only once its transfer's blocks are the caller's again."""

import asyncio
import threading

import pytest
import torch

from tests.transceiver.rig import eventually
from tests.transceiver.small import connected
from transceiver import (
    Cancelled,
    TimedOut,
)


async def after_a_timeout(incoming, seconds):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(incoming, seconds)


async def after_a_cancel_before_the_first_step(incoming):
    task = asyncio.ensure_future(incoming)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def after_two_cancels(incoming):
    async def waiting():
        await incoming

    task = asyncio.create_task(waiting())
    for _ in range(2):
        await asyncio.sleep(0.01)
        task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def after_async_with(incoming):
    async with incoming as same:
        assert same is incoming


leavings = pytest.mark.parametrize(
    "leave",
    [
        lambda incoming: after_a_timeout(incoming, 0.05),
        lambda incoming: after_a_timeout(incoming, 0),
        after_a_cancel_before_the_first_step,
        after_two_cancels,
        after_async_with,
    ],
    ids=["timeout", "no time left", "early cancel", "two cancels", "async with"],
)


@leavings
def test_nothing_is_written_after_an_await_has_ended(route, leave):
    with connected(route) as ends:
        (incoming := ends.expect()).receive([[0, 1]])
        eventually(lambda: incoming.offered)
        asyncio.run(leave(incoming))
        assert incoming.done and isinstance(incoming.error, Cancelled)
        ends.offers[0].seal()
        eventually(lambda: ends.offers[0].done)
        assert ends.offers[0].error and not ends.destination.any()


@leavings
def test_a_cancelled_await_outlasts_the_copy_that_is_writing_its_blocks(leave):
    with connected("direct") as ends:
        ends.parts.hold_copies()
        (incoming := ends.expect(seal=True)).receive([[0, 1]])
        assert ends.parts.is_holding.wait(20)
        threading.Timer(0.2, ends.parts.release_copies).start()
        asyncio.run(leave(incoming))
        assert ends.destination.any() and incoming.done and isinstance(incoming.error, Cancelled)


def test_a_task_group_that_times_out_outlasts_all_its_transfers():
    async def move(transfers):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01), asyncio.TaskGroup() as group:
                for transfer in transfers:
                    group.create_task(transfer)

    with connected("direct") as ends:
        ends.parts.hold_copies()
        idle, writing = ends.expect(), ends.expect(seal=True)
        writing.receive([[0, 1]])
        assert ends.parts.is_holding.wait(20)
        threading.Timer(0.2, ends.parts.release_copies).start()
        asyncio.run(move([idle, writing]))
        assert ends.destination.any() and idle.done and writing.done


def test_async_with_keeps_a_transfer_that_has_committed():
    async def move(ends):
        async with ends.expect(seal=True) as incoming, ends.offers[0] as offer:
            incoming.receive([[0, 1]])
            await asyncio.gather(incoming, offer)
        return incoming.error, offer.error

    with connected() as ends:
        assert asyncio.run(move(ends)) == (None, None) and torch.equal(ends.destination[:2], ends.source[:2])


def test_an_offer_can_be_awaited_and_a_wait_that_is_given_up_leaves_the_transfer_alone(route):
    async def take(ends):
        incoming = ends.receiver.expect(ends.sender.address, "late", 4)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(incoming.until_offered(), 0.05)
        assert not incoming.offered and not incoming.done
        asyncio.get_running_loop().call_later(0.05, lambda: ends.sender.offer("late", 4, [[1]]).seal())
        await incoming.until_offered()
        assert incoming.offered
        incoming.receive([[3]])
        await incoming
        await incoming.until_offered()

    with connected(route) as ends:
        asyncio.run(take(ends))
        assert torch.equal(ends.destination[3], ends.source[1])
        (blocking := ends.expect()).wait_offered()
        assert blocking.offered


@pytest.mark.parametrize("wait", [lambda each: asyncio.run(each.until_offered()), lambda each: each.wait_offered()])
def test_a_wait_for_an_offer_that_never_comes_raises_why(wait):
    with connected() as ends, pytest.raises(TimedOut, match=r"waited for the (offer|handshake)"):
        wait(ends.receiver.expect(ends.sender.address, "never", 4, timeout=0.2))
