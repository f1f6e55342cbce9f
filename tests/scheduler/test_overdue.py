"""A close that its tasks keep waiting."""

import pytest

import millstream as ms
from millstream.scheduler import overdue
from support import Blocker, Hold, background, conformance, eventually, on_each_loop


@on_each_loop
async def test_a_timeout_cancels_the_rest_and_names_what_still_runs():
    blocker = Blocker()
    async with ms.open_device() as device:
        stream, hold = device.stream("busy"), Hold(device.stream())
        running, queued = stream.submit(blocker), stream.submit(int)
        await blocker.started()
        await hold.started()
        words = (
            r"(?s)stopped:\n  '_start'.*still run.*'Blocker' on stream 'busy'  test_overdue.py:\d+"
        )
        with pytest.raises(TimeoutError, match=words):
            await device.aclose(timeout=0.01)
    assert queued.cancelled() and hold.task.cancelled()
    assert isinstance(running.exception(), ms.ClosedError)
    with pytest.raises(ms.ClosedError, match="timeout"):
        stream.submit(int)
    blocker.release()
    await eventually(lambda: blocker.returned)
    assert blocker.was_told


async def read(block):
    async with block as results:
        await anext(results)


async def in_a_scope(stream, function):
    async with ms.scope():
        stream.submit(function)


WAITS = {
    "run": lambda stream, function: stream.run(function),
    "synchronize": lambda stream, function: stream.submit(function) and stream.synchronize(),
    "throttle": lambda stream, function: stream.submit(function) and stream.throttle(1),
    "scope": in_a_scope,
    "batched": lambda stream, function: stream.batched(function, max_size=1)(0),
    "iterate": lambda stream, function: read(stream.iterate(function() for _ in "a")),
    "map": lambda stream, function: read(stream.map(function, "a", ordered=False)),
}


@pytest.mark.parametrize("wait", WAITS)
@on_each_loop
async def test_those_who_wait_for_a_function_that_is_left_behind_are_told(wait):
    async def waiter():
        with pytest.raises(ms.ClosedError, match="timeout"):
            await WAITS[wait](device.stream(), blocker)

    device, blocker = await ms.open_device(), Blocker()
    async with background(waiter):
        await blocker.started()
        with pytest.raises(TimeoutError):
            await device.aclose(timeout=0)
    blocker.release()
    await eventually(lambda: blocker.returned)


@conformance
async def test_within_its_timeout_a_close_is_as_any_other(device):
    device.stream().submit(divmod, 1, 0)
    with pytest.raises(ms.UsageError, match="timeout must be a number of seconds"):
        await device.aclose(timeout=-1)
    with pytest.RaisesGroup(ZeroDivisionError):
        await device.aclose(timeout=600)


@conformance
async def test_an_idle_device_meets_any_timeout(device):
    await device.aclose(timeout=0)
    assert "closed" in repr(device)


@on_each_loop
async def test_cancelling_a_close_that_has_a_timeout_does_not_wait_either(caplog):
    device, blocker = await ms.open_device(), Blocker()
    device.stream().submit(blocker)
    await blocker.started()
    async with background(device.aclose, 600) as job:
        job.cancel()
    assert "Closed without waiting for 'Blocker'" in caplog.text
    blocker.release()
    await eventually(lambda: blocker.returned)


@pytest.mark.parametrize("timeout", [None, 600])
@conformance(threads=True)
async def test_a_slow_close_logs_what_it_waits_for(device, caplog, monkeypatch, timeout):
    monkeypatch.setattr(overdue, "FIRST_REMINDER", 0.001)
    device.stream().submit(blocker := Blocker())
    async with background(device.aclose, timeout):
        await eventually(lambda: "device.stream().submit(blocker := Blocker())" in caplog.text)
        blocker.release()
    assert "Closing the device has waited" in caplog.text
