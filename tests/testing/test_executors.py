"""The executors of `concurrent.futures`, under an explored asyncio loop."""

import asyncio
import concurrent.futures
import functools
import multiprocessing
import operator
import os
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from millstream.testing import explore, replay, simulate
from support import exploring

every_outcome = functools.partial(exploring.every_outcome, loop="asyncio")


def call(pool, *arguments):
    return asyncio.get_running_loop().run_in_executor(pool, *arguments)


def test_one_worker_keeps_its_setup_and_its_order_and_a_cancellation_may_be_late():
    async def program():
        log, local = [], threading.local()
        with ThreadPoolExecutor(1, initializer=setattr, initargs=(local, "set_up", True)) as pool:
            calls = [call(pool, log.append, name) for name in "abc"]
            calls.pop(1).cancel()
            await asyncio.gather(*calls)
            assert await call(pool, getattr, local, "set_up")
        return "".join(log)

    assert exploring.outcomes_of(program, loop="asyncio", runs=30)[1] == {"ac", "abc"}


def test_a_thread_of_the_default_executor_serves_many_calls_but_only_one_run():
    local, threads = threading.local(), []

    async def program():
        assert not await call(None, hasattr, local, "used")
        await call(None, setattr, local, "used", True)
        await asyncio.sleep(1)
        assert await call(None, hasattr, local, "used")
        assert not any(thread.is_alive() for thread in threads)
        threads.append(await call(None, threading.current_thread))

    explore(program, loop="asyncio", runs=3)
    assert not threads[-1].is_alive()


def test_shutting_the_default_executor_down_ends_its_threads():
    async def program():
        threads = await asyncio.gather(*(call(None, threading.current_thread) for _ in range(2)))
        await asyncio.get_running_loop().shutdown_default_executor()
        for thread in threads:
            thread.join()

    explore(program, loop="asyncio", runs=20)


def test_leaving_a_with_block_waits_for_the_calls_in_either_order():
    async def program():
        log = []
        with ThreadPoolExecutor(2) as pool:
            call(pool, log.append, "a")
            pool.submit(log.append, "b")
        return "".join(log)

    assert every_outcome(program) == {"ab", "ba"}


def test_shutting_down_may_drop_the_calls_that_have_not_begun():
    async def program():
        pool, go = ThreadPoolExecutor(1), threading.Event()
        calls = pool.submit(go.wait), pool.submit(int)
        pool.shutdown(wait=False, cancel_futures=True)
        go.set()
        pool.shutdown()
        return tuple(each.cancelled() for each in calls)

    assert every_outcome(program) == {(False, True), (True, True)}


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ProcessPoolExecutor, None])
def test_a_closed_executor_refuses_a_call(kind):
    async def program():
        if pool := kind and kind(1):
            pool.shutdown()
        else:
            await asyncio.get_running_loop().shutdown_default_executor()
        with pytest.raises(RuntimeError, match="shutdown"):
            call(pool, int)

    explore(program, loop="asyncio", runs=1)


def test_a_pool_whose_workers_fail_to_start_fails_its_calls():
    async def program():
        with ThreadPoolExecutor(1, initializer=operator.truediv, initargs=(1, 0)) as pool:
            for _ in range(2):
                with pytest.raises(BrokenExecutor):
                    await call(pool, int)

    every_outcome(program)


def test_a_process_pool_is_real_and_can_break():
    async def program():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            assert await asyncio.wait_for(call(pool, os.getpid), 3600) != os.getpid()
            with pytest.raises(Exception, match=r"pickle|local object"):
                await call(pool, lambda: 0)
            with pytest.raises(BrokenExecutor):
                await call(pool, os._exit, 1)

    explore(program, loop="asyncio", runs=1)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Pools of interpreters are new in 3.14.")
def test_another_interpreter_has_real_locks_and_clocks():
    async def program():
        with concurrent.futures.InterpreterPoolExecutor(1) as pool:
            return await call(pool, time.time)

    before = time.time()
    assert simulate(program, loop="asyncio").result == pytest.approx(before, abs=3600)


def test_a_pool_that_is_older_than_the_run_takes_the_same_steps_as_a_new_one():
    async def program():
        log = []
        await asyncio.gather(*(call(pool, log.append, name) for name in "abc"))
        assert log != ["c", "a", "b"]

    with ThreadPoolExecutor(3) as pool:
        schedule = exploring.failure_of(program, loop="asyncio").schedule
    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            with pytest.raises(AssertionError):
                replay(program, schedule)


def test_the_timeouts_of_futures_are_virtual():
    def wait_for(future):
        with pytest.raises(TimeoutError):
            future.result(3600)
        with pytest.raises(TimeoutError):
            next(concurrent.futures.as_completed([future], 3600))
        return future.result()

    async def program():
        with ThreadPoolExecutor(2) as pool:
            await call(pool, wait_for, pool.submit(time.sleep, 3 * 3600))

    assert simulate(program, loop="asyncio").elapsed == pytest.approx(3 * 3600)


def test_the_end_waits_only_for_calls_on_the_default_executor():
    log, later = [], threading.Event()

    async def program():
        call(None, lambda: log.append(time.sleep(3600)))
        return pool.submit(later.wait)

    with ThreadPoolExecutor(1) as pool:
        waiting = simulate(program, loop="asyncio").result
        assert log == [None] and not waiting.done()
        later.set()
    assert waiting.result()
