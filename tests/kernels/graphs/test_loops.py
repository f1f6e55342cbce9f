"""Steps that run as NumPy's inner loops give NumPy's bits and its floating-point errors."""

import os
import random
import warnings

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.kernels.graphs import routines, sweeps
from millstream.kernels.graphs.passes import fusion

CASES = int(os.environ.get("MILLSTREAM_CASES", 400))
DTYPES = [*["f4", "f8"] * 4, "?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "c8", "c16", ">f4"]
ODD = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, np.inf, -np.inf, np.nan, 1e-42, 3e38, 1e-310, 1e300]
UFUNCS = sorted(
    {each for each in vars(ops).values() if getattr(each, "ufunc", None) and each.ufunc.nout == 1},
    key=lambda each: each.name,
)
compiled = pytest.mark.skipif(not ms.compiled, reason="Only a compiled build has the loops.")


class Draw:
    """Arrays of any layout, each with the buffer that wraps it."""

    def __init__(self, device, seed):
        self.device = device
        self.chance, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.chance.choice(DTYPES)

    def shape(self, least=0):
        lengths = [1, 2, 3, 5, 8, 17, 33, 70]
        shape = [self.chance.choice(lengths) for _ in range(self.chance.randint(least, 3))]
        return [self.chance.choice([1500, 9000])] if self.chance.random() < 0.1 else shape

    def array(self, shape, odd=True):
        chance = self.chance
        dtype = np.dtype(self.dtype if chance.random() < 0.8 else chance.choice(DTYPES))
        plain = chance.random() < 0.5
        steps = [1 if plain else chance.choice([1, 1, 1, 2, -1]) for _ in shape]
        order = list(range(len(shape)))
        if not plain and chance.random() < 0.4:
            chance.shuffle(order)
        padded = [shape[at] * abs(steps[at]) + (not plain and chance.random() < 0.3) for at in order]
        values = np.array(self.numbers.normal(size=padded) * 3)
        if odd and chance.random() < 0.5:
            chosen = self.numbers.random(padded) < chance.choice([0.05, 0.9])
            values = np.where(chosen, self.numbers.choice(ODD[: chance.choice([2, 99])], padded), values)
        with np.errstate(all="ignore"):
            if dtype.kind == "c":
                values = values + 1j * self.numbers.normal(size=padded)
            whole = np.array(values > 0 if dtype.kind == "b" else values).astype(dtype)
        view = whole.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]
        return view[(*map(slice, shape), ...)]

    def operand(self, shape):
        if self.chance.random() < 0.25:
            return self.chance.choice([0, 2, -1, 300, 0.5, 2.0, -0.0, 1e300, True, np.float32(3)])
        if self.chance.random() < 0.3:
            shape = shape[self.chance.randint(0, len(shape)) :]
            shape = [self.chance.choice([1, length]) for length in shape]
        return self.array(shape)

    def ufunc(self):
        op = self.chance.choice(UFUNCS if self.chance.random() < 0.7 else [ops.power, ops.maximum])
        shape = self.shape()
        operands = [self.array(shape), *[self.operand(shape)][: op.ufunc.nin - 1]]
        self.chance.shuffle(operands)
        return op, operands, {}

    def move(self):
        shape = self.shape()
        x = self.array(shape)
        return self.chance.choice(
            [
                (ops.astype, [x], {"dtype": self.chance.choice(DTYPES)}),
                (ops.copy, [x], {}),
                (ops.relu, [x], {}),
                (ops.clip, [x, self.operand(shape), self.operand(shape)], {}),
                (ops.where, [x, self.operand(shape), self.operand(shape)], {}),
                (assigned, [x, self.operand(shape)], {}),
            ]
        )

    def reduction(self):
        op = self.chance.choice([*[ops.sum] * 3, ops.prod, ops.mean, ops.max, ops.min, ops.any, ops.all])
        shape = self.shape(least=1)
        axes = tuple(self.chance.sample(range(len(shape)), self.chance.randint(1, len(shape))))
        options = {"axis": self.chance.choice([None, axes, -1]), "keepdims": self.chance.random() < 0.3}
        return op, [self.array(shape)], options

    def lookup(self):
        shape = self.shape(least=1)[:2]
        axis, count = self.chance.randrange(len(shape)), self.chance.choice([[], [1], [7], [3, 4]])
        wrong = self.chance.random() < 0.1
        ids = np.array(self.numbers.integers(-shape[axis] - wrong, shape[axis] + wrong, count)).T
        if self.chance.random() < 0.5:
            return ops.take, [self.array(shape), ids], {"axis": self.chance.choice([axis, -1, None])}
        return ops.scatter_add, [self.array([*ids.shape, *shape[1:]]), ids], {"size": shape[axis]}

    def product(self):
        rows, inner, columns = (self.chance.choice([1, 2, 4, 16, 33]) for _ in range(3))
        left = self.chance.choice([[inner], *[[rows, inner]] * 3, [3, rows, inner], [2, 1, rows, inner]])
        right = self.chance.choice([[inner], *[[inner, columns]] * 3, [3, inner, columns]])
        return ops.matmul, [self.array(left, odd=False), self.array(right)], {}


def assigned(x, values):
    made = x.copy()
    made.T[...] = values.T if getattr(values, "shape", None) == x.shape else 1
    made[...] = values if np.isscalar(values) else made
    return made


def bits(array):
    """Which of two NaNs comes out is the compiler's choice, in NumPy too."""
    if array.dtype.kind == "c":
        return bits(array.real), bits(array.imag)
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), np.nan, array).astype(array.dtype)
    return array.dtype, array.shape, array.tobytes()


async def outcome(function, *operands):
    """The result's bits, and the floating-point errors."""
    errors = set()
    with np.errstate(all="call", call=lambda kind, _: errors.add(kind)), warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        try:
            result = function(*operands)
            return bits(await result.numpy() if isinstance(result, ms.Buffer) else result), errors
        except (ArithmeticError, IndexError, TypeError, ValueError):
            return None


@pytest.fixture
def lowered(monkeypatch):
    """The names of the steps that have been made into compiled calls."""
    names, add = [], routines.Listing.add

    def noting(self, step, found):
        names.append(step.label.name)
        add(self, step, found)

    monkeypatch.setattr(routines.Listing, "add", noting)
    return names


@pytest.mark.parametrize("kind", ["ufunc", "move", "reduction", "lookup", "product"])
async def test_a_step_gives_the_bits_and_errors_of_numpys_own_call(kind, lowered):
    async with ms.open_device(on_error=lambda error: None) as device:
        for seed in range(CASES):
            op, arrays, options = getattr(Draw(device, seed), kind)()
            operands = [device.wrap(e) if isinstance(e, np.ndarray) else e for e in arrays]

            def call(*operands, op=op, options=options):
                return op(*operands, **options)

            expected = await outcome(call, *operands)
            assert await outcome(ms.graph(call), *operands) == expected, f"seed {seed}"
            if kind == "ufunc" and expected:
                (dtype, shape, _) = expected[0] if len(expected[0]) == 3 else (None,) * 3
                out = np.empty(shape, dtype) if dtype else None
                numpys = await outcome(lambda *e: np.array(op.ufunc(*e, out=out)), *arrays)  # noqa: B023
                assert expected == numpys or out is None, f"seed {seed}"
    assert len(lowered) > CASES // 3 or not ms.compiled


@pytest.mark.parametrize("tile", [16, 1 << 10])
async def test_a_fused_chain_gives_the_same_in_tiles(tile, lowered, monkeypatch):
    monkeypatch.setattr(fusion, "BLOCK_BYTES", 4 * tile)
    monkeypatch.setattr(sweeps, "TILE_BYTES", tile)

    def chain(a, b, c):
        return ops.where(a > b, ops.tanh(a * b + c), ops.maximum(b / a, 0)).astype("f4") - 1

    async with ms.open_device(on_error=lambda error: None) as device:
        for seed in range(CASES // 8):
            draw = Draw(device, seed)
            shape = draw.shape(least=2)
            arrays = draw.array(shape), draw.array(shape), draw.operand(shape)
            operands = [device.wrap(e) if isinstance(e, np.ndarray) else e for e in arrays]
            expected = await outcome(chain, *operands)
            assert await outcome(ms.graph(chain), *operands) == expected, f"seed {seed}"
    assert "tanh" in lowered or not ms.compiled
