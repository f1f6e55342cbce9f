"""Streams, events and fences, on a fake GPU whose long kernels end when the test says."""

import threading

import numpy as np
import pytest
import torch
import trio

import millstream as ms
from millstream import ops
from millstream.scheduler.backends.pytorch import clock, executor, native_streams
from millstream.scheduler.backends.pytorch.ops import builders
from support import Hold, background, eventually
from support.control import PATIENCE
from support.fake_gpu import Long, issued


async def test_kernels_are_issued_across_streams_while_their_source_still_runs(gpu):
    async with ms.open_device("torch:cpu", workers=1) as device:
        first, second = device.stream(), device.stream()
        long = Long(gpu, first, first.upload(np.ones(4)))
        doubled = second.submit(ops.multiply, long.out, 2)
        download = first.download(doubled.out)
        await issued(download)
        assert not (long.task.done() or doubled.done() or download.done())
        long.finish()
        assert list(await download) == [4] * 4
        assert long.task.done() and doubled.done()


async def test_a_writer_on_another_stream_waits_on_the_device_for_a_reader(gpu):
    async with ms.open_device("torch:cpu") as device:
        first, second = device.stream(), device.stream()
        x = second.upload(np.ones(4))
        long = Long(gpu, first, x)
        second.upload(np.zeros(4), out=x)
        await issued(second.record())
        long.finish()
        assert list(await long.out.numpy()) == [2] * 4


async def test_a_task_ends_after_its_predecessor_even_if_that_ones_news_is_slow(gpu):
    async with ms.open_device("torch:cpu") as device:
        long = Long(gpu, device.stream(), device.zeros(1))
        await issued(long.task)
        long.native_stream.news.clear()
        reader = device.stream().submit(ops.add, long.out, 1)
        await issued(reader)
        long.finish()
        with trio.move_on_after(0.05):
            await reader
        assert not reader.done()
        long.native_stream.news.set()


async def test_a_long_kernel_delays_no_news_but_of_what_follows_it(gpu):
    async with ms.open_device("torch:cpu", workers=1) as device:
        slow, other = device.stream(), device.stream()
        hold = Hold(slow)
        before = slow.submit(ops.add, np.ones(4), 1)
        long = Long(gpu, slow, before.out)
        hold.release()
        await issued(long.task)
        await before
        for _ in range(2 * native_streams.MOST_STREAMS):
            assert list(await ops.add(before.out, 1, stream=other).numpy()) == [3] * 4
        assert await other.run(np.sum, before.out) == 8
        assert not long.task.done()
        long.finish()


async def test_each_stream_keeps_a_native_stream_of_its_own(gpu):
    seen = []
    note = ms.kernel(lambda: seen.append(gpu.current_stream()), device="torch", outputs=0)
    async with ms.open_device("torch:cpu") as device:
        streams = [device.stream(), device.stream(), device.stream(priority=-5)]
        for stream in streams * 2:
            await stream.submit(note)
    assert seen[:3] == seen[3:] and len(set(seen)) == 3
    assert [each.priority for each in seen[:3]] == [0, 0, -1]


async def test_streams_beyond_the_native_ones_share_them_in_order(gpu, monkeypatch):
    monkeypatch.setattr(native_streams, "MOST_STREAMS", 3)
    async with ms.open_device("torch:cpu") as device:
        streams = [device.stream() for _ in range(10)]
        totals = [stream.upload(np.zeros(2)) for stream in streams]
        for step in range(200):
            ops.add(totals[step * 3 % 10], 1, out=totals[step * 3 % 10], stream=streams[step % 7])
        assert [(await total.numpy())[0] for total in totals] == [20] * 10
    assert len(gpu.streams) <= 3 + 2  # With the default one, and the one for allocating.


async def test_small_kernels_share_a_fence_and_the_last_is_not_forgotten(gpu, monkeypatch):
    monkeypatch.setattr(executor, "BATCH_NS", 10**12)
    async with ms.open_device("torch:cpu") as device:
        stream, x = device.default_stream, device.zeros(4)
        hold = Hold(stream)
        await hold.started()
        events = gpu.events
        for _ in range(200):
            x += 1
        hold.release()
        await eventually(lambda: device.statistics().tasks.unfinished == 0)
        assert gpu.events - events == 1
        assert list(await x.numpy()) == [200] * 4


async def test_staging_memory_is_held_until_the_copy_completes_and_no_longer(gpu):
    async with ms.open_device("torch:cpu") as device:
        stream = device.default_stream
        long = Long(gpu, stream, device.zeros(1))
        download = stream.download(stream.upload(np.arange(5)))
        await issued(download)
        assert len(gpu.pinned_blocks) == 2
        long.finish()
        assert list(await download) == [0, 1, 2, 3, 4]
        await eventually(lambda: not gpu.pinned_blocks)


async def test_host_work_waits_for_completion_and_holds_no_worker_meanwhile(gpu):
    on_cpu = ms.kernel(lambda x: x + 1)
    async with ms.open_device("torch:cpu", workers=1) as device:
        long = Long(gpu, device.stream(), device.zeros(3))
        total = device.stream().submit(np.sum, long.out)
        places = ops.flatnonzero(long.out, stream=device.stream())
        backed_off = on_cpu(long.out, stream=device.stream())
        await issued(long.task)
        assert await device.stream().run(abs, -1) == 1
        assert not total.done() and not places.shape_known
        long.finish()
        assert await total == 3
        assert list(await places.numpy()) == [0, 1, 2]
        assert list(await backed_off.numpy()) == [2] * 3


async def test_a_kernel_of_unknown_shape_holds_no_worker_while_the_device_runs_it(gpu):
    stalls = []

    @ms.kernel(device="torch")
    def slowly(x):
        stalls.append(gpu.stall())
        return x + 1

    async with ms.open_device("torch:cpu", workers=1) as device:
        task = device.stream().submit(slowly, np.ones(2))
        await issued(task)
        assert await device.stream().run(abs, -1) == 1
        assert not task.done()
        stalls[0].set()
        assert list(await task.out.numpy()) == [2, 2]


async def test_a_release_hook_waits_for_completion(gpu):
    stalls, released = [], threading.Event()
    kernel = ms.Kernel("hooked", infer=lambda x: x)

    @kernel.planner(device="torch")
    def plan(x, *, out):
        return ms.Plan(lambda x, *, out: stalls.append(gpu.stall()), release=released.set)

    async with ms.open_device("torch:cpu") as device:
        task = device.default_stream.submit(kernel, device.zeros(1))
        await issued(task)
        device.plans.clear()
        assert not released.is_set()
        stalls[0].set()
        await eventually(released.is_set)


async def test_a_collective_waits_for_completion(gpu):
    async def worker(comm):
        long = Long(gpu, comm.device.stream(), comm.device.zeros(2))
        total = comm.all_reduce(long.out)
        await issued(long.task)
        long.finish()
        return list(await total.numpy())

    assert await ms.run_ranks(worker, size=2, device="torch:cpu") == {0: [2, 2], 1: [2, 2]}


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
async def test_a_task_that_issues_nothing_keeps_its_place(gpu, how):
    broken = ms.kernel(lambda x, *, out: 1 / 0, device="torch", infer=lambda x: x)
    async with ms.open_device("torch:cpu") as device:
        first, second, third = (device.stream() for _ in range(3))
        x = device.zeros(2)
        long = Long(gpu, first, x)
        hold = Hold(second)
        middle = second.submit(broken, device.zeros(2), out=x)
        if how == "is cancelled":
            middle.cancel()
        hold.release()
        last = third.submit(ops.full, 2, 7.0, out=x)
        await issued(last if how == "fails" else long.task)
        assert not last.done()
        long.finish()
        assert list(await long.out.numpy()) == [1, 1]
        assert list(await x.numpy()) == [7, 7]
        with pytest.raises((ZeroDivisionError, ms.TaskCancelled)):
            await middle


async def test_a_fault_fails_the_device_and_still_lets_it_close(gpu):
    async with ms.open_device("torch:cpu") as device:
        long = Long(gpu, device.stream(), device.zeros(1))
        await issued(long.task)
        gpu.fault = "an illegal memory access"
        long.finish()
        with pytest.raises(ms.DeviceError, match="illegal memory access"):
            await long.task
        with pytest.raises(ms.DeviceError, match="illegal memory access"):
            await device.stream().run(abs, -1)


async def test_a_fault_between_tasks_fails_the_next(gpu):
    async with ms.open_device("torch:cpu") as device:
        x = device.zeros(1)
        await device.synchronize()
        gpu.fault = "unspecified launch failure"
        for error in (RuntimeError, ms.DeviceError):
            with pytest.raises(error, match="launch failure"):
                await device.default_stream.submit(ops.add, x, 1)


async def test_events_and_traces_have_the_times_of_the_device(gpu):
    async with ms.open_device("torch:cpu") as device:
        stream, x = device.default_stream, device.zeros(1)
        with ms.trace():
            start = stream.record()
            long = Long(gpu, stream, x)
            after = stream.submit(ops.add, long.out, 1)
            end = stream.record()
            await issued(end)
            await start
            await trio.sleep(0.02)  # On the host, all four were over before this began.
            long.finish()
            await end
        assert start.elapsed_time(end) >= 19
        assert after.node.ended >= after.node.started >= long.task.node.ended
        assert long.task.node.ended - start.node.ended >= 19e6


def test_the_clock_follows_the_device_but_never_into_the_impossible(monkeypatch):
    class Stamp(float):
        def synchronize(self):
            pass

        def elapsed_time(self, other):
            return other - self

    class Driver:
        def record(self, stream):
            return Stamp(0)

    now = 0
    monkeypatch.setattr(clock, "perf_counter_ns", lambda: now)
    times = clock.Clock(Driver())
    times.calibrate(None)
    now = 10_000_000
    assert times.time_of(Stamp(3), recorded=1_000_000) == 3_000_000
    assert times.time_of(Stamp(12), recorded=1_000_000) == now  # The device's runs fast.
    now = 20_000_000
    assert times.time_of(Stamp(13), recorded=0) == 11_000_000
    assert times.time_of(Stamp(14), recorded=15_000_000) == 15_000_000  # And now slow.


async def test_a_wrapped_tensor_is_read_after_the_work_that_its_owner_has_queued(gpu):
    tensor = torch.zeros(3)
    async with ms.open_device("torch:cpu") as device:
        with gpu.stream(gpu.Stream()):
            over = gpu.stall()
            tensor += 5
            x = device.wrap(tensor)
        total = device.stream().submit(ops.sum, x)
        await device.stream().submit(ops.ones, 1)
        over.set()
        assert await total.out.numpy() == 15


async def test_debug_completes_each_task_inside_its_submit(gpu):
    async with ms.open_device("torch:cpu", debug=True) as device:
        task = device.default_stream.submit(ops.add, np.ones(2), 1)
        assert task.done()
        assert list(await task.out.numpy()) == [2, 2]


@pytest.mark.parametrize("awaited", ["stream", "event"])
async def test_wait_for_ends_with_the_users_own_work_or_when_cancelled(gpu, awaited):
    stream = gpu.Stream()
    with gpu.stream(stream):
        over = gpu.stall()
    target = stream if awaited == "stream" else stream.record_event()
    async with background(ms.wait_for, target) as job:
        with trio.move_on_after(0.005) as scope:
            await ms.wait_for(target)
        assert scope.cancelled_caught and not job.finished
        over.set()
    gpu.fault = "device-side assert"
    with pytest.raises(ms.DeviceError, match="device-side assert"):
        await ms.wait_for(target)


async def test_each_native_stream_has_one_workspace_however_many_workers_drive_it(gpu):
    async with ms.open_device("torch:cpu", workers=4) as device:
        streams, x = [device.stream() for _ in range(4)], ops.ones((2, 2))
        barrier = threading.Barrier(4)
        for turn in range(4):
            for stream in streams[turn:] + streams[:turn]:
                stream.submit(barrier.wait, PATIENCE)  # So each stream is on another worker.
                ops.matmul(x, x, stream=stream)
            await device.synchronize()
    assert len(gpu.workspaces) == 4


async def test_no_thread_makes_a_context_on_another_gpu(gpu):
    async with ms.open_device("torch:cpu") as device:
        async with (device.zeros(3) + 1).borrow(write=True):
            pass
        await ms.wait_for(gpu.Stream())
    assert not gpu.strayed


@pytest.mark.parametrize("name", ["nonzero", "flatnonzero", "argwhere", "unique"])
async def test_an_op_that_counts_sleeps_while_the_device_is_behind(gpu, name, monkeypatch):
    async with ms.open_device("torch:cpu") as device:
        long = Long(gpu, device.default_stream, device.zeros(3))
        await issued(long.task)
        long.finish()
        await long.task
        over, sleeping = gpu.stall(long.native_stream), threading.Event()
        settle = builders.settle
        monkeypatch.setattr(builders, "settle", lambda at: (sleeping.set(), settle(at)))
        getattr(ops, name)(long.out)
        await eventually(lambda: gpu.spun or sleeping.is_set())
        over.set()
    assert not gpu.spun
