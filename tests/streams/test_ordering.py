import gc
import weakref

import numpy as np
import pytest

import millstream as ms
from millstream import ops, writes
from support import Hold, assert_linear, background, conformance


@conformance
async def test_a_reader_waits_for_a_writer_on_another_stream(device):
    first, second = device.stream(), device.stream()
    hold = Hold(first)
    x = first.upload(np.arange(3))
    y = ops.add(x, 1, stream=second)
    hold.release()
    assert (await y.numpy()).tolist() == [1, 2, 3]


@conformance
async def test_a_refill_waits_for_a_reader(device):
    first, second = device.stream(), device.stream()
    x = first.upload(np.ones(4))
    hold = Hold(second)
    total = ops.sum(x, stream=second)
    first.upload(np.zeros(4), out=x)
    await hold.started()
    hold.release()
    assert await total.numpy() == 4
    assert not (await x.numpy()).any()


@pytest.mark.parametrize(
    ("held", "other", "conflict"),
    [
        (np.s_[:2], np.s_[2:], False),
        (np.s_[:, ::2], np.s_[:, 1::2], False),
        (np.s_[:, 0], np.s_[::-1, 3], False),
        (np.s_[::2, ::2], np.s_[1::2], False),
        (np.s_[1:1], np.s_[:], False),
        (np.s_[:, 0], np.s_[3], True),
        (np.s_[:3], np.s_[2:], True),
        (np.s_[...], np.s_[1, 1, ...], True),
    ],
)
@conformance
async def test_views_conflict_only_if_they_share_a_byte(device, held, other, conflict):
    x = device.zeros((4, 4))
    hold = Hold(device.stream(), writes(x[held]))
    task = device.stream().submit(np.ndarray.fill, writes(x[other]), 1)
    await hold.started()
    if conflict:
        assert "waits for" in device.describe()
        assert not task.done()
    else:
        await task
    hold.release()


@conformance
async def test_readers_do_not_wait_for_each_other(device):
    x = device.zeros(2)
    hold = Hold(device.stream(), x)
    assert await device.stream().submit(len, x) == 2
    hold.release()


@conformance
async def test_numpy_gives_the_values_as_of_the_call_and_waits_on_no_stream(device):
    stream = device.default_stream
    early = Hold(stream)
    x = stream.upload([1])
    reading = x.numpy()
    stream.upload([2], out=x)
    late = Hold(stream)
    early.release()
    assert (await reading).tolist() == [1]
    assert (await x.numpy()).tolist() == [2]
    late.release()


@conformance
async def test_download_is_in_stream_order(device):
    stream = device.stream()
    x = stream.upload([1])
    hold = Hold(stream)
    download = stream.download(x)
    await hold.started()
    assert not download.done()
    hold.release()
    assert (await download).tolist() == [1]


@conformance
async def test_upload_takes_a_snapshot_and_numpy_gives_a_copy(device):
    stream = device.stream()
    hold = Hold(stream)
    array = np.ones(3)
    uploaded, operand = stream.upload(array), ops.add(array, 0, stream=stream)
    array[:] = 9
    hold.release()
    (await uploaded.numpy())[:] = 7
    assert (await uploaded.numpy()).tolist() == (await operand.numpy()).tolist() == [1, 1, 1]


@pytest.mark.parametrize("whole_device", [False, True])
@conformance
async def test_synchronize_waits_only_for_what_came_before_it(device, whole_device):
    stream = device.stream()
    before = Hold(stream)
    async with background((device if whole_device else stream).synchronize) as job:
        await before.started()
        assert not job.finished
        after = Hold(stream)
        before.release()
    assert not after.task.done()
    after.release()


@conformance
async def test_a_stream_that_is_dropped_finishes_its_tasks_and_is_collected(device):
    stream = device.stream()
    hold = Hold(stream)
    task = stream.submit(abs, -1)
    alive = weakref.ref(stream)
    del stream
    hold.release()
    assert await task == 1
    gc.collect(1)
    assert alive() is None


@conformance
async def test_many_views_and_readers_do_not_pile_up(device):
    x = device.zeros(1000)
    for start in range(300):
        await device.stream().submit(len, x[start : start + 5])
        await device.stream().submit(len, x)
    assert len(x.region.accesses()) < 100
    assert len(x.region.readers) < 100


async def test_a_wide_view_does_not_slow_the_queued_rows_within_it():
    async def program(rows):
        x, hold = device.zeros((rows, 4)), Hold(device.default_stream)
        x[1:] = 1
        for row in x:
            row += 1
        hold.release()
        await device.synchronize()

    async with ms.open_device() as device:
        await assert_linear(program, 100)
