"""`pause` and `jitter`, which let any async task fall behind."""

import functools
import json
from pathlib import Path

import anyio
import pytest

import millstream as ms
from millstream.testing import explore, pause, replay, simulate
from support import on_each_loop
from support.exploring import each_loop, every_outcome, failure_of, some_outcomes

STORED = json.loads((Path(__file__).parent / "fixtures/pauses-version-3.json").read_text())


async def nap():
    await anyio.sleep(0.001)


each_way = pytest.mark.parametrize(("io", "jitter"), [(pause, False), (nap, True)])


async def together(*functions):
    async with anyio.create_task_group() as group:
        for function in functions:
            group.start_soon(function)


# Three bugs from the SCTBench suite, with `io` wherever a thread could be preempted.


async def bluetooth_driver(io):
    driver = {"pending": 1, "stopping": False, "stopped": False}
    idle = anyio.Event()

    async def leave():
        await io()
        driver["pending"] -= 1
        if not driver["pending"]:
            await io()
            idle.set()

    async def add():
        await io()
        if not driver["stopping"]:
            await io()
            driver["pending"] += 1
            await io()
            assert not driver["stopped"]
            await leave()

    async def stop():
        await io()
        driver["stopping"] = True
        await leave()
        await idle.wait()
        await io()
        driver["stopped"] = True

    await together(add, stop)


async def two_stage(io):
    data, first, second = [0, 0], anyio.Lock(), anyio.Lock()

    async def write():
        async with first:
            await io()
            data[0] = 1
        await io()
        async with second:
            data[1] = data[0] + 1

    async def read():
        await io()
        async with first:
            await io()
            seen = data[0]
        await io()
        async with second:
            assert not seen or data[1] == seen + 1

    await together(write, read)


async def stack(io):
    items, lock, pushed = [], anyio.Lock(), anyio.Event()

    async def push():
        for number in range(10):
            await io()
            async with lock:
                items.append(number)
                pushed.set()

    async def pop():
        for _ in range(10):
            await io()
            await anyio.lowlevel.checkpoint()
            async with lock:
                if pushed.is_set():
                    assert items
                    items.pop()

    await together(push, pop)


BUGS = {bug.__name__: bug for bug in (bluetooth_driver, two_stage, stack)}


@each_loop
@each_way
@pytest.mark.parametrize("name", BUGS)
def test_a_bug_that_lockstep_hides_is_found_and_replays(name, io, jitter, loop):
    explore(functools.partial(BUGS[name], nap), loop=loop, runs=10)
    program = functools.partial(BUGS[name], io)
    failure = failure_of(program, loop=loop, jitter=jitter)
    with pytest.RaisesGroup(AssertionError):
        replay(program, failure.schedule)


@each_loop
def test_exhaustive_search_covers_pauses(loop):
    failure_of(functools.partial(bluetooth_driver, pause), strategy="exhaustive", loop=loop)


@pytest.mark.parametrize("key", STORED)
def test_stored_schedules_of_version_3_replay(key):
    _, io = key.split()
    with pytest.RaisesGroup(AssertionError):
        replay(functools.partial(bluetooth_driver, globals()[io]), STORED[key])


@each_loop
@each_way
@pytest.mark.parametrize(("count", "seconds"), [(100, 0), (1, 3600)])
def test_another_task_may_get_far_ahead_in_steps_or_in_time(io, jitter, loop, count, seconds):
    async def program():
        log = []

        async def slow():
            await io()
            log.append("slow")

        async def far():
            await anyio.sleep(0.001)
            for _ in range(count):
                await anyio.sleep(seconds)
            log.append("far")

        await together(slow, far)
        return log[0]

    assert some_outcomes(program, runs=20, loop=loop, jitter=jitter) == {"slow", "far"}


@each_loop
@pytest.mark.parametrize(
    ("io", "seconds", "outcomes"),
    [(pause, 60, {False, True}), (nap, 0.1, {False, True}), (nap, 60, {False})],
)
def test_a_pause_may_outlast_any_timeout_and_a_sleep_a_short_one(io, seconds, outcomes, loop):
    async def program():
        with anyio.move_on_after(seconds) as scope:
            await io()
        return scope.cancelled_caught

    assert every_outcome(program, loop=loop, jitter=True) == outcomes


@each_loop
@each_way
def test_a_cancellation_cuts_the_overrun_short(io, jitter, loop):
    async def program():
        async with anyio.create_task_group() as group:
            group.start_soon(io)
            group.start_soon(anyio.sleep, 5)
            await anyio.sleep(1)
            group.cancel_scope.cancel()
            began = anyio.current_time()
        return anyio.current_time() - began

    assert some_outcomes(program, runs=40, loop=loop, jitter=jitter) == {0}


@each_loop
@each_way
def test_a_rank_that_falls_behind_does_not_time_its_peers_out(io, jitter, loop):
    async def worker(comm):
        for _ in range(2):
            await io()
            await comm.barrier()

    explore(lambda: ms.run_ranks(worker, size=2), loop=loop, jitter=jitter, runs=30)


@each_loop
def test_jitter_never_shortens_a_sleep_and_leaves_a_sleep_of_zero_alone(loop):
    async def program():
        await anyio.sleep(2)
        assert anyio.current_time() >= 2
        started = anyio.Event()

        async def start():
            await anyio.sleep(0)
            started.set()

        async with anyio.create_task_group() as group:
            group.start_soon(start)
            for _ in range(4):
                await anyio.sleep(0)
            assert started.is_set()

    assert explore(program, loop=loop, jitter=True, strategy="exhaustive").exhausted


@each_loop
def test_a_pause_takes_no_time_in_a_prediction(loop):
    assert simulate(pause, loop=loop).elapsed == 0


@on_each_loop
async def test_outside_a_simulation_a_pause_is_a_checkpoint():
    with anyio.CancelScope() as scope:
        scope.cancel()
        await pause()
    assert scope.cancelled_caught
