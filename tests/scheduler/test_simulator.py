"""The simulator as a device on an ordinary loop. The conformance suite runs on it too."""

import threading

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import Hold, checkpoint, on_each_loop


@ms.kernel(infer=lambda x: x)
def broken(x, *, out):
    raise KeyError("broken")


@on_each_loop
async def test_values_are_real_and_no_thread_starts():
    threads = threading.active_count()
    async with ms.open_device("sim") as device:
        copy, compute = device.stream(), device.stream()
        x = copy.upload(np.arange(4.0))
        y = ops.add(x, x, stream=compute)
        assert await compute.submit(lambda y: (y.sum(), threading.active_count()), y) == (
            12,
            threads,
        )


@on_each_loop
async def test_a_kernel_is_issued_before_it_completes():
    async with ms.open_device("sim") as device:
        x = device.empty(4)
        task, *_ = [device.default_stream.submit(ops.add, x, x) for _ in range(20)]
        while "running" not in repr(task):
            assert not task.done()
            await checkpoint()
        assert not task.cancel()
        await task


@on_each_loop
async def test_time_is_virtual_and_streams_overlap():
    async with ms.open_device("sim") as device:
        first, second = device.stream(), device.stream()
        start = first.record()
        for _ in range(100):
            first.submit(int)
            second.submit(int)
        first.wait_stream(second)
        end = first.record()
        await end
        assert start.elapsed_time(end) == 100 * 0.005


@on_each_loop
async def test_fresh_and_reused_memory_holds_garbage():
    async with ms.open_device("sim") as device:
        for _ in range(2):
            x = device.empty(8, "float32")
            assert np.isnan(await x.numpy()).all()
            await device.default_stream.upload(np.zeros(8, "float32"), out=x).numpy()
            x.free()


@on_each_loop
async def test_memory_reused_in_order_is_spoilt_only_after_its_last_reader():
    @ms.kernel(infer=lambda: ms.Spec((8,), "float64"))
    def forgets_to_write(*, out):
        pass

    async with ms.open_device("sim") as device:
        stream = device.default_stream
        x = stream.upload(np.ones(8))
        await stream.synchronize()
        hold = Hold(stream)
        reader = stream.submit(np.sum, x)
        x.free()
        y = forgets_to_write()
        hold.release()
        assert np.isnan(await y.numpy()).all()
        assert await reader == 8


@on_each_loop
async def test_a_kernel_that_fails_at_issue_ends_after_those_before_it():
    async with ms.open_device("sim") as device:
        stream, x = device.default_stream, device.empty(4)
        before = stream.submit(ops.add, x, x)
        with pytest.raises(KeyError):
            await stream.submit(broken, x)
        assert before.done()


@on_each_loop
async def test_a_function_may_not_use_the_device_just_as_on_a_worker():
    async with ms.open_device("sim") as device:
        stream = device.default_stream
        with pytest.raises(ms.UsageError, match="submit_threadsafe"):
            await stream.submit(lambda: stream.submit(int))


@on_each_loop
async def test_a_real_thread_can_end_a_deferred_task():
    def start(done):
        threading.Thread(target=done, args=(7,)).start()

    async with ms.open_device("sim") as device:
        assert await device.default_stream.submit(ms.deferred(start)) == 7


@on_each_loop
async def test_a_collective_times_out_although_the_virtual_clock_stands_still():
    async def worker(comm):
        groups = [comm, comm.subgroup([0, 1])]
        await groups[comm.rank].barrier()

    with pytest.raises(ms.DeadlockError, match="has waited"):
        await ms.run_ranks(worker, size=2, device="sim", timeout=0.02)
