import json

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import Hold, conformance


@ms.kernel
def top_rows(x, *, limit):
    return x[x[:, 0] > limit]


@ms.kernel(infer=lambda x: x, bounded=True)
def positives(x, *, out):
    kept = x[x > 0]
    out[: len(kept)] = kept
    return len(kept)


@ms.kernel(infer=lambda fill, count: ms.Spec((count,), fill.dtype), values=[1])
def repeat(fill, count, *, out):
    out[...] = fill


TABLE = np.arange(12.0).reshape(4, 3)


@conformance
async def test_a_pending_shape_passes_through_kernels_and_views_without_a_stall(device):
    def chain(x):
        return (x.T[::-1, 1:].reshape(1, -1).squeeze(0) * 2)[None].flatten()[1:]

    hold = Hold(device.default_stream)
    rows = top_rows(TABLE, limit=2)
    result = chain(rows)
    assert not (rows.shape_known or result.shape_known)
    assert repr(result) == "<Buffer of unknown shape>"
    hold.release()
    np.testing.assert_array_equal(await result.numpy(), chain(TABLE[1:]))
    assert (rows.shape, result.shape, result.dtype) == ((3, 3), (5,), "float64")


@conformance
async def test_a_chain_of_views_may_be_of_any_length(device):
    view = top_rows(TABLE, limit=2)
    for _ in range(3000):
        view = view.expand_dims(0).squeeze(0).T
    np.testing.assert_array_equal(await view.numpy(), TABLE[1:])


@conformance
async def test_a_late_shape_error_fails_its_task_with_the_submit_line(device):
    rows = top_rows(TABLE, limit=2)
    await device.synchronize()  # The shape is there to be had, but the program hasn't looked.
    mismatched = rows + np.ones(2)
    misshapen = rows.reshape(7) + 1
    for buffer, line in ((mismatched, "mismatched = rows"), (misshapen, "misshapen = rows")):
        with pytest.raises(ms.ShapeError) as caught:
            await buffer.numpy()
        assert line in caught.value.__notes__[0]
        assert not buffer.shape_known
    assert rows.shape == (3, 3)
    with pytest.raises(ms.ShapeError):
        rows + np.ones(2)


@conformance
async def test_empty_and_0d_results_work(device):
    nothing = top_rows(TABLE, limit=99)
    assert (await (nothing + 1).numpy()).shape == (0, 3)
    scalar = ms.kernel(np.sum, name="total")(nothing.T) + 1
    assert ((await scalar.numpy()).shape, await scalar.numpy()) == ((), 1)
    assert (await positives([-1]).numpy()).shape == (0,)


@conformance
async def test_a_view_of_unknown_shape_can_be_written_and_lent(device):
    rows = top_rows(TABLE, limit=2)
    rows[0] += 100
    ops.atomic_clean(rows[1])
    device.default_stream.upload([7.0, 7.0], out=rows[2, 1:])
    given = await device.stream().submit(np.ndarray.tolist, rows)
    assert given == [[103, 104, 105], [0, 0, 0], [9, 7, 7]]


@conformance
async def test_writing_a_view_of_unknown_shape_does_not_heal_the_rest(device):
    rows = top_rows(TABLE, limit=2)
    device.default_stream.submit(lambda array: 1 / 0, ms.writes(rows))
    ops.atomic_clean(rows[0])
    with pytest.raises(ZeroDivisionError):
        await rows[1].numpy()


@conformance
async def test_a_bounded_output_is_trimmed_after_the_run(device):
    x = device.default_stream.upload(np.r_[np.zeros(1000), 4, 5])
    hold = Hold(device.default_stream)
    kept = positives(x)
    assert (kept.shape_known, kept.dtype) == (False, "float64")
    hold.release()
    assert (await kept.numpy()).tolist() == [4, 5]
    # Unlike a GPU, the stand-in for one holds `out` until its copy has run, and it may look kept.
    if not (device.engine.executor.asynchronous and device.kind == "torch:cpu"):
        assert device.statistics().memory.in_use == 8192 + 512
    assert (await positives(x, out=x[:2]).numpy()).tolist() == [4, 5]


@conformance
async def test_a_shape_can_depend_on_a_value(device):
    count = ops.sum(np.array([1, 2]))
    assert (await repeat(1.5, count).numpy()).tolist() == [1.5] * 3
    assert (repeat(1.5, 2).shape, repeat(1.5, 4).shape) == ((2,), (4,))


@conformance
async def test_a_late_accumulator_starts_from_zero(device):
    ops.full(3, 99.0).free()
    await device.synchronize()
    ids = positives(np.array([0, 2, 2]))
    assert (await ops.scatter_add(ids * 1.0, ids, size=3).numpy()).tolist() == [0, 0, 4]


@conformance
async def test_a_late_clean_shows_in_the_trace(device, tmp_path):
    with ms.trace() as trace:
        await ops.bincount(device.default_stream.upload([0, 2])).numpy()
    (path,) = trace.save(tmp_path / "trace.json")
    events = json.loads(path.read_text())["traceEvents"]
    assert {"atomic_clean", "bincount"} <= {each["name"] for each in events if each["ph"] == "X"}


@conformance
async def test_an_unplanned_kernel_takes_out_and_gives_several_outputs(device):
    swap = ms.kernel(lambda a, b: (b, a), outputs=2)
    a, b = device.default_stream.upload([1]), device.default_stream.upload([2])
    swap(a, b, out=(a, b))
    assert [await each.numpy() for each in (a, b, *swap(a, b))] == [2, 1, 1, 2]
    with pytest.raises(ms.ShapeError):
        await top_rows(TABLE, limit=2, out=device.zeros((2, 3))).numpy()


@conformance(memory_limit=4096)
async def test_an_output_that_finds_no_memory_fails_its_task(device):
    huge = ms.kernel(lambda: np.ones(4096))()
    with pytest.raises(ms.OutOfMemoryError):
        await huge.numpy()


@conformance(memory_limit=4096)
async def test_outputs_dropped_or_freed_before_they_exist_are_reclaimed(device):
    make = ms.kernel(lambda: np.ones(256))
    hold = Hold(device.default_stream)
    freed = [make() for _ in range(10)]
    for buffer in freed:
        buffer.free()
        make()
    hold.release()
    await device.synchronize()
    assert device.statistics().memory.in_use == 0


async def test_an_operand_whose_value_is_needed_may_be_none():
    infer = lambda x, count: ms.Spec((count or 1,), x.dtype)  # noqa: E731
    first = ms.kernel(lambda x, count, *, out: x[: len(out)], infer=infer, values=(1,))
    async with ms.open_device() as device:
        x = device.default_stream.upload([0.0, 2.0, 3.0])
        assert (await first(x[x > 0], None).numpy()).tolist() == [2.0]
