"""The system may refuse to start a thread, for a while or for good."""

import threading

import numpy as np
import pytest

import millstream as ms
from support import Blocker, eventually, on_each_loop
from support.calls import assert_works, values


class Shortage:
    lasts = True


@pytest.fixture
def shortage(monkeypatch):
    def start(thread):
        if shortage.lasts and thread.name.startswith("millstream"):
            raise RuntimeError("can't start new thread")
        usual(thread)

    shortage, usual = Shortage(), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", start)
    return shortage


@pytest.mark.parametrize("on_a_queue", [False, True], ids=["stream", "queue"])
@on_each_loop
async def test_each_task_that_needs_a_worker_fails_and_the_device_recovers(shortage, on_a_queue):
    async with ms.open_device() as device:
        stream = device.queue(concurrency=1) if on_a_queue else device.stream()
        x, large = device.zeros(2), device.empty(100_000)
        tasks = [
            stream.submit(int),
            stream.submit(ms.deferred(print), x),
            stream.submit(ms.ops.add, large, 1),
            stream.submit(ms.kernel(np.flatnonzero), x),
        ]
        tasks.append(device.stream().submit(abs, tasks[0]))
        event = stream.record()
        await eventually(lambda: event.done() and all(task.done() for task in tasks))
        for task in tasks:
            assert isinstance(task.exception(), ms.DeviceError)
        shortage.lasts = False
        assert await values(x + 1) == [1, 1]
        await assert_works(device)


@on_each_loop
async def test_work_that_needs_no_worker_goes_on(shortage):
    async def double(x):
        return 2 * x

    async with ms.open_device() as device:
        stream = device.stream()
        assert await stream.run(double, 4) == 8
        assert await values(stream.upload([1, 2])) == [1, 2]


@on_each_loop
async def test_closing_raises_what_nobody_awaited(shortage):
    with pytest.RaisesGroup(ms.DeviceError, ms.DeviceError):
        async with ms.open_device() as device:
            device.stream().submit(int)
            device.stream().submit(int)
    assert device.statistics().tasks.unfinished == 0


@on_each_loop
async def test_an_error_leaves_the_device_with_tasks_queued(shortage):
    with pytest.raises(KeyError):
        async with ms.open_device() as device:
            tasks = [device.default_stream.submit(int) for _ in range(100)]
            raise KeyError
    assert all(task.cancelled() for task in tasks)
    assert device.statistics().tasks.unfinished == 0


@on_each_loop
async def test_one_worker_serves_all_until_more_can_start(shortage, caplog):
    shortage.lasts = False
    async with ms.open_device(workers=3) as device:
        blockers = [Blocker() for _ in range(4)]
        device.stream().submit(blockers[0])
        await blockers[0].started()
        shortage.lasts = True
        tasks = [device.stream().submit(abs, -n) for n in range(5)]
        blockers[0].release()
        assert [await task for task in tasks] == list(range(5))
        shortage.lasts = False
        for blocker in blockers[1:]:
            device.stream().submit(blocker)
            await blocker.started()
        for blocker in blockers:
            blocker.release()
    assert len(caplog.records) == 1
