"""What a user does with a PyTorch device, on each that there is."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import ml_dtypes  # noqa: F401 - it gives NumPy the name "bfloat16".
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import millstream as ms
from millstream import ops
from millstream.scheduler.backends.pytorch.drivers import Accelerator
from support import conformance, on_each_loop
from support.settings import HAS_GPU, TORCH_SETTINGS

on_torch = conformance(settings=TORCH_SETTINGS)
on_real_devices = conformance(settings=[each for each in TORCH_SETTINGS if not each.fake_gpu])
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="There is no GPU.")


def place(device):
    return device.kind.removeprefix("torch:")


def test_pytorch_is_imported_only_when_used_and_its_absence_is_explained():
    program = """
import sys, trio, millstream as ms
async def main():
    async with ms.open_device("cpu") as device:
        await (device.zeros(1) + 1).numpy()
    assert "torch" not in sys.modules
    sys.modules["torch"] = None
    await ms.open_device("torch:cpu")
trio.run(main)
"""
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "DeviceError" in errors and "pip install 'millstream[torch]'" in errors


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        *((kind, "names no PyTorch device") for kind in ("torch", "torch:gpu", "torch:meta")),
        *((f"torch:cpu:{index}", "index must be 0") for index in (1, -1, "", "x")),
        ("torch:cuda:99", "index must be" if HAS_GPU else "finds no cuda device"),
    ],
)
async def test_a_bad_kind_is_refused_at_opening(kind, message):
    with pytest.raises(ms.DeviceError, match=message):
        await ms.open_device(kind)


ODD_DTYPES = ["uint32", "datetime64[s]", "S3", ">f4", "longdouble", [("a", "i1"), ("b", "f8")]]


@pytest.mark.parametrize("dtype", ["float32", "bool", "bfloat16", *ODD_DTYPES], ids=str)
@on_torch
async def test_layouts_and_dtypes_that_pytorch_lacks_work_everywhere(device, dtype):
    stream, array = device.default_stream, np.arange(12).reshape(3, 4).astype(dtype)
    x = stream.upload(array)
    for view in (np.s_[::-1, ::-2], np.s_[1, 2, ...], np.s_[:0], np.s_[:, 1]):
        assert_array_equal(await x[view].numpy(), array[view], strict=True)
        assert_array_equal(await x[view].copy().numpy(), array[view], strict=True)
    stream.upload(array[0], out=x[1, ::-1])
    array[1, ::-1] = array[0]
    x[::-1, 0] = x[:, 1]
    array[::-1, 0] = array[:, 1]
    ops.atomic_clean(x[2, ::-2])
    array[2, ::-2] = np.zeros((), dtype)
    stream.submit(np.copyto, ms.writes(x[0, ::-1]), x[2])
    array[0, ::-1] = array[2]
    assert_array_equal(await x.numpy(), array, strict=True)


@on_torch
async def test_a_result_is_cast_into_a_dtype_that_pytorch_lacks(device):
    out = device.empty(3, ">f8")
    ops.add(device.default_stream.upload(np.arange(3, dtype="float32")), 1, out=out[::-1])
    assert list(await out.numpy()) == [3, 2, 1]


@on_torch
async def test_what_the_device_lacks_backs_off_with_one_warning_and_shows_in_the_trace(
    device, tmp_path
):
    @ms.kernel(infer=lambda x, total: x)
    def reverse(x, total, *, out):
        out[...] = x[::-1]
        total += x.sum()

    x, total = device.default_stream.upload(np.arange(3.0)), device.zeros(())
    with warnings.catch_warnings(record=True) as caught, ms.trace() as trace:
        warnings.simplefilter("always")
        results = [reverse(each, ms.writes(total)) + 1 for each in (x, x[1:])]
        assert [list(await each.numpy()) for each in results] == [[3, 2, 1], [3, 2]]
    assert await total.numpy() == 6
    assert [str(each.message) for each in caught] == [
        f"{device.kind!r} has no 'reverse' for these operands, so the CPU runs it."
    ]
    assert caught[0].filename == __file__
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["name"] for each in events if "backed off" in str(each)] == ["reverse"] * 2


@on_torch
async def test_a_bad_index_fails_only_its_readers(device):
    x = device.default_stream.upload(np.arange(3))
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        await (x[[3]] + 1).numpy()
    assert list(await x[[-1]].numpy()) == [2]


@on_torch
async def test_to_moves_between_kinds(device):
    async with ms.open_device("cpu") as cpu:
        there = cpu.default_stream.upload(np.arange(4))[::-1].to(device) * 2
        assert there.device is device
        assert list(await (there.to(cpu) + 1).numpy()) == [7, 5, 3, 1]
        assert list(await there[there > 2].to(cpu).numpy()) == [6, 4]


@pytest.mark.parametrize("infer", [None, lambda x: ms.Spec((x.shape[0], 2), "float32")])
@on_torch
async def test_a_module_is_a_kernel(device, infer):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
    rows = np.arange(12, dtype="float32").reshape(4, 3)
    expected = model(torch.from_numpy(rows[::-1].copy())).detach()
    predict = ms.kernel(model.to(place(device)), device="torch", infer=infer)
    result = predict(device.default_stream.upload(rows)[::-1])
    assert_allclose(await result.numpy(), expected, atol=1e-5)


@on_torch
async def test_a_function_of_tensors_may_write_in_place_and_return_several(device):
    @ms.kernel(device="torch", outputs=2)
    def step(x, count, *, by):
        assert isinstance(x, torch.Tensor) and not torch.is_grad_enabled()
        count += by
        return x.T, x.sum()

    x, count = device.default_stream.upload(np.eye(2, 3)), device.zeros(2, "int32")
    transposed, total = step(x, ms.writes(count[::-1]), by=2)
    assert_array_equal(await transposed.numpy(), np.eye(3, 2))
    assert (await total.numpy(), list(await count.numpy())) == (2, [2, 2])


@on_torch
async def test_a_kernel_may_only_change_its_operand_or_accumulate_or_be_bounded(device):
    @ms.kernel(device="torch")
    def bump(x):
        x += 1

    @ms.kernel(device="torch", infer=lambda x: x, accumulates=True)
    def accumulate(x, **options):
        options["out"] += x

    @ms.kernel(device="torch", infer=lambda x: x, bounded=True)
    def prefix(x, *, out):
        out.copy_(x)
        return (x < 5).sum()

    x = device.default_stream.upload(np.arange(4))
    bump(ms.writes(x))
    total = accumulate(x, add_to=accumulate(x))
    assert list(await prefix(total).numpy()) == [2, 4]


@on_torch
async def test_a_users_implementation_of_an_op_beats_the_built_in_one(device, monkeypatch):
    monkeypatch.setattr(ops.erf, "implementations", list(ops.erf.implementations))
    monkeypatch.setattr(ops.erf, "token", ops.erf.token)
    ops.erf.implement(device="torch")(lambda x, *, out: out.fill_(7))
    assert await ops.erf(device.zeros(())).numpy() == 7


def test_cuda_events_are_made_to_sleep_and_not_spin():
    assert Accelerator(torch.device("cuda", 0), torch.cuda)._flags["blocking"]


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("length", [2, 200])
@on_real_devices
async def test_an_out_that_does_not_fit_fails_and_spares_its_neighbour(device, length):
    @ms.kernel(device="torch", infer=lambda: ms.Spec((4,), "float64"))
    def misfit(*, out):
        torch.add(out.new_ones(length), 1, out=out)

    whole, (out, _) = device.allocate_contiguous([(4, "float64"), (500, "float64")])
    ops.atomic_clean(whole)
    with pytest.raises((RuntimeError, ms.ShapeError), match=r"not resizable|promised \(4,\)"):
        await misfit(out=out).numpy()
    assert not (await whole[4:].numpy()).any()
    assert list(await ops.full(4, 3.0, out=out).numpy()) == [3] * 4


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[1:], r"gave shape \(2,\)"),
        (lambda x: x.float(), "returned float32"),
        (lambda x: x.to(torch.float8_e5m2), "NumPy lacks"),
        (lambda x: (x, x), "returned 2 tensors"),
        (lambda x: {"x": x}, "returned a dict"),
        (lambda x, *, out: x[1:] + 1, r"gave shape \(2,\)"),
    ],
)
@on_real_devices
async def test_a_result_that_breaks_the_promise_of_infer_is_explained(device, function, message):
    kernel = ms.kernel(function, device="torch", infer=lambda x: x)
    with pytest.raises(ms.MillstreamError, match=message):
        await kernel(device.zeros(3)).numpy()


@on_torch
async def test_a_wrapped_tensor_is_used_in_place(device):
    tensor = torch.zeros(4, 6, device=place(device), requires_grad=True)
    x = device.wrap(tensor[1:, ::2].T)
    x[::-1] += np.arange(3, dtype="float32")[:, None]
    await device.synchronize()
    assert tensor[3].tolist() == [2, 0, 1, 0, 0, 0] and not tensor[0].any()
    with pytest.raises(ms.UsageError, match="wrapped already"):
        device.wrap(tensor)


@on_real_devices
async def test_a_tensor_that_cannot_be_wrapped_is_refused(device):
    ones = torch.ones(2, device=place(device))
    eighths = ones.to(torch.float8_e5m2)
    for bad in (eighths, ones.to("meta"), ones.to_sparse(), ones.cfloat().conj(), [1]):
        with pytest.raises(ms.DTypeError):
            device.wrap(bad)
    with pytest.raises(ms.UsageError, match="read-only"):
        device.wrap(ones.expand(3, 2)).fill(0)


@on_torch
async def test_buffers_made_in_inference_mode_can_be_written(device):
    with torch.inference_mode():
        x = device.zeros(2) + 1
    assert list(await x.numpy()) == [1, 1]


@on_torch
async def test_a_segment_that_pytorch_cannot_give_is_out_of_memory(device):
    async with ms.open_device(device.kind, memory_limit=1 << 62) as roomy:
        with pytest.raises(ms.OutOfMemoryError):
            roomy.empty(1 << 60, "uint8")


@pytest.mark.parametrize("setting", TORCH_SETTINGS, ids=str)
async def test_collectives_work(setting):
    async def worker(comm):
        x = comm.device.default_stream.upload(np.arange(4, dtype="uint16")) + comm.rank
        comm.all_reduce(x[::-1], out=x[::-1])
        passed = comm.send_recv(x * comm.rank, dst=1 - comm.rank, src=1 - comm.rank)
        return list(await (comm.all_gather(passed[passed > 3]) + 1).numpy())

    with setting.hardware():
        assert await ms.run_ranks(worker, size=2, device=setting.kind) == {0: [6, 8], 1: [6, 8]}


@on_torch
async def test_a_graph_replays_native_dynamic_and_backed_off_steps(device):
    on_cpu = ms.kernel(lambda x, *, out: np.negative(x, out), infer=lambda x: x)
    side = device.stream()

    @ms.graph
    def step(x, total):
        y = ops.relu(x[::-1] @ x + np.ones(3))
        with side:
            total += on_cpu(y).sum()
        return y * 2, y[y > 20]

    total, expected = device.zeros(()), 0
    for shift in range(3):
        x = np.arange(9.0).reshape(3, 3) - shift
        y = np.maximum(x[::-1] @ x + 1, 0)
        expected -= y.sum()
        doubled, large = step(x, total)
        assert_array_equal(await doubled.numpy(), y * 2)
        assert_array_equal(await large.numpy(), y[y > 20])
    assert await total.numpy() == expected


@on_each_loop
async def test_wait_for_takes_the_events_and_streams_of_the_cpu_and_nothing_else():
    for target in (torch.cpu.Event(), torch.cpu.current_stream(), torch.Stream("cpu")):
        assert await ms.wait_for(target) is None
    for bad in (None, torch.ones(1), torch.cpu.Event):
        with pytest.raises(ms.DTypeError, match="PyTorch event or stream"):
            await ms.wait_for(bad)


@needs_gpu
@on_each_loop
async def test_wait_for_awaits_a_cuda_stream_and_a_cuda_event():
    stream = torch.cuda.Stream()
    for awaits_stream in (True, False):
        with stream:
            torch.cuda._sleep(100_000_000)
        event = stream.record_event()
        await ms.wait_for(stream if awaits_stream else event)
        assert event.query()


@on_torch
async def test_a_kernel_may_use_autograd(device):
    @ms.kernel(device="torch", infer=lambda x: x)
    def slope(x):
        with torch.enable_grad():
            x.requires_grad_().square().sum().backward()
        return x.grad

    x = device.default_stream.upload(np.arange(3.0))
    first = slope(x)
    x += 1  # Which PyTorch would refuse, if the buffer's own tensor now required a gradient.
    assert (list(await first.numpy()), list(await slope(x).numpy())) == ([0, 2, 4], [2, 4, 6])


async def test_blas_threads_limits_pytorch_while_the_device_is_open():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        async with ms.open_device("torch:cpu", blas_threads=1) as device:
            assert await device.stream().run(torch.get_num_threads) == 1
        assert torch.get_num_threads() == 3
        async with ms.open_device("torch:cpu") as device:
            assert await device.stream().run(torch.get_num_threads) == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="Only there does the exit unwind a thread.")
def test_exit_neither_aborts_nor_waits_for_ever_while_pytorch_and_a_gpu_are_busy():
    program = """
import asyncio, sys, threading, torch, millstream as ms
from millstream.scheduler import lifetime
from support.fake_gpu import FakeGpu, Long, issued
lifetime.EXIT_PATIENCE = 0.05
def multiply(started):
    started.set()
    while True:
        torch.ones(8, 8) @ torch.ones(8, 8)
async def main():
    host, started = await ms.open_device("torch:cpu"), threading.Event()
    host.stream().submit(multiply, started)
    gpu = FakeGpu().__enter__()
    device = await ms.open_device("torch:cpu")
    await issued(Long(gpu, device.stream(), device.zeros(1)).task)
    started.wait()
asyncio.new_event_loop().run_until_complete(main())
sys.exit(3)
"""
    command, tests = [sys.executable, "-c", program], Path(__file__).parents[2]
    run = subprocess.run(command, cwd=tests, capture_output=True, text=True, timeout=25)
    assert run.returncode == 3, run.stderr
    assert run.stderr.count("Exiting without waiting") == 2


def test_the_serving_example_runs():
    example = Path(__file__).parents[3] / "examples" / "serve_pytorch.py"
    run = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert "all match" in run.stdout
