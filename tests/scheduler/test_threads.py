import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import millstream as ms
from millstream.scheduler.backends.threads import default_workers
from support import Blocker, Hold, checkpoint, eventually, on_each_loop
from support.control import PATIENCE


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("millstream")]


async def test_workers_start_on_demand_up_to_the_limit():
    async with ms.open_device(workers=3) as device:
        streams = [device.stream() for _ in range(5)]
        assert workers() == []
        blockers = [Blocker() for _ in streams]
        for stream, blocker in zip(streams, blockers, strict=True):
            stream.submit(blocker)
        assert len(workers()) == 3
        for blocker in blockers:
            blocker.release()
    assert workers() == []


def test_the_default_is_the_standard_librarys():
    assert default_workers() == ThreadPoolExecutor()._max_workers


async def test_independent_streams_run_in_parallel():
    meeting = threading.Barrier(3, timeout=30)
    async with ms.open_device(workers=3) as device:
        tasks = [device.stream().submit(meeting.wait) for _ in range(3)]
        assert {await task for task in tasks} == {0, 1, 2}


async def test_a_stream_that_a_task_unblocks_runs_beside_that_tasks_own():
    meeting = threading.Barrier(2, timeout=30)
    async with ms.open_device(workers=2) as device:
        first, second, blocker = device.stream(), device.stream(), Blocker()
        second.wait_event(first.submit(blocker))
        tasks = [first.submit(meeting.wait), second.submit(meeting.wait)]
        blocker.release()
        assert {await task for task in tasks} == {0, 1}


async def test_a_lower_priority_number_gets_the_worker_first():
    async with ms.open_device(workers=1) as device:
        blocker, log = Blocker(), []
        own = device.stream(priority=3)
        own.submit(blocker)
        await blocker.started()
        own.submit(log.append, 3)
        for priority in (5, -1, 2):
            stream = device.stream(priority=priority)
            stream.submit(log.append, priority)
            stream.submit(log.append, priority)
        blocker.release()
    assert log == [-1, -1, 2, 2, 3, 5, 5]


async def test_a_stream_that_never_drains_does_not_starve_its_equal():
    async with ms.open_device(workers=1) as device:
        blocker, greedy = Blocker(), device.stream()
        greedy.submit(blocker)
        await blocker.started()
        ran = []
        for _ in range(20):
            greedy.submit(lambda: ran.append(time.sleep(0.001)))
        modest = device.stream().submit(lambda: len(ran))
        blocker.release()
        assert await modest < 20


async def test_an_idle_worker_is_parked_and_runs_no_code():
    async with ms.open_device() as device:
        hold = Hold(device.stream())
        await hold.started()
        await eventually(lambda: not device.statistics().workers.busy)
        clock = time.pthread_getcpuclockid(workers()[0].ident)

        def has_stood_still():
            before = time.clock_gettime_ns(clock)
            time.sleep(0.02)
            return time.clock_gettime_ns(clock) == before

        await eventually(has_stood_still)
        hold.release()


@on_each_loop
async def test_opening_and_closing_with_work_in_flight_leaves_nothing():
    for number in range(200):
        try:
            async with ms.open_device() as device:
                first = device.stream().submit(abs, 1)
                device.stream().submit(abs, first)
                device.stream().submit(checkpoint)
                device.stream().submit(ms.deferred(lambda done, x: done()), device.zeros(1))
                if number % 2:
                    raise KeyError
        except KeyError:
            pass
        assert device.statistics().tasks.unfinished == 0
        assert workers() == []


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"memory_limit": "1GB"}, {"ordering": "strict"}, {"workers": 1.5}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ms.open_device(**options)


async def test_an_unknown_kind_lists_the_known_ones():
    with pytest.raises(ms.DeviceError, match="'cpu'"):
        await ms.open_device("gpu")


@on_each_loop
async def test_an_urgent_function_never_takes_the_worker_that_an_async_task_was_left_for():
    opened = threading.Event()

    async def open_it(_):
        opened.set()

    async with ms.open_device(workers=1) as device:
        hold = Hold(device.stream())
        await hold.started()
        device.stream(priority=1).submit(open_it, hold.task)
        urgent = device.stream().submit(lambda _: opened.wait(PATIENCE), hold.task)
        await eventually(lambda: not device.statistics().workers.busy)
        hold.release()
        assert await urgent


@on_each_loop
async def test_cancelling_a_function_that_waits_for_a_worker_lets_the_async_task_behind_it_run():
    async with ms.open_device(workers=1) as device:
        blocker, stream = Blocker(), device.stream()
        device.stream().submit(blocker)
        await blocker.started()
        waiting, behind = stream.submit(int), stream.submit(checkpoint)
        waiting.cancel()
        await behind
        assert not blocker.returned
        blocker.release()
