"""`ms.Executor`, from programs that have no event loop."""

import asyncio
import concurrent.futures
import gc
import os
import threading
import time

import psutil
import pytest

import millstream as ms
from support.control import PATIENCE
from support.processes import Stuck, is_gone, run_script


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0)


@pytest.mark.parametrize("executor", [None, "process"])
def test_it_is_a_standard_executor(executor):
    async def from_a_loop():
        async with ms.scope():
            return await asyncio.get_running_loop().run_in_executor(pool, abs, -1)

    before = set(threading.enumerate())
    with ms.Executor(2, executor=executor) as pool:
        assert list(pool.map(pow, range(50), [2] * 50)) == [n * n for n in range(50)]
        assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert isinstance(pool.submit(divmod, 1, 0).exception(), ZeroDivisionError)
        assert pool.submit(asyncio.sleep, 0, "async").result() == "async"
        assert asyncio.run(from_a_loop()) == 1
        last = pool.submit(os.getpid)
    assert last.done() and set(threading.enumerate()) <= before
    assert psutil.pid_exists(last.result()) == (executor is None)
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)


def test_as_many_run_at_once_as_its_concurrency_whoever_submits():
    barrier = threading.Barrier(40, timeout=PATIENCE)
    with ms.Executor(40) as pool, concurrent.futures.ThreadPoolExecutor(8) as callers:
        futures = list(callers.map(pool.submit, [barrier.wait] * 400))
    assert sorted(future.result() for future in futures) == sorted([*range(40)] * 10)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_all_who_wait_for_a_future_are_woken_unless_their_time_is_up(is_cancelled):
    gate = threading.Event()
    with ms.Executor(1) as pool, concurrent.futures.ThreadPoolExecutor(4) as callers:
        future = pool.submit(gate.wait, PATIENCE)
        for seconds in (-1, 0, 0.001):
            with pytest.raises(TimeoutError):
                future.result(seconds)
        waits = [callers.submit(future.result, limit) for limit in (None, None, PATIENCE)]
        until(lambda: all(each.running() for each in waits))
        if is_cancelled:
            future.cancel()
            assert {type(each.exception()) for each in waits} == {concurrent.futures.CancelledError}
        gate.set()
        assert is_cancelled or [each.result() for each in waits] == [True] * 3


def test_cancelling_drops_a_call_or_tells_it():
    ran = []
    with ms.Executor(1) as pool:
        running = pool.submit(lambda: until(ms.cancel_requested) or ran.append("told"))
        waiting = pool.submit(ran.append, "waiting")
        until(running.running)
        assert not waiting.running() and waiting.cancel() and running.cancel()
        assert not concurrent.futures.wait([running, waiting], 0).not_done
    assert ran == ["told"]


def test_cancelling_stops_a_process(tmp_path):
    stuck = Stuck(tmp_path)
    with ms.Executor(1, executor=ms.Processes()) as pool:
        future = pool.submit(stuck.function)
        until(stuck.path.exists)
        assert future.cancel()
        assert pool.submit(abs, -1).result() == 1 and is_gone(int(stuck.path.read_text()))


def test_a_shutdown_can_cancel_what_has_not_started():
    pool, gate = ms.Executor(1), threading.Event()
    running, waiting = pool.submit(gate.wait), pool.submit(int)
    until(running.running)
    pool.shutdown(wait=False, cancel_futures=True)
    gate.set()
    pool.shutdown()
    assert running.result() and waiting.cancelled()


def test_a_wait_that_could_never_end_raises():
    with ms.Executor(1) as pool:
        for call in (lambda: pool.submit(int).result(), pool.shutdown):
            assert isinstance(pool.submit(call).exception(), ms.DeadlockError)


def test_one_that_is_dropped_ends_its_threads():
    thread = ms.Executor(1).submit(threading.current_thread).result()
    gc.collect()
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_it_works_after_a_fork_and_makes_its_calls_before_the_exit(tmp_path):
    source = """
        import os, time, millstream as ms
        pool = ms.Executor(1)
        pool.submit(int).result()
        if not os.fork():
            print(pool.submit(abs, -1).result(), flush=True)
            os._exit(0)
        os.wait()
        pool.submit(time.sleep, 0.05)
        pool.submit(print, "last")
    """
    assert run_script(tmp_path, source, "-W", "ignore") == "1\nlast\n"
