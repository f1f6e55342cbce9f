import operator

import numpy as np
import pytest

import millstream as ms
from support import Hold, background, checkpoint, eventually, on_each_loop


@on_each_loop
async def test_on_error_gets_each_failure_that_nobody_awaits_once(caplog):
    errors = []
    async with ms.open_device(on_error=errors.append) as device:
        stream = device.stream()
        hold = Hold(stream)
        for _ in range(300):
            stream.submit(abs, stream.submit(operator.truediv, 1, 0))
        stream.submit(int).cancel()
        hold.release()
    assert [type(error) for error in errors] == [ZeroDivisionError] * 300
    assert "truediv" in errors[0].__notes__[0]
    assert caplog.records == []


@on_each_loop
async def test_on_error_is_told_while_the_device_is_open_and_may_submit():
    log = []
    async with ms.open_device(on_error=lambda error: stream.submit(log.append, error)) as device:
        stream = device.stream()
        stream.submit(int).add_done_callback(lambda task: 1 / 0)
        await eventually(lambda: log)
    assert isinstance(log[0], ZeroDivisionError)


@on_each_loop
async def test_on_error_is_not_told_of_what_others_see_to():
    errors = []
    async with ms.open_device(on_error=errors.append) as device:
        stream = device.stream()
        with pytest.raises(ValueError):
            await stream.run(int, "awaited")
        with pytest.raises(ValueError):
            await stream.run(abs, stream.submit(int, "awaited through a reader"))
        with pytest.raises(IndexError):
            await ms.ops.take(stream.upload(np.ones(2)), stream.upload([5])).numpy()
        stream.submit(int, "in a callback").add_done_callback(ms.Task.exception)
        future = stream.submit_threadsafe(int, "in a future")
        await eventually(future.done)
        assert future.exception()
        with pytest.RaisesGroup(ValueError):
            async with ms.scope():
                stream.submit(int, "in a scope")
    assert errors == []


@on_each_loop
async def test_on_error_is_not_told_of_a_failure_on_its_way_to_an_awaited_reader():
    errors = []

    async def wait(task):
        with pytest.raises(ValueError):
            await task

    async with ms.open_device(on_error=errors.append) as device:
        first, second = device.stream(), device.stream()
        early, late = Hold(first), Hold(second)
        reader = second.submit(abs, second.submit(abs, first.submit(int, "x")))
        async with background(wait, reader):
            early.release()
            await first.record()
            await first.record()
            late.release()
    assert errors == []


@on_each_loop
async def test_a_failure_whose_waiter_is_cancelled_at_that_moment_is_not_lost():
    seen = []

    async def wait(task):
        try:
            await task
        except KeyError as error:
            seen.append(error)

    async with ms.open_device(on_error=seen.append) as device:
        hold = Hold(device.stream())
        await hold.started()
        async with background(wait, hold.task) as job:
            await checkpoint()
            hold.release(error=KeyError())
            job.cancel()
    assert len(seen) == 1


@on_each_loop
async def test_an_on_error_that_raises_is_logged_with_the_failure(caplog):
    async with ms.open_device(on_error=lambda error: {}["key"]) as device:
        device.stream().submit(int, "x")
    [record] = caplog.records
    assert "KeyError" in caplog.text and "invalid literal" in caplog.text
    assert record.name == "millstream"


@on_each_loop
async def test_without_on_error_a_device_keeps_a_hundred_failures_and_logs_the_rest(caplog):
    with pytest.raises(ExceptionGroup) as caught:
        async with ms.open_device() as device:
            for _ in range(103):
                device.stream().submit(int, "x")
    assert len(caught.value.exceptions) == 100
    assert [record.levelname for record in caplog.records] == ["ERROR"] * 3
