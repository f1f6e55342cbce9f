"""The order of a set of asyncio's tasks is the schedule's, and follows from no address."""

import asyncio
import functools
import itertools
import os
import subprocess
import sys

import anyio
import pytest

from millstream.testing import explore, simulate
from support import exploring

every_outcome = functools.partial(exploring.every_outcome, loop="asyncio")

EVERY_ORDER = set(map("".join, itertools.permutations("abc")))


def naps():
    return [asyncio.create_task(asyncio.sleep(0, name)) for name in "abc"]


async def until_cancelled(log, name):
    try:
        await asyncio.sleep(3600)
    finally:
        log.append(name)


async def waited():
    done, _ = await asyncio.wait(naps())
    assert list(done) == list(done)
    return "".join(task.result() for task in done)


async def popped():
    done, _ = await asyncio.wait(naps())
    return "".join(done.pop().result() for _ in range(3))


async def completed_already():
    tasks = naps()
    await asyncio.sleep(1)
    return "".join([await each for each in asyncio.as_completed(tasks)])


async def started_by_as_completed():
    coroutines = [asyncio.sleep(0, name) for name in "abc"]
    return "".join([await each for each in asyncio.as_completed(coroutines)])


async def aborted():
    log = []
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), asyncio.TaskGroup() as group:
            for name in "abc":
                group.create_task(until_cancelled(log, name))
    return "".join(log)


async def cancelled_by_anyio():
    log = []
    async with anyio.create_task_group() as group:
        for name in "abc":
            group.start_soon(until_cancelled, log, name)
        await anyio.sleep(1)
        group.cancel_scope.cancel()
    return "".join(log)


@pytest.mark.parametrize(
    "program",
    [waited, popped, completed_already, started_by_as_completed, aborted, cancelled_by_anyio],
)
def test_the_sets_that_asyncio_and_anyio_make_take_every_order(program):
    assert every_outcome(program) == EVERY_ORDER


def test_a_set_that_the_program_makes_runs_forwards_and_backwards():
    async def program():
        return "".join([await task for task in set(naps())])

    assert every_outcome(program) == {"abc", "cba"}


def test_a_set_that_nobody_goes_through_adds_no_run():
    async def program():
        async with asyncio.TaskGroup() as group:
            await asyncio.wait([group.create_task(asyncio.sleep(0)) for _ in range(5)])

    assert explore(program, loop="asyncio", strategy="exhaustive").runs == 1


def test_a_scheduled_set_acts_as_any_other():
    async def program():
        done, pending = await asyncio.wait(tasks := naps())
        assert done == set(tasks) and repr(pending) == "set()"
        pending |= done
        assert sorted(pending, key=tasks.index) == tasks
        with pytest.raises(RuntimeError, match="changed size"):
            for task in done:
                done.remove(task)

    explore(program, loop="asyncio", runs=3)


def test_futures_of_other_loops_keep_their_hashes():
    loop = asyncio.new_event_loop()
    futures = {loop.create_future() for _ in range(10)}
    simulate(waited, loop="asyncio")
    assert all(hash(each) == object.__hash__(each) and each in futures for each in futures)
    loop.close()


def test_a_task_that_outlives_its_run_can_still_be_found_in_a_set():
    async def program():
        return set(naps())

    tasks = simulate(program, loop="asyncio").result
    assert [task in tasks for task in tasks] == [True] * 3


EVERY_KIND = """
import asyncio, random, millstream as ms
from asyncio import Future, Task, all_tasks

litter, orders, mess = [], [], random.Random()

class Traced(Task):
    pass

FACTORIES = [
    None,
    lambda loop, coro, **options: Task(coro, loop=loop, **options),
    lambda loop, coro, **options: Traced(coro, loop=loop, **options),
    getattr(asyncio, "eager_task_factory", None),
]

async def program():
    names = {}
    for factory in FACTORIES * 3:
        asyncio.get_running_loop().set_task_factory(factory)
        litter.append([Future() for _ in range(mess.randrange(9))])
        nap = lambda: asyncio.sleep(9)
        made = [asyncio.create_task(nap()), Task(nap()), Future(), asyncio.gather(nap())]
        names |= {id(each): (len(names) + at, each) for at, each in enumerate(made)}
    everything = {each for _, each in names.values()}
    sets = all_tasks(), everything, (await asyncio.wait(everything, timeout=1))[1]
    orders.append([names[id(each)][0] for one in sets for each in one if id(each) in names])

for _ in range(2):
    ms.testing.explore(program, loop="asyncio", runs=2, seed=1)
"""


def test_one_seed_gives_one_order_however_the_tasks_are_made_and_in_any_process():
    exec(EVERY_KIND, names := {})
    orders = names["orders"]
    assert orders[:2] == orders[2:] and orders[0] != orders[1]
    command = [sys.executable, "-c", f"{EVERY_KIND}\nprint(orders)"]
    printed = subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": "7"}, text=True)
    assert printed.strip() == str(orders)
