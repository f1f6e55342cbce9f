"""Errors and tasks that an asyncio program loses, and some that only look lost."""

import asyncio
import contextlib
import functools
import gc
import sys

import pytest

from millstream.testing import explore, replay
from support import exploring

failure_of = functools.partial(exploring.failure_of, loop="asyncio")


async def fail():
    raise KeyError


def eagerly(coroutine):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    return asyncio.create_task(coroutine)


def eager_task(coroutine):
    return asyncio.Task(coroutine, loop=asyncio.get_running_loop(), eager_start=True)


WAYS = {
    "task": lambda: asyncio.create_task(fail()),
    "bare task": lambda: asyncio.Task(fail()),
    "gather": lambda: asyncio.gather(fail()),
    "nested gather": lambda: asyncio.gather(asyncio.gather(fail())),
    "shield": lambda: asyncio.shield(fail()),
    "thread": lambda: asyncio.get_running_loop().run_in_executor(None, {}.pop, 0),
    "callback": lambda: asyncio.get_running_loop().call_soon({}.pop, 0),
}
if sys.version_info >= (3, 12):
    WAYS["eager"] = lambda: eagerly(fail())
if (3, 12) <= sys.version_info < (3, 14):  # Later, a loop sees nothing of it until it is dropped.
    WAYS["bare eager"] = lambda: eager_task(fail())


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_an_error_that_only_the_loop_would_log_fails_the_run(way, is_kept):
    kept = []

    async def program():
        (kept if is_kept else []).append(WAYS[way]())
        await asyncio.sleep(1)

    failure = failure_of(program, runs=1)
    assert isinstance(failure.__cause__, KeyError) and "was lost" in str(failure)


def test_an_error_in_a_bare_future_or_a_gather_that_is_cancelled_is_not_lost():
    async def program():
        try:
            await fail()
        except KeyError as error:
            asyncio.get_running_loop().create_future().set_exception(error)
        asyncio.gather(asyncio.sleep(3600))

    explore(program, loop="asyncio", runs=3)


def report(task):
    context = {"message": "A job failed", "exception": task.exception()}
    task.get_loop().call_exception_handler(context)


@pytest.mark.parametrize("caught", ["before", "after", "never"])
def test_an_error_that_is_reported_to_the_loop_is_lost_only_if_nobody_catches_it(caught):
    async def program():
        task = asyncio.create_task(fail())
        await asyncio.wait([task])
        for moment in ("before", "after"):
            if moment == "after":
                report(task)
            if moment == caught:
                with contextlib.suppress(KeyError):
                    await task

    if caught == "never":
        assert isinstance(failure_of(program).__cause__, KeyError)
    else:
        explore(program, loop="asyncio", runs=2)


async def background():
    await asyncio.Event().wait()


def test_a_task_that_nothing_holds_is_found_by_a_collection_and_that_replays():
    async def program():
        asyncio.create_task(background())  # noqa: RUF006
        for _ in range(3):
            await asyncio.sleep(1)

    failure = failure_of(program)
    assert "background() was collected as garbage" in str(failure)
    with pytest.raises(RuntimeError, match="nothing held its task"):
        replay(program, failure.schedule)


@pytest.mark.parametrize("strategy", ["mixed", "exhaustive"])
def test_only_the_program_keeps_a_task_alive(strategy):
    async def program(kept):
        kept(asyncio.create_task(background()))
        await asyncio.sleep(1)
        gc.collect()

    failure_of(lambda: program(id), strategy=strategy, runs=1)
    explore(lambda: program([].append), loop="asyncio", strategy=strategy, runs=10)
