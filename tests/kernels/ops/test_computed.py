"""The ops that NumPy computes, against NumPy: shapes, dtypes, bits, and what is refused."""

import operator

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support.arrays import DTYPES, assert_close, quiet

pytestmark = quiet


def numbers(cases, shape=None):
    array = cases.array(shape)
    if cases.random.random() < 0.2:
        return np.asarray(array + 1j * cases.array(array.shape)).astype(cases.pick("F", "D"))
    return array


def some(cases, **options):
    return {name: value for name, value in options.items() if cases.pick(True, False)}


def axes(cases, ndim):
    return cases.pick(None, cases.axis(ndim), (cases.axis(ndim), cases.axis(ndim)))


def matrices(cases):
    """Positive definite, so that none is refused for its values. Now and then not square."""
    batch, size = cases.shape(max_ndim=1), cases.integer(0, 4)
    if cases.random.random() < 0.15:
        return cases.array(cases.pick((size,), (size, size + 1)))
    root = cases.random.integers(-2, 3, (*batch, size, size))
    return (root @ root.mT + np.eye(size)).astype(cases.pick("f", "d", "D", "q"))


def one(cases, **options):
    x = numbers(cases)
    return [x], some(cases, **{name: draw(x.ndim) for name, draw in options.items()})


def two(cases):
    a = numbers(cases)
    tail = cases.pick(a.shape[-1:], (*a.shape[-1:], 2), (3, *a.shape[-1:]), a.shape, cases.shape())
    return [a, cases.pick(*[numbers(cases, tail)] * 5, 2, 1.5, np.float32(2))], {}


def close(cases):
    a = numbers(cases)
    b = cases.pick(a, cases.broadcastable(a.shape))
    return [a, b], some(cases, rtol=0.5, atol=cases.broadcastable(a.shape), equal_nan=True)


def pad(cases):
    x = cases.array(cases.shape(min_ndim=1))
    pairs = [(cases.integer(0, 6), cases.integer(0, 2)) for _ in x.shape]
    options = cases.pick(
        {},
        {"constant_values": (1, 2)},
        {"mode": cases.pick("edge", "wrap", "reflect", "symmetric", "maximum", "other")},
        {"mode": "reflect", "reflect_type": "odd"},
        {"mode": "mean", "stat_length": 2},
        {"mode": "linear_ramp", "end_values": 3},
        {"mode": "edge", "constant_values": 0},
    )
    return [x], {"pad_width": cases.pick(1, (2, 0), pairs, pairs, -1, 1.5, (1, 2, 3)), **options}


def diff(cases):
    x = numbers(cases)
    ends = some(cases, prepend=cases.pick(0, 1.5, x), append=cases.pick(1, x, cases.array()))
    return [x], some(cases, n=cases.integer(-1, 3), axis=cases.axis(x.ndim)) | ends


def tensordot(cases):
    a = numbers(cases)
    count = cases.integer(0, a.ndim)
    b = numbers(cases, cases.pick(a.shape, (*a.shape[a.ndim - count :], 2)))
    axis = cases.axis(a.ndim)
    return [a, b], {"axes": cases.pick(count, count, (axis, axis), ([axis], [0]), ((), ()), (1,))}


def diagonals(cases):
    return one(cases, offset=lambda n: cases.integer(-3, 3), axis1=cases.axis, axis2=cases.axis)


def windows(cases):
    x = cases.array(cases.shape(min_ndim=1))
    shape = cases.pick(2, 2, (2, 1), (2,) * x.ndim, -1)
    return [x], {"window_shape": shape, "axis": axes(cases, x.ndim)}


def cov(cases):
    rows, columns = cases.integer(2, 4), cases.integer(1, 4)
    shapes = [(rows, columns), (rows, columns), (rows,), (columns,), (rows, columns, 1)]
    given = [numbers(cases, cases.pick(*shapes)) for _ in range(cases.pick(1, 1, 2))]
    return given, some(cases, rowvar=False, bias=True, ddof=0)


def transform(cases):
    x = cases.pick(numbers(cases, cases.shape(min_ndim=1)), cases.array(cases.shape(1), "f"))
    if not x.size:  # Of no values, some versions of NumPy give what the memory held.
        x = np.ones([max(length, 1) for length in x.shape], x.dtype)
    norm = cases.pick("ortho", "forward", "forward", "other")
    return [x], some(cases, n=cases.integer(0, 9), axis=cases.axis(x.ndim), norm=norm)


def norm(cases):
    orders = (None, 1, 2, 0, -1, 3, np.inf, "fro", "nuc")
    return one(
        cases, ord=lambda n: cases.pick(*orders), axis=lambda n: axes(cases, n), keepdims=bool
    )


def solve(cases):
    a = matrices(cases)
    right = cases.pick(a.shape[-1:], (*a.shape[:-1], 2), (2, 1, *a.shape[-1:], 3), cases.shape())
    return [a, cases.array(right, cases.pick("f", "d", "b"))], {}


def svd(cases):
    if cases.pick(True, False, False):
        return [matrices(cases)], some(cases, hermitian=True, compute_uv=False)
    return [numbers(cases, cases.shape(1))], some(cases, full_matrices=False, compute_uv=False)


def parts(cases):
    x = cases.array()
    return [[x, cases.pick(cases.array(x.shape), cases.array(x.shape), cases.array(), 2)]], {}


def triangle(cases):
    return one(cases, k=lambda n: cases.integer(-3, 3))


def roll(cases):
    x = cases.array(cases.shape(min_ndim=1))
    return [x], {"shift": cases.pick(1, -7, (1, 2), (1, 2, 3)), "axis": axes(cases, x.ndim)}


def broadcast_to(cases):
    shape = cases.shape()
    return [np.asarray(cases.broadcastable(shape))], {"shape": shape}


def with_nans(cases):
    """No line is all NaN, since some reductions fail on that only when they run."""
    x = cases.array()
    if x.dtype.kind == "f" and x.size and min(x.shape, default=0) > 1:
        x.flat[cases.integer(0, x.size - 1)] = np.nan
    return x


def reduction(**options):
    def draw(cases):
        x = with_nans(cases)
        return [x], some(cases, axis=axes(cases, x.ndim), keepdims=True, **options)

    return draw


def running(**options):
    def draw(cases):
        x = with_nans(cases)
        return [x], some(cases, axis=cases.axis(x.ndim), dtype="d", **options)

    return draw


def ranks(cases):
    x = cases.array(tuple(length + 1 for length in cases.shape()), cases.pick("e", "f", "d", "q"))
    q = cases.pick(0.3, 1, np.float32(0.5), np.array([0.1, 0.9]), np.full((2, 1), 0.5))
    method = cases.pick("lower", "midpoint", "hazen", "other")
    return [x, q], some(cases, axis=cases.axis(x.ndim), method=method, keepdims=True)


def histogram(cases):
    x = cases.array(dtype=cases.pick("f", "d", "q", "B"))
    bins = cases.pick(1, 4, 0, "auto", "sturges", np.array([-2.0, 0, 1, 5]), [0, 2, 3])
    weights = cases.array(cases.pick(x.shape, x.shape, (7,)), cases.pick("f", "q"))
    span = cases.pick((-1, 4.5), (np.array(0.0), np.array(3.0)))
    weighted = {} if isinstance(bins, str) else some(cases, weights=weights)
    return [x, bins, cases.pick(None, span)], some(cases, density=True) | weighted


def tables(cases, **options):
    """Matrices of any shape, and now and then a vector."""
    return [numbers(cases, cases.shape(cases.pick(1, 2, 2, 2)))], some(cases, **options)


def vectors(cases):
    shapes = [(3,), (2, 3), (3, 3), (4, 1, 3), (3, 1)]
    given = [cases.array(cases.pick(*shapes), cases.pick("f", "d", "q")) for _ in range(2)]
    return given, some(cases, axis=cases.pick(0, -1, -2))


def transforms(cases):
    (x,), options = transform(cases)
    chosen = tuple(cases.random.permutation(x.ndim)[: cases.integer(1, x.ndim)].tolist())
    lengths = tuple(cases.pick(-1, 1, 2, 5, 5, 0) for _ in chosen)
    where = cases.pick({}, {"axes": chosen}, {"axes": chosen, "s": lengths})
    return [x], {"norm": options.get("norm"), **where}


DRAWS = {
    **dict.fromkeys(["nansum", "nanprod", "nanmean"], reduction(dtype="d")),
    **dict.fromkeys(["nanvar", "nanstd"], reduction(ddof=1)),
    **dict.fromkeys(["nanmax", "nanmin", "median", "nanmedian"], reduction()),
    **dict.fromkeys(["nanargmax", "nanargmin"], lambda cases: one(cases, axis=cases.axis)),
    **dict.fromkeys(["nancumsum", "nancumprod"], running()),
    **dict.fromkeys(["cumulative_sum", "cumulative_prod"], running(include_initial=True)),
    **dict.fromkeys(["quantile", "nanquantile", "percentile", "nanpercentile"], ranks),
    **{f"fft.{name}": transforms for name in ["fftn", "ifftn", "rfftn", "irfftn"]},
    **{
        f"linalg.{name}": lambda cases: ([matrices(cases)], {})
        for name in ["det", "slogdet", "eigvalsh"]
    },
    **dict.fromkeys(["linalg.cross", "linalg.vecdot"], vectors),
    "histogram": histogram,
    "linalg.matrix_norm": lambda cases: tables(cases, ord=cases.pick(1, 2, "nuc"), keepdims=True),
    "linalg.matrix_power": lambda cases: ([matrices(cases)], {"n": cases.integer(-2, 4)}),
    "linalg.matrix_rank": lambda cases: tables(cases, rtol=0.5),
    "linalg.outer": two,
    "linalg.pinv": lambda cases: tables(
        cases, **{cases.pick("rcond", "rtol"): cases.pick(0.5, None)}
    ),
    "linalg.qr": lambda cases: tables(cases, mode=cases.pick("complete", "r", "raw", "other")),
    "linalg.svdvals": tables,
    "linalg.trace": lambda cases: tables(cases, offset=1, dtype="D"),
    "linalg.vector_norm": lambda cases: one(cases, axis=lambda n: axes(cases, n), keepdims=bool),
    **dict.fromkeys(["dot", "inner", "outer", "vdot", "array_equal"], two),
    **dict.fromkeys(["real", "imag"], one),
    **dict.fromkeys(["isclose", "allclose"], close),
    **dict.fromkeys(["diagonal", "trace"], diagonals),
    **dict.fromkeys(["diag", "tril", "triu"], triangle),
    **dict.fromkeys(["hstack", "vstack", "column_stack"], parts),
    **{f"fft.{name}": transform for name in ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]},
    **{each.__name__: each for each in [pad, diff, tensordot, cov, roll, broadcast_to]},
    **{f"linalg.{each.__name__}": each for each in [norm, solve, svd]},
    "angle": lambda cases: one(cases, deg=bool),
    "nan_to_num": lambda cases: ([cases.array(dtype="f") / 0], some(cases, posinf=1, nan=2)),
    "fft.fftshift": lambda cases: one(cases, axes=lambda n: axes(cases, n)),
    "fft.ifftshift": lambda cases: one(cases, axes=lambda n: axes(cases, n)),
    "lib.stride_tricks.sliding_window_view": windows,
    "linalg.inv": lambda cases: ([matrices(cases)], {}),
    "linalg.cholesky": lambda cases: ([matrices(cases)], some(cases, upper=True)),
    "linalg.eigh": lambda cases: ([matrices(cases)], some(cases, UPLO=cases.pick("U", "X"))),
}
# The operands' strides choose their order of summation, or their instructions.
INEXACT = (
    "angle",
    "fft",
    "dot",
    "inner",
    "vdot",
    "tensordot",
    "trace",
    "cov",
    *("linalg.norm", "linalg.matrix_norm", "linalg.vector_norm", "linalg.trace", "linalg.vecdot"),
    *("linalg.matrix_power", "nansum", "nanprod", "nanmean", "nanvar", "nanstd"),
    "pad",
)


@pytest.mark.parametrize("name", DRAWS)
async def test_an_op_gives_or_refuses_what_numpy_does(cases, name):
    reference = operator.attrgetter(name)(np)
    op = operator.attrgetter(name.removeprefix("lib.stride_tricks."))(ops)
    for _ in range(60):
        args, options = DRAWS[name](cases)
        await cases.check(op, reference, *args, ulps=100 * name.startswith(INEXACT), **options)


async def test_einsum_gives_or_refuses_what_numpy_does(cases):
    lengths = {"i": 2, "j": 3, "K": 4, "z": 0}

    def term():
        labels = [cases.pick(*"iiijjjKKKz") for _ in range(cases.integer(0, 3))]
        labels.insert(cases.integer(0, len(labels)), cases.pick("", "", "..."))
        return labels

    def shape(labels):
        spans = {"": (), "...": cases.pick((), (2,), (3, 1), (3, 2), (5,))}
        odd = {label: cases.pick(*[length] * 8, 1, 5) for label, length in lengths.items()}
        return [n for label in labels for n in (spans[label] if label in spans else [odd[label]])]

    for _ in range(300):
        terms = [term() for _ in range(cases.integer(1, 3))]
        subscripts = ",".join(map("".join, terms)) + cases.pick("", f" -> {''.join(term())}")
        arrays = [cases.array(shape(each), cases.pick("i", "q", "?")) for each in terms]
        await cases.check(ops.einsum, np.einsum, subscripts, *arrays, **some(cases, dtype="d"))


@pytest.mark.parametrize("optimize", [False, True, ["einsum_path", (1, 2), (0, 1)]])
async def test_einsum_takes_lists_of_labels_and_a_path(cases, optimize):
    a, b, c = (cases.array(shape, "q") for shape in [(2, 3), (3, 4), (5, 4, 2)])
    for output in ([], [[..., 30, 0]]):
        given = [a, [0, 1], b, [1, 2], c, [..., 2, 30], *output]
        expected = np.einsum(*given)
        assert_close(await ops.einsum(*given, optimize=optimize).numpy(), expected)


@pytest.mark.parametrize("dtype", [*DTYPES, "complex64"])
async def test_products_of_contiguous_operands_have_numpys_bits(cases, dtype):
    a = cases.array((40, 40), "float64").astype(dtype)
    for name in ("dot", "inner", "outer", "vdot", "tensordot"):
        expected = np.asarray(getattr(np, name)(a, a[::-1].copy()))
        assert_close(await getattr(ops, name)(a, a[::-1]).numpy(), expected)


async def test_shapes_are_known_and_checked_at_submit(cases):
    x = cases.stream.upload(np.ones((3, 8), "float32"))
    u, s, vh = found = ops.linalg.svd(x, full_matrices=False)
    assert (found.U, u.shape, s.shape, vh.shape) == (u, (3, 3), (3,), (3, 8))
    assert str(ops.fft.rfft(x)) == "<Buffer complex64[3, 5]>"
    assert ops.pad(x, {-1: (1, 2)}).shape == (3, 11)
    for error, match, call in [
        (np.linalg.LinAlgError, r"inv\(float32\[3, 8\]\).*square", lambda: ops.linalg.inv(x)),
        (ms.ShapeError, r"lengths \[8\] on the left", lambda: ops.dot(x, x)),
        (ms.ShapeError, "'j' has lengths 8 and 3", lambda: ops.einsum("ij,jk", x, x)),
        (ms.UsageError, "Invalid norm", lambda: ops.fft.fft(x, norm="both")),
        (ms.DTypeError, "float16", lambda: ops.linalg.svd(x.astype("e"))),
        (ms.DTypeError, "value of shift= at submit", lambda: ops.roll(x, x.argmax())),
        (ms.DTypeError, r"roll\(a, shift, axis\): missing", lambda: ops.roll(x)),
        (ms.DTypeError, "multiple values", lambda: ops.roll(x, 1, shift=1)),
        (ms.DTypeError, "too many positional", lambda: ops.linalg.cholesky(x, True)),
        (ms.DTypeError, "unexpected keyword", lambda: ops.roll(x, 1, axes=0)),
        (ms.DTypeError, "ms.kernel", lambda: ops.pad(x, 1, print)),
    ]:
        with pytest.raises(error, match=match):
            call()


async def test_a_singular_matrix_fails_its_task(cases):
    inverse = ops.linalg.inv(np.ones((2, 2)))
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        await inverse.numpy()


async def test_the_output_may_overlap_an_operand(cases):
    x = cases.array((3, 3), "float64")
    await cases.check_overlap(ops.dot, x, x)
    await cases.check_overlap(ops.outer, x[0], x[1])
    await cases.check_overlap(ops.roll, x, 1)
    await cases.check_overlap(ops.real, x)
    await cases.check_overlap(ops.broadcast_to, x[0], (3, 3))
    await cases.check_overlap(ops.diagonal, x)
