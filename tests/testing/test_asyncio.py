"""Asyncio programs, explored on a loop of our own."""

import asyncio
import contextlib
import functools
import json
import threading

import anyio
import httpx
import pytest
import trio
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

import millstream as ms
from millstream.streams import ambient
from millstream.testing import explore, replay, simulate
from support import exploring
from support.exploring import every_outcome

failure_of = functools.partial(exploring.failure_of, loop="asyncio")
outcomes_of = functools.partial(exploring.some_outcomes, loop="asyncio", runs=60)


async def every_primitive():
    loop, log = asyncio.get_running_loop(), []
    lock, queue, ready = asyncio.Lock(), asyncio.Queue(1), asyncio.Condition()

    async def produce(name):
        for number in range(3):
            async with lock:
                await asyncio.sleep(0)
                await queue.put(f"{name}{number}")

    async def consume():
        for _ in range(6):
            log.append(await asyncio.wait_for(queue.get(), 5))
            loop.call_soon(log.append, "soon")
        async with ready:
            ready.notify_all()

    async def listen():
        async with ready:
            await ready.wait()
        log.append("told")

    loop.call_later(0, log.append, "later")
    async with asyncio.timeout(9), asyncio.TaskGroup() as group:
        group.create_task(listen())
        await asyncio.gather(produce("a"), produce("b"), consume())
    naps = asyncio.sleep(0.002, "slow"), asyncio.sleep(0, "quick")
    for each in asyncio.as_completed([asyncio.create_task(nap) for nap in naps]):
        log.append(await each)
    return tuple(log)


def test_with_nothing_outside_it_takes_the_one_order_that_the_real_loop_does():
    assert outcomes_of(every_primitive, runs=10) == {asyncio.run(every_primitive())}
    assert explore(every_primitive, loop="asyncio", strategy="exhaustive").runs == 1


def test_the_clock_is_virtual_and_equal_timers_keep_their_order():
    async def program():
        log = []

        async def sleeper(name):
            await asyncio.sleep(86400)
            log.append(name)

        await asyncio.gather(*map(sleeper, "abc"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 600)
        return "".join(log), asyncio.get_running_loop().time()

    assert outcomes_of(program, runs=5) == {("abc", 87000)}


def test_many_tasks_at_once_are_not_taken_for_polling():
    async def program():
        async with asyncio.timeout(60):
            await asyncio.gather(*(asyncio.sleep(0) for _ in range(1500)))

    explore(program, loop="asyncio", runs=1)
    assert simulate(program, loop="asyncio").elapsed == 0


def test_a_timer_that_is_set_again_and_again_for_now_sees_the_clock_move():
    async def program():
        loop = asyncio.get_running_loop()
        await asyncio.sleep(1)
        while loop.time() <= 1:
            await asyncio.sleep(1e-20)

    explore(program, loop="asyncio", runs=1)


@pytest.mark.parametrize("how", ["device", "to_thread", "executor", "anyio"])
def test_work_elsewhere_ends_in_either_order_and_may_lose_to_a_short_timeout(how):
    async def elsewhere(device, value):
        if how == "device":
            return await device.stream().run(str, value)
        if how == "executor":
            return await asyncio.get_running_loop().run_in_executor(None, str, value)
        if how == "anyio":
            return await anyio.to_thread.run_sync(str, value, abandon_on_cancel=True)
        return await asyncio.to_thread(str, value)

    async def two():
        log = []

        async def call(name):
            log.append(await elsewhere(device, name))

        async with ms.open_device() as device:
            await asyncio.gather(call("a"), call("b"))
        return "".join(log)

    async def within(seconds):
        async with ms.open_device() as device:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(elsewhere(device, "in time"), seconds)

    assert outcomes_of(two, runs=20) == {"ab", "ba"}
    assert every_outcome(lambda: within(0.01), loop="asyncio") == {"in time", None}
    assert every_outcome(lambda: within(5), loop="asyncio") == {"in time"}


def test_a_function_on_a_stream_has_no_running_loop_as_on_a_worker():
    async def program():
        async with ms.open_device() as device:
            return await device.default_stream.run(asyncio._get_running_loop)

    assert outcomes_of(program, runs=3) == {None}


def test_a_deadlock_gives_each_tasks_own_line():
    @contextlib.asynccontextmanager
    async def holding(lock):
        async with lock:
            yield

    async def take(first, second):
        async with first:
            await anyio.sleep(1)
            async with holding(second):
                pass

    async def program():
        a, b = anyio.Lock(), asyncio.Lock()
        async with anyio.create_task_group() as group:
            group.start_soon(take, a, b)
            group.start_soon(take, b, a)

    error = failure_of(program).__cause__
    assert isinstance(error, ms.DeadlockError)
    waits = [line.split() for line in str(error).splitlines() if " waits at " in line]
    assert [words[0] for words in waits] == ["program()", "take()", "take()"]
    assert all(words[3].startswith("test_asyncio.py:") for words in waits)
    assert [words[-1] for words in waits[1:]] == ["lock:", "lock:"]


def test_a_program_that_swallows_every_cancellation_is_given_up_on():
    async def program():
        async with ms.open_device():
            await anyio.to_thread.run_sync(int)
            for _ in range(5):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.Future()

    assert isinstance(failure_of(program).__cause__, ms.DeadlockError)
    assert not ambient.open_devices and asyncio._get_running_loop() is None
    for thread in threading.enumerate():
        if thread.name.startswith("AnyIO") and hasattr(thread, "loop"):  # Not of a shared pool.
            thread.join(5)
            assert not thread.is_alive()


def test_what_is_left_is_wound_down_as_by_asyncio_run():
    log = []

    async def background():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(1)
            log.append("task")

    async def generator():
        try:
            yield
        finally:
            log.append("generator")

    async def program():
        kept[:] = asyncio.create_task(background()), generator(), await ms.open_device()
        await anext(kept[1])
        asyncio.get_running_loop().create_future().set_exception(KeyError())

    kept = []
    explore(program, loop="asyncio", runs=1)
    assert log == ["task", "generator"]
    with pytest.raises(ms.ClosedError, match="loop ended"):
        kept[2].default_stream.submit(int)


def test_faults_are_dealt():
    async def program():
        slots = asyncio.Semaphore()

        async def request():
            await slots.acquire()
            with contextlib.suppress(ms.testing.InjectedFault):
                await device.default_stream.run(int)
                slots.release()

        async with ms.open_device() as device:
            await asyncio.gather(request(), request())

    explore(program, loop="asyncio", runs=10)
    schedule = failure_of(program, faults=["fail"]).schedule
    with pytest.raises(ms.DeadlockError):
        replay(program, schedule)


def test_ranks_are_simulated_on_the_loops_clock():
    async def worker(comm):
        await asyncio.sleep(comm.rank)
        await asyncio.to_thread(int)
        await comm.barrier()
        return asyncio.get_running_loop().time()

    run = simulate(lambda: ms.run_ranks(worker, size=3), cost=lambda info: 0.5, loop="asyncio")
    assert run.result == {0: 2.5, 1: 2.5, 2: 2.5} and run.elapsed == 2.5


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: asyncio.get_running_loop().create_datagram_endpoint(int), "datagram socket"),
        (lambda: asyncio.get_running_loop().add_reader(0, int), "file descriptor"),
        (lambda: asyncio.create_subprocess_exec("true"), r"subprocess_exec\(\).* subprocess"),
    ],
)
def test_datagrams_and_subprocesses_are_refused_by_name_even_if_the_program_goes_on(call, words):
    async def program():
        with contextlib.suppress(Exception):
            await call()

    with pytest.raises(ms.UsageError, match=rf"{words}.*\n  test_asyncio.py:\d+  "):
        explore(program, loop="asyncio")


@pytest.mark.parametrize("run", [explore, simulate])
@pytest.mark.parametrize(
    ("sleep", "seconds", "loop", "needed"),
    [
        (asyncio.sleep, 0, "trio", "asyncio"),
        (asyncio.sleep, 1, "trio", "asyncio"),
        (trio.sleep, 1, "asyncio", "trio"),
    ],
)
def test_a_program_for_the_other_loop_is_told_what_to_pass(run, sleep, seconds, loop, needed):
    async def program():
        async with ms.open_device(), anyio.create_task_group() as group:
            group.start_soon(sleep, seconds)

    with pytest.raises(ms.UsageError, match=f'Pass loop="{needed}"'):
        run(program, loop=loop)


def test_an_app_is_explored_through_an_in_process_transport():
    async def program():
        hits = []

        async def count(request):
            seen = len(hits)
            hits.append(await device.stream().run(str, seen))
            return PlainTextResponse(hits[-1])

        def plain(request):
            return PlainTextResponse("plain")

        async def get(path, delay):
            await asyncio.sleep(delay)
            return (await client.get(path)).text

        transport = httpx.ASGITransport(Starlette(routes=[Route("/", count), Route("/p", plain)]))
        client = httpx.AsyncClient(transport=transport, base_url="http://app")
        async with ms.open_device() as device, client:
            return json.dumps(await asyncio.gather(get("/", 0), get("/", 0.1), get("/p", 0)))

    assert outcomes_of(program, runs=25) == {'["0", "1", "plain"]', '["0", "0", "plain"]'}


def test_ctrl_c_ends_the_search():
    async def interrupted():
        raise KeyboardInterrupt

    async def program():
        await asyncio.gather(interrupted(), asyncio.sleep(1))

    with pytest.raises(KeyboardInterrupt):
        explore(program, loop="asyncio")
