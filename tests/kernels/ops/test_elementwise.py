import operator

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support.arrays import DTYPES, assert_close, hide_shape, quiet

UFUNCS = [name for name in ops.__all__ if getattr(getattr(ops, name), "ufunc", None)]
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
BINARY = [*ARITHMETIC, "and_", "or_", "xor", "lshift", "rshift", "lt", "le", "gt", "ge", "eq", "ne"]


def test_each_ufunc_op_is_the_ufunc_of_its_name():
    assert len(UFUNCS) > 80
    assert all(getattr(ops, name).ufunc is getattr(np, name) for name in UFUNCS)
    assert ops.matmul.ufunc is None and ops.relu.ufunc is None


@quiet
@pytest.mark.parametrize("name", [name for name in UFUNCS if getattr(ops, name).name == name])
async def test_ufuncs_match_numpy(cases, name):
    ufunc = getattr(np, name)
    for dtype in DTYPES * ufunc.nin:
        first = cases.array(dtype=dtype)
        operands = [first, *(cases.broadcastable(first.shape) for _ in range(ufunc.nin - 1))]
        if name == "power" and np.result_type(*operands).kind in "iu":
            operands = [abs(each) if np.ndim(each) == 0 else np.abs(each) for each in operands]
        else:
            operands = operands[:: cases.pick(1, -1)]
        await cases.check(getattr(ops, name), ufunc, *operands, ulps=4)


@pytest.mark.parametrize("name", BINARY)
async def test_operators_work_forward_reflected_and_in_place(cases, name):
    a, b = np.array([5, 6, 7]), np.array([1, 2, 3])
    x, y = cases.stream.upload(a), cases.stream.upload(b)
    function = getattr(operator, name)
    for given, plain in [((x, y), (a, b)), ((x, 2), (a, 2)), ((2, y), (2, b)), ((a, y), (a, b))]:
        assert_close(await function(*given).numpy(), function(*plain))
    in_place = getattr(operator, f"i{name.rstrip('_')}", None)
    if in_place and name != "truediv":
        assert in_place(x, y) is x
        assert_close(await x.numpy(), function(a, b))


async def test_unary_operators_and_divmod(cases):
    a = np.array([-7, 8])
    x = cases.stream.upload(a)
    for function in (operator.neg, operator.pos, abs, operator.invert):
        assert_close(await function(x).numpy(), function(a))
    for found, wanted in zip(
        (*divmod(x, 3), *divmod(9, x)), (*divmod(a, 3), *divmod(9, a)), strict=True
    ):
        assert_close(await found.numpy(), wanted)


async def test_ufuncs_take_a_positional_output_and_a_dtype(cases):
    x = cases.stream.upload(np.array([100, 120], "int8"))
    assert_close(await ops.add(x, x, dtype="int16").numpy(), np.array([200, 240], "int16"))
    assert ops.subtract(x, 1, x) is x
    assert_close(await x.numpy(), np.array([99, 119], "int8"))


async def test_what_is_known_at_submit_raises_there(cases):
    x = cases.stream.upload(np.zeros(3, "uint8"))
    for error, text, call in [
        (ms.ShapeError, r"add\(uint8\[3\], float64\[2\]\)", lambda: x + np.zeros(2)),
        (ms.DTypeError, "astype", lambda: x & 1.5),
        (ms.DTypeError, "float64", lambda: ops.add(x, 0.5, out=x)),
        (ms.DTypeError, "None", lambda: x + None),
        (ms.DTypeError, "takes 2 operands", lambda: ops.add(x)),
        (ms.DTypeError, "keyword argument 'axis'", lambda: ops.add(x, x, axis=0)),
        (ms.DTypeError, "nonzero", lambda: ops.where(x)),
        (ms.UsageError, "copyto", lambda: ops.add(x, x, where=x > 0)),
        (ms.UsageError, "twice", lambda: ops.add(x, x, x, out=x)),
        (ms.UsageError, "negative powers", lambda: x.astype("int8") ** -1),
    ]:
        with pytest.raises(error, match=text):
            call()


SCALAR_USES = {
    "add": lambda x, value: x + value,
    "where": lambda x, value: ops.where(x > 0, x, value),
    "clip": lambda x, value: ops.clip(x, value, None),
    "full": lambda x, value: ops.full(3, value, "uint8"),
    "full_like": lambda x, value: ops.full_like(x, value),
    "fill": lambda x, value: x.fill(value),
    "setitem": lambda x, value: ops.setitem(x, [0], value),
}


@pytest.mark.parametrize("use", SCALAR_USES.values(), ids=SCALAR_USES)
async def test_scalars_are_checked_at_submit_but_not_planned_for(cases, use):
    x = cases.stream.upload(np.zeros(3, "uint8"))
    use(x, 0)
    plans = x.device.statistics().plans.misses
    for value in range(1, 5):
        use(x, value)
    with pytest.raises(OverflowError, match="256 is out of bounds for uint8") as caught:
        use(x, 256)
    assert isinstance(caught.value, ms.DTypeError)
    assert x.device.statistics().plans.misses == plans


@quiet
async def test_where_clip_and_round_match_numpy(cases):
    for _ in range(120):
        x = cases.array()
        low, high = (cases.broadcastable(x.shape) for _ in range(2))
        await cases.check(ops.round, np.round, x, cases.pick(0, 0, 1, -1) if x.dtype != bool else 0)
        # NumPy's own `where` wraps a Python int that doesn't fit.
        fitting = [3 if type(each) is int else each for each in (low, high)]
        await cases.check(ops.where, np.where, x, *fitting)
        bounds = cases.pick(fitting, fitting, (-300, 300), (low, None), (None, high))
        await cases.check(ops.clip, np.clip, x, *bounds)


async def test_where_matches_numpy_over_many_blocks(cases):
    for other in (0, 1.5, cases.array((301,), "int8"), cases.array((300, 1), "float32")):
        await cases.check(
            ops.where,
            np.where,
            cases.array((300, 301), "bool"),
            cases.array((300, 301), "float32"),
            other,
        )


@pytest.mark.parametrize("size", [9, 70_000])
async def test_the_output_may_overlap_an_operand(cases, size):
    x = cases.array((size,), "float32")
    for op in (
        ops.negative,
        ops.copy,
        ops.round,
        ops.relu,
        ops.gelu,
        ops.erf,
        ops.sigmoid,
        ops.silu,
    ):
        await cases.check_overlap(op, x)
    await cases.check_overlap(ops.clip, x, -1, 1)
    await cases.check_overlap(lambda x, **out: ops.where(x > 0, x, 7, **out), x)


@pytest.mark.parametrize("make", [ops.from_ufunc, ms.kernel])
async def test_any_ufunc_becomes_a_planned_kernel(cases, make):
    x = cases.array((2, 3), "float32")
    assert make(np.hypot)(x, 1).shape == (2, 3)
    assert make(np.hypot).ufunc is np.hypot
    fraction, whole = make(np.modf)(hide_shape(x))
    assert_close(await (fraction + whole).numpy(), x)


async def test_generalized_ufuncs_become_kernels_too(cases):
    for ufunc in (np.vecdot, np.matmul):
        kernel = ops.from_ufunc(ufunc)
        assert kernel.ufunc is None
        for _ in range(60):
            shapes = [
                cases.pick((), (3,), (2,), (3, 3), (2, 3), (2, 3, 3), (4, 1, 3, 3)) for _ in "ab"
            ]
            await cases.check(kernel, ufunc, *(cases.array(shape, "int32") for shape in shapes))


async def test_from_ufunc_refuses_what_it_cannot_run(cases):
    with pytest.raises(ms.DTypeError, match=r"ms\.kernel"):
        ops.from_ufunc(np.sum)
    with pytest.raises(ms.DTypeError, match="object"):
        ops.from_ufunc(np.frompyfunc(abs, 1, 1))(np.zeros(2))
