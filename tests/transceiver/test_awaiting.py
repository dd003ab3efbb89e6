"""An `await` ends only once its transfer's blocks are the caller's again."""

import asyncio
import threading

import pytest
import torch

from tests.transceiver.rig import eventually
from tests.transceiver.small import connected
from tests.transceiver.test_failures import gate  # noqa: F401
from transceiver import (
    Cancelled,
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
def test_a_cancelled_await_outlasts_the_copy_that_is_writing_its_blocks(gate, leave):  # noqa: F811
    with connected("direct") as ends:
        (incoming := ends.expect(seal=True)).receive([[0, 1]])
        assert gate.wait(20)
        threading.Timer(0.2, gate.open.set).start()
        asyncio.run(leave(incoming))
        assert gate.open.is_set() and incoming.done and isinstance(incoming.error, Cancelled)


def test_a_task_group_that_times_out_outlasts_all_its_transfers(gate):  # noqa: F811
    async def move(transfers):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01), asyncio.TaskGroup() as group:
                for transfer in transfers:
                    group.create_task(transfer)

    with connected("direct") as ends:
        idle, writing = ends.expect(), ends.expect(seal=True)
        writing.receive([[0, 1]])
        assert gate.wait(20)
        threading.Timer(0.2, gate.open.set).start()
        asyncio.run(move([idle, writing]))
        assert gate.open.is_set() and idle.done and writing.done


def test_async_with_keeps_a_transfer_that_has_committed():
    async def move(ends):
        async with ends.expect(seal=True) as incoming, ends.offers[0] as offer:
            incoming.receive([[0, 1]])
            await asyncio.gather(incoming, offer)
        return incoming.error, offer.error

    with connected() as ends:
        assert asyncio.run(move(ends)) == (None, None) and torch.equal(ends.destination[:2], ends.source[:2])
