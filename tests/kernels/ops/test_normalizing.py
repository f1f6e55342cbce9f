import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.base.errors import BoundsError
from support.arrays import FLOATS, assert_close, quiet

LARGE = [(700, 130), (3, 50_000), (40, 30, 50)]


def rounded(values, x):
    return np.asarray(values).astype(x.dtype if x.dtype.kind == "f" else "float64")


def exact_log_softmax(x, dim):
    wide = x.astype("longdouble")
    wide = wide - wide.max(dim, keepdims=True, initial=-np.inf)
    return wide - np.log(np.exp(wide).sum(dim, keepdims=True))


def layer_norm(x, shape, weight, bias, eps):
    axes = tuple(range(-len(shape), 0))
    wide = x.astype("longdouble")
    wide = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + eps)
    return rounded(wide * (1 if weight is None else weight) + (0 if bias is None else bias), x)


@quiet
async def test_softmax_and_its_logarithm_match_their_definitions(cases):
    arrays = [cases.array() for _ in range(80)]
    for x in arrays + [cases.array(shape, dtype) for shape in LARGE for dtype in FLOATS]:
        dim = cases.pick(-1, cases.axis(x.ndim))
        await cases.check(
            ops.log_softmax, lambda x, dim: rounded(exact_log_softmax(x, dim), x), x, dim, ulps=16
        )
        await cases.check(
            ops.softmax,
            lambda x, dim: rounded(np.exp(exact_log_softmax(x, dim)), x),
            x,
            dim,
            ulps=16,
        )


async def test_softmax_is_stable_and_takes_masks(cases):
    x = np.array([[1e30, 1e30, -np.inf], [-1e4, -2e4, -np.inf], [-np.inf] * 3], "float32")
    expected = np.array([[0.5, 0.5, 0], [1, 0, 0], [np.nan] * 3], "float32")
    assert_close(await ops.softmax(x, dim=-1).numpy(), expected)
    assert_close(await ops.softmax(x.T, axis=0).numpy(), expected.T)
    assert (await ops.log_softmax(x).numpy())[1].tolist() == [0, -1e4, -np.inf]
    assert ops.softmax(x, 1, "float64").dtype == "float64"


async def test_layer_norm_matches_its_definition(cases):
    shapes = [cases.shape(min_ndim=1) for _ in range(80)] + LARGE * 3
    for x in (cases.array(shape, cases.pick(*FLOATS)) for shape in shapes):
        shape = x.shape[-cases.integer(1, x.ndim) :]
        weight, bias = (cases.pick(None, cases.array(shape, x.dtype)) for _ in range(2))
        await cases.check(ops.layer_norm, layer_norm, x, shape, weight, bias, 0.1, ulps=64)


async def test_layer_norm_survives_a_large_mean(cases):
    x = np.array([10_000, 10_001, 10_002], "float32")
    assert_close(await ops.layer_norm(x, 3).numpy(), layer_norm(x, (3,), None, None, 1e-5), 4)


async def test_results_are_pytorchs(cases):
    torch = pytest.importorskip("torch")
    x, weight, bias = (cases.array(shape, "float32") for shape in [(6, 40), (40,), (40,)])
    for name, args, options in [
        *((name, (), {}) for name in ("relu", "gelu", "silu", "sigmoid")),
        ("gelu", (), {"approximate": "tanh"}),
        ("softmax", (), {"dim": 0}),
        ("log_softmax", (1,), {}),
        ("layer_norm", ((40,), weight, bias), {"eps": 1e-12}),
    ]:
        tensors = [
            torch.from_numpy(each) if type(each) is np.ndarray else each for each in (x, *args)
        ]
        expected = getattr(torch.nn.functional, name)(*tensors, **options).numpy()
        assert_close(await getattr(ops, name)(x, *args, **options).numpy(), expected, 32, name)


async def test_the_output_may_overlap_the_operand(cases):
    for op in (ops.softmax, ops.log_softmax, ops.layer_norm):
        await cases.check_overlap(op, cases.array((700, 130), "float32"))


async def test_what_is_known_at_submit_raises_there(cases):
    x = cases.stream.upload(np.zeros((2, 3)))
    for error, text, call in [
        (BoundsError, "Axis 2", lambda: ops.softmax(x, 2)),
        (ms.UsageError, "only one", lambda: ops.softmax(x, dim=0, axis=0)),
        (ms.DTypeError, "floating", lambda: ops.softmax(x, dtype="int32")),
        (ms.ShapeError, "last axes", lambda: ops.layer_norm(x, 2)),
        (ms.ShapeError, "weight and bias", lambda: ops.layer_norm(x, 3, x)),
        (ms.DTypeError, "second argument", lambda: ops.layer_norm(x, x[0], x[1])),
    ]:
        with pytest.raises(error, match=text):
            call()
