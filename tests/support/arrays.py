"""Random operands for ops, and a check of an op against a reference function."""

import math
import warnings

import numpy as np
import pytest

import millstream as ms

INTEGERS = ["int8", "uint8", "int32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]

# NumPy's warnings of overflow and the like come from workers too, where they would fail tasks.
quiet = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@ms.kernel
def hide_shape(x):
    """A copy whose shape is not known at submit."""
    return x


class Cases:
    """Makes cases from a seed, and runs them on a device in every form that operands take."""

    def __init__(self, device, seed=0):
        self.stream = device.default_stream
        self.random = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def shape(self, min_ndim=0, max_ndim=3):
        ndim = self.integer(min_ndim, max_ndim)
        return tuple(self.pick(0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5) for _ in range(ndim))

    def axis(self, ndim):
        """Now and then out of range."""
        if not ndim or self.random.random() < 0.05:
            return self.pick(ndim + 1, -ndim - 2)
        return self.integer(-ndim, ndim - 1)

    def array(self, shape=None, dtype=None):
        shape = self.shape() if shape is None else shape
        dtype = np.dtype(dtype or self.pick(*DTYPES))
        if dtype.kind == "f":
            return np.asarray(self.random.normal(0, 3, shape)).astype(dtype)
        low, high = {"b": (0, 2), "u": (0, 7), "i": (-3, 7)}[dtype.kind]
        return np.asarray(self.random.integers(low, high, shape)).astype(dtype)

    def indices(self, length, shape=None):
        shape = self.shape(max_ndim=2) if shape is None else shape
        found = self.random.integers(-length, max(length, 1), shape)
        return np.asarray(found).astype(self.pick("int8", "int32", "int64"))

    def broadcastable(self, shape):
        """An operand for `shape`: an array, or a scalar. Now and then it doesn't fit."""
        chance = self.random.random()
        if chance < 0.25:
            return self.pick(True, 2, -1, 300, 1.5, np.float32(2), np.int16(3))
        if chance < 0.3:
            return self.array()
        tail = shape[self.integer(0, len(shape)) :]
        return self.array(tuple(self.pick(1, length, length) for length in tail))

    def strided(self, array):
        """A buffer with these values that is, as far as its shape allows, not contiguous."""
        order = self.random.permutation(array.ndim)
        steps = [slice(None, None, self.pick(1, 2, -1, -2)) for _ in order]
        moved = array.transpose(order)
        base = np.zeros(
            [2 * n if abs(s.step) == 2 else n for n, s in zip(moved.shape, steps, strict=True)],
            array.dtype,
        )
        base[*steps, ...] = moved
        return self.stream.upload(base)[*steps, ...].transpose(np.argsort(order))

    def operand(self, value, pending):
        if isinstance(value, list | tuple):
            return type(value)(self.operand(each, pending) for each in value)
        if not isinstance(value, np.ndarray):
            return value
        if pending and self.pick(True, False):
            return hide_shape(value, stream=self.stream)
        return self.pick(self.strided, self.strided, self.stream.upload, np.copy)(value)

    async def check(self, op, reference, *args, ulps=0, pending=True, out=True, **options):
        """`op` gives what `reference` does, or refuses what that refuses."""
        pending = pending and self.random.random() < 0.25
        case = f"{op} on {args} with {options}"
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = reference(*args, **options)
            except (TypeError, ValueError, IndexError, OverflowError) as error:
                expected = error
        operands = [self.operand(arg, pending) for arg in args]
        if isinstance(expected, Exception):
            kinds = (TypeError, ValueError, IndexError, OverflowError)
            with pytest.raises(tuple(kind for kind in kinds if isinstance(expected, kind))):
                await self.stream.submit(op, *operands, **options)
                pytest.fail(f"{case} should have raised {expected!r}")
            return

        several = isinstance(expected, tuple)
        wanted = [np.asarray(each) for each in (expected if several else [expected])]
        if out and self.random.random() < 0.3:
            outs = tuple(self.strided(np.ones_like(each)) for each in wanted)
            options["out"] = outs if several else outs[0]
        result = await self.stream.submit(op, *operands, **options)
        results = result if isinstance(result, tuple) else [result]
        assert "out" in options or isinstance(result, tuple) == several, case
        for buffer, values in zip(results, wanted, strict=True):
            assert_close(await buffer.numpy(), values, ulps, case)

    async def check_overlap(self, op, x, *others, **options):
        """With `out` on top of `x`, exactly or in part, `op` gives what it does without."""
        expected = await op(self.stream.upload(x), *others, **options).numpy()
        for source, target in [
            (np.s_[: x.size], np.s_[: expected.size]),
            (np.s_[: x.size], np.s_[1 : expected.size + 1]),
            (np.s_[1 : x.size + 1], np.s_[: expected.size]),
            (np.s_[1 : x.size + 1], np.s_[: 2 * expected.size : 2]),
        ]:
            base = np.zeros(2 * max(x.size, expected.size) + 1, x.dtype)
            base[source] = x.ravel()
            buffer = self.stream.upload(base)
            out = buffer[target].reshape(expected.shape)
            op(buffer[source].reshape(x.shape), *others, out=out, **options)
            assert_close(await out.numpy(), expected, 4, f"{op} from {source} to {target}")


def assert_close(actual, expected, ulps=0, case=""):
    """Equal in shape and dtype, and in value to within `ulps` of the value, or of 1."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case
    if ulps and expected.dtype.kind in "fc" and math.prod(expected.shape):
        tolerance = ulps * float(np.finfo(expected.dtype).eps)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=case)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=case)
