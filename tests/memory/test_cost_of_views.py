"""A launch costs the same, however many unfinished tasks use views of the same allocation."""

import numpy as np
import pytest

import millstream as ms
from support import Hold, assert_linear


def cache_with_a_growing_prefix(device, count, streams):
    cache, row = device.zeros((2, count, 2)), device.zeros((2, 2))
    for step in range(count):
        with next(streams):
            cache[:, step] = row
        with next(streams):
            ms.ops.max(cache[:, : step + 1], axis=1, out=row)


def sliding_window(device, count, streams):
    x = device.zeros(count + 8)
    for step in range(count):
        with next(streams):
            x[step : step + 8] += 1


def shrinking_suffix(device, count, streams):
    x = device.zeros(count)
    for step in range(count):
        with next(streams):
            x[step:] += 1


def interleaved_columns(device, count, streams):
    x = device.zeros((3, count))
    for step in range(count):
        with next(streams):
            x[:, step] += 1


def rows_and_then_the_whole(device, count, streams):
    x, total = device.zeros((count, 2)), device.zeros(2)
    for step in range(count):
        with next(streams):
            x[step] += 1
        with next(streams):
            ms.ops.sum(x, axis=0, out=total)


def one_array_wrapped_anew(device, count, streams):
    array = np.zeros(2)
    for _ in range(count):
        with next(streams):
            x = device.wrap(array)
            x += 1
            x.free()


@pytest.mark.parametrize("stream_count", [1, 3])
@pytest.mark.parametrize(
    "launches",
    [
        cache_with_a_growing_prefix,
        sliding_window,
        shrinking_suffix,
        interleaved_columns,
        rows_and_then_the_whole,
        one_array_wrapped_anew,
    ],
)
async def test_queued_launches_take_linear_time(launches, stream_count):
    async def program(count):
        async with ms.open_device(blas_threads=None) as device:
            streams = [device.stream() for _ in range(stream_count)]
            holds = [Hold(stream) for stream in streams]
            launches(device, count, iter(streams * 2 * count))
            for hold in holds:
                hold.release()

    await assert_linear(program, 60)
