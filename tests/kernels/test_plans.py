import gc
import threading
import tracemalloc

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import Hold, conformance


class Logged:
    """A kernel that copies through its workspace, and tells when it is planned and released."""

    def __init__(self, **options):
        self.planned, self.released = [], []
        self.kernel = ms.Kernel("logged", infer=lambda x, *scalars, **_: x, **options)
        self.kernel.planner()(self.plan)

    def plan(self, x, *scalars, out, fail=False, **attributes):
        if fail:
            raise LookupError
        self.planned.append(x.size)

        def run(x, *scalars, out, workspace):
            assert self.released.count(x.size) < self.planned.count(x.size)
            workspace += x
            out[...] = workspace

        def release():
            self.released.append(x.size)

        return ms.Plan(run, workspace=x, clean_workspace=True, release=release)


def plan_counts(device):
    plans = device.statistics().plans
    return plans.hits, plans.misses, plans.size


@conformance
async def test_the_key_has_neither_addresses_nor_scalar_values(device):
    for number in range(3):
        assert await (device.default_stream.upload([1.0]) + number).numpy() == 1 + number
    assert plan_counts(device) == (2, 1, 1)


@conformance
async def test_the_key_has_shapes_strides_dtypes_and_attributes_by_type_and_value(device):
    logged = Logged()
    x = device.zeros(4)
    for _ in range(2):
        for operand in (x, x[:2], x[::2], device.zeros(4, "int64")):
            logged.kernel(operand)
        for option in (1, 1.0, True, 0.0, -0.0, float("nan"), (1,), [1], (1.0,), np.ones(2)):
            logged.kernel(x, option=option)
    assert plan_counts(device) == (14, 14, 14)


@conformance
async def test_the_least_recently_used_plan_goes_first(device):
    assert device.statistics().plans.capacity == 1024
    device.plans.resize(2)
    logged = Logged()
    for size in (1, 2, 1, 3):
        await logged.kernel(device.zeros(size)).numpy()
    assert (logged.planned, logged.released) == ([1, 2, 3], [2])
    device.plans.clear()
    assert sorted(logged.released) == [1, 2, 3]


@conformance
async def test_a_plan_is_released_once_after_its_last_launch(device):
    logged = Logged()
    async with ms.open_device(device.kind) as other:
        hold = Hold(other.default_stream)
        result = logged.kernel(np.ones(1))
        other.plans.clear()
        assert logged.released == []
        hold.release()
        assert await result.numpy() == 1
        assert logged.released == [1]
        logged.kernel(np.ones(2))
    assert logged.released == [1, 2]


@conformance
async def test_a_kernel_can_opt_out_of_the_cache(device):
    logged = Logged(cache=False)
    hold = Hold(device.default_stream)
    for _ in range(2):
        logged.kernel(device.zeros(1))
    assert (logged.planned, plan_counts(device)[2]) == ([1, 1], 0)
    hold.release()
    await device.synchronize()
    assert logged.released == [1, 1]


@conformance
async def test_a_failed_plan_step_caches_and_leaks_nothing(device):
    x = device.zeros(1)
    before = device.statistics()
    with pytest.raises(LookupError):
        Logged().kernel(x, fail=True)
    after = device.statistics()
    assert (after.plans.size, after.memory) == (0, before.memory)
    assert after.tasks.submitted == before.tasks.submitted


@conformance(threads=True)
async def test_each_launch_of_a_shared_plan_has_its_own_workspace(device):
    meeting = threading.Barrier(2, timeout=30)

    def run(x, *, out, workspace):
        workspace[:] = x[0]
        meeting.wait()
        out[:] = workspace[-1]

    kernel = ms.Kernel("shared", infer=lambda x: x)
    kernel.planner()(lambda x, *, out: ms.Plan(run, workspace=64))
    results = [kernel([number], stream=device.stream()) for number in (1, 2)]
    assert [await result.numpy() for result in results] == [1, 2]
    assert plan_counts(device) == (1, 1, 1)


@conformance
async def test_a_prepared_launch_holds_its_plan_outside_the_cache(device):
    logged = Logged()
    prepared = logged.kernel.prepare(ms.Spec((2,), "float64"), option=1)
    assert logged.planned == [2]
    device.plans.clear()
    x = device.default_stream.upload([1.0, 2.0])
    assert (await prepared(x).numpy()).tolist() == [1, 2]
    await device.stream().submit(prepared, x)
    assert (logged.planned, logged.released, plan_counts(device)) == ([2], [], (0, 0, 0))
    with pytest.raises(ms.ShapeError, match=r"prepared for \(float64\[2\]\)"):
        prepared(x[:1])
    del prepared
    assert logged.released == [2]


@conformance
async def test_a_built_in_op_can_be_prepared(device):
    x = device.default_stream.upload(np.ones((2, 3)))
    add, total = ops.add.prepare(x, 1), ops.sum.prepare(x, axis=0)
    assert (await total(add(x, 2, out=x)).numpy()).tolist() == [6, 6, 6]


async def test_memory_is_flat_over_distinct_shapes():
    async def launch(lengths):
        for length in lengths:
            ops.add(device.empty((0, length)), 1)
        await device.synchronize()
        gc.collect()  # It empties Python's free lists, whose blocks would count as in use.
        # The table of layouts is the whole process's. It is copied now and then, which would
        # count as growth if the table that the copy replaces is older than the tracing.
        return sum(each.size for each in tracemalloc.take_snapshot().traces if each.size < 1 << 16)

    async with ms.open_device() as device:
        device.plans.resize(16)
        tracemalloc.start()
        try:
            warm = await launch(range(1000, 3500))
            assert await launch(range(3500, 5500)) - warm < 100_000
        finally:
            tracemalloc.stop()
