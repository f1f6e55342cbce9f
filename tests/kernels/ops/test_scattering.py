import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support.arrays import assert_close, quiet


def add_at(values, ids, *, size, start=0):
    values = np.asarray(values)
    sums = np.zeros((size, *values.shape[ids.ndim :]), values.dtype) + np.asarray(
        start, values.dtype
    )
    np.add.at(sums, ids, values)
    return sums


async def test_scatter_add_matches_add_at(cases):
    for _ in range(200):
        size = cases.integer(1, 5)
        ids = cases.indices(size)
        values = cases.pick(2, 0.5, *[cases.array(ids.shape + cases.shape(max_ndim=2))] * 6)
        await cases.check(ops.scatter_add, add_at, values, ids, size=size)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("row", [(), (7,), (64,), (3, 200)])
async def test_scatter_add_has_the_very_sums_of_add_at(cases, row, dtype):
    ids = cases.indices(100, (3000 if row != (3, 200) else 300,))
    values, start = cases.array(ids.shape + row, dtype), cases.array((100, *row), dtype)
    for total in (cases.stream.upload(start), cases.strided(start)):
        assert ops.scatter_add(values, ids, add_to=total) is total
        assert_close(await total.numpy(), add_at(values, ids, size=100, start=start))
        ops.scatter_add(values, ids, size=100, out=total)
        assert_close(await total.numpy(), add_at(values, ids, size=100))


@pytest.mark.parametrize("row", [(), (0,), (3,), (4,), (600,)])
@pytest.mark.parametrize("index", [5, -6])
async def test_a_bad_index_fails_the_task(cases, row, index):
    result = ops.scatter_add(np.ones((2, *row)), [0, index], size=5)
    with pytest.raises(IndexError, match=f"index {index} is out of bounds for axis 0 with size 5"):
        await result.numpy()


@quiet
async def test_bincount_matches_numpy(cases):
    for _ in range(120):
        ids = cases.array(
            cases.pick(cases.shape(1, 1), (20,), cases.shape()),
            cases.pick("bool", "uint8", "int32"),
        )
        weights = cases.pick(None, cases.array(ids.shape)) if ids.size else None
        await cases.check(ops.bincount, np.bincount, ids, weights, minlength=cases.pick(0, 3, 10))


async def test_bincount_accumulates_into_a_longer_buffer(cases):
    counts = cases.stream.upload(np.full(4, 9))
    ops.bincount([0, 1, 1], out=counts)
    ops.bincount([1, 2], add_to=counts)
    assert (await counts.numpy()).tolist() == [1, 3, 1, 0]
    with pytest.raises(ms.ShapeError, match=r"shape \(5,\)"):
        await ops.bincount([4], add_to=counts).numpy()


async def test_the_output_may_overlap_an_operand(cases):
    await cases.check_overlap(ops.scatter_add, cases.array((4, 2), "float32"), [3, 0, 0, 1], size=4)
    await cases.check_overlap(ops.bincount, np.array([3, 0, 0, 1]))


async def test_what_is_known_at_submit_raises_there(cases):
    x = cases.stream.upload(np.zeros((2, 3)))
    for error, text, call in [
        (ms.DTypeError, "size=", lambda: ops.scatter_add(x, [0, 1])),
        (ms.DTypeError, "integers", lambda: ops.scatter_add(x, x, size=2)),
        (ms.ShapeError, "one row", lambda: ops.scatter_add(x, [0], size=2)),
        (ms.ShapeError, "negative", lambda: ops.scatter_add(x, [0, 1], size=-1)),
        (ms.ShapeError, "one axis", lambda: ops.bincount(x)),
        (ms.DTypeError, "integers", lambda: ops.bincount(x[0])),
        (ms.ShapeError, "weights", lambda: ops.bincount([0], x[0])),
    ]:
        with pytest.raises(error, match=text):
            call()
