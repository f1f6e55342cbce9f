"""The PyTorch implementations against NumPy, on seeded operands of every dtype and stride."""

import contextlib
import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import millstream as ms
from millstream import ops
from millstream.memory.spec import kind_of
from millstream.scheduler.backends.pytorch.ops.ufuncs import WAYS
from support import conformance
from support.settings import TORCH_SETTINGS

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["bfloat16", "float16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64"]
VIEWS = [np.s_[:3, :4], np.s_[::2, ::2], np.s_[2::-1, 4:], np.s_[3:, :3:-1]]

# NumPy's floating-point warnings are beside the point, wherever they are raised.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Casting complex")
on_real_devices = conformance(settings=[each for each in TORCH_SETTINGS if not each.fake_gpu])


def edge_values(dtype):
    kind = kind_of(np.dtype(dtype))
    if kind in "iu":
        limits = np.iinfo(dtype)
        values = [0, 1, 2, 7, 64, limits.max, limits.min]
        return np.array(values + [-1, -7] * (kind == "i"), dtype)
    if kind == "f":
        values = [0, -0.0, 0.1, 0.5, 1, -1, 2.5, -7.5, 300, np.inf, -np.inf, np.nan]
        return np.array(values, dtype)
    return np.array([0, 1, 2 - 1j, 0.5j] if kind == "c" else [False, True], dtype)


def assert_same(actual, expected, context):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    if kind_of(expected.dtype) in "fc":
        tolerance = 8 * float(ml_dtypes.finfo(expected.dtype).eps)
        actual, expected = (x.astype(np.promote_types(x.dtype, "f4")) for x in (actual, expected))
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=str(context))
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=str(context))


async def compare(run, reference, context):
    """Both give the same arrays, or both raise. Returns whether they gave arrays."""
    try:
        expected = reference()
        expected = await expected if hasattr(expected, "__await__") else expected
    except (TypeError, ValueError, OverflowError, IndexError):
        with pytest.raises((TypeError, ValueError, OverflowError, IndexError)):
            pytest.fail(f"{context} gave {await values_of(run())}")
        return False
    for pair in zip(as_tuple(await values_of(run())), as_tuple(expected), strict=True):
        assert_same(*pair, context)
    return True


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


async def values_of(result):
    return tuple([await each.numpy() for each in as_tuple(result)])


@contextlib.contextmanager
def never_backing_off():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*so the CPU runs it")
        yield


@pytest.mark.parametrize("name", WAYS)
@on_real_devices
async def test_a_ufunc_matches_numpy_on_edge_values(device, name):
    ufunc, op, upload = getattr(np, name), getattr(ops, name), device.default_stream.upload
    for dtype in ["float32", *DTYPES]:
        values = edge_values(dtype)
        arrays = [values[:, None], values][: ufunc.nin]
        buffers = list(map(upload, arrays))
        with never_backing_off() if dtype == "float32" else contextlib.nullcontext():
            await compare(lambda: op(*buffers), lambda: ufunc(*arrays), dtype)  # noqa: B023


@on_real_devices
async def test_operands_promote_as_in_numpy(device):
    rng = np.random.default_rng(0)
    names = [name for name in WAYS if getattr(np, name).nin == 2]
    scalars = [True, 3, -2, 300, 2**62, 0.1, np.float32(1.5), np.uint8(200), np.int64(-3)]
    for _ in range(1500):
        name = rng.choice(names[:6] if rng.random() < 0.2 else names)
        arrays = [rng.integers(0, 6, 4).astype(rng.choice(DTYPES)) for _ in range(2)]
        operands = list(map(device.default_stream.upload, arrays))
        if rng.random() < 0.6:
            place = rng.integers(2)
            arrays[place] = operands[place] = scalars[rng.integers(len(scalars))]
        await compare(
            lambda: getattr(ops, name)(*operands),  # noqa: B023
            lambda: getattr(np, name)(*arrays),  # noqa: B023
            (name, arrays),
        )


def assigned(xp, x, key, values):
    x = xp.copy(x)
    x[key] = values
    return x


def masked_copy(xp, x, y):
    x = xp.copy(x)
    xp.copyto(x, y[None, 0], where=y > 1)
    return x


# Each takes the namespace, two 3 x 4 operands, and indices from -3 to 2 in that shape.
CASES = {
    "astype": lambda xp, x, y, i: tuple(x.astype(to) for to in ("bool", "uint16", "float16")),
    "full": lambda xp, x, y, i: (xp.full((2, 4), 3, x.dtype), xp.full_like(x, y[0])),
    "copyto": lambda xp, x, y, i: masked_copy(xp, x, y),
    "where": lambda xp, x, y, i: (xp.where(i, x, y), xp.where(x > y, 2.5, x)),
    "clip": lambda xp, x, y, i: (xp.clip(x, -300, y), xp.clip(x, 1, None), xp.clip(x, None, 300)),
    "round": lambda xp, x, y, i: (xp.round(x / 3), xp.round(x / 7, 2), xp.round(x * 7.0, -1)),
    "arange": lambda xp, x, y, i: (xp.arange(2, 9, 3, x.dtype), xp.arange(0.1, 1, 0.3)),
    "no range": lambda xp, x, y, i: (xp.arange(0), xp.arange(5, 6), xp.arange(4, -3, -2)),
    "matmul": lambda xp, x, y, i: (x @ y.T, x[0] @ y.T, x[0] @ y[0], x[:, None] @ y[:, :, None]),
    "matmul of none": lambda xp, x, y, i: (x[:, :0] @ y.T[:0], x[None] @ y.T),
    "concatenate": lambda xp, x, y, i: (xp.concatenate([x, i], -1), xp.concatenate([x, y], None)),
    "stack": lambda xp, x, y, i: (xp.stack([x, y], -1), xp.stack([x[0, 0], y[1, 1]])),
    "tile": lambda xp, x, y, i: (xp.tile(x, 2), xp.tile(x[0], (2, 0, 3)), xp.tile(x[0, 0], ())),
    "repeat": lambda xp, x, y, i: (xp.repeat(x, 2), xp.repeat(x, i[0] + 3, 1)),
    "sort": lambda xp, x, y, i: (xp.sort(x), xp.sort(x, None), xp.argsort(x, 0, stable=True)),
    "searchsorted": lambda xp, x, y, i: tuple(
        xp.searchsorted(xp.sort(x, None), y, side) for side in ("left", "right")
    ),
    "nonzero": lambda xp, x, y, i: (*xp.nonzero(x), xp.flatnonzero(x), xp.argwhere(x)),
    "unique": lambda xp, x, y, i: (*xp.unique(x, True, True, True), xp.unique(x[:0])),
    "take": lambda xp, x, y, i: (xp.take(x, i), xp.take(x, i, 1), xp.take(x, -1, 0)),
    "take modes": lambda xp, x, y, i: tuple(xp.take(x, i * 9, mode=m) for m in ("wrap", "clip")),
    "take too far": lambda xp, x, y, i: xp.take(x, i + 7, 0),
    "take none": lambda xp, x, y, i: (xp.take(x[:0], i + 7, 1), xp.take(x[:, :0], i, 0)),
    "take none too far": lambda xp, x, y, i: xp.take(x[:, :0], i + 7, 0),
    "take_along_axis": lambda xp, x, y, i: xp.take_along_axis(x, i[:1], 0),
    "gather": lambda xp, x, y, i: (x[i, i], x[..., i], x[1, i], x[None, i[0], 1:], x[i, None, 0]),
    "gather too far": lambda xp, x, y, i: x[:, i - 9],
    "select": lambda xp, x, y, i: (x[i > 0], x[:, i[0] > 0], x[i[:, 0] > 0, 2]),
    "setitem": lambda xp, x, y, i: (assigned(xp, x, i[:, 0], y), assigned(xp, x, i > 0, 1)),
    "setitem twice": lambda xp, x, y, i: assigned(xp, x, (i + 0, i + 0), y[0]),
    "setitem misfit": lambda xp, x, y, i: assigned(xp, x, i > -9, y[0]),
    "bincount": lambda xp, x, y, i: (xp.bincount(i[0] + 3), xp.bincount(i[0] + 3, x[0], 9)),
    "cumsum": lambda xp, x, y, i: (xp.cumsum(x), xp.cumsum(x, 0), xp.cumprod(x, -1)),
    "argmax": lambda xp, x, y, i: (xp.argmax(x), xp.argmin(x, 0, keepdims=True)),
    "ddof": lambda xp, x, y, i: (xp.var(x, 0, ddof=1), xp.std(x[:1], 0, ddof=1)),
    "empty": lambda xp, x, y, i: (xp.sum(x[:0], 0), xp.prod(x[:0]), xp.all(x[:0]), x[:0] * y[0]),
    **{
        name: lambda xp, x, y, i, name=name: tuple(
            getattr(xp, name)(operand, axis, keepdims=axis == 1)
            for operand, axis in ((x, None), (x, 1), (x, (-1, 0)), (x, ()), (x[0, 0], None))
        )
        for name in ("sum", "prod", "mean", "var", "std", "max", "min", "all", "any")
    },
    "count_nonzero": lambda xp, x, y, i: xp.count_nonzero(x, 0),
}
# NumPy has none of these, so the "cpu" device, which is tested on its own, answers for it. So it
# does for bfloat16.
OWN_CASES = {
    "activations": lambda xp, x, y, i: tuple(
        op(x) for op in (xp.relu, xp.erf, xp.gelu, xp.sigmoid, xp.silu)
    ),
    "gelu": lambda xp, x, y, i: xp.gelu(x, "tanh"),
    "softmax": lambda xp, x, y, i: (xp.softmax(x), xp.log_softmax(x, 0), xp.softmax(x[0, 0])),
    "layer_norm": lambda xp, x, y, i: (xp.layer_norm(x, (3, 4)), xp.layer_norm(x, 4, y[0], y[1])),
    "scatter_add": lambda xp, x, y, i: (xp.scatter_add(x, i[:, 0], 3), xp.scatter_add(1, i, 5)),
    "scatter too far": lambda xp, x, y, i: xp.scatter_add(x, i + 9, 3),
}


def draw(rng, dtype):
    """Three arrays, and a view to take of each."""
    x, y = (rng.integers(-3 * (np.dtype(dtype).kind != "u"), 4, (2, 6, 8))).astype(dtype)
    if kind_of(x.dtype) == "f" and rng.random() < 0.5:
        x[rng.random(x.shape) < 0.2] = y[rng.random(y.shape) < 0.2] = np.nan
    views = [VIEWS[choice] for choice in rng.integers(len(VIEWS), size=3)]
    return list(zip((x, y, rng.integers(-3, 3, (6, 8))), views, strict=True))


@pytest.mark.parametrize("name", [*CASES, *OWN_CASES])
@on_real_devices
async def test_an_op_matches_numpy(device, name):
    # No rule says what a float out of an integer's range becomes, and ml_dtypes has its own way.
    dtypes = [each for each in DTYPES if (name, each) != ("astype", "bfloat16")]
    await check_case(device, name, ["float32", "float64", *dtypes])


@pytest.mark.parametrize("name", [*CASES, *OWN_CASES])
@conformance(settings=[each for each in TORCH_SETTINGS if each.fake_gpu])
async def test_an_op_waits_for_the_values_that_it_reads_on_the_host(device, name):
    await check_case(device, name, ["float32"])


async def check_case(device, name, dtypes):
    rng, case = np.random.default_rng(list(name.encode())), {**CASES, **OWN_CASES}[name]
    gave_arrays = False
    async with ms.open_device("cpu") as cpu:
        for dtype in dtypes:
            drawn = draw(rng, dtype)

            def on(where, drawn=drawn):
                with where.default_stream as stream:
                    return case(ops, *(stream.upload(array)[view] for array, view in drawn))

            def reference(drawn=drawn):
                if name in OWN_CASES or drawn[0][0].dtype == "bfloat16":
                    return values_of(on(cpu))
                return case(np, *(array[view] for array, view in drawn))

            native = dtype in ("float32", "bfloat16")
            with never_backing_off() if native else contextlib.nullcontext():
                gave_arrays |= await compare(lambda: on(device), reference, (dtype, drawn))
    assert gave_arrays != name.endswith(("too far", "misfit"))


@conformance(settings=TORCH_SETTINGS)
async def test_out_may_overlap_an_operand_in_any_way(device):
    spans = [np.s_[:8], np.s_[1:9], np.s_[4:12], np.s_[::2], np.s_[8:0:-1]]
    for name, (source, target) in itertools.product(
        ("add", "copy", "cumsum"), itertools.product(spans, repeat=2)
    ):
        array = np.arange(16.0)
        buffer = device.default_stream.upload(array)
        operands = [buffer[source], buffer[:8]] if name == "add" else [buffer[source]]
        getattr(ops, name)(*operands, out=buffer[target])
        array[target] = getattr(np, name)(*[array[source], array[:8]][: len(operands)])
        assert_same(await buffer.numpy(), array, (name, source, target))


@conformance(settings=TORCH_SETTINGS)
async def test_out_may_be_larger_or_of_another_dtype(device):
    x = device.default_stream.upload(np.arange(3, dtype="int8"))
    out = device.empty((2, 3), "float64")
    assert_same(await ops.multiply(x, 100, out=out).numpy(), [[0.0, 100, -56]] * 2, "out")


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
@conformance(settings=TORCH_SETTINGS)
async def test_a_negative_float_wraps_around_in_an_unsigned_integer(device, dtype):
    top = 2.0 ** (np.iinfo(dtype).bits - 1)
    x = device.default_stream.upload(np.array([-1, -2.5, 3, top]))
    expected = [np.iinfo(dtype).max, np.iinfo(dtype).max - 1, 3, int(top)]
    backwards = ops.copyto(device.empty(4, dtype)[::-1], x, casting="unsafe")
    joined = ops.concatenate([x], dtype=dtype, casting="unsafe")
    for result in (x.astype(dtype), backwards, joined):
        assert (await result.numpy()).tolist() == expected


@on_real_devices
async def test_a_small_op_ignores_the_autocast_that_its_caller_is_in(device):
    x = device.default_stream.upload(np.full(3, 1.001, "float32"))
    with torch.autocast("cpu"):
        product = x @ x
    assert await product.numpy() == pytest.approx(3 * 1.001**2)


@on_real_devices
async def test_assignment_keeps_the_rest_of_a_view_that_runs_backwards(device):
    x = device.default_stream.upload(np.arange(1.0, 7))
    x[::-1][[0, 2]] = -1
    x[::-1][None, ..., [1]] = -2  # Which is left to the CPU.
    assert (await x.numpy()).tolist() == [1, 2, 3, -1, -2, -1]
    x[:0][[9]] = 1
    with pytest.raises(IndexError):
        await device.synchronize()
