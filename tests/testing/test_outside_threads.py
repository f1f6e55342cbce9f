"""Threads that no schedule governs: older than the run, busy for long, or outliving it."""

import asyncio
import functools
import os
import queue
import sys
import threading
from time import sleep

import pytest

from millstream.testing import explore, simulate
from millstream.testing.loops.asyncio import runners
from support import exploring
from support.threads import started

failure_of = functools.partial(exploring.failure_of, loop="asyncio")

HOUR = 3600


def serve(requests, nap):
    for loop, reply in iter(requests.get, None):
        nap(0.001)
        loop.call_soon_threadsafe(reply.set)


async def ask(requests):
    for _ in range(2):
        await asyncio.sleep(1)
        requests.put((asyncio.get_running_loop(), reply := asyncio.Event()))
        await asyncio.wait_for(reply.wait(), HOUR)


@pytest.mark.parametrize("kind", [queue.SimpleQueue, queue.Queue])
def test_a_generous_timeout_waits_for_a_librarys_own_worker(kind):
    async def program():
        worker = started(serve, requests := kind(), sleep)
        await ask(requests)
        requests.put(None)
        worker.join()

    explore(program, loop="asyncio", runs=20)


@pytest.mark.skipif(not os.path.exists("/proc/self/syscall"), reason="Only Linux tells.")
@pytest.mark.parametrize("kind", [queue.SimpleQueue, queue.Queue])
def test_and_for_one_that_is_older_than_the_run(kind):
    worker = started(serve, requests := kind(), sleep)
    explore(lambda: ask(requests), loop="asyncio", runs=30)
    requests.put(None)
    worker.join()


def test_a_call_that_runs_loose_trips_no_generous_timeout(monkeypatch):
    monkeypatch.setattr(runners, "PATIENCE", 0.01)
    reader, writer = os.pipe()

    async def program():
        asyncio.get_running_loop().call_later(0.05, os.write, writer, b"!")
        return await asyncio.wait_for(asyncio.to_thread(os.read, reader, 1), HOUR)

    assert simulate(program, loop="asyncio").result == b"!"
    os.close(reader), os.close(writer)


@pytest.mark.parametrize("kind", ["thread", "call"])
def test_a_loop_that_waits_for_a_thread_in_a_way_that_is_not_seen_sets_it_free(kind, monkeypatch):
    monkeypatch.setattr(runners, "PATIENCE", 0.01)
    reader, writer = os.pipe()

    async def program():
        call = functools.partial(asyncio.get_running_loop().run_in_executor, None)
        (started if kind == "thread" else call)(os.write, writer, b"!")
        return await asyncio.to_thread(bytes, os.read(reader, 1))

    assert simulate(program, loop="asyncio").result == b"!"
    os.close(reader), os.close(writer)


def test_a_thread_may_run_a_loop_of_its_own():
    async def program():
        other = asyncio.new_event_loop()
        thread = started(other.run_forever)
        call = asyncio.run_coroutine_threadsafe(asyncio.sleep(0.005, "there"), other)
        answer = await asyncio.wait_for(asyncio.wrap_future(call), HOUR)
        other.call_soon_threadsafe(other.stop)
        thread.join()
        other.close()
        return answer

    assert simulate(program, loop="asyncio").result == "there"


def test_and_so_may_a_call_whose_own_threads_are_then_no_steps():
    def program():
        return asyncio.to_thread(asyncio.run, asyncio.to_thread(int))

    assert explore(program, loop="asyncio", strategy="exhaustive").runs == 1


def test_a_thread_that_outlives_the_run_goes_on_by_itself():
    requests, answers = queue.SimpleQueue(), queue.SimpleQueue()
    before = threading.Thread.start, sys.getprofile()

    async def program():
        return started(lambda: answers.put(requests.get()))

    thread = simulate(program, loop="asyncio").result
    requests.put("later")
    assert answers.get(timeout=30) == "later"
    thread.join()
    assert (threading.Thread.start, sys.getprofile()) == before


def test_a_failed_run_unwinds_a_thread_that_polls():
    threads, stop = [], threading.Event()

    def poll():
        while not stop.wait(0.1):
            pass

    async def program():
        threads.append(threading.Thread(target=poll, daemon=False))
        threads[-1].start()
        await asyncio.sleep(0.35)
        raise KeyError

    failure_of(program)
    for thread in threads:
        thread.join(10)
    alive = [thread for thread in threads if thread.is_alive()]
    stop.set()
    assert not alive
