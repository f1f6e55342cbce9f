import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support.arrays import assert_close, hide_shape


async def test_sorting_matches_numpy(cases):
    for _ in range(80):
        x = cases.array()
        axis = cases.pick(None, -1, cases.axis(x.ndim))
        await cases.check(ops.sort, np.sort, x, axis)
        await cases.check(ops.argsort, np.argsort, x, axis, kind="stable")
        side = cases.pick("left", "right")
        await cases.check(ops.searchsorted, np.searchsorted, np.sort(x, None), cases.array(), side)


async def test_the_sort_method_sorts_in_place(cases):
    x = cases.stream.upload([3, 1, 2])
    assert x.sort() is None
    assert (await x.numpy()).tolist() == [1, 2, 3]


async def test_finding_nonzero_elements_matches_numpy(cases):
    for _ in range(60):
        x = cases.array(dtype=cases.pick("bool", "int8", "float32"))
        await cases.check(ops.nonzero, np.nonzero, x, pending=x.ndim == 1)
        await cases.check(ops.flatnonzero, np.flatnonzero, x)
        await cases.check(ops.argwhere, np.argwhere, x)


async def test_nonzero_of_an_unknown_shape_with_two_axes_fails_with_advice(cases):
    (rows,) = ops.nonzero(hide_shape(np.eye(2)))
    with pytest.raises(ms.ShapeError, match="argwhere"):
        await rows.numpy()


async def test_unique_matches_numpy(cases):
    for _ in range(150):
        x = cases.array()
        extras = [cases.pick(False, False, True) for _ in range(3)]
        axis = cases.pick(None, None, cases.axis(x.ndim))
        await cases.check(ops.unique, np.unique, x, *extras, axis)


async def test_dynamic_shapes_flow_through_a_chain_of_ops(cases):
    a = np.array([4, 0, 4, 2, 0, 7])
    x = cases.stream.upload(a)
    values, counts = ops.unique(x[ops.nonzero(x)], return_counts=True)
    result = ops.concatenate([ops.repeat(values, counts), ops.arange(counts.sum())])
    assert_close(await result.numpy(), np.array([2, 4, 4, 7, 0, 1, 2, 3]))


async def test_the_output_may_overlap_the_operand(cases):
    for op in (ops.sort, ops.argsort, ops.unique, ops.flatnonzero):
        await cases.check_overlap(op, np.array([5, 0, 3, 9, 1, 8]))
