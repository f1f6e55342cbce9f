"""`buffer.to()` between PyTorch devices."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import millstream as ms
from millstream import ops
from support import Hold
from support.fake_gpu import FakeGpu, Long, issued
from support.invariants import validate

each_route = pytest.mark.parametrize(
    "route", list(itertools.product(("cpu", "gpu"), repeat=2)), ids="-to-".join
)


@contextlib.asynccontextmanager
async def devices(route, **options):
    """The fake GPU, the source and the target."""
    async with contextlib.AsyncExitStack() as stack:

        async def open_those(kind):
            for position in (0, 1):
                if route[position] == kind:
                    opening = ms.open_device("torch:cpu", **options)
                    opened[position] = await stack.enter_async_context(opening)

        opened = [None, None]
        await open_those("cpu")
        gpu = stack.enter_context(FakeGpu())
        await open_those("gpu")
        yield gpu, *opened
        for device in opened:
            await device.synchronize()
            validate(device)


@each_route
@pytest.mark.parametrize("dtype", ["float32", "datetime64[s]"])
async def test_any_view_goes_into_any_out(route, dtype):
    array = np.arange(12).reshape(3, 4).astype(dtype)
    async with devices(route) as (_, source, target):
        x = source.default_stream.upload(array)
        for view in (np.s_[:], np.s_[::-1, ::2], np.s_[1, 2, ...], np.s_[:0]):
            shape = array[view].shape
            backwards = target.empty((*shape, 2), dtype)[..., ::-1][..., 0]
            for out in (None, target.empty(shape, dtype), target.zeros(shape, dtype), backwards):
                copy = x[view].to(target, out=out)
                assert copy.device is target and (out is None or copy is out)
                assert_array_equal(await copy.numpy(), array[view], strict=True)


@each_route
async def test_a_shape_may_be_unknown_and_a_dtype_may_differ(route):
    async with devices(route) as (_, source, target):
        x = source.default_stream.upload(np.array([3, 1, 3], "int8"))
        hold = Hold(source.default_stream)
        unique, of_unknown_shape = ops.unique(x), ops.unique(target.default_stream.upload([8, 9]))
        copies = [
            unique.to(target),
            unique.to(target, out=target.empty(2, "float32")),
            x[1::-1].to(target, out=of_unknown_shape),
        ]
        misfit = unique.to(target, out=target.empty(3, "int8"))
        hold.release()
        assert [list(await each.numpy()) for each in copies] == [[1, 3]] * 3
        with pytest.raises(ms.ShapeError):
            await misfit.numpy()


@each_route
async def test_the_source_may_change_while_the_target_is_held_up(route):
    async with devices(route) as (_, source, target):
        x, out = source.default_stream.upload(np.ones(2)), target.zeros(2)
        hold = Hold(target.default_stream)
        with target.default_stream:
            before = out.copy()
            copies = x.to(target), x.to(target, out=out)
        x += 1
        assert list(await x.numpy()) == [2, 2]
        hold.release()
        assert [list(await each.numpy()) for each in (before, *copies)] == [[0, 0], [1, 1], [1, 1]]


@each_route
async def test_a_failure_crosses_over(route):
    async with devices(route) as (_, source, target):
        x = source.zeros(2)
        source.default_stream.submit(lambda x: 1 / 0, ms.writes(x))
        with pytest.raises(ZeroDivisionError):
            await x.to(target).numpy()


async def test_running_ahead_reuses_the_targets_memory_in_order():
    async with devices(("gpu", "gpu"), memory_limit=64 << 10) as (gpu, source, target):
        with target.default_stream:
            total = target.zeros(())
            long = Long(gpu, target.default_stream, total)
            for number in range(20):
                total += (
                    ops.full(2048, float(number), stream=source.default_stream).to(target).max()
                )
        await issued(long.task)
        long.finish()
        assert await total.numpy() == sum(range(20))


async def test_nothing_passes_through_the_host_between_gpus():
    async with devices(("gpu", "gpu")) as (gpu, source, target):
        x = ops.arange(4, stream=source.default_stream)
        copies = [x.to(target), x[::-1].to(target, out=target.zeros(4)), x[x > 1].to(target)]
        await target.synchronize()
        assert not gpu.most_pinned
        assert [list(await each.numpy()) for each in copies] == [[0, 1, 2, 3], [3, 2, 1, 0], [2, 3]]


async def test_pinned_memory_is_used_as_it_is():
    async with devices(("cpu", "gpu")) as (gpu, host, device):
        tensor = gpu.pinned(64).view(torch.float32).fill_(1)
        x = host.wrap(tensor)
        doubled = x.to(device) * 2
        await device.synchronize()
        doubled.to(host, out=x)
        await host.synchronize()
        assert tensor.tolist() == [2] * 16 and gpu.most_pinned == 64
