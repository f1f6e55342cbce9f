"""One plan serves all the launches of an op that differ only in lengths and strides."""

import random

import numpy as np
import pytest

import millstream as ms
from millstream.kernels.ops.ufuncs import from_ufunc
from support.growth import lines_run

CALLS = {
    "add": lambda a, b: a + b,
    "exp": lambda a, b: np.exp(a),
    "where": lambda a, b: np.where(a > 0.5, a, b),
    "copy": lambda a, b: np.copy(a),
    "copy by columns": lambda a, b: a.copy("F"),
    "astype": lambda a, b: a.astype("float32"),
    "assignment": lambda a, b: (made := a.copy(), made.__setitem__(..., b))[0],
    "sum": lambda a, b: np.sum(a, axis=0),
    "max": lambda a, b: np.max(a, axis=-1, keepdims=True),
    "std": lambda a, b: np.std(a),
    "argmin": lambda a, b: np.argmin(a, axis=1),
    "norm": lambda a, b: np.linalg.norm(a, axis=1),
    "matmul": lambda a, b: a @ b.T,
    "dot": lambda a, b: np.dot(a, b[0]),
    "dot of vectors": lambda a, b: np.dot(a[0], b[-1]),
    "outer": lambda a, b: np.outer(a[0], b[:, 0]),
    "add.outer": lambda a, b: np.add.outer(a, b[0]),
    "a scalar's power": lambda a, b: a[0, 0] ** b[0, 0] + a[0, 0] ** 3,
    "a batch of products": lambda a, b: a[:, None] @ b.T,
    "concatenate": lambda a, b: np.concatenate((a, b), axis=1),
    "stack": lambda a, b: np.stack((a, b), axis=1),
    "hstack": lambda a, b: np.hstack((a, b)),
    "column_stack": lambda a, b: np.column_stack((a[0], b.T)),
    "tile": lambda a, b: np.tile(a, (2, 1, 3)),
    "cumsum": lambda a, b: np.cumsum(a, axis=0),
    "diff": lambda a, b: np.diff(a, prepend=b),
    "roll": lambda a, b: np.roll(a, 1, axis=0),
    "pad": lambda a, b: np.pad(a, 1),
    "triu": lambda a, b: np.triu(a),
    "round": lambda a, b: np.round(a, 2),
    "sort": lambda a, b: np.sort(a, axis=0),
    "median": lambda a, b: np.median(a, axis=0),
    "einsum": lambda a, b: np.einsum("ij,kj->ki", a, b),
    "rows by index": lambda a, b: a[np.argsort(a[:, 0])],
    "columns by index": lambda a, b: a[:, np.argsort(a[0])],
    "rows by index, but for a column": lambda a, b: a[np.argsort(a[:, 0]), 1:],
    "columns by index, but for a row": lambda a, b: a[len(a) - 1 :, None, np.argsort(a[0])],
    "a number under a mask": lambda a, b: (made := a + 0, made.__setitem__(a > 0.5, 0))[0],
    "vecdot": lambda a, b: np.vecdot(a[:, :, None].T, b.T[None, :1]),
    "imag": lambda a, b: np.imag(a),
    "nan_to_num": lambda a, b: np.nan_to_num(np.broadcast_to(a[:1], a.shape)),
    "take_along_axis": lambda a, b: np.take_along_axis(a, np.argsort(a, axis=1), axis=1),
    "zeros_like": lambda a, b: np.zeros_like(a),
    "full_like": lambda a, b: np.full_like(a, 3, dtype="int16"),
}


def described(array):
    order = [
        stride for stride, length in zip(array.strides, array.shape, strict=True) if length > 1
    ]
    return array.dtype, array.shape, order, array.tobytes()


@pytest.mark.parametrize("name", CALLS)
async def test_each_launch_of_a_family_gives_numpys_result_or_is_refused(name):
    chance, values = random.Random(name), np.random.default_rng(0).random((40, 40))

    def view(whole, rows, columns, step, is_turned):
        return (whole.T if is_turned else whole)[::step, ::step][:rows, :columns]

    async with ms.open_device() as device:
        buffer = device.default_stream.upload(values)
        for _ in range(60):
            shape = [chance.choice([1, 1, 2, 5, 20]) for _ in range(2)]
            other = [chance.choice([1, 3, length, length, length]) for length in shape]
            forms = [
                (*each, chance.choice([1, 1, 1, 2, -1]), chance.random() < 0.2)
                for each in (shape, other)
            ]
            try:
                expected = np.asarray(CALLS[name](*[view(values, *form) for form in forms]))
            except ValueError:
                with pytest.raises(ms.ShapeError):
                    CALLS[name](*[view(buffer, *form) for form in forms])
            else:
                result = await CALLS[name](*[view(buffer, *form) for form in forms]).numpy()
                assert described(result) == described(expected), forms


@pytest.mark.parametrize("is_turned", [False, True])
async def test_a_call_is_planned_only_for_its_first_shapes(is_turned):
    calls = [*CALLS.values(), lambda a, b: ms.ops.softmax(a.copy()), lambda a, b: np.fft.rfft(a)]
    async with ms.open_device() as device:
        whole = device.default_stream.upload(np.random.default_rng(0).random((40, 40)))
        whole = whole.T if is_turned else whole
        misses = []
        for length in range(4, 12):
            for call in calls:
                call(whole[:length, : length + 1], whole[1 : length + 1, : length + 1])
            misses.append(device.statistics().plans.misses)
    assert misses[1] == misses[-1]


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
async def test_a_plan_for_rows_serves_rows_of_any_width(name):
    op, values = getattr(ms.ops, name), np.random.default_rng(0).random((3, 5000))
    async with ms.open_device() as device, ms.open_device() as other:
        for width in (7, 5000, 1, 64):
            other.plans.clear()
            results = [
                op(each.default_stream.upload(values[:, :width])) for each in (device, other)
            ]
            assert described(await results[0].numpy()) == described(await results[1].numpy())


async def test_another_implementation_is_asked_about_each_new_shape():
    op, asked = from_ufunc(np.negative, name="opposite"), []

    @op.planner()
    def only_long(x, *, out):
        asked.append(x.size)
        return NotImplemented if x.size < 10 else ms.Plan(lambda x, *, out: out.fill(7))

    async with ms.open_device() as device:
        x = device.default_stream.upload(np.ones(20))
        assert [(await op(x[:length]).numpy())[0] for length in (3, 4, 20)] == [-1, -1, 7]
    assert asked == [3, 4, 20]


@pytest.mark.parametrize("ufunc", [np.add, np.gcd])
async def test_the_programs_implementation_of_a_built_in_op_is_guarded_like_any_kernel(ufunc):
    op = from_ufunc(ufunc, name="replaced")
    op.implement(dtypes="int32")(lambda a, b, *, out: a * b)
    op.implement(dtypes="int64")(lambda a, b, *, out: a.fill(0))
    async with ms.open_device() as device:
        x = device.default_stream.upload(np.int32([2, 3]))
        assert (await op(x, x).numpy()).tolist() == [4, 9]
        with pytest.raises(ValueError, match="read-only"):
            await op(x.astype("int64"), x.astype("int64")).numpy()


async def test_new_lengths_are_not_planned_and_hold_little_memory():
    async with ms.open_device() as device:
        x = device.zeros(1000)
        for length in range(2, 1000):
            x[:length] += np.dot(x[:length], x[:length] * 2) + x[:length].sum()
        statistics = device.statistics()
    assert statistics.plans.misses < 10 or not ms.compiled
    assert statistics.memory.peak < 100_000


async def test_an_output_that_is_too_large_is_refused_before_work_in_proportion_to_it():
    async def program(length):
        async with ms.open_device(memory_limit=64 << 20) as device:
            x = device.zeros(length, "float32")
            for function in (np.multiply, np.fmod, ms.graph(lambda a, b: np.fmod(a, b) + 1)):
                with pytest.raises(ms.OutOfMemoryError):
                    function(x[:, None], x)

    await program(10_000)
    assert await lines_run(program, 600_000) < 2 * await lines_run(program, 10_000)


async def test_results_of_changing_length_take_no_more_of_a_tight_limit_than_they_need():
    async with ms.open_device(memory_limit=1 << 20) as device:
        x = device.zeros(1000)
        kept = [x[: 1000 - cut] * 2 + 1 for cut in range(100)]
        assert device.statistics().memory.in_use < 1.05 * sum(each.nbytes for each in kept)


async def test_a_shape_that_is_an_attribute_is_always_checked():
    async with ms.open_device() as device:
        ms.ops.full((3,), 1.0, out=device.empty(3))
        with pytest.raises(ms.ShapeError):
            ms.ops.full((3,), 1.0, out=device.empty(5))
        for shape in (3, ()):
            with pytest.raises(ms.ShapeError):
                ms.ops.ones(shape, out=device.empty((2, 3)))
