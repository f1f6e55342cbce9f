"""`cancellable`, which lets a schedule cancel a child at any of its awaits."""

import asyncio

import anyio
import pytest
import trio

import millstream as ms
from millstream.testing import cancellable, explore, pause, replay, simulate
from support import on_each_loop
from support.exploring import each_loop, every_outcome, failure_of


@each_loop
def test_every_await_is_tried_and_gives_the_default(loop):
    async def program():
        passed = []

        async def steps():
            for wait in (anyio.lowlevel.checkpoint, pause, lambda: anyio.sleep(1)):
                await wait()
                passed.append(wait)
            return "done"

        return await cancellable(steps(), "cancelled"), len(passed)

    expected = {("cancelled", 0), ("cancelled", 1), ("cancelled", 2), ("done", 3)}
    assert every_outcome(program, loop=loop) == expected


async def swallows_a_wake_up():
    """The first waiter may be cancelled after it is chosen, and then wakes nobody else."""
    waiters = []

    async def wait():
        waiters.append(asyncio.get_running_loop().create_future())
        await waiters[-1]
        wake_one()

    def wake_one():
        for waiter in waiters:
            if not waiter.done():
                return waiter.set_result(None)

    tasks = [asyncio.create_task(cancellable(wait())) for _ in range(3)]
    await asyncio.sleep(1)
    wake_one()
    await asyncio.gather(*tasks)


@pytest.mark.parametrize("strategy", ["mixed", "exhaustive"])
def test_a_result_that_has_come_may_be_left_untaken(strategy):
    failure = failure_of(swallows_a_wake_up, loop="asyncio", strategy=strategy)
    steps = [line for line in str(failure).splitlines() if " cancel " in line]
    assert len(steps) == 1 and "cancel wait() as its wait ends" in steps[0]
    assert "await waiters[-1]" in steps[0]
    with pytest.raises(ms.DeadlockError):
        replay(swallows_a_wake_up, failure.schedule)


@each_loop
def test_one_bad_await_among_many_is_found_and_the_rest_is_shrunk_away(loop):
    async def program():
        held = set()

        async def work(name):
            for number in range(20):
                if (name, number) == ("b", 12):
                    held.add(name)
                await pause()
                held.discard(name)

        async with anyio.create_task_group() as group:
            for name in "abc":
                group.start_soon(cancellable, work(name))
        assert not held

    report = str(failure_of(program, loop=loop))
    assert report.count("cancel work()") == 1 and "hold back" not in report


@each_loop
def test_cleaning_up_is_not_cancelled_again_and_its_result_counts(loop):
    async def stubborn():
        try:
            await pause()
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True):
                await pause()
            return "cleaned"
        return "done"

    assert every_outcome(lambda: cancellable(stubborn()), loop=loop) == {"cleaned", "done"}


@each_loop
def test_an_error_comes_out_as_it_is(loop):
    async def broken():
        raise KeyError

    async def program():
        with pytest.raises(KeyError):
            await cancellable(broken())

    assert explore(program, loop=loop, strategy="exhaustive").exhausted


@each_loop
def test_a_cancellation_from_outside_is_never_swallowed(loop):
    async def slow_to_stop():
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(2)

    async def program():
        with anyio.move_on_after(1) as scope:
            await cancellable(slow_to_stop())
            await anyio.sleep(0)
        return scope.cancelled_caught

    assert every_outcome(program, loop=loop) == {True}


def test_a_caller_that_is_cancelled_along_with_its_child_stays_cancelled():
    async def program():
        async def child():
            try:
                await pause()
            finally:
                caller.cancel()

        caller = asyncio.create_task(cancellable(child()))
        await asyncio.wait([caller])
        return caller.cancelled()

    assert every_outcome(program, loop="asyncio") == {True}


def test_under_trio_a_call_may_be_cancelled_before_it_first_yields():
    async def program():
        return await cancellable(trio.Lock().acquire(), "cancelled")

    assert every_outcome(program) == {None, "cancelled"}


@each_loop
def test_a_task_on_a_stream_is_awaited_too_and_a_prediction_cancels_nothing(loop):
    async def program():
        async with ms.open_device() as device:
            return await cancellable(device.default_stream.submit(abs, -1), 0)

    assert every_outcome(program, loop=loop) == {0, 1}
    assert simulate(program, loop=loop).result == 1


@on_each_loop
async def test_outside_a_simulation_it_is_a_plain_await():
    async def whose():
        return anyio.get_current_task().id

    assert await cancellable(whose()) == await whose()
    with pytest.raises(ms.DTypeError, match="Pass a coroutine"):
        await cancellable(whose)
