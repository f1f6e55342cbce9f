"""Steps that run as NumPy's inner loops give NumPy's bits and its floating-point errors."""

import random
import warnings

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.kernels.graphs.passes import fusion
from millstream.kernels.graphs.replay import fused, interpreter
from support import Blocker

CASES = 300
DTYPES = [
    *["f4", "f8"] * 4,
    "?",
    "i1",
    "u1",
    "i2",
    "i4",
    "u4",
    "i8",
    "u8",
    "f2",
    "c8",
    "c16",
    ">f4",
]
ODD = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, np.inf, -np.inf, np.nan, 1e-42, 3e38, 1e-310, 1e300]
UFUNCS = sorted(
    {each for each in vars(ops).values() if getattr(each, "ufunc", None) and each.ufunc.nout == 1},
    key=lambda each: each.name,
)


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
        padded = [
            shape[at] * abs(steps[at]) + (not plain and chance.random() < 0.3) for at in order
        ]
        values = np.array(self.numbers.normal(size=padded) * 3)
        if odd and chance.random() < 0.5:
            chosen = self.numbers.random(padded) < chance.choice([0.05, 0.9])
            values = np.where(
                chosen, self.numbers.choice(ODD[: chance.choice([2, 99])], padded), values
            )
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
        op = self.chance.choice(
            [*[ops.sum] * 3, ops.prod, ops.mean, ops.max, ops.min, ops.any, ops.all]
        )
        shape = self.shape(least=1)
        axes = tuple(self.chance.sample(range(len(shape)), self.chance.randint(1, len(shape))))
        options = {
            "axis": self.chance.choice([None, axes, -1]),
            "keepdims": self.chance.random() < 0.3,
        }
        return op, [self.array(shape)], options

    def lookup(self):
        shape = self.shape(least=1)[:2]
        axis, count = self.chance.randrange(len(shape)), self.chance.choice([[], [1], [7], [3, 4]])
        wrong = self.chance.random() < 0.1
        ids = np.array(self.numbers.integers(-shape[axis] - wrong, shape[axis] + wrong, count)).T
        if self.chance.random() < 0.5:
            return (
                ops.take,
                [self.array(shape), ids],
                {"axis": self.chance.choice([axis, -1, None])},
            )
        return ops.scatter_add, [self.array([*ids.shape, *shape[1:]]), ids], {"size": shape[axis]}

    def product(self):
        rows, inner, columns = (self.chance.choice([1, 2, 4, 16, 33]) for _ in range(3))
        left = self.chance.choice(
            [[inner], *[[rows, inner]] * 3, [3, rows, inner], [2, 1, rows, inner]]
        )
        right = self.chance.choice([[inner], *[[inner, columns]] * 3, [3, inner, columns]])
        op = self.chance.choice([ops.matmul, ops.dot][: 1 if len(right) > 2 else 2])
        if self.chance.random() < 0.3:
            left = right = self.shape(least=1)[:1]
        return op, [self.array(left, odd=False), self.array(right)], {}


def assigned(x, values):
    made = x.copy()
    made[...] = values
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


def without_loops(function):
    """It is planned as if no op had a recipe, so that NumPy itself is called."""

    def call(*operands):
        with pytest.MonkeyPatch.context() as patch:
            for op in {each for each in vars(ops).values() if getattr(each, "recipe", None)}:
                patch.setattr(op, "recipe", None)
                patch.setattr(op, "token", object())
            return function(*operands)

    return call


@pytest.fixture
def lowered(monkeypatch):
    """The routines that replays have been given."""
    routines, make = [], interpreter.Routine

    class Noting(type):
        def __call__(cls):
            routines.append(make())
            return routines[-1]

        def __instancecheck__(cls, value):
            return isinstance(value, make)

    for module in (interpreter, fused):
        monkeypatch.setattr(module, "Routine", Noting("Routine", (), {}))
    return lambda: [step.label.name for each in routines for step, _, _ in each.parts()]


@pytest.mark.parametrize("kind", ["ufunc", "move", "reduction", "lookup", "product"])
async def test_loops_give_the_bits_and_errors_of_numpys_own_call(kind, lowered):
    async with ms.open_device(on_error=lambda error: None) as device:
        for seed in range(CASES):
            op, arrays, options = getattr(Draw(device, seed), kind)()
            operands = [device.wrap(e) if isinstance(e, np.ndarray) else e for e in arrays]

            def call(*operands, op=op, options=options):
                return op(*operands, **options)

            expected = await outcome(without_loops(call), *operands)
            for way in (call, call, ms.graph(call)):
                assert await outcome(way, *operands) == expected, f"seed {seed}"
    assert len(lowered()) > CASES // 3 or not ms.compiled


@pytest.mark.parametrize("tile", [16, 1 << 10])
async def test_a_fused_chain_gives_the_same_in_tiles(tile, lowered, monkeypatch):
    monkeypatch.setattr(fusion, "LEAST_BYTES", 2 * tile)
    monkeypatch.setattr(fused, "TILE_BYTES", tile)

    def chain(a, b, c):
        return ops.where(a > b, ops.tanh(a * b + c), ops.maximum(b / a, 0)).astype("f4") - 1

    async with ms.open_device(on_error=lambda error: None) as device:
        for seed in range(CASES // 8):
            draw = Draw(device, seed)
            shape = draw.shape(least=2)
            arrays = draw.array(shape), draw.array(shape), draw.operand(shape)
            operands = [device.wrap(e) if isinstance(e, np.ndarray) else e for e in arrays]
            expected = await outcome(without_loops(chain), *operands)
            assert await outcome(ms.graph(chain), *operands) == expected, f"seed {seed}"
    assert "tanh" in lowered() or not ms.compiled


async def test_a_small_eager_ufunc_gives_the_bits_and_errors_of_numpys_own_call():
    async with ms.open_device(on_error=lambda error: None) as device:
        for seed in range(CASES):
            draw = Draw(device, seed)
            op, length = draw.chance.choice(UFUNCS), draw.chance.choice([2, 3, 17, 70])
            x, y = (draw.array([length]).copy() for _ in range(2))
            arrays = [x, draw.chance.choice([y, 2, 0.1, -0.0, 1e300, 1 << 40])][: op.ufunc.nin]
            operands = [device.wrap(e) if isinstance(e, np.ndarray) else e for e in arrays]
            assert await outcome(op, *operands) == await outcome(op.ufunc, *arrays), f"seed {seed}"


@pytest.mark.parametrize("wrap", [lambda function: function, ms.graph])
async def test_overlapping_and_misaligned_operands_are_left_to_numpy(wrap):
    shift = wrap(lambda x: ops.add(x[:-1], x[:-1], out=x[1:]))
    async with ms.open_device() as device:
        for offset in (0, 1):
            array = np.zeros(8 * 41, "uint8")[offset : offset + 8 * 40].view("float64")
            array[...] = range(40)
            x = device.wrap(array)
            assert (await shift(x).numpy()).tolist() == list(range(0, 78, 2))
            assert await wrap(lambda x: (x * x).sum())(x).numpy() == (array * array).sum()


@pytest.mark.parametrize("size", [4, 1 << 19])
async def test_an_error_is_reported_once_and_names_its_step(size):
    graph = ms.graph(lambda x: ops.maximum(ops.log(x * 1), -1) + 1)
    async with ms.open_device() as device:
        x, reports = device.zeros(size), []
        with np.errstate(divide="call", call=lambda *error: reports.append(error)):
            assert not (await graph(x).numpy()).any()
        assert len(reports) == 1 or not ms.compiled
        with (
            np.errstate(divide="raise"),
            pytest.raises(FloatingPointError, match="in log") as caught,
        ):
            await graph(x).numpy()
        assert sum("'log' of a graph" in note for note in caught.value.__notes__) == 1


@pytest.mark.skipif(not ms.compiled, reason="Uncompiled, cheap steps run in batches.")
async def test_cancelling_stops_a_replay_between_two_loops():
    @ms.graph
    def count(x, big):
        ops.log(x[1:], out=x[1:])
        for _ in range(3):
            x[:1] += 1
            ops.negative(big, out=big)

    async with ms.open_device() as device:
        array, blocker = np.zeros(2), Blocker()
        with np.errstate(divide="call", call=lambda *error: blocker()):
            task = device.default_stream.submit(count, device.wrap(array), device.zeros(1 << 20))
        await blocker.started()
        task.cancel()
        blocker.release()
        with pytest.raises(ms.TaskCancelled):
            await task
    assert array[0] == 0


async def test_a_plan_that_serves_another_shape_gives_that_shapes_result():
    async with ms.open_device() as device:
        upload = device.default_stream.upload
        for rows in (33, 34, 40, 35, 700, 701):
            x, bias = np.arange(rows * 3.0).reshape(rows, 3) - 9, np.arange(3.0)
            on_device = upload(x)
            results = (
                ops.relu(on_device + bias),
                (on_device * on_device).astype("i4"),
                on_device > 1,
            )
            for result, expected in zip(results, [(x + bias).clip(0), x * x, x > 1], strict=True):
                np.testing.assert_array_equal(await result.numpy(), expected)
        with pytest.raises(ms.ShapeError):
            on_device + np.arange(4.0)
        with pytest.raises(ms.ShapeError, match="prepared for"):
            ops.negative.prepare(on_device[:7])(on_device[:6])


@pytest.mark.parametrize("wrap", [lambda function: function, ms.graph])
@pytest.mark.parametrize("size", [4, 1 << 20])
async def test_an_exception_inside_a_loop_arrives_as_itself(wrap, size, lowered):
    power = wrap(lambda x, y: ops.power(x * 1, y) + 1)
    async with ms.open_device() as device:
        x = device.default_stream.upload(np.arange(size))
        with pytest.raises(ValueError, match="negative integer powers") as caught:
            await power(x, x - 1).numpy()
    if wrap is ms.graph:
        assert "power" in lowered() or not ms.compiled
        assert any("'power' of a graph" in note for note in caught.value.__notes__)


@pytest.mark.parametrize("name", ["negative", "isnan", "isinf", "isfinite", "signbit", "square"])
@pytest.mark.parametrize("rows", [100, 30_000])
async def test_short_rows_and_outputs_with_gaps_get_the_right_values(name, rows):
    ufunc, numbers = getattr(np, name), np.random.default_rng(0)
    values = numbers.choice([1.0, -2.0, np.nan, np.inf, -np.inf], (rows, 8))

    def program(x, narrow, turned, out):
        ufunc(x[:, :4], out=out[:, ::2])
        return ufunc(x[:, :3]), ufunc(narrow * narrow[0]), ufunc(x), turned + 1, out

    arrays = values, values[:, :3].copy(), values.copy("F"), np.zeros_like(ufunc(values))
    *expected, out = program(*(each.copy("K") for each in arrays))
    out[:, ::2] = ufunc(values[:, :4].copy())  # NumPy itself may get this one wrong.
    async with ms.open_device() as device:
        for way in (program, ms.graph(program)):
            found = way(*map(device.default_stream.upload, arrays))
            for buffer, array in zip(found, (*expected, out), strict=True):
                assert bits(await buffer.numpy()) == bits(array)
