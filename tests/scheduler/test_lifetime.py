"""A device's end, in this process. `test_process.py` has Ctrl-C, fork and exit."""

import asyncio
import concurrent.futures
import contextlib
import gc
import threading
import time
import weakref

import pytest
import trio

import millstream as ms
from support import LOOPS, Blocker, Hold, assert_nothing_left, background, on_each_loop

ASYNCIO_LOOPS = {"asyncio": asyncio.new_event_loop}
if "uvloop" in LOOPS:
    ASYNCIO_LOOPS["uvloop"] = pytest.importorskip("uvloop").new_event_loop
on_each_asyncio = pytest.mark.parametrize("new_loop", ASYNCIO_LOOPS.values(), ids=ASYNCIO_LOOPS)


def until_told(started):
    started.set()
    while not ms.cancel_requested():
        time.sleep(0.001)


async def open_with_work(log):
    """A device with a running function, a deferred task, and one that is queued."""
    device, started = await ms.open_device(), threading.Event()
    stream = device.stream()
    stream.submit(until_told, started)
    stream.submit(log.append, "queued")
    await Hold(device.stream()).started()
    await device.stream().run(started.wait)
    return device


@on_each_loop
async def test_the_notebook_form_waits_raises_and_leaves_nothing():
    before, log = set(threading.enumerate()), []
    device = await ms.open_device()
    device.stream().submit(log.append, "ran")
    device.stream().submit(int, "x")
    with pytest.RaisesGroup(ValueError):
        await device.aclose()
    await device.aclose()
    assert log == ["ran"]
    assert_nothing_left(device, before)
    with pytest.raises(ms.ClosedError):
        device.stream()


def test_the_notebook_form_starts_no_task_and_works_across_cells():
    async def first_cell():
        device = await ms.open_device()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return device

    async def second_cell():
        return await ms.ops.arange(3).numpy()

    loop = asyncio.new_event_loop()
    device = loop.run_until_complete(first_cell())
    assert loop.run_until_complete(second_cell()).tolist() == [0, 1, 2]
    loop.run_until_complete(device.aclose())
    loop.close()


@on_each_loop
async def test_a_second_close_waits_for_the_first():
    device = await ms.open_device()
    hold = Hold(device.stream())
    async with background(device.aclose) as first, background(device.aclose) as second:
        await hold.started()
        assert not (first.finished or second.finished)
        hold.release()


@on_each_loop
async def test_closing_waits_for_a_chain_of_callbacks_on_tasks_that_end_at_once():
    links = []

    def link(task=None):
        links.append(task)
        if len(links) < 20:
            device.stream().submit(ms.ops.add, x, 1).add_done_callback(link)

    async with ms.open_device() as device:
        x = device.zeros(1)
        link()
    assert len(links) == 20


@on_each_loop
async def test_a_task_cannot_close_its_own_device():
    async with ms.open_device() as device:
        with pytest.raises(ms.UsageError, match="own device"):
            await device.stream().run(device.aclose)


@on_each_loop
async def test_a_closed_device_is_collected():
    async with ms.open_device() as device:
        await device.stream().run(int)
    reference = weakref.ref(device)
    del device
    gc.collect()
    assert reference() is None


@on_each_loop
async def test_opening_and_closing_with_work_in_flight_leaves_no_thread():
    before = set(threading.enumerate())
    for number in range(150):
        with contextlib.suppress(KeyError):
            async with ms.open_device() as device:
                for _ in range(3):
                    device.stream().submit(time.sleep, 0)
                if number % 2:
                    raise KeyError
        assert_nothing_left(device, before)


@pytest.mark.parametrize("run", LOOPS.values(), ids=LOOPS)
def test_a_loop_that_ends_closes_its_devices(run, caplog):
    before, log = set(threading.enumerate()), []

    async def main():
        device = await open_with_work(log)
        failed = device.stream()
        failed.submit(int, "never retrieved")
        await failed.record()
        return device

    device = run(main)
    assert log == []
    assert_nothing_left(device, before)
    assert "never retrieved" in caplog.text
    with pytest.raises(ms.ClosedError, match="event loop ended"):
        device.stream()
    run(device.aclose)


@on_each_asyncio
def test_a_loop_that_is_closed_abruptly_ends_its_devices(new_loop, caplog):
    before, log, loop = set(threading.enumerate()), [], new_loop()
    device = loop.run_until_complete(open_with_work(log))
    future = device.default_stream.submit_threadsafe(int)
    loop.close()

    assert concurrent.futures.wait([future], timeout=0).done
    assert isinstance(future.exception(), ms.ClosedError)
    assert "now cancelled: 3" in caplog.text
    with pytest.raises(ms.ClosedError, match="event loop ended"):
        device.default_stream.submit(int)
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert log == []


@on_each_asyncio
def test_awaiting_a_task_that_lost_its_loop_raises(new_loop):
    blocker, loop = Blocker(), new_loop()

    async def start():
        task = (await ms.open_device()).stream().submit(blocker)
        await blocker.started()
        return [task]

    async def wait():
        await task

    [task] = loop.run_until_complete(start())
    with pytest.raises(ms.UsageError, match="event loop of its device"):
        trio.run(wait)
    with pytest.raises(ms.UsageError, match="loop that opened it"):
        trio.run(ms.current_stream().device.aclose)
    loop.close()
    with pytest.raises(ms.ClosedError, match="event loop ended"):
        asyncio.run(wait())
    blocker.release()


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"memory_limit": "1G"},
        {"ordering": "fast"},
        {"max_tasks": 0},
        {"blas_threads": 0},
        {"blas_threads": "all"},
        {"on_error": "log"},
        {"on_error": trio.sleep},
    ],
    ids=lambda options: str(options).partition(" at 0x")[0],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ms.UsageError, match=next(iter(options))):
        ms.open_device(**options)
