"""Exhaustive search skips orders that can't differ, and no others."""

import asyncio
import contextlib
import cProfile
import functools
import itertools
import os
import random

import anyio
import numpy as np
import pytest
import trio

import millstream as ms
from millstream import ops
from millstream.testing import explore
from millstream.testing.search.exhaustive import Exhaustive
from support.exploring import each_loop, outcomes_of

PROGRAMS = int(os.environ.get("MILLSTREAM_REDUCED_PROGRAMS", 0))
# Each of these programs has several outcomes, and an unreduced search of it ends within MOST_RUNS.
SEEDS = {"trio": (2, 6, 9, 100_008, 200_004, 300_007), "asyncio": (1, 2, 6, 7, 9, 100_008, 200_000)}
MOST_RUNS = int(os.environ.get("MILLSTREAM_UNREDUCED_RUNS", 300))
search = functools.partial(outcomes_of, strategy="exhaustive", runs=100)


async def leave(device, tasks):
    pass


async def synchronize(device, tasks):
    await device.synchronize()


async def await_each(device, tasks):
    for task in tasks:
        await task


@each_loop
@pytest.mark.parametrize("wait", [leave, synchronize, await_each])
@pytest.mark.parametrize(("streams", "length", "orders"), [(2, 2, 6), (3, 1, 6)])
def test_functions_on_a_few_streams_take_every_order_in_few_runs(
    loop, wait, streams, length, orders
):
    async def program():
        log = []
        async with ms.open_device() as device:
            lanes = [device.stream() for _ in range(streams)]
            await wait(device, [s.submit(log.append, s.name) for s in lanes for _ in range(length)])
        return tuple(log)

    report, found = search(program, loop=loop)
    assert report.exhausted and len(found) == orders


@each_loop
@pytest.mark.parametrize("wait", [leave, synchronize, await_each])
def test_independent_kernels_take_one_run(loop, wait):
    async def program():
        async with ms.open_device() as device:
            tasks = []
            for stream in [device.stream() for _ in range(8)]:
                x = stream.upload(np.ones(4))
                tasks += [stream.submit(ops.add, x, x, out=x) for _ in range(5)]
            await wait(device, tasks)

    assert explore(program, strategy="exhaustive", runs=1, loop=loop).exhausted


@each_loop
def test_an_all_reduce_on_four_isolated_ranks_finishes(loop):
    async def worker(comm):
        x = comm.device.default_stream.upload(np.full(3, comm.rank + 1.0))
        assert (await comm.all_reduce(x).numpy()).tolist() == [10] * 3

    async def program():
        await ms.run_ranks(worker, size=4)

    assert explore(program, strategy="exhaustive", isolated_ranks=True, loop=loop).exhausted


@each_loop
def test_ranks_that_are_not_isolated_may_share_anything(loop):
    async def program():
        log = []

        async def worker(comm):
            await comm.device.default_stream.submit(log.append, comm.rank)

        await ms.run_ranks(worker, size=2)
        return tuple(log)

    assert search(program, runs=500, loop=loop)[1] == {(0, 1), (1, 0)}
    report, found = search(program, isolated_ranks=True, loop=loop)
    assert report.exhausted and len(found) == 1


@each_loop
@pytest.mark.parametrize("writer", ["kernel", "program"])
def test_wrapped_memory_is_shared_with_the_program(loop, writer):
    async def program():
        array = np.ones(2)
        async with ms.open_device() as device:
            x = device.wrap(array)
            y = ops.add(x, x, out=x if writer == "kernel" else None)
            await device.stream().submit(int)
            if writer == "kernel":
                return array[0]
            array[0] = 0.5
            return (await y.numpy())[0]

    assert search(program, loop=loop)[1] == {1, 2}


@each_loop
@pytest.mark.parametrize(
    "look",
    [
        lambda stream, y: y.shape_known,
        lambda stream, y: "unknown" in repr(y),
        lambda stream, y: "0 unfinished" in repr(stream),
        lambda stream, y: stream.statistics().succeeded == 1,
    ],
)
def test_a_look_at_a_shape_or_a_stream_is_tried_on_both_sides_of_a_kernel(loop, look):
    async def program():
        async with ms.open_device() as device:
            stream, x = device.stream(), device.zeros(2)
            await device.synchronize()
            y = ops.flatnonzero(x, stream=stream)
            await device.stream().submit(int)
            return look(stream, y)

    assert search(program, loop=loop)[1] == {False, True}


def test_a_profiler_sees_the_program_throughout():
    async def program():
        async with ms.open_device() as device:
            await device.default_stream.run(abs, 1)

    with cProfile.Profile() as profile:
        assert explore(program, strategy="exhaustive").exhausted
    assert program.__code__ in [entry.code for entry in profile.getstats()]


class Script:
    """A generated program, which logs all that it can tell of its schedule."""

    SUBMITS = ("function", "function", "kernel", "queued", "coroutine", "failing")
    LOOKS = ("done", "done", "cancel", "callback", "event", "count", "note")
    WAITS = ("wait", "wait", "yield", "pause", "sleep", "timeout", "throttle")

    def __init__(self, seed):
        draw = random.Random(seed)
        steps = [draw.choice(self.SUBMITS)]
        for kinds in draw.choice(self.shapes()):
            steps.append(draw.choice(kinds))
        self.steps = [(step, draw.randrange(2)) for step in steps]
        self.companion = draw.choice([None, None, None, "yield", "wait", "pause"])

    def shapes(self):
        submit, look, wait = self.SUBMITS, self.LOOKS, self.WAITS
        return [(wait, look), (look, wait, look), (submit, wait, look), (submit, look, wait)]

    async def run(self, device):
        self.device, self.log, self.tasks = device, [], []
        self.streams = [device.stream(), device.stream()]
        self.queue = device.queue(concurrency=1)
        self.x = device.empty(2)
        first, *rest = self.steps
        await self.take(*first)
        if self.companion is None:
            await self.take_all(rest)
        else:
            await self.beside([(self.companion, 0), ("note", 1)], rest)

    async def beside(self, theirs, mine):
        if trio.lowlevel.in_trio_task():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.take_all, theirs)
                await self.take_all(mine)
        else:
            other = asyncio.create_task(self.take_all(theirs))
            await self.take_all(mine)
            await other

    async def take_all(self, steps):
        for step in steps:
            await self.take(*step)

    async def take(self, step, which):
        log, tasks, stream = self.log, self.tasks, self.streams[which]
        task, name = tasks[which % len(tasks)] if tasks else None, f"{step} {len(tasks)}"

        async def append():
            log.append(name)

        match step:
            case "function":
                tasks.append(stream.submit(log.append, name))
            case "queued":
                tasks.append(self.queue.submit(log.append, name))
            case "coroutine":
                tasks.append(stream.submit(append))
            case "failing":
                tasks.append(stream.submit(divmod, 1, 0))
            case "kernel":
                tasks.append(stream.submit(ops.negative, self.x, out=self.x))
            case "done":
                log.append(task.done())
            case "cancel":
                log.append(task.cancel())
            case "callback":
                task.add_done_callback(lambda _: log.append(name))
            case "event":
                log.append(stream.record().done())
            case "count":
                log.append(self.device.statistics().tasks.unfinished)
            case "note":
                log.append(which)
            case "wait":
                with contextlib.suppress(ZeroDivisionError, ms.TaskCancelled):
                    await task
            case "yield":
                await anyio.lowlevel.checkpoint()
            case "pause":
                await ms.testing.pause()
            case "sleep":
                await anyio.sleep(0.01)
            case "timeout":
                with anyio.move_on_after(0.01) as scope:
                    await stream.record()
                log.append(scope.cancelled_caught)
            case "throttle":
                await stream.throttle(1)


async def alone(script):
    with contextlib.suppress(ExceptionGroup):
        async with ms.open_device() as device:
            await script.run(device)
    return tuple(script.log)


@each_loop
def test_isolated_ranks_still_take_every_order_within_each(loop):
    async def worker(comm):
        log, device = [], comm.device
        task = device.stream().submit(log.append, "function")
        await comm.barrier()
        log.append(task.done())
        await task
        return tuple(log)

    async def program():
        return tuple((await ms.run_ranks(worker, size=2)).values())

    each = [("function", True), ("function", False), (False, "function")]
    report, found = search(program, isolated_ranks=True, loop=loop)
    assert report.exhausted and found == set(itertools.product(each, repeat=2))


@pytest.mark.parametrize(
    ("loop", "seed"), [(loop, seed) for loop in SEEDS for seed in range(PROGRAMS) or SEEDS[loop]]
)
def test_it_reaches_exactly_the_outcomes_of_the_unreduced_search(loop, seed):
    script = Script(seed)
    program = functools.partial(alone, script)
    full, expected = search(program, runs=MOST_RUNS, strategy=Exhaustive(reduce=False), loop=loop)
    if PROGRAMS and not full.exhausted:
        pytest.skip("It has too many orders.")
    assert full.exhausted
    reduced, found = search(program, runs=full.runs, loop=loop)
    assert reduced.exhausted and found == expected, (script.steps, script.companion)
