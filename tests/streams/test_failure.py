import asyncio
import contextvars
import gc
import logging
import operator
import traceback

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import Hold, assert_linear, checkpoint, conformance, eventually


class Boom(Exception):
    pass


def boom(*args):
    raise Boom


@conformance
async def test_failure_skips_readers_but_not_neighbours(device):
    stream = device.stream()
    broken = stream.submit(operator.truediv, 1, 0)
    reader = stream.submit(abs, broken)
    neighbour = stream.submit(abs, -3)
    with pytest.raises(ZeroDivisionError) as caught:
        await reader
    assert await neighbour == 3
    await stream.synchronize()  # It was settled through the reader.
    assert broken.exception() is caught.value


@conformance
async def test_the_error_says_where_it_was_submitted_and_its_traceback_stays_short(device):
    task = device.stream("compute").submit(boom)
    lengths = []
    for _ in range(3):
        with pytest.raises(Boom) as caught:
            await task
        lengths.append(len(traceback.extract_tb(caught.value.__traceback__)))
    (note,) = caught.value.__notes__
    assert "'boom' on stream 'compute'" in note
    assert "test_failure.py:" in note
    assert 'device.stream("compute").submit(boom)' in note
    assert len(set(lengths)) == 1


@pytest.mark.parametrize("size", [4, 4096])
@conformance
async def test_a_bad_index_fails_only_its_readers(device, size):
    x = device.default_stream.upload(np.arange(size))
    ids = device.default_stream.upload([size])
    for _ in range(2):  # With and without a cached plan.
        await device.synchronize()
        bad = ops.take(x, ids) + 1
        good = x + 1
        assert (await good.numpy())[0] == 1
        with pytest.raises(IndexError) as caught:
            await bad.numpy()
        assert "bad = ops.take(x, ids)" in caught.value.__notes__[0]


@conformance
async def test_only_the_bytes_that_would_have_been_written_are_marked(device):
    stream = device.stream()
    x = stream.upload(np.arange(8))
    stream.submit(boom, ms.writes(x[::2]))
    assert (await x[1::2].numpy()).tolist() == [1, 3, 5, 7]
    with pytest.raises(Boom):
        await x[1:3].numpy()


@conformance
async def test_only_a_plain_overwrite_heals_and_it_does_so_byte_by_byte(device):
    with device.stream() as stream:
        x = stream.upload(np.zeros(4))
        stream.submit(boom, ms.writes(x))
        stream.submit(np.ndarray.fill, ms.writes(x), 1)
        ops.scatter_add(np.ones(1), [0], size=4, add_to=x)
        stream.upload([5.0, 6.0], out=x[::2])
        assert (await x[::2].numpy()).tolist() == [5, 6]
        with pytest.raises(Boom):
            await x.numpy()
        ops.atomic_clean(x[1::2])
        assert (await x.numpy()).tolist() == [5, 0, 6, 0]


@conformance
async def test_a_small_kernel_on_an_idle_device_sees_marks_and_heals_them(device):
    x, y = device.zeros(2), device.zeros(2)
    ops.add(y, y, out=x)
    with pytest.raises(Boom):
        await device.stream().submit(boom, ms.writes(x))
    await device.synchronize()
    with pytest.raises(Boom):
        await ops.add(x, y, out=y).numpy()
    fresh = device.zeros(2)
    await device.synchronize()
    assert (await ops.add(fresh, fresh, out=x).numpy()).tolist() == [0, 0]


@conformance
async def test_reused_memory_does_not_inherit_a_failure(device):
    stream = device.stream()
    hold = Hold(stream)
    x = stream.upload(np.zeros(4))
    broken = stream.submit(boom, ms.writes(x))
    del x
    y = stream.upload(np.ones(4))
    hold.release()
    assert (await y.numpy()).sum() == 4
    assert isinstance(broken.exception(), Boom)


@conformance
async def test_synchronize_raises_each_unsettled_failure_once_in_submit_order(device):
    slow, quick = device.stream(), device.stream()
    hold = Hold(slow)
    slow.submit(boom)
    await quick.record()
    quick.submit(int, "x")
    await quick.record()
    hold.release()
    with pytest.raises(Boom):
        await device.synchronize()
    await slow.synchronize()
    with pytest.raises(ValueError):
        await quick.synchronize()
    await device.synchronize()


@conformance
async def test_synchronize_raises_through_a_skipped_reader_on_its_stream(device):
    first, second = device.stream(), device.stream()
    second.submit(abs, first.submit(boom))
    with pytest.raises(Boom):
        await second.synchronize()
    await first.synchronize()


@conformance
async def test_synchronize_keeps_to_the_callers_scope(device):
    stream = device.stream()
    stream.submit(boom)
    async with ms.scope():
        await stream.synchronize()
    with pytest.raises(Boom):
        await stream.synchronize()


@conformance
async def test_leaving_a_scope_raises_what_nobody_retrieved(device):
    stream = device.stream()
    with pytest.RaisesGroup(Boom, ValueError):
        async with ms.scope():
            stream.submit(abs, stream.submit(boom))
            stream.submit(int, "x")
            with pytest.raises(ZeroDivisionError):
                await stream.submit(operator.truediv, 1, 0)


@conformance
async def test_a_device_is_the_root_scope_even_inside_another_scope(device):
    async with ms.scope():
        with pytest.RaisesGroup(Boom):
            async with ms.open_device(device.kind) as inner:
                inner.stream().submit(boom)


@conformance
async def test_a_task_submitted_from_a_closed_scope_goes_to_its_nearest_open_ancestor(device):
    with pytest.RaisesGroup(Boom):
        async with ms.scope():
            async with ms.scope():
                inside = contextvars.copy_context()
            inside.run(device.stream().submit, boom)


@conformance
async def test_the_bodys_exception_passes_unchanged_and_the_rest_are_logged(device, caplog):
    stream = device.stream()
    with pytest.raises(KeyError):
        async with ms.scope():
            stream.submit(boom)
            await stream.record()
            raise KeyError
    (record,) = caplog.records
    assert (record.name, record.levelno, record.exc_info[0]) == ("millstream", logging.ERROR, Boom)


@conformance
async def test_a_scope_keeps_a_hundred_failures_and_logs_the_rest(device, caplog):
    stream = device.stream()
    with pytest.raises(ExceptionGroup) as caught:
        async with ms.scope():
            for _ in range(103):
                stream.submit(boom)
    assert (len(caught.value.exceptions), len(caplog.records)) == (100, 3)


@conformance
async def test_retrieved_failures_make_room_for_more(device, caplog):
    stream = device.stream()
    for _ in range(110):
        with pytest.raises(Boom):
            await stream.submit(boom)
    assert not caplog.records


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), GeneratorExit()])
@conformance
async def test_a_base_exception_fails_its_task_and_not_its_worker(device, error):
    def leave():
        raise error

    stream = device.stream()
    task = stream.submit(leave)
    assert await stream.submit(abs, -1) == 1
    assert task.exception() is error


@conformance
async def test_an_async_function_fails_like_any_other(device):
    async def fail(array):
        await checkpoint()
        raise Boom

    x = device.zeros(1)
    device.stream().submit(fail, ms.writes(x))
    with pytest.raises(Boom):
        await x.numpy()


@conformance
async def test_what_can_be_known_raises_at_submit_and_enqueues_nothing(device):
    x, ints, freed = device.zeros(3), device.zeros(3, "int32"), device.zeros(3)
    x + x
    freed.free()
    submitted = device.statistics().tasks.submitted
    for error, builtin, attempt in [
        (ms.ShapeError, ValueError, lambda: x + x[:2]),
        (ms.ShapeError, ValueError, lambda: ops.add(x, x, out=x[:2])),
        (ms.DTypeError, TypeError, lambda: ops.add(x, x, out=ints)),
        (ms.OutOfMemoryError, MemoryError, lambda: device.empty(2**50)),
        (ms.ClosedError, RuntimeError, lambda: x + freed),
        (ms.ClosedError, RuntimeError, lambda: freed + x),
        (ms.ClosedError, RuntimeError, lambda: ops.add(x, x, out=freed)),
        (ms.ClosedError, RuntimeError, lambda: device.default_stream.submit(len, [freed])),
    ]:
        with pytest.raises(error) as caught:
            attempt()
        assert isinstance(caught.value, builtin)
        assert isinstance(caught.value, ms.MillstreamError)
    assert device.statistics().tasks.submitted == submitted


@conformance
async def test_a_closed_device_refuses_work_but_its_results_stay(device):
    async with ms.open_device(device.kind) as other:
        stream = other.stream()
        x = stream.upload([1.0])
        x + x
        task = stream.submit(abs, -2)
    assert await task == 2
    for use in (other.stream, x.numpy, stream.record, lambda: x + x, lambda: other.empty(1)):
        with pytest.raises(ms.ClosedError):
            use()


async def test_many_failed_rows_of_one_buffer_take_linear_time():
    async def program(rows):
        table = device.zeros((rows, 4))
        for row in table:
            ops.negative(spoilt, out=row)
        for row in table:
            with pytest.raises(Boom):
                await row.numpy()
            ops.atomic_clean(row)
        assert not (await table.numpy()).any()

    async with ms.open_device() as device:
        spoilt = device.zeros(4)
        with pytest.raises(Boom):
            await device.stream().submit(boom, ms.writes(spoilt))
        await device.synchronize()
        await assert_linear(program, 40)


@pytest.mark.parametrize("queued", [False, True])
async def test_a_small_kernels_failure_does_not_keep_its_callers_buffers(queued):
    def step():
        _unrelated = device.empty(1 << 20, "uint8")
        return ops.take(stream.upload([1, 2]), stream.upload([9]), stream=stream)

    async with ms.open_device() as device:
        stream = device.stream()
        for _ in range(2):  # The second time, it has a plan.
            hold = Hold(stream) if queued else None
            result = step()
            if hold:
                hold.release()
            await stream.record()
            gc.collect()
            assert device.statistics().memory.in_use < 1 << 20
            with pytest.raises(IndexError):
                await result.numpy()


@conformance
async def test_a_scope_raises_its_failures_in_submit_order(device):
    with pytest.raises(ExceptionGroup) as caught:
        async with ms.scope():
            first, second = Hold(device.stream()), Hold(device.stream())
            second.release(error=KeyError())
            await eventually(second.task.done)
            first.release(error=Boom())
    assert [type(error) for error in caught.value.exceptions] == [Boom, KeyError]


def test_run_names_its_own_line_even_inside_gather():
    async def main():
        async with ms.open_device() as device:
            await asyncio.gather(device.stream().run(boom))

    with pytest.raises(Boom) as caught:
        asyncio.run(main())
    assert "asyncio.gather(device.stream().run(boom))" in caught.value.__notes__[0]
