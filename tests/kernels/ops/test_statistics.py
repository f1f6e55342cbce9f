"""What the table in test_computed.py can't show of the statistics, `qr` and `lstsq`."""

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support.arrays import assert_close, hide_shape

TALL = np.random.default_rng(0).normal(size=(200, 3))
HOLED = np.where(TALL > 1.5, np.nan, TALL)

CALLS = [
    *(f"np.nan{name}(holed, axis=0)" for name in ["sum", "std", "max", "argmin", "median"]),
    "np.nanvar(holed.T, 1, ddof=1, keepdims=True)",
    "np.nanmean(holed.astype('f'))",
    "np.median(x[x > 0])",
    "np.percentile(x, [5, 95], axis=0)",
    "np.histogram(x)",
    "np.histogram(x[x > 0], 5, density=True)",
    "np.histogram(x, 7, (x.min() / 2, x.max() / 2), weights=x * x)",
    "np.histogram(x, np.sort(x[:5, 0]))",
    "np.histogram(x, 'fd')",
    "np.linalg.qr(x)",
    "np.linalg.qr(x.T, mode='r')",
    "np.linalg.lstsq(x[:, :2], x[:, 2])",
    "np.linalg.lstsq(x[:, :2].astype('f'), x.astype('f'), rcond=None)",
    "np.linalg.lstsq(x[:, [0, 0]], x[:, 2])",  # It lacks rank, and so has no residuals.
    "np.linalg.lstsq(x.T, x[0], 1e-3)",
    "np.linalg.lstsq(x[x[:, 0] > 0], x[x[:, 0] > 0, 1] ** 2)",
    "np.linalg.diagonal(np.linalg.matmul(np.matrix_transpose(x), x), offset=1)",
]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("code", CALLS)
async def test_numpys_names_give_numpys_bits_eagerly_and_in_a_graph(cases, code):
    function = eval(f"lambda x, holed: {code}", {"np": np})
    graph = ms.graph(function)
    for run, scale in [(function, 1), (graph, 1), (graph, -3)]:
        arrays = TALL * scale, HOLED * scale
        found, expected = run(*map(cases.stream.upload, arrays)), function(*arrays)
        assert getattr(found, "_fields", None) == getattr(expected, "_fields", None)
        for buffer, array in zip(as_tuple(found), as_tuple(expected), strict=True):
            values = await buffer.numpy()
            assert_close(values, np.asarray(array))
            assert values.flags.f_contiguous == array.flags.f_contiguous or array.ndim < 2
    assert graph.recordings == 1


async def test_only_a_shape_that_depends_on_values_is_dynamic(cases):
    @ms.graph
    def shapes(x):
        counts, edges = np.histogram(x, 4)
        solution, residuals, rank, singular = np.linalg.lstsq(x, x[:, :2])
        for dynamic in (residuals, np.histogram(x, "auto")[0]):
            with pytest.raises(ms.ShapeError):
                len(dynamic)
        return [each.shape for each in (counts, edges, solution, rank, singular)]

    assert shapes(cases.stream.upload(TALL)) == [(4,), (5,), (3, 2), (), (3,)]


async def test_a_transpose_and_a_first_power_are_views(cases):
    x = cases.stream.upload(np.zeros((2, 2)))
    np.matrix_transpose(x)[0, 1] = 1
    np.linalg.matrix_power(x, 1)[0, 0] = 2
    assert (await x.numpy()).tolist() == [[2, 0], [1, 0]]


async def test_a_line_of_nans_fails_the_task_that_needs_an_index(cases):
    index = ops.nanargmax(hide_shape(np.full(3, np.nan)))
    with pytest.raises(ValueError, match="All-NaN"):
        await index.numpy()


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("axis", [None, 0, 1])
async def test_an_empty_array_has_numpys_one_quantile_without_nans(cases, axis):
    empty = np.zeros((0, 3))
    found = np.nanquantile(cases.stream.upload(empty), [0.1, 0.2], axis)
    assert_close(await found.numpy(), np.asarray(np.nanquantile(empty, [0.1, 0.2], axis)))
