import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.kernels.ops import special
from support.arrays import FLOATS, assert_close


def tanh_gelu(x):
    return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def logistic(x):
    return (1 + math.tanh(x / 2)) / 2


DEFINITIONS = [
    (ops.erf, {}, math.erf),
    (ops.gelu, {}, lambda x: x / 2 * math.erfc(-x / math.sqrt(2))),
    (ops.gelu, {"approximate": "tanh"}, tanh_gelu),
    (ops.sigmoid, {}, logistic),
    (ops.silu, {}, lambda x: x * logistic(x)),
]


def exactly(function):
    def reference(x, **options):
        values = np.reshape([function(float(each)) for each in x.flat], x.shape)
        return values.astype(x.dtype if x.dtype.kind == "f" else "float64")

    return reference


@pytest.mark.parametrize(("op", "options", "definition"), DEFINITIONS)
async def test_activations_match_their_definitions(cases, op, options, definition):
    arrays = [cases.array() for _ in range(30)]
    for x in arrays + [np.linspace(-9, 9, 40_001).astype(dtype) for dtype in FLOATS]:
        await cases.check(op, exactly(definition), x, ulps=4, **options)


@pytest.mark.parametrize("dtype", FLOATS)
async def test_erf_is_within_four_ulps_at_every_scale(cases, dtype):
    limits = np.finfo(dtype)
    scales = np.geomspace(float(limits.tiny), float(limits.max) / 2, 5000)
    x = np.r_[np.linspace(-6.5, 6.5, 50_001), scales, -scales].astype(dtype)
    np.testing.assert_array_max_ulp(await ops.erf(x).numpy(), exactly(math.erf)(x), 4)


@pytest.mark.parametrize("dtype", FLOATS)
async def test_extremes_give_the_limits_and_no_warning(cases, dtype):
    huge = np.finfo(dtype).max
    x = np.array([np.nan, np.inf, huge, 0, -huge], dtype)
    for op, expected in [
        (ops.erf, [np.nan, 1, 1, 0, -1]),
        (ops.sigmoid, [np.nan, 1, 1, 0.5, 0]),
        *((op, [np.nan, np.inf, huge, 0, 0]) for op in (ops.gelu, ops.silu, ops.relu)),
    ]:
        for copies in (1, 300):
            found = await op(np.tile(x, copies)).numpy()
            assert_close(found, np.tile(np.array(expected, dtype), copies))


async def test_relu_keeps_the_dtype(cases):
    for x in [cases.array(cases.pick(None, (40, 40))) for _ in range(40)]:
        await cases.check(ops.relu, lambda x: np.where(x > 0, x, np.zeros_like(x)), x)


def test_the_constants_are_those_that_the_fit_gives():
    fit = runpy.run_path(Path(__file__).with_name("fit_erf.py"))
    constant, levels = fit["continued_fraction"]()
    np.testing.assert_allclose(special.CONSTANT, constant, 1e-8)
    np.testing.assert_allclose(special.LEVELS, levels, 1e-5)


async def test_what_is_known_at_submit_raises_there(cases):
    with pytest.raises(ms.UsageError, match="'none', 'tanh'"):
        ops.gelu(np.zeros(2), approximate="fast")
    with pytest.raises(ms.DTypeError, match="real numbers"):
        ops.erf(np.zeros(2, "complex64"))
