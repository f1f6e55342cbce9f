import contextlib
import contextvars

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import Blocker, Hold, background, checkpoint, conformance, eventually


class Leave(Exception):
    pass


@conformance
async def test_a_queued_task_is_dropped_at_once_with_its_readers(device):
    stream = device.stream()
    hold = Hold(stream)
    log = []
    task = stream.submit(log.append, "dropped")
    reader = stream.submit(log.append, task)
    stream.submit(log.append, "neighbour")
    assert task.cancel()
    assert (task.done(), task.cancelled(), task.cancel()) == (True, True, False)
    with pytest.raises(ms.TaskCancelled):
        await task

    hold.release()
    with pytest.raises(ms.TaskCancelled):
        await reader
    await stream.synchronize()
    assert log == ["neighbour"]


@conformance
async def test_cancellation_is_a_failure_only_in_another_scope(device):
    stream = device.stream()
    hold = Hold(stream)
    async with ms.scope():
        task = stream.submit(ops.add, [1], [1])
        stream.submit(len, task.out)
        task.cancel()
        hold.release()
    with pytest.RaisesGroup(ms.TaskCancelled):
        async with ms.scope():
            stream.submit(len, task.out)


@conformance
async def test_a_cancelled_task_keeps_its_place(device):
    streams = [device.stream() for _ in range(3)]
    x = device.zeros(1)
    first = Hold(streams[0], ms.writes(x))
    middle = streams[1].submit(ops.add, [1.0], 1, out=x)
    last = streams[2].submit(ops.add, [2.0], 1, out=x)
    middle.cancel()
    await first.started()
    await device.stream().submit(abs, 1)
    assert not last.done()

    first.args[0][0] = 100
    first.release()
    assert (await x.numpy()).tolist() == [3]


@conformance(threads=True)
async def test_cancelling_an_await_only_stops_waiting(device):
    stream = device.stream()
    blocker = Blocker()
    task = stream.submit(blocker)
    following = stream.submit(lambda: blocker.returned)
    await blocker.started()

    async def wait():
        await task

    async with background(wait) as job:
        job.cancel()
    assert not following.done()
    blocker.release()
    assert await following
    assert not blocker.was_told


@conformance(threads=True)
async def test_a_running_function_is_told_and_keeps_its_stream(device):
    stream = device.stream()
    blocker = Blocker()
    task = stream.submit(blocker)
    following = stream.submit(lambda: (blocker.returned, ms.cancel_requested()))
    await blocker.started()
    assert not task.cancel()
    blocker.release()
    assert await following == (True, False)
    assert blocker.was_told
    assert not task.cancelled()


@conformance
async def test_a_running_async_function_is_cancelled(device):
    hold = Hold(device.stream())
    log = []

    async def wait():
        try:
            log.append("started")
            await hold.task
        finally:
            log.append("cleaned up")

    task = device.stream().submit(wait)
    await eventually(lambda: log)
    assert task.cancel()
    with pytest.raises(ms.TaskCancelled):
        await task
    assert log == ["started", "cleaned up"]
    hold.release()


@conformance
async def test_an_async_function_cancelled_before_its_first_step_ends(device):
    for steps in range(4):
        task = device.stream().submit(checkpoint)
        for _ in range(steps):
            await checkpoint()
        task.cancel()
        await device.synchronize()
        assert task.done()


@conformance
async def test_a_scope_left_normally_waits_for_its_own_tasks_only(device):
    outsider = Hold(device.stream())
    async with ms.scope():
        task = device.stream().submit(abs, -1)
    assert task.done()
    assert not outsider.task.done()
    outsider.release()


@conformance
async def test_a_scope_left_by_an_exception_does_not_wait_for_other_scopes(device):
    stream = device.stream()
    outsider = Hold(stream)
    with pytest.raises(Leave):
        async with ms.scope():
            task = stream.submit(abs, 1)
            raise Leave
    assert task.cancelled()
    outsider.release()


@conformance(threads=True)
async def test_a_cancelled_scope_waits_for_its_thread_however_often_it_is_cancelled(device):
    stream = device.stream()
    blocker = Blocker()
    tasks = []

    async def body():
        async with ms.scope():
            tasks.extend([stream.submit(blocker), stream.submit(abs, 1)])

    async with background(body) as job:
        await blocker.started()
        for _ in range(5):
            job.cancel()
            await checkpoint()
        await eventually(tasks[1].cancelled)
        assert not job.finished
        blocker.release()
    assert blocker.returned
    assert blocker.was_told


@conformance
async def test_an_abandoned_tasks_memory_is_not_reused_before_it_is_done(device):
    stream = device.stream()
    with contextlib.suppress(Leave):
        async with ms.scope():
            x = stream.upload(np.zeros(64))
            hold = Hold(stream, ms.writes(x))
            await hold.started()
            raise Leave
    assert hold.task.cancelled()
    del x
    device.trim()
    fresh = [stream.upload(np.ones(64)) for _ in range(3)]
    await stream.synchronize()
    hold.args[0][:] = 9
    hold.release()
    assert [(await each.numpy()).sum() for each in fresh] == [64] * 3


@conformance
async def test_memory_is_not_handed_down_a_stream_past_a_task_that_may_be_abandoned(device):
    stream = device.stream()
    outer = contextvars.copy_context()
    with contextlib.suppress(Leave):
        async with ms.scope():
            hold = Hold(stream, ms.writes(stream.upload(np.zeros(64))))
            survivor = outer.run(stream.upload, np.ones(64))
            await hold.started()
            raise Leave
    await stream.synchronize()
    hold.args[0][:] = 9
    hold.release()
    assert (await survivor.numpy()).sum() == 64


@conformance
async def test_an_abandoned_tasks_buffer_cannot_be_written_until_it_is_done(device):
    stream = device.stream()
    x = stream.upload(np.zeros(2))
    with contextlib.suppress(Leave):
        async with ms.scope():
            hold = Hold(stream, x)
            await hold.started()
            raise Leave
    with pytest.raises(ms.TaskCancelled, match="abandoned"):
        await stream.submit(ops.add, [1.0, 1.0], 1, out=x)
    assert hold.args[0].tolist() == [0, 0]
    hold.release()
    assert (await stream.upload([3.0, 3.0], out=x).numpy()).tolist() == [3, 3]


@conformance
async def test_a_device_left_by_an_exception_does_not_wait_for_another_device(device):
    hold = Hold(device.stream())
    with pytest.raises(Leave):
        async with ms.open_device(device.kind) as other:
            other.default_stream.wait_event(hold.task)
            task = other.default_stream.submit(abs, hold.task)
            device.default_stream.wait_event(task)
            raise Leave
    assert task.cancelled()
    assert other.statistics().tasks.unfinished == 0
    hold.release()
