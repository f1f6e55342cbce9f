"""Threads that take turns with an explored asyncio loop."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from concurrent.futures import Future
from time import sleep

import anyio
import pytest

import millstream as ms
from millstream.testing import explore, replay, simulate
from support import exploring
from support.threads import started

failure_of = functools.partial(exploring.failure_of, loop="asyncio")
every_outcome = functools.partial(exploring.every_outcome, loop="asyncio")

HOUR = 3600


def held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


def wait_on_condition(seconds):
    with (condition := threading.Condition()):
        condition.wait_for(bool, seconds)


TIMED_WAITS = {
    "sleep": lambda seconds: sleep(seconds),
    "event": lambda seconds: threading.Event().wait(seconds),
    "queue": lambda seconds: queue.Queue().get(timeout=seconds),
    "simple queue": lambda seconds: queue.SimpleQueue().get(timeout=seconds),
    "lock": lambda seconds: held_lock().acquire(timeout=seconds),
    "semaphore": lambda seconds: threading.Semaphore(0).acquire(timeout=seconds),
    "condition": wait_on_condition,
    "join": lambda seconds: started(sleep, seconds + 1).join(seconds),
}


@pytest.mark.parametrize("where", ["thread", "loop"])
@pytest.mark.parametrize("wait", TIMED_WAITS)
def test_a_timed_wait_takes_virtual_time(wait, where):
    def block():
        began = time.monotonic()
        with contextlib.suppress(queue.Empty):
            TIMED_WAITS[wait](HOUR)
        return time.monotonic() - began

    async def program():
        seen = await asyncio.to_thread(block) if where == "thread" else block()
        assert (seen, asyncio.get_running_loop().time()) == pytest.approx((HOUR, HOUR))
        await asyncio.sleep(2)

    explore(program, loop="asyncio", runs=2)


@pytest.mark.parametrize(
    ("timeout", "outcomes"), [(1, {False}), (59.9, {True, False}), (60.1, {True}), (99, {True})]
)
def test_a_threads_timeout_races_only_with_what_is_near(timeout, outcomes):
    async def program():
        answered = threading.Event()
        asyncio.get_running_loop().call_later(60, answered.set)
        return await asyncio.to_thread(answered.wait, timeout)

    assert every_outcome(program) == outcomes


@pytest.mark.parametrize("between", ["nothing", "a checkpoint"])
@pytest.mark.parametrize(("timeout", "outcomes"), [(0.01, {True, False}), (0.1, {True})])
def test_a_short_timeout_of_a_threads_may_beat_a_busy_loop(timeout, outcomes, between):
    async def program():
        answered = threading.Event()
        call = asyncio.get_running_loop().run_in_executor(None, answered.wait, timeout)
        if between == "a checkpoint":
            await asyncio.sleep(0)
        answered.set()
        return await call

    assert every_outcome(program) == outcomes


def test_a_wait_that_has_timed_out_may_return_only_after_the_event_is_set():
    async def program():
        answered = threading.Event()
        asyncio.get_running_loop().call_later(1.1, answered.set)
        return await asyncio.to_thread(lambda: (answered.wait(1), answered.is_set()))

    assert every_outcome(program) == {(False, False), (False, True), (True, True)}


def test_many_short_sleeps_trip_no_generous_timeout_however_often_the_loop_ticks():
    def work():
        for _ in range(20):
            sleep(0.01)

    async def program():
        call = asyncio.create_task(asyncio.to_thread(work))
        async with asyncio.timeout(1):
            while not call.done():
                await asyncio.sleep(0.1)

    explore(program, loop="asyncio", runs=20)


def test_threads_that_one_event_wakes_go_on_in_every_order():
    async def program():
        go, log = threading.Event(), []
        threads = [started(lambda name: go.wait() and log.append(name), name) for name in "ab"]
        await asyncio.sleep(1)
        go.set()
        for thread in threads:
            thread.join()
        return "".join(log)

    assert every_outcome(program) == {"ab", "ba"}


def test_a_thread_may_get_to_work_before_start_returns():
    async def program():
        loop, log = asyncio.get_running_loop(), []
        started(loop.call_soon_threadsafe, log.append, "thread")
        loop.call_soon(log.append, "loop")
        await asyncio.sleep(1)
        return log[0]

    assert every_outcome(program) == {"thread", "loop"}


@pytest.mark.parametrize("waker", ["thread", "loop"])
@pytest.mark.parametrize("how", ["event", "queue", "future"])
def test_a_thread_may_go_on_before_the_one_that_woke_it(how, waker):
    async def program():
        event, items, future, log = threading.Event(), queue.Queue(), Future(), []
        wait, wake = {
            "event": (event.wait, lambda: event.set()),
            "queue": (items.get, lambda: items.put(0)),
            "future": (future.result, lambda: future.set_result(0)),
        }[how]

        def publish():
            wake()
            log.append("published")

        reader = asyncio.create_task(asyncio.to_thread(lambda: (wait(), len(log))[1]))
        await asyncio.sleep(1)
        await asyncio.to_thread(publish) if waker == "thread" else publish()
        return await reader

    assert exploring.outcomes_of(program, loop="asyncio", runs=20)[1] == {0, 1}


def test_a_thread_may_start_and_join_others():
    def work():
        helper = started(lambda: started(int).join())
        helper.join()
        return helper.is_alive()

    assert every_outcome(lambda: asyncio.to_thread(work)) == {False}


def test_a_threadsafe_call_is_in_line_once_it_has_returned():
    async def program():
        loop, log, posted = asyncio.get_running_loop(), [], threading.Event()

        def work():
            loop.call_soon_threadsafe(log.append, "callback")
            posted.set()
            log.append("thread")

        call = loop.run_in_executor(None, work)
        posted.wait()
        await asyncio.sleep(0)
        assert "callback" in log
        await call

    every_outcome(program)


def test_the_loop_may_run_a_threadsafe_call_before_the_thread_goes_on():
    async def program():
        loop, log = asyncio.get_running_loop(), []

        def work():
            loop.call_soon_threadsafe(log.append, "callback")
            log.append("thread")

        await asyncio.to_thread(work)
        return log[0]

    assert every_outcome(program) == {"callback", "thread"}


@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock, threading.Condition])
def test_the_loop_may_wait_for_a_lock_that_a_stopped_thread_holds(kind):
    lock = kind()  # Older than the run.

    async def program():
        loop, log, holds = asyncio.get_running_loop(), [], asyncio.Event()

        def work():
            with lock:
                loop.call_soon_threadsafe(holds.set)
                time.sleep(HOUR)
                log.append("thread")

        started(work)
        await holds.wait()
        with lock:
            return (*log, "loop")

    assert every_outcome(program) == {("thread", "loop")}


def test_a_thread_that_calls_back_into_the_loop_replays():
    async def program():
        loop, log, go = asyncio.get_running_loop(), [], threading.Event()

        def blocking():
            go.wait()
            asyncio.run_coroutine_threadsafe(asyncio.sleep(1), loop).result()
            stream.submit_threadsafe(log.append, "thread").result()

        async with ms.open_device() as device:
            stream = device.stream()
            call = asyncio.create_task(asyncio.to_thread(blocking))
            await asyncio.sleep(1)
            go.set()
            await asyncio.sleep(1.1)
            log.append("loop")
            await call
        assert log == ["thread", "loop"]

    schedule = failure_of(program).schedule
    for _ in range(5):
        with pytest.raises(AssertionError):
            replay(program, schedule)


def test_anyios_calls_begin_in_either_order_and_may_come_back_to_the_loop():
    async def program():
        log = []

        def work(name):
            log.append(name)
            anyio.from_thread.run(anyio.sleep, HOUR)

        await asyncio.gather(*(anyio.to_thread.run_sync(work, name) for name in "ab"))
        return "".join(log)

    assert exploring.outcomes_of(program, loop="asyncio", runs=30)[1] == {"ab", "ba"}


def test_a_thread_that_never_rests_lets_the_clock_pass():
    async def program():
        stop = threading.Event()

        def spin():
            while not stop.is_set():
                loop.call_soon_threadsafe(int)

        loop = asyncio.get_running_loop()
        thread = started(spin)
        await asyncio.sleep(0.03)
        stop.set()
        thread.join()

    simulate(program, loop="asyncio")
    explore(program, loop="asyncio", runs=2)


def test_threads_that_take_locks_in_opposite_orders_are_reported_and_unwound():
    threads = []

    def take(first, second):
        threads.append(threading.current_thread())
        with first:
            time.sleep(0.01)
            with second:
                pass

    async def program():
        a, b = threading.Lock(), threading.Lock()
        await asyncio.gather(asyncio.to_thread(take, a, b), asyncio.to_thread(take, b, a))

    error = failure_of(program).__cause__
    assert isinstance(error, ms.DeadlockError)
    waits = [line for line in str(error).splitlines() if "A thread waits at test_" in line]
    assert [line.endswith("with second:") for line in waits] == [True, True]
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def test_a_task_that_blocks_the_loop_on_the_loop_is_reported():
    async def program():
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), asyncio.get_running_loop()).result()

    error = failure_of(program).__cause__
    assert isinstance(error, ms.DeadlockError) and "blocks its own loop" in str(error)


@pytest.mark.parametrize("how", ["set", "call_later", "cancel"])
def test_a_thread_that_touches_the_loop_unsafely_is_reported(how):
    async def program():
        ready = asyncio.Event()
        waiter = asyncio.create_task(ready.wait())
        later = functools.partial(asyncio.get_running_loop().call_later, 1, ready.set)
        touch = {"set": ready.set, "call_later": later, "cancel": waiter.cancel}[how]
        await asyncio.sleep(0)
        await asyncio.to_thread(lambda: touch())

    error = failure_of(program).__cause__
    assert "not thread-safe" in str(error) and "lambda: touch()" in str(error)


def test_an_error_that_ends_a_thread_is_lost_unless_the_program_has_a_hook(monkeypatch):
    async def program():
        started({}.pop, "missing").join()

    async def with_a_hook():
        with monkeypatch.context() as patch:
            patch.setattr(threading, "excepthook", heard.append)
            await program()

    assert isinstance(failure_of(program).__cause__, KeyError)
    heard = []
    explore(with_a_hook, loop="asyncio", runs=1)
    assert [each.exc_type for each in heard] == [KeyError]
