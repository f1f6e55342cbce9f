"""Graphs of many steps: what recording costs, and the first replay, which runs the passes."""

import contextlib
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import millstream as ms
from millstream.kernels.graphs import passes
from support import Hold, assert_linear

ROWS = 40


def substitute(lower, x):
    for row in range(len(x)):
        x[row] = (x[row] - lower[row, :row] @ x[:row]) / lower[row, row]
    return x * 2 + 1, x[1:]


def system(rows=ROWS):
    return np.random.default_rng(0).random((rows, rows)) + np.eye(rows), np.ones(rows)


@pytest.fixture
def optimisers(monkeypatch):
    """The thread of each run of the passes."""
    threads, optimise = [], passes.optimise

    def noting(*args):
        threads.append(threading.get_ident())
        return optimise(*args)

    monkeypatch.setattr(passes, "optimise", noting)
    return threads


async def test_the_passes_run_once_on_a_worker_for_all_the_calls_that_came_before(optimisers):
    graph, expected = ms.graph(substitute), substitute(*system())
    async with ms.open_device() as device:
        streams = [device.stream() for _ in range(3)]
        holds, results = [Hold(stream) for stream in streams], []
        for stream in streams:
            lower, x = map(stream.upload, system())
            results.append(graph(lower, x, stream=stream))
            lower.free()
        assert not optimisers
        for hold in holds:
            hold.release()
        await device.synchronize()
        results.append(graph(*map(device.default_stream.upload, system())))
        for result in results:
            for buffer, array in zip(result, expected, strict=True):
                assert_array_equal(await buffer.numpy(), array)
    assert len(optimisers) == 1
    assert optimisers != [threading.get_ident()]


def thinned(x):
    for step in range(50):
        x = x[x > step] + 0.5
        x[:1] = 99
    return x, x.sum()


@pytest.mark.parametrize("is_given_dynamic", [False, True])
async def test_the_passes_run_on_a_worker_for_dynamic_shapes_too(optimisers, is_given_dynamic):
    graph, values = ms.graph(thinned), np.arange(100.0)
    async with ms.open_device() as device:
        hold, x = Hold(device.default_stream), device.default_stream.upload(values)
        results = [graph(x[x >= 0] if is_given_dynamic else x) for _ in range(2)]
        assert not optimisers
        hold.release()
        await device.synchronize()
        for result in (*results, graph(x)):
            for buffer, array in zip(result, thinned(values), strict=True):
                assert_array_equal(await buffer.numpy(), array)
        del results, result, buffer, x
        assert device.statistics().memory.in_use == 0


async def test_a_temporary_of_dynamic_shape_is_freed_after_its_last_use():
    graph, values = ms.graph(thinned), np.full(10_000, 100.0)
    async with ms.open_device(memory_limit=8 * values.nbytes):
        for _ in range(2):
            assert await graph(values)[1].numpy() == thinned(values)[1]


async def test_a_later_call_runs_the_passes_if_the_first_was_cancelled():
    graph = ms.graph(substitute)
    async with ms.open_device() as device:
        stream = device.stream()
        hold = Hold(stream)
        stream.submit(graph, *map(stream.upload, system())).cancel()
        hold.release()
        result, _ = graph(*map(stream.upload, system()))
        assert_array_equal(await result.numpy(), substitute(*system())[0])
        assert graph.recordings == 1


async def test_a_first_replay_leaves_no_memory_in_use_and_none_shared_with_a_kernel():
    kept = []
    keep = ms.kernel(kept.append, name="keep", infer=lambda x: None)

    @ms.graph
    def count(x):
        for _ in range(100):
            x = x + 1
            keep(x)

    async with ms.open_device() as device:
        await device.default_stream.submit(count, np.zeros(4))
        assert device.statistics().memory.in_use == 0
        await device.default_stream.submit(count, np.zeros(4) + 100)
    assert [each[0] for each in kept] == list(range(1, 201))


@pytest.mark.parametrize("limit", [2, 5])
async def test_later_buffers_do_not_take_the_room_of_a_first_replay(limit):
    @ms.graph
    def total(x):
        for _ in range(100):
            x = np.cumsum(x) * 0
        return x.sum()

    async with ms.open_device(memory_limit=(limit << 20) + 4096) as device:
        x = device.zeros(1 << 17)
        hold, result = Hold(device.default_stream), total(x)
        later = [device.empty(1 << 17) for _ in range(limit - 1)]
        hold.release()
        with pytest.raises(ms.OutOfMemoryError) if limit == 2 else contextlib.nullcontext():
            assert await result.numpy() == 0
        assert len(later) == limit - 1


async def test_a_replay_is_ordered_by_just_the_triangle_that_it_writes():
    @ms.graph
    def fill_lower(a):
        for row in range(len(a)):
            a[row, : row + 1] = 1

    async with ms.open_device() as device:
        a, (first, second) = device.zeros((100, 100)), (device.stream(), device.stream())
        await device.synchronize()
        hold = Hold(first)
        fill_lower(a, stream=first)
        below = second.submit(np.sum, a[50:, 50])
        assert await device.stream().run(np.sum, a[:50, 50]) == 0
        assert not below.done()
        hold.release()
        assert await below == 50


@pytest.mark.parametrize("with_a_kernel", [False, True])
async def test_recording_and_the_passes_take_time_in_proportion_to_the_steps(with_a_kernel):
    slow = ms.kernel(lambda x, *, out: None, infer=lambda x: x)

    def function(lower, x):
        substitute(lower, x)
        return (slow(x), slow(lower)) if with_a_kernel else None

    async def program(rows):
        async with ms.open_device() as device:
            ms.graph(function).explain(*map(device.default_stream.upload, system(rows)))

    await assert_linear(program, 100)


async def test_the_passes_take_time_in_proportion_to_the_steps_between_collectives_too():
    async def program(rows):
        async def worker(comm):
            def function(lower, x):
                comm.all_reduce(x[:1], out=x[:1])
                substitute(lower, x)
                return comm.all_reduce(x)

            ms.graph(function).explain(*map(comm.device.default_stream.upload, system(rows)))

        await ms.run_ranks(worker, size=2)

    await assert_linear(program, 100)
