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
    assert queued.cancelled() and hold.task.cancelled() and not running.done()
    with pytest.raises(ms.ClosedError, match="timeout"):
        stream.submit(int)
    blocker.release()
    await eventually(running.done)
    assert blocker.was_told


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
    task = device.stream().submit(blocker)
    await blocker.started()
    async with background(device.aclose, 600) as job:
        job.cancel()
    assert "Closed without waiting for 'Blocker'" in caplog.text
    blocker.release()
    await eventually(task.done)


@conformance(threads=True)
async def test_a_slow_close_logs_what_it_waits_for(device, caplog, monkeypatch):
    monkeypatch.setattr(overdue, "FIRST_REMINDER", 0.001)
    device.stream().submit(blocker := Blocker())
    async with background(device.aclose):
        await eventually(lambda: "device.stream().submit(blocker := Blocker())" in caplog.text)
        blocker.release()
    assert "Closing the device has waited" in caplog.text
