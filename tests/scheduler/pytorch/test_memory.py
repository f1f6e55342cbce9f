"""A PyTorch device's segments, its pinned memory, and memory that is somebody else's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import millstream as ms
from millstream import ops
from support import background, conformance, eventually
from support.fake_gpu import Long
from support.settings import TORCH_SETTINGS

KIB, MIB = 1 << 10, 1 << 20
on_torch = conformance(settings=TORCH_SETTINGS)


@pytest.mark.parametrize("small", [512, 2 * MIB])
@conformance(settings=TORCH_SETTINGS, memory_limit=40 * MIB)
async def test_small_survivors_do_not_pin_the_segments_of_large_buffers(device, small):
    kept = []
    for size in range(20, 26):
        device.empty(size * MIB, "uint8")
        kept.append(device.empty(small, "uint8"))
    assert device.statistics().memory.in_use == 6 * small


async def test_a_large_segment_is_still_split_when_nothing_else_fits(gpu):
    async with ms.open_device("torch:cpu", memory_limit=12 * MIB) as device:
        device.empty(12 * MIB, "uint8")
        kept = [device.empty(size * MIB, "uint8") for size in (8, 1, 1, 1, 1)]
        assert device.statistics().memory.buffers == len(kept)


@on_torch
async def test_a_complex_part_is_aligned_as_pytorch_needs(device):
    _, parts = device.allocate_contiguous(
        [(1, "float64"), (9, "complex128"), (1, "float32"), (9, "complex64")]
    )
    for part in parts[1::2]:
        part.fill(1j)
        assert list(await (part * part).numpy()) == [-1] * 9


@conformance(settings=TORCH_SETTINGS[:1])
async def test_a_misaligned_complex_number_is_refused_however_it_comes(device):
    odd = np.zeros(9)
    odd = odd[(odd.ctypes.data % 16 == 0) :][:8].view("complex128")
    for source in (odd, torch.from_numpy(odd)):
        with pytest.raises(ms.DTypeError, match=r"aligned|multiple of 16"):
            device.wrap(source)


async def test_a_new_segment_on_a_busy_stream_makes_only_its_users_wait(gpu):
    others = [gpu.stall(gpu.Stream(priority=-1)) for _ in range(32)]  # The whole ring.
    async with ms.open_device("torch:cpu", workers=2) as device:
        sizes = [4, 4, 3 * MIB, 3 * MIB]
        tasks = [device.stream().submit(ops.ones, size, "uint8") for size in sizes]
        assert await device.stream().run(abs, -1) == 1
        assert not any(task.done() for task in tasks)
        for over in others:
            over.set()
        assert [await task.out.sum().numpy() for task in tasks] == sizes


async def test_a_full_gpu_and_a_fault_are_not_blamed_on_the_limit(gpu):
    async with ms.open_device("torch:cpu", memory_limit=64 * MIB) as device:
        gpu.room = 8 * MIB
        with pytest.raises(ms.OutOfMemoryError, match="higher limit won't help") as caught:
            device.empty(16 * MIB, "uint8")
        assert isinstance(caught.value.__cause__.__cause__, torch.OutOfMemoryError)
        with pytest.raises(ms.OutOfMemoryError, match="raise memory_limit") as caught:
            device.empty(65 * MIB, "uint8")
        assert caught.value.__cause__ is None
        gpu.fault = "an illegal memory access"
        with pytest.raises(ms.DeviceError, match="illegal memory access"):
            device.empty(1)


async def test_queued_copies_pin_no_more_than_the_budget_and_starve_no_other_stream(gpu):
    rows = np.random.default_rng(0).integers(0, 255, (40, 100 * KIB), "uint8")
    async with ms.open_device("torch:cpu", memory_limit=MIB) as device:
        stream, x = device.stream(), device.empty(100 * KIB, "uint8")
        long = Long(gpu, stream, device.zeros(1))
        downloads = [stream.download(stream.upload(row, out=x)) for row in rows]
        await eventually(lambda: len(gpu.pinned_blocks) == 8)
        assert await device.stream().upload(np.ones(1)).numpy() == 1
        long.finish()
        assert_array_equal([await each for each in downloads], rows)
    assert gpu.most_pinned < MIB


async def test_a_copy_larger_than_the_budget_goes_in_pieces(gpu):
    array = np.random.default_rng(0).random((700, 801))
    async with ms.open_device("torch:cpu", memory_limit=MIB) as device:
        x = device.wrap(torch.empty(801, 700, dtype=torch.float64)).T
        device.default_stream.upload(array, out=x)
        assert_array_equal(await x[::-1].numpy(), array[::-1])
    assert gpu.most_pinned <= MIB


class Foreign:
    """Another library's array, on an accelerator."""

    def __init__(self, array, versioned=True):
        self._array, self._versioned = array, versioned

    def __dlpack_device__(self):
        return 12, 0

    def __dlpack__(self, **options):
        if options and not self._versioned:
            raise TypeError("It takes no keywords.")
        return self._array.__dlpack__(**options)


async def test_a_dlpack_object_is_inspected_before_pytorch_takes_it(gpu):
    array, frozen = np.arange(4.0), np.arange(4.0)
    frozen.flags.writeable = False
    async with ms.open_device("torch:cpu") as device:
        for source, reason in [
            (array[::-1], "host's memory"),
            (Foreign(array[::-1]), "negative strides"),
            (Foreign(array[::-1], versioned=False), "negative strides"),
        ]:
            with pytest.raises(ms.DTypeError, match=reason):
                device.wrap(source)
        read_only = device.wrap(Foreign(frozen))
        with pytest.raises(ms.UsageError, match="read-only"):
            read_only.fill(0)
        ops.add(read_only[:2], 10, out=device.wrap(Foreign(array[::2], versioned=False)))
    assert list(array) == [10, 1, 11, 3]


@on_torch
async def test_a_native_borrow_is_the_buffers_own_tensor(device):
    x = ops.ones((2, 3), "bfloat16") * 2
    async with x.T.borrow(write=True, native=True) as tensor:
        assert (tensor.dtype, tensor.stride()) == (torch.bfloat16, (1, 3))
        tensor[0] += 1
        tensor.requires_grad_()
    x += 1
    assert (await x.numpy()).tolist() == [[4, 3, 3]] * 2
    with pytest.raises(ms.UsageError, match="Borrow a copy"):
        async with x[::-1].borrow(native=True):
            pass
    assert await (x.sum()).numpy() == 20


async def test_the_cpu_device_wraps_a_bfloat16_tensor_and_lends_numpy_as_its_own():
    tensor = torch.ones(2, dtype=torch.bfloat16)
    async with ms.open_device() as cpu, cpu.wrap(tensor).borrow(write=True, native=True) as array:
        array += array
    assert isinstance(array, np.ndarray) and tensor.tolist() == [2, 2]


@pytest.mark.parametrize("write", [False, True])
async def test_tasks_wait_for_what_a_native_borrow_queued_but_the_loop_does_not(gpu, write):
    async with ms.open_device("torch:cpu") as device:
        x = ops.ones(2)
        with gpu.stream(gpu.Stream()):
            async with x.borrow(write=write, native=True) as tensor:
                over = gpu.stall()
                seen = tensor.add_(1).clone() if write else tensor + 1
        task = device.default_stream.submit(ops.multiply, x, 5, out=x)
        await device.stream().submit(ops.ones, 1)
        assert not task.done() and not gpu.most_pinned
        over.set()
        assert list(await x.numpy()) == [10 if write else 5] * 2
    assert seen.tolist() == [2, 2]


async def test_a_fault_in_what_a_native_borrow_queued_spoils_the_buffer(gpu):
    with pytest.raises((RuntimeError, ExceptionGroup)):
        async with ms.open_device("torch:cpu") as device:
            x = device.zeros(2)
            async with x.borrow(write=True, native=True):
                over = gpu.stall()
            gpu.fault = "device-side assert"
            over.set()
            await x.numpy()
    assert device.statistics().tasks.failed == 1


async def test_a_borrowed_copy_is_fetched_and_returned_off_the_loop(gpu):
    async def change(x):
        async with x.borrow(write=True) as array:
            stalls.extend(map(gpu.stall, gpu.streams))
            array += 1

    async with ms.open_device("torch:cpu") as device:
        x = device.zeros(2)
        await device.synchronize()
        stalls = [gpu.stall(gpu.Stream()) for _ in range(32)]
        async with background(change, x):
            assert await device.stream().run(abs, -1) == 1
            for over in stalls:
                over.set()
        for over in stalls:
            over.set()
        assert list(await x.numpy()) == [1, 1]
