import operator

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support.arrays import assert_close, hide_shape


def random_key(cases, shape):
    """A key for `shape` with at least one array in it."""
    key, axis = [], 0
    common = cases.shape(max_ndim=2)
    while axis < len(shape) and cases.random.random() < 0.85:
        length, covered = shape[axis], 1
        match cases.pick("array", "array", "list", "mask", "int", "slice", "slice", "new", "dots"):
            case "array" if length:
                item = cases.indices(length, common[cases.integer(0, len(common)) :])
            case "list" if length:
                item = cases.indices(length, common[-1:] or (1,)).tolist()
            case "mask":
                covered = cases.pick(0, 1, 1, 1, 2)
                item = cases.array(shape[axis : axis + covered], "bool")
            case "int" if length:
                item = cases.integer(-length, length - 1)
            case "new":
                item, covered = None, 0
            case "dots" if not any(each is ... for each in key):
                item, covered = ..., cases.integer(0, len(shape) - axis)
            case _:
                item = slice(cases.pick(None, 1), None, cases.pick(None, 2, -1))
        key.append(item)
        axis += covered
    if any(each is ... for each in key):
        key += [slice(None)] * (len(shape) - axis)
    advanced = any(isinstance(each, list | np.ndarray) for each in key)
    return tuple(key) if advanced else (*key, np.array(True))


async def test_getitem_matches_numpy(cases):
    for _ in range(400):
        x = cases.array(cases.shape(max_ndim=4))
        await cases.check(ops.getitem, operator.getitem, x, random_key(cases, x.shape))


async def test_setitem_matches_numpy(cases):
    for _ in range(250):
        expected = cases.array(cases.shape(max_ndim=4), "int32")
        key = random_key(cases, expected.shape)
        try:
            shape = expected[key].shape
        except IndexError:
            continue
        pending = cases.pick(False, False, True)
        x = hide_shape(expected) if pending else cases.strided(expected)
        values = cases.pick(9, cases.array(shape, "float32"), cases.array(shape[-1:], "int8"))
        x[cases.operand(key, pending)] = cases.operand(values, pending)
        expected[key] = values
        assert_close(await x.numpy(), expected, case=repr(key))


@pytest.mark.parametrize("wrap", [lambda function: function, ms.graph], ids=["eager", "graph"])
async def test_rows_are_set_and_taken_by_a_buffer_of_indices(cases, wrap):
    def exchange(x, ids, values):
        x[ids] = values
        return x[ids[::-1]]

    for _ in range(60):
        x = cases.array((4, *cases.pick((), (3,), (2, 20))), "float32")
        ids = cases.random.integers(-4, 4, cases.pick((1,), (6,), (2, 3)))
        shape = ids.shape + x.shape[1:]
        values = cases.array(cases.pick(shape, shape[1:], (1, *shape[1:]), (1, *shape)), "float32")
        buffers = [cases.strided(each) for each in (x, ids, values)]
        assert_close(await wrap(exchange)(*buffers).numpy(), exchange(x, ids, values))
        assert_close(await buffers[0].numpy(), x)


async def test_setting_a_row_that_is_out_of_bounds_fails_the_task(cases):
    x, ids = cases.stream.upload(np.zeros(3)), cases.stream.upload([0, 3])
    x[ids] = x[:2] + 1
    with pytest.raises(IndexError, match="3"):
        await x.numpy()


async def test_a_reduction_of_a_selection_has_a_known_shape(cases):
    def centred(x):
        result = x - x[x > 1].mean()
        assert result.shape == (4,)
        return result

    x = cases.stream.upload(np.arange(4.0))
    for run in (centred, ms.graph(centred)):
        assert (await run(x).numpy()).tolist() == [-2.5, -1.5, -0.5, 0.5]


async def test_integer_keys_give_a_known_shape_and_masks_a_known_dtype(cases):
    x = cases.stream.upload(np.zeros((4, 5, 6), "float32"))
    assert x[[0, 1], :, [[2], [3], [4]]].shape == (3, 2, 5)
    assert x[[]].shape == (0, 5, 6)
    assert x[x > 0].dtype == "float32"


async def test_setitem_reads_its_values_before_it_writes(cases):
    x = cases.stream.upload(np.arange(5))
    x[x > 0] = x[:4]
    x[[4, 3]] += 10
    assert (await x.numpy()).tolist() == [0, 0, 1, 12, 13]


async def test_the_last_of_repeated_indices_wins_whatever_their_layout(cases):
    x = cases.stream.upload(np.zeros((2, 2), "int64"))
    rows = cases.stream.upload([[0, 0], [0, 0]])[::-1, ::-1]
    x[rows, 1] = cases.stream.upload([[4, 3], [2, 1]])[::-1, ::-1]
    assert await x[0, 1].numpy() == 4


async def test_bad_keys_raise_at_submit(cases):
    x = cases.stream.upload(np.zeros((2, 3)))
    mask = np.ones(3, bool)
    for key in (1.5, "a", x, [0.5], mask, ([0], [0], [0]), ([0, 1], [0, 1, 2]), ([0], 3), {0}):
        for use in (ops.getitem, lambda x, key: ops.setitem(x, key, 0)):
            with pytest.raises(ms.MillstreamError) as caught:
                use(x, key)
            assert isinstance(caught.value, IndexError)
    with pytest.raises(ms.ShapeError, match="broadcast"):
        x[[0, 1]] = np.zeros(2)


async def test_take_matches_numpy(cases):
    for _ in range(200):
        x = cases.array(cases.shape(min_ndim=1))
        axis = cases.pick(None, cases.axis(x.ndim), cases.axis(x.ndim))
        length = x.size if axis is None else x.shape[axis % x.ndim]
        indices = cases.indices(min(length, 100) + cases.pick(0, 0, 0, 2))
        await cases.check(
            ops.take,
            np.take,
            x,
            indices,
            axis,
            mode=cases.pick("raise", "wrap", "clip") if length else "raise",
        )


async def test_take_matches_numpy_on_large_arrays(cases):
    for _ in range(40):
        x = cases.array(cases.pick((40, 50), (2000,)))
        indices = cases.pick(cases.indices(40), -3, np.array([1, 0], "uint64"), np.array([True]))
        await cases.check(ops.take, np.take, x, indices, cases.pick(None, 0, -1))


async def test_take_wraps_a_huge_index(cases):
    assert await ops.take(np.arange(5), 10**18 + 3, mode="wrap").numpy() == 3


async def test_take_along_axis_matches_numpy(cases):
    for _ in range(60):
        x = cases.array(cases.shape(min_ndim=1))
        axis = cases.pick(None, cases.integer(-x.ndim, x.ndim - 1))
        await cases.check(ops.take_along_axis, np.take_along_axis, x, np.argsort(x, axis), axis)


@pytest.mark.parametrize("rows", [4, 4000])
@pytest.mark.parametrize("index", [4000, -4001])
async def test_a_bad_index_fails_the_task_and_not_the_submit(cases, rows, index):
    x = cases.stream.upload(np.zeros((rows, 2)))
    for result in (ops.take(x, [0, index], 0), x[[index]], x[::-1][[index]], x[[index], [0]]):
        with pytest.raises(IndexError, match=f"index {index} is out of bounds for axis 0"):
            await result.numpy()


async def test_the_output_may_overlap_an_operand(cases):
    for size in (8, 3000):
        order = cases.random.permutation(size)
        await cases.check_overlap(ops.take, np.arange(size), order)
        await cases.check_overlap(
            lambda ids, **out: ops.take(np.arange(len(ids)) * 2, ids, **out), order
        )
