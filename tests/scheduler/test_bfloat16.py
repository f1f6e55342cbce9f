"""bfloat16, on every kind of device."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import millstream as ms
from millstream import ops
from support import conformance

BFLOAT16 = np.dtype(pytest.importorskip("ml_dtypes").bfloat16)


def test_ml_dtypes_is_imported_only_when_needed_and_its_absence_is_explained():
    program = """
import sys, millstream as ms
assert "ml_dtypes" not in sys.modules
sys.modules["ml_dtypes"] = None
try:
    ms.Spec(1, "bfloat16")
except ms.DTypeError as error:
    print(error)
del sys.modules["ml_dtypes"]
print(ms.Spec(1, "bfloat16"))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert "pip install 'millstream[bfloat16]'" in printed[0] and printed[1] == "bfloat16[1]"


@conformance
async def test_every_bit_pattern_survives_being_moved(device):
    array = np.arange(2**16, dtype="uint16").view(BFLOAT16)
    x = device.default_stream.upload(array)
    moved = ops.concatenate([x[::-1].copy()[::-1], ops.take(x, np.arange(2**16))])
    assert (await moved.numpy()).tobytes() == array.tobytes() * 2
    async with x.borrow() as view:
        assert view.dtype == BFLOAT16


@conformance
async def test_sums_are_kept_in_float32_and_rounded_once(device):
    ones = ops.ones((1024, 2), "bfloat16")
    for result, expected in [
        (ones.sum(), 2048),
        (ones.sum(0), 1024),
        (ones.mean(), 1),
        (ones.var(), 0),
        (ops.cumsum(ones, 0)[-1], 1024),
        (ones.T @ ones, 1024),
        (ops.scatter_add(ones, np.zeros(1024, int), 1), 1024),
        (ops.softmax(ones, 0), 1 / 1024),
        (ops.sum(ones.astype("float32"), dtype="bfloat16"), 2048),
    ]:
        assert result.dtype == BFLOAT16
        assert_array_equal((await result.numpy()).astype("float32"), expected)


FUNCTIONS = {
    **{name: getattr(ops, name) for name in ("exp", "relu", "gelu", "silu", "sigmoid", "erf")},
    **{name: getattr(ops, name) for name in ("log_softmax", "layer_norm", "std", "max", "sort")},
    "scalars": lambda x: 1 - x * 0.5,
    "clip": lambda x: ops.clip(x, -0.5, 0.5),
    "where": lambda x: ops.where(x > 0, x, 0.0),
    "round": lambda x: ops.round(x, 1),
    "unique": ops.unique,
    "arange": lambda x: ops.arange(5, dtype=x.dtype) + ops.zeros_like(x[0, :5]),
    "graph": ms.graph(lambda x: ops.gelu(x * 2 + 1).sum(-1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@conformance
async def test_an_op_keeps_the_dtype_and_is_close_to_float32(device, name):
    array = np.random.default_rng(0).normal(size=(40, 30)).astype(BFLOAT16)
    x = device.default_stream.upload(array)[::-1, ::2]
    actual = await FUNCTIONS[name](x).numpy()
    expected = await FUNCTIONS[name](x.astype("float32")).numpy()
    assert actual.dtype == BFLOAT16
    assert_allclose(actual.astype("float32"), expected, rtol=2**-6, atol=2**-7)


@conformance
async def test_it_promotes_as_float16_does_and_with_that_to_float32(device):
    x = ops.ones((2, 2), "bfloat16")
    for other, common in [("int8", "bfloat16"), ("float16", "float32"), ("float64", "float64")]:
        y = ops.ones((2, 2), other)
        for result in (x + y, x @ y, ops.clip(x, y, y), ops.concatenate([x, y])):
            assert (await result.numpy()).dtype == common
    assert ops.sum(x, dtype="float16").dtype == "float16"
    assert ops.sum(x.astype("float16"), dtype="bfloat16").dtype == BFLOAT16
    assert ops.argmax(x).dtype == "int64"


@conformance
async def test_a_saved_trace_names_it(device, tmp_path):
    with ms.trace() as trace:
        await ops.exp(device.zeros(3, "bfloat16")).numpy()
    trace.save(tmp_path / "trace.json")
    assert "bfloat16[3]" in (tmp_path / "trace.json").read_text()
