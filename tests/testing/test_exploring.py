"""What a run is, and what makes it fail."""

import asyncio
import gc
import math
import re
import threading
import time
import weakref

import anyio
import numpy as np
import pytest
import trio
import trio.testing

import millstream as ms
from millstream.streams import ambient
from millstream.testing import explore, replay
from millstream.testing.run import garbage
from support import on_each_loop
from support.exploring import each_loop, failure_of, two_appends, wants_a_first


def test_a_failure_tells_its_steps_its_replay_line_and_its_trace():
    failure = failure_of(wants_a_first)
    assert isinstance(failure.__cause__, AssertionError)
    assert str(failure).count("hold back") == 1
    assert "'append' on stream 'a'" in str(failure)
    assert f'ms.testing.replay(wants_a_first, "{failure.schedule}")' in str(failure)
    assert str(failure.trace_path) in str(failure)
    tasks = sorted(ms.load_trace(failure.trace_path).tasks(), key=lambda task: task.end_us)
    assert [task.stream for task in tasks] == ["b", "a"]


def test_a_failure_that_needs_no_order_gives_its_diagnosis_first_and_no_steps():
    async def program():
        async with ms.open_device(ordering="explicit") as device:
            x = device.stream("copy").upload(np.ones(4))
            await device.stream("compute").submit(np.sum, x)

    failure = failure_of(program)
    diagnosis, _, rest = str(failure).partition("\nIt needs no special order")
    assert diagnosis == f"Run 1 failed with RaceError: {failure.__cause__}"
    assert [line.split()[0] for line in rest.splitlines()[1:]] == ["Replay", "See"]


@each_loop
def test_a_task_that_a_loop_submits_for_the_program_has_the_programs_line(loop):
    async def program():
        async with ms.open_device() as device, anyio.create_task_group() as group:
            group.start_soon(device.default_stream.run, ms.deferred(lambda done: None))

    lines = re.findall(r"(\w+\.py):\d+", str(failure_of(program, loop=loop).__cause__))
    assert lines == ["test_exploring.py"] * 2


def test_trio_tasks_and_cancellations_come_in_every_order_and_replay():
    logs = []

    async def program():
        log = []

        async def child(name):
            try:
                await trio.sleep_forever()
            finally:
                log.append(name)

        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(child, name)
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        logs.append("".join(log))
        assert logs[-1] != "cab"

    schedule = failure_of(program).schedule
    for _ in range(20):
        with pytest.raises(AssertionError):
            replay(program, schedule)


def test_a_task_is_never_starved_for_longer_than_trio_would():
    async def program():
        async with trio.open_nursery() as nursery:
            started = trio.Event()
            nursery.start_soon(async_set, started)
            await trio.sleep(0)
            await trio.sleep(0)
            assert started.is_set()

    async def async_set(event):
        event.set()

    assert explore(program, strategy="exhaustive").exhausted


def test_garbage_collection_is_part_of_the_schedule():
    class Cycle:
        pass

    async def program():
        cycle = Cycle()
        cycle.itself, alive = cycle, weakref.ref(cycle)
        del cycle
        await trio.sleep(0)
        assert alive() is not None

    failure = failure_of(program)
    assert "collect garbage" in str(failure)
    with pytest.raises(AssertionError):
        replay(program, failure.schedule)
    assert gc.isenabled()


def test_every_device_is_simulated_and_takes_the_given_ordering():
    async def program():
        threads = threading.active_count()
        async with ms.open_device("cpu") as device:
            x = device.stream().upload(np.ones(4))
            assert await device.stream().submit(lambda x: threading.active_count(), x) == threads

    explore(program, runs=5)
    failure = failure_of(program, ordering="explicit")
    with pytest.raises(ms.RaceError):
        replay(program, failure.schedule)


def test_the_clock_is_virtual_and_a_generous_timeout_never_fires():
    async def program():
        await trio.sleep(86400)
        async with ms.open_device() as device:
            with trio.fail_after(1):
                for _ in range(5):
                    await device.default_stream.submit(int)
        assert trio.current_time() == 86400

    explore(program, runs=30)


def test_a_stuck_program_is_a_deadlock_with_a_picture():
    async def program():
        async with ms.open_device() as device:
            never = device.stream("io").submit(ms.deferred(lambda done: None))
            await device.stream("compute").submit(int, never)

    error = failure_of(program).__cause__
    assert isinstance(error, ms.DeadlockError)
    assert "program() waits at test_exploring.py" in str(error)
    assert "waits for '<lambda>' on stream 'io'" in str(error)


def test_a_program_that_not_even_cancellation_ends_is_a_deadlock_too():
    async def program():
        async with ms.open_device():
            with trio.CancelScope(shield=True):
                await trio.sleep_forever()

    assert isinstance(failure_of(program).__cause__, ms.DeadlockError)
    assert not ambient.open_devices
    explore(two_appends, runs=2)


@pytest.mark.parametrize("pause", [0, 1])
def test_a_program_that_never_ends_is_stopped(pause):
    async def program():
        while True:
            await trio.sleep(pause)

    failure = failure_of(program, max_steps=300)
    with pytest.raises(ms.DeadlockError, match="not ended after 300 steps"):
        replay(program, failure.schedule)


def test_a_failure_that_nobody_retrieves_fails_the_run():
    async def program():
        device = await ms.open_device()
        task = device.default_stream.submit(math.sqrt, -1)
        await device.default_stream.record()
        return task

    failure = failure_of(program)
    assert isinstance(failure.__cause__, ValueError)
    assert "was lost" in str(failure)


def test_a_logged_failure_that_is_retrieved_later_is_not_lost():
    async def program():
        async with ms.open_device() as device:
            with pytest.raises(KeyError):
                async with ms.scope():
                    task = device.default_stream.submit(math.sqrt, -1)
                    await device.default_stream.record()
                    raise KeyError
            assert isinstance(task.exception(), ValueError)

    explore(program, runs=10)


@on_each_loop
async def test_it_works_inside_a_running_loop():
    async with ms.open_device() as device, ms.scope():
        with device.stream():
            schedule = failure_of(wants_a_first).schedule
            assert replay(two_appends, schedule) == "ba"
            assert ms.testing.simulate(two_appends).result == "ab"
        assert await device.default_stream.submit(abs, -1) == 1


def test_a_real_thread_is_waited_for():
    async def program():
        await trio.to_thread.run_sync(time.sleep, 0.02)
        async with ms.open_device() as device:
            later = ms.deferred(lambda done: threading.Timer(0.02, done, [7]).start())
            assert await device.default_stream.submit(later) == 7

    explore(program, runs=3)


def test_ctrl_c_ends_the_search():
    def interrupted():
        raise KeyboardInterrupt

    async def program():
        async with ms.open_device() as device:
            device.default_stream.submit(interrupted)

    with pytest.raises(KeyboardInterrupt):
        explore(program)


@pytest.mark.parametrize(
    "options",
    [
        {"runs": 0},
        {"seed": "1"},
        {"ordering": "strict"},
        {"strategy": "dfs"},
        {"faults": ["fire"]},
        {"max_steps": -1},
        {"loop": "curio"},
        {"jitter": 0.5},
        {"isolated_ranks": "yes"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ms.UsageError, match=next(iter(options))):
        explore(two_appends, **options)


def test_a_program_must_be_an_async_function_of_no_arguments():
    for wrong in (two_appends(), None, lambda: None, asyncio.sleep):
        with pytest.raises(ms.DTypeError, match="async function"):
            explore(wrong)


async def counts_on_a_kernel_being_queued():
    async with ms.open_device() as device:
        x = device.wrap(np.ones(4))
        assert not device.stream().submit(ms.ops.add, x, x).done()


def test_a_cpu_device_also_runs_small_kernels_on_the_spot_as_the_real_one_does():
    failure = failure_of(counts_on_a_kernel_being_queued)
    for schedule in (failure.schedule, "v2-aeaaaaaaaa"):
        with pytest.raises(AssertionError):
            replay(counts_on_a_kernel_being_queued, schedule)


def test_a_cpu_device_also_shares_large_kernels_among_helpers():
    doubling = ms.Kernel("doubling", infer=lambda x: ms.Spec(x.shape, x.dtype), elementwise=True)
    orders, starts = set(), []

    def double(x, out):
        starts.append(int(x[0]))
        np.add(x, x, out=out)

    doubling.planner()(lambda x, out: ms.Plan(double, divisible=True))

    async def program():
        starts.clear()
        async with ms.open_device() as device:
            values = np.arange(1 << 20, dtype="int32")
            assert (await doubling(device.wrap(values)).numpy() == 2 * values).all()
        orders.add(tuple(starts))

    explore(program, runs=30)
    assert any(list(order) != sorted(order) for order in orders)


def test_a_long_search_does_not_keep_what_its_runs_have_left(monkeypatch):
    monkeypatch.setattr(garbage, "_RARITY", 0)
    monkeypatch.setattr(garbage, "_LEAST_INTERVAL", 0)
    monkeypatch.setattr(garbage, "_sweeper", garbage._Sweeper())
    loops, alive = weakref.WeakSet(), []

    async def program():
        loops.add(asyncio.get_running_loop())
        alive.append(len(loops))

    explore(program, loop="asyncio", runs=3)
    assert max(alive) <= 2
