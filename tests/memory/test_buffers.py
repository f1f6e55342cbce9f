import gc

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import Hold, assert_linear, background, checkpoint, conformance

KIB = 1024


def in_use(device):
    return device.statistics().memory.in_use


@conformance
async def test_the_last_reference_frees_and_trim_gives_the_cache_back(device):
    x = device.zeros(1000, "uint8")
    view = x[1:]
    del x
    assert in_use(device) == 1024
    del view
    memory = device.statistics().memory
    assert (memory.in_use, memory.peak) == (0, 1024)
    assert memory.reserved > 0
    await device.synchronize()
    device.trim()
    assert device.statistics().memory.reserved == 0


@conformance
async def test_free_closes_all_views_but_harms_no_submitted_task(device):
    hold = Hold(device.default_stream)
    x = device.default_stream.upload(np.arange(4))
    view = x[1:]
    total = ops.sum(view)
    x.free()
    x.free()
    with pytest.raises(ms.ClosedError, match="free"):
        view + 1
    hold.release()
    assert await total.numpy() == 6


@conformance
async def test_a_slow_reader_keeps_its_values_and_delays_nobody(device):
    producer, slow = device.stream(), device.stream()
    x = producer.upload(np.ones(100))
    hold = Hold(slow)
    total = ops.sum(x, stream=slow)
    del x
    assert (await producer.upload(np.zeros(100)).numpy()).sum() == 0
    hold.release()
    assert await total.numpy() == 100


@conformance
async def test_a_stream_reuses_its_own_temporaries_while_running_ahead(device):
    with device.stream() as stream:
        hold = Hold(stream)
        x = device.zeros(1 << 17)
        for _ in range(50):
            x = x + 1
    assert device.statistics().memory.reserved <= 4 << 20
    hold.release()
    assert (await x.numpy())[0] == 50


@pytest.mark.parametrize("sizes", [[16] * 40, [4, 24, 8, 30, 1, 17, 31, 2] * 5])
@conformance(memory_limit=64 * KIB)
async def test_running_ahead_never_runs_out_of_memory(device, sizes):
    producer, consumer = device.stream(), device.stream()
    hold = Hold(consumer)
    totals = device.zeros(len(sizes), "int64")
    for number, size in enumerate(sizes):
        temporary = producer.upload(np.full(size * KIB // 8, number))
        ops.max(temporary, out=totals[number, ...], stream=consumer)
        del temporary
        assert device.statistics().memory.reserved <= 64 * KIB
    await hold.started()
    await checkpoint()
    hold.release()
    assert (await totals.numpy()).tolist() == list(range(len(sizes)))


@conformance(memory_limit=8 * KIB)
async def test_a_wait_for_memory_shows_in_a_deadlock_report(device):
    async def greedy(array):
        await device.stream().upload(np.ones(KIB)).numpy()

    stream = device.stream()
    x = device.zeros(KIB)
    first = Hold(stream)
    task = stream.submit(greedy, x)
    x.free()
    first.release()
    with pytest.raises(ms.DeadlockError, match="waits for memory from 'greedy'"):
        await task


@conformance(memory_limit=64 * KIB)
async def test_out_of_memory_names_the_biggest_buffers(device):
    hog = device.empty(48 * KIB, "uint8")
    with pytest.raises(ms.OutOfMemoryError) as caught:
        device.empty(32 * KIB, "uint8")
    for part in ("48.0 KiB live", "cached", "largest free", "test_buffers.py:", "hog = device"):
        assert part in str(caught.value)
    hog.free()
    assert device.empty(64 * KIB, "uint8").nbytes == 64 * KIB


@conformance(memory_limit=64 * KIB)
async def test_garbage_is_collected_before_giving_up(device):
    gc.disable()
    try:
        cycle = [device.empty(48 * KIB, "uint8")]
        cycle.append(cycle)
        del cycle
        assert device.empty(48 * KIB, "uint8").nbytes == 48 * KIB
    finally:
        gc.enable()


@conformance
async def test_contiguous_parts_lie_side_by_side(device):
    whole, (a, b) = device.allocate_contiguous([((2, 2), "float32"), (3, "float32")])
    assert (whole.shape, whole.dtype, a.shape, b.shape) == ((7,), "float32", (2, 2), (3,))
    ops.atomic_clean(whole)
    b += 2
    assert (await whole.numpy()).tolist() == [0, 0, 0, 0, 2, 2, 2]


@conformance
async def test_parts_of_mixed_dtypes_are_aligned_within_bytes(device):
    whole, (a, b) = device.allocate_contiguous([(3, "int8"), (1, "int32")])
    assert (whole.shape, whole.dtype) == ((8,), "uint8")
    ops.atomic_clean(whole)
    a += 1
    b -= 1
    assert (await whole.numpy()).tolist() == [1, 1, 1, 0, 255, 255, 255, 255]


@conformance
async def test_free_parts_keeps_views_in_place_and_in_order(device):
    hold = Hold(device.default_stream)
    whole, parts = device.allocate_contiguous([(KIB, "float32")] * 4)
    device.default_stream.upload(np.arange(4 * KIB, dtype="float32"), out=whole)
    kept = device.free_parts(whole, keep=[parts[3], parts[1][:4], parts[1][4:8]])
    assert in_use(device) == 4 * KIB + 512
    for gone in (whole, parts[0], parts[1]):
        with pytest.raises(ms.ClosedError):
            gone + 1
    others = [device.zeros(KIB, "float32") for _ in range(3)]
    hold.release()
    await device.synchronize()
    assert [(await part[1:].numpy())[0] for part in kept] == [3 * KIB + 1, KIB + 1, KIB + 5]
    assert kept[0] is parts[3]
    del others
    parts[3].free()
    assert in_use(device) == 512


@conformance
async def test_free_parts_refuses_a_stranger_and_frees_nothing(device):
    whole = device.zeros(4)
    with pytest.raises(ValueError, match="views of the buffer"):
        device.free_parts(whole, keep=[device.zeros(4)])
    assert not (await whole.numpy()).any()


@conformance
async def test_to_is_an_ordered_copy(device):
    async with ms.open_device() as other:
        hold = Hold(device.default_stream)
        x = device.default_stream.upload(np.array([3, 1, 3]))
        there = x.to(other)
        into = x[::-1].to(other, out=other.empty(3, "float64"))
        unknown = ops.unique(x).to(other)
        x += 10
        assert x.to(device) is x
        with pytest.raises(ms.ShapeError):
            x.to(other, out=there[1:])
        hold.release()
        assert (await there.to(device).numpy()).tolist() == [3, 1, 3]
        assert (await into.numpy()).tolist() == [3, 1, 3]
        assert (await unknown.numpy()).tolist() == [1, 3]


@conformance
async def test_a_failure_crosses_devices_with_the_data(device):
    async with ms.open_device() as other:
        x = device.zeros(1)
        device.default_stream.submit(lambda array: 1 / 0, ms.writes(x))
        with pytest.raises(ZeroDivisionError):
            await x.to(other).numpy()


class Exporter:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("present", [np.asarray, lambda array: array[::-1], Exporter])
async def test_wrap_shares_the_callers_memory(present):
    array = np.arange(4.0)
    async with ms.open_device() as device:
        x = device.wrap(present(array))
        x[1:3] += 10
        assert in_use(device) == 0
    assert array.tolist() == [0, 11, 12, 3]


async def test_wrap_guards_its_ownership_rules():
    array = np.zeros(4)
    async with ms.open_device() as device:
        evens, odds = device.wrap(array[::2]), device.wrap(array[1::2])
        with pytest.raises(ms.MillstreamError, match="wrapped already"):
            device.wrap(array)
        hold = Hold(device.stream(), ms.writes(evens))
        del evens, odds
        again = device.wrap(array).numpy()
        await hold.started()
        hold.args[0][:] = 5
        hold.release()
        assert (await again).tolist() == [5, 0, 5, 0]

        frozen = device.wrap(np.broadcast_to(1.0, (3,)))
        assert await ops.sum(frozen).numpy() == 3
        with pytest.raises(ms.MillstreamError, match="read-only"):
            frozen[1:] += 1
        with pytest.raises(TypeError, match="upload"):
            device.wrap([1, 2])


@conformance
async def test_a_borrow_is_ordered_like_a_task(device):
    x = device.default_stream.upload(np.ones(3))
    async with x.borrow(write=True) as array:
        doubled = x * 2
        await checkpoint()
        array += 1
    async with doubled.borrow() as array:
        assert array.tolist() == [4, 4, 4]
        assert not array.flags.writeable


@conformance
async def test_awaiting_a_conflict_inside_a_borrow_is_a_deadlock(device):
    x = device.zeros(1)
    async with x.borrow(write=True):
        with pytest.raises(ms.DeadlockError):
            await x.numpy()


@conformance
async def test_a_borrow_that_is_cancelled_or_fails_leaves_nothing_held(device):
    x = device.zeros(1)
    hold = Hold(device.stream(), ms.writes(x))

    async def borrow():
        async with x.borrow(write=True):
            pass

    async with background(borrow) as job:
        job.cancel()
    hold.release()
    assert await x.numpy() == 0
    Hold(device.stream(), ms.writes(x)).release(error=KeyError())
    with pytest.raises(KeyError):
        await borrow()


async def test_wrapping_many_arrays_takes_linear_time():
    async def program(count):
        rows = np.zeros((count, 4))
        buffers = [device.wrap(row) for row in rows]
        with pytest.raises(ms.UsageError, match="wrapped already"):
            device.wrap(rows[count // 2, 1:])
        buffers.clear()
        device.wrap(rows)

    async with ms.open_device() as device:
        await assert_linear(program, 100)


@conformance
async def test_a_slip_with_memory_says_how_to_mend_it_and_loses_none(device):
    whole, (part, _) = device.allocate_contiguous([((2, 2), "int8"), (3, "int8")])
    for message, slip in {
        r"keep=\[part\]": lambda: device.free_parts(whole, keep=part),
        "64": lambda: device.empty((1,) * 65),
        "too large": lambda: device.empty((0, 2**62, 8)),
        "numpy": lambda: f"{whole[0]:.3f}",
        r"numpy\(": whole.item,
    }.items():
        with pytest.raises(ms.MillstreamError, match=message):
            slip()
    assert f"{whole}" == repr(whole)


@conformance
async def test_a_freed_part_is_reused_while_its_neighbour_is_still_in_use(device):
    whole, parts = device.allocate_contiguous([(4 * KIB, "uint8")] * 2)
    hold = Hold(device.default_stream)
    parts[1] += 1
    first, _second = device.free_parts(whole, keep=parts)
    freed = first.lease.block
    first.free()
    assert device.empty(4 * KIB, "uint8").lease.block is freed
    hold.release()


async def test_a_freed_result_stays_freed_when_its_memory_serves_the_next():
    async with ms.open_device() as device:
        x = device.default_stream.upload([1.0, 2.0])
        for _ in range(3):
            x + 1
            freed = x + 2
            view = freed[1:]
            freed.free()
            later = x + 3
            with pytest.raises(ms.ClosedError):
                view + 1
            del freed, view
            x + 4
            assert (await later.numpy()).tolist() == [4, 5]


async def test_a_buffer_keeps_its_own_dtype_of_two_that_are_equal():
    async with ms.open_device() as device:
        for kind in (np.longlong, np.long, np.longlong):
            x = device.default_stream.upload(np.zeros((7, 11), kind))
            assert x.dtype.type is x[1:, ::2].dtype.type is (await x.numpy()).dtype.type is kind
