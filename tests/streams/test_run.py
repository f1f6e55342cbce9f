import contextvars
import operator
import threading

import numpy as np
import pytest
import trio

import millstream as ms
from support import Blocker, Hold, background, checkpoint, conformance, eventually


@conformance
async def test_run_gives_the_outcome_of_any_kind_of_work(device):
    stream = device.stream()

    async def double(*, work):
        return 2 * work

    assert await stream.run(int, "11", base=2) == 3
    assert await stream.run(double, work=2) == 4
    assert await stream.run(ms.deferred(lambda done, x: done(x)), 5) == 5
    total = await stream.run(ms.ops.add, stream.upload(np.ones(2)), 1)
    assert (await total.numpy()).tolist() == [2, 2]
    with pytest.raises(ZeroDivisionError) as caught:
        await stream.run(operator.truediv, 1, 0)
    assert "stream.run(operator.truediv, 1, 0)" in caught.value.__notes__[0]


@conformance(threads=True)
async def test_run_uses_a_worker_with_a_copy_of_the_callers_context(device):
    variable = contextvars.ContextVar("variable")
    variable.set("caller")

    def work():
        seen = variable.get()
        variable.set("worker")
        return seen, threading.get_ident()

    seen, thread = await device.stream().run(work)
    assert seen == variable.get() == "caller"
    assert thread != threading.get_ident()


@conformance
async def test_cancelling_run_drops_a_task_that_has_not_started(device):
    stream, log = device.stream(), []
    hold = Hold(stream)
    async with background(stream.run, log.append, "ran") as job:
        await eventually(lambda: device.statistics().tasks.submitted == 2)
        job.cancel()
    hold.release()
    await stream.synchronize()
    assert log == []


@conformance(threads=True)
async def test_cancelling_run_tells_the_function_and_keeps_its_stream_held(device):
    stream, blocker = device.stream(), Blocker()
    async with background(stream.run, blocker) as job:
        await blocker.started()
        job.cancel()
    following = stream.submit(lambda: blocker.returned)
    await checkpoint()
    blocker.release()
    assert await following
    assert blocker.was_told


async def test_run_starts_nothing_in_a_scope_that_is_cancelled_already():
    async with ms.open_device() as device:
        with trio.CancelScope() as scope:
            scope.cancel()
            await device.stream().run(int)
        assert scope.cancelled_caught
        assert device.statistics().tasks.submitted == 0
