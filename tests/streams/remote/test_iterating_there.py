"""`iterate`, on a queue of processes."""

import itertools
import os
import signal
import threading

import pytest

import millstream as ms
from millstream.streams.remote.worker import Worker
from support import background, conformance, eventually, on_each_loop
from support.control import PATIENCE
from support.processes import ONE, Door, processes


def counting(folder=None):
    def count(start):
        try:
            for number in itertools.count(start):
                yield number, os.getpid(), threading.get_ident()
        finally:
            if folder is not None:
                (folder / "closed").touch()

    return count


@on_each_loop
async def test_it_stays_in_one_worker_which_leaving_early_keeps(tmp_path):
    async with ms.open_device() as device:
        queue = processes(device, 2, max_tasks=50)
        async with queue.iterate(counting(tmp_path), queue.submit(abs, -3), ahead=4) as items:
            numbers, pids, _ = zip(*[await anext(items) for _ in range(100)], strict=True)
            assert await queue.run(os.getpid) != pids[0]
        assert (numbers, len(set(pids))) == (tuple(range(3, 103)), 1)
        assert (tmp_path / "closed").exists() and queue.statistics().restarts == 0
        async with queue.iterate([1, 2]) as items:
            assert [item async for item in items] == [1, 2]


@conformance(settings=ONE)
async def test_a_call_waits_for_a_worker_that_is_up_but_has_yet_to_say_so(device, monkeypatch):
    is_up, may_say, serve = threading.Event(), threading.Event(), Worker._serve

    def serve_late(worker):
        if worker.number:
            is_up.set()
            may_say.wait(PATIENCE)
        serve(worker)

    monkeypatch.setattr(Worker, "_serve", serve_late)
    queue = processes(device, 2)
    async with queue.iterate(counting(), 0, ahead=0) as items:
        _, pid, _ = await anext(items)
        task = queue.submit(os.getpid)
        await eventually(is_up.is_set)
        await anext(items)  # Which has the pool look at the waiting call again.
        may_say.set()
        assert await task != pid


@conformance(settings=ONE)
async def test_with_no_other_worker_the_rest_runs_on_other_threads_of_that_one(device):
    queue = processes(device)
    async with queue.iterate(counting(), 0) as first, queue.iterate(counting(), 0) as second:
        steps = [await anext(each) for each in (first, second, first, second)]
        beside = await queue.run(threading.get_ident)
    threads = [thread for _, _, thread in steps]
    assert threads[:2] == threads[2:] and len({*threads, beside}) == 3
    assert await queue.run(threading.get_ident) == threads[0]


@conformance(settings=ONE)
async def test_a_step_that_is_stuck_as_the_block_is_left_is_unwound(device, tmp_path):
    def stuck():
        try:
            yield 1
            yield door.wait()
        finally:
            (tmp_path / "unwound").touch()

    queue, door = processes(device), Door(tmp_path)
    async with queue.iterate(stuck) as items:
        await anext(items)
        await door.arrival()
    assert (tmp_path / "unwound").exists() and await queue.run(int) == 0


@conformance(settings=ONE)
async def test_failures_come_in_their_place(device):
    queue = processes(device)
    async with queue.iterate(lambda: (1 // n for n in (1, 0, 1)), ahead=3) as items:
        assert await anext(items) == 1
        with pytest.raises(ZeroDivisionError):
            await anext(items)
    async with queue.iterate(counting(), 0, ahead=0) as items:
        os.kill((await anext(items))[1], signal.SIGKILL)
        await eventually(lambda: queue.statistics().restarts)
        with pytest.raises(ms.WorkerDied, match="between two of its steps"):
            await anext(items)
    with pytest.raises(ms.DTypeError, match=r"iterate\(f, x\), not"):
        queue.iterate(counting()(0))


@on_each_loop
async def test_a_cancelled_block_waits_for_nothing_and_a_full_queue_refuses_no_step(tmp_path):
    door = Door(tmp_path)

    async def read():
        async with queue.iterate(counting(tmp_path), 0, ahead=3) as items:
            await anext(items)
            await queue.synchronize()
            queue.submit(door.wait)
            queue.submit(int)
            async for _ in items:
                pass

    async with ms.open_device() as device:
        queue = device.queue(concurrency=1, executor="process", max_pending=1)
        async with background(read) as job:
            await door.arrival()
            job.cancel()
        assert not (tmp_path / "closed").exists()
        door.open()
        await queue.synchronize()
        assert (tmp_path / "closed").exists()
