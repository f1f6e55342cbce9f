import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.base.errors import BoundsError
from support.arrays import assert_close, quiet

TYPED = ["sum", "prod", "mean", "var", "std"]
ONE_AXIS = ["argmax", "argmin", "cumsum", "cumprod"]


@quiet
@pytest.mark.parametrize("name", [*TYPED, *ONE_AXIS, "min", "max", "all", "any", "count_nonzero"])
async def test_reductions_match_numpy(cases, name):
    for _ in range(80):
        x = cases.array()
        if x.dtype.kind == "f":  # Values whose sums and products don't depend on the order.
            x = np.asarray(np.sign(x))
        axes = [None, cases.axis(x.ndim), cases.axis(x.ndim)]
        if name not in ONE_AXIS:
            axes += [(), (cases.axis(x.ndim), cases.axis(x.ndim))]
        options = {} if name.startswith("cum") else {"keepdims": cases.pick(False, True)}
        if name in TYPED or name.startswith("cum"):
            options["dtype"] = cases.pick(None, None, None, "float32", "float64")
        if name in ("var", "std"):
            options["ddof"] = cases.pick(0, 1)
        await cases.check(
            getattr(ops, name), getattr(np, name), x, cases.pick(*axes), ulps=16, **options
        )


@pytest.mark.parametrize("name", [*TYPED, *ONE_AXIS, "min", "max", "all", "any", "argsort"])
async def test_methods_are_the_ops(cases, name):
    x = cases.array((3, 4), "float64")
    assert_close(await getattr(cases.stream.upload(x), name)(1).numpy(), getattr(x, name)(1), 4)


async def test_extremes_see_every_value_along_a_reversed_axis(cases):
    x = cases.stream.upload([0, 5, 6])[::-1]
    assert (await x.min().numpy(), await x.max().numpy()) == (0, 6)


async def test_a_mean_of_halves_does_not_overflow(cases):
    x = np.full(4000, 100, "float16")
    assert_close(await ops.mean(x).numpy(), np.array(100, "float16"))


async def test_large_sums_are_numpys_bit_for_bit(cases):
    x = cases.array((300, 500), "float32")
    for name in ("sum", "mean", "var"):
        for axis in (None, 0, 1):
            assert_close(await getattr(ops, name)(x, axis).numpy(), getattr(np, name)(x, axis))


async def test_the_output_may_overlap_the_operand(cases):
    for op in (ops.sum, ops.mean, ops.var, ops.max, ops.cumsum):
        await cases.check_overlap(op, cases.array((4, 5), "float64"), axis=0)


async def test_what_is_known_at_submit_raises_there(cases):
    x = cases.stream.upload(np.zeros((2, 0)))
    for error, text, call in [
        (BoundsError, r"sum\(float64\[2, 0\]\): Axis 2", lambda: x.sum(2)),
        (ms.ShapeError, "repeated", lambda: x.sum((0, -2))),
        (ms.ShapeError, "empty", lambda: x.max(1)),
        (ms.DTypeError, "must be an int", lambda: x.argmax((0, 1))),
        (ms.DTypeError, "not a dtype", lambda: x.sum(dtype="float33")),
        (ms.DTypeError, r"sum\(x, axis, dtype, out, keepdims\)", lambda: x.sum(dim=0)),
    ]:
        with pytest.raises(error, match=text):
            call()
