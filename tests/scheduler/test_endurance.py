"""Small versions of what `benchmarks/bench_endurance.py` does at full size."""

import contextlib
import gc
import threading

import numpy as np
import pytest

import millstream as ms
from support import Hold, assert_nothing_left


async def request(device, weights, number):
    with contextlib.suppress(ZeroDivisionError, KeyError):
        async with ms.scope():
            with device.stream() as stream:
                task = stream.submit(lambda x: len(x) // (number % 20), weights * 2)
                if number % 20 == 10:
                    raise KeyError  # Which cancels the scope's tasks.
                await task


@pytest.mark.parametrize("ordering", ["auto", "explicit"])
async def test_requests_with_their_own_scopes_and_streams_leave_nothing_behind(ordering):
    threads = set(threading.enumerate())
    async with ms.open_device(ordering=ordering) as device:
        weights = device.default_stream.upload(np.ones(8))
        await device.synchronize()
        objects = []
        for _ in range(2):
            for number in range(1000):
                await request(device, weights, number)
            device.trim()
            gc.collect()
            objects.append(len(gc.get_objects()))
        # A request that stayed would leave a dozen objects.
        assert objects[1] - objects[0] < 2000
        assert device.statistics().tasks.failed == 100
    del weights
    assert_nothing_left(device, threads)


async def test_ten_thousand_streams_at_once_share_a_few_threads():
    threads = threading.active_count()
    async with ms.open_device(workers=3) as device:
        gate, tasks = Hold(device.stream()), []
        for number in range(10_000):
            stream = device.stream()
            stream.wait_event(gate.task)
            tasks.append(stream.submit(abs, -number))
        assert device.statistics().busy_streams == 10_001
        gate.release()
        await device.synchronize()
        assert [task.result() for task in tasks] == list(range(10_000))
        assert threading.active_count() <= threads + 3
