"""A call that is refused halfway leaves no task, no memory and no mark behind."""

import numpy as np
import pytest

import millstream as ms
from support import Hold, conformance, on_each_loop
from support.calls import assert_works, values
from support.invariants import validate
from support.settings import SETTINGS


def books(device):
    statistics = device.statistics()
    return statistics.tasks.submitted, statistics.memory.in_use, statistics.busy_streams


def assert_refused(device, kind, call):
    before = books(device)
    try:
        call()
    except kind:
        pass
    else:
        pytest.fail("It was not refused.")
    assert books(device) == before
    validate(device)


@conformance(settings=[each for each in SETTINGS if each.kind in ("cpu", "sim")])
async def test_a_bad_argument_after_good_ones(device):
    x, freed, array = device.zeros(3), device.zeros(3), np.ones(3)
    freed.free()
    stream, graph = device.default_stream, ms.graph(lambda a, b: a + b)
    await device.synchronize()
    for kind, call in [
        (ms.ShapeError, lambda: ms.ops.add(array, np.ones(4))),
        (ms.ShapeError, lambda: ms.ops.add(array, array, out=x[:2])),
        (ms.ShapeError, lambda: ms.ops.where(array > 0, array, np.ones(4))),
        (ms.ShapeError, lambda: ms.ops.concatenate([array, x, np.ones((2, 2))])),
        (ms.ShapeError, lambda: x.__setitem__(slice(2), array)),
        (ms.ShapeError, lambda: stream.upload(np.ones(4), out=x)),
        (ms.ShapeError, lambda: graph(array, np.ones(4))),
        (ms.DTypeError, lambda: ms.ops.add(array, np.array(["a"] * 3))),
        (ms.DTypeError, lambda: stream.submit("not callable", x)),
        (ms.MillstreamError, lambda: ms.ops.add(array, freed)),
        (ms.MillstreamError, lambda: graph(array, freed)),
        (ms.MillstreamError, lambda: stream.submit(print, ms.writes(x), [freed])),
        (ms.MillstreamError, lambda: stream.submit(ms.deferred(print), ms.writes(x), freed)),
    ]:
        assert_refused(device, kind, call)
    assert await values(x + 1) == [1, 1, 1]


@on_each_loop
async def test_no_memory_for_the_output():
    async with ms.open_device(memory_limit=1 << 20) as device:
        column, row = np.ones((1000, 1)), np.ones(1000)
        assert_refused(device, ms.OutOfMemoryError, lambda: ms.ops.add(column, row))
        await assert_works(device)


SEVERAL_TASKS = {
    "launch": lambda x: ms.ops.add(np.ones(3), np.ones(3), out=x),
    "clean": lambda x: ms.ops.scatter_add(1.0, np.array([0, 2]), out=x),
    "unknown shape": lambda x: ms.kernel(lambda a, b, c: a + b + c)(x, np.ones(3), np.ones(3)),
    "graph": lambda x: ms.graph(lambda a, b, c: a + b + c)(x, np.ones(3), np.ones(3)),
}


@pytest.mark.parametrize("name", SEVERAL_TASKS)
@on_each_loop
async def test_room_for_only_some_of_its_tasks(name):
    async with ms.open_device(max_tasks=3) as device:
        x = device.default_stream.upload([7.0, 7.0, 7.0])
        hold = Hold(device.default_stream)
        try:
            assert_refused(device, ms.QueueFullError, lambda: SEVERAL_TASKS[name](x))
        finally:
            hold.release()
        assert await values(x) == [7, 7, 7]


@pytest.mark.parametrize("name", ["launch", "clean"])
@on_each_loop
async def test_a_race_that_only_its_last_task_would_run(name):
    async with ms.open_device(ordering="explicit") as device:
        x = device.default_stream.upload([7.0, 7.0, 7.0])
        await device.synchronize()
        hold = Hold(device.stream(), x)
        try:
            assert_refused(device, ms.RaceError, lambda: SEVERAL_TASKS[name](x))
        finally:
            hold.release()
        assert await values(x) == [7, 7, 7]


@on_each_loop
async def test_a_refused_deferred_function_borrows_nothing():
    async with ms.open_device(max_tasks=1) as device:
        x, stream = device.zeros(2), device.stream()
        hold = Hold(stream)
        assert_refused(device, ms.QueueFullError, lambda: stream.submit(ms.deferred(print), x))
        hold.release()
        await hold.task
        x.free()
        device.trim()
        assert device.statistics().memory.reserved == 0


@on_each_loop
async def test_a_refused_collective_uploads_nothing_and_keeps_the_ranks_in_step():
    async def worker(comm):
        out = comm.device.zeros(2)
        assert_refused(comm.device, ms.ShapeError, lambda: comm.all_reduce(np.ones(3), out=out))
        return await values(comm.all_reduce(np.ones(2), out=out))

    assert await ms.run_ranks(worker, size=2) == {0: [2, 2], 1: [2, 2]}
