import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support.arrays import assert_close


async def test_matmul_matches_numpy(cases):
    for _ in range(250):
        rows, inner, columns = cases.shape(3, 3)
        batch = cases.shape(max_ndim=2)
        left = cases.pick((inner,), (rows, inner), (*batch, rows, inner), (*batch, rows, inner))
        right = cases.pick((inner,), (inner, columns), (*batch[-1:], inner, columns), cases.shape())
        a, b = (
            np.asarray(np.sign(x) if x.dtype.kind == "f" else x)
            for x in map(cases.array, (left, right))
        )
        await cases.check(ops.matmul, np.matmul, a, b)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)])
async def test_a_batch_times_a_matrix_has_numpys_bits(cases, order):
    a, b = cases.array((100, 3, 100), "float32"), cases.array((100, 50), "float32")
    left = cases.stream.upload(a).transpose(order)
    assert_close(await (left @ b).numpy(), a.transpose(order) @ b)


async def test_the_output_may_overlap_an_operand(cases):
    await cases.check_overlap(
        ops.matmul, cases.array((2, 3, 3), "int64"), cases.array((3, 3), "int64")
    )
    a = cases.array((3, 3), "int64")
    x = cases.stream.upload(a)
    x @= x
    assert_close(await x.numpy(), a @ a)


async def test_shapes_that_do_not_fit_raise_at_submit(cases):
    x = cases.stream.upload(np.zeros((2, 3)))
    with pytest.raises(ms.ShapeError, match="3 columns, but the right has 2 rows"):
        x @ x
    with pytest.raises(ms.ShapeError, match="multiply"):
        x @ 2
