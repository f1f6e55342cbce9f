"""Which buffers are values of their own, which are views, and what is refused in between."""

import operator
import random

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import Hold, conformance
from support.arrays import hide_shape


async def values(buffer):
    return (await buffer.numpy()).tolist()


def upload(device, *values):
    return [device.default_stream.upload(np.array(each)) for each in values]


@ms.kernel(outputs=0)
def clear(x):
    x[...] = 0


async def borrow_and_clear(x):
    async with x.borrow(write=True) as array:
        array[...] = 0


WRITES = {
    "op": lambda x: ops.multiply(x, 0, out=x),
    "view": lambda x: x[::-1][-2:].fill(0),
    "clean": ops.atomic_clean,
    "kernel": lambda x: clear(ms.writes(x)),
    "function": lambda x: x.device.default_stream.submit(lambda x: x.fill(0), ms.writes(x)),
    "upload": lambda x: x.device.default_stream.upload(np.zeros(3, x.dtype), out=x),
    "graph": ms.graph(lambda x: x.fill(0)),
    "free": lambda x: x.free(),
}


@pytest.mark.parametrize("write", WRITES)
@conformance
async def test_an_element_keeps_its_value_whatever_happens_to_its_source(device, write):
    (x,) = upload(device, [1, 2, 3])
    element, (first, *_) = x[1], x
    WRITES[write](x)
    assert (await values(first), await values(element)) == (1, 2)
    assert write == "free" or (await values(x))[:2] == [0, 0]


@conformance
async def test_an_element_keeps_its_value_through_a_borrow(device):
    (x,) = upload(device, [1, 2, 3])
    element = x[1]
    await borrow_and_clear(x)
    assert await values(element) == 2


async def test_an_element_of_wrapped_memory_keeps_its_value_when_the_host_writes():
    async with ms.open_device() as device:
        array = np.arange(3)
        element = device.wrap(array)[1]
        await device.synchronize()
        array[1] = 9
        assert await values(element) == 1


@pytest.mark.parametrize("how", ["function", "kernel", "graph", "captured", "recorded kernel"])
@conformance
async def test_an_element_that_is_passed_beside_a_write_to_its_source_is_the_old_value(device, how):
    (x,) = upload(device, [1, 2, 3])
    element = x[1]

    def work(x, value):
        x[...] = 0
        x += value

    if how == "captured":
        ms.graph(lambda x: work(x, element))(x)
    elif how == "recorded kernel":
        ms.graph(lambda x: as_kernel(ms.writes(x), x[1]))(x)
    else:
        kinds = {"function": work, "kernel": ms.kernel(work, outputs=0), "graph": ms.graph(work)}
        device.default_stream.submit(kinds[how], ms.writes(x), element)
    assert await values(x) == [2, 2, 2]


@conformance
async def test_an_element_keeps_its_value_while_a_kernel_fills_its_source(device):
    @ms.kernel(infer=lambda x, value: x, elementwise=True)
    def refill(x, value, *, out):
        out[...] = 0
        out += value

    for _ in range(2):  # The second launch finds its plan in the cache.
        (x,) = upload(device, [1, 2, 3])
        assert await values(refill(x, x[1], out=x)) == [2, 2, 2]


@conformance
async def test_an_element_that_a_function_keeps_keeps_its_value(device):
    (x,) = upload(device, [1, 2, 3])
    kept = []
    await device.default_stream.run(kept.append, x[1])
    x.fill(0)
    await device.synchronize()
    assert kept == [2]


@conformance
async def test_a_loop_over_elements_copies_none(device):
    (x,) = upload(device, np.ones(20, int))
    before = device.statistics().tasks.submitted
    for place in range(1, 20):
        x[place] += x[place - 1]
    assert device.statistics().tasks.submitted - before <= 2 * 19  # A sum, and its assignment.
    assert await values(x) == list(range(1, 21))


@conformance
async def test_a_scalar_is_changed_by_making_another(device):
    (x,) = upload(device, [1, 2, 3])
    first = total = x.sum()
    total += 0.5
    element = x[0]
    element -= 5
    assert [await values(each) for each in (first, total, element, x)] == [6, 6.5, -4, [1, 2, 3]]
    for scalar in (first, total, element, x[0], x[0] * 2):
        with pytest.raises(ms.DTypeError, match="can't be a key"):
            hash(scalar)
    assert len({x, x[0, ...]}) == 2


@conformance
async def test_an_element_is_no_output_but_a_reductions_result_is(device):
    (x,) = upload(device, [1, 2, 3])
    for write in (lambda out: ops.sum(x, out=out), lambda out: clear(ms.writes(out))):
        with pytest.raises(ms.UsageError, match=r"x\[0, \.\.\.\]"):
            write(x[0])
    total = x.max()
    ops.sum(x, out=total)
    ops.sum(x, out=x[0, ...])
    assert (await values(total), await values(x)) == (6, [6, 2, 3])


@conformance
async def test_none_equals_no_element(device):
    (x,) = upload(device, [1, 2])
    for buffer in (x, hide_shape(x)):
        assert await values(buffer == None) == [False, False]  # noqa: E711
        assert await values(buffer != None) == [True, True]  # noqa: E711
    assert None not in [x[0], x.sum()]


@conformance
async def test_flatten_copies_and_ravel_does_only_if_it_must(device):
    (x,) = upload(device, [[4, 3], [2, 1]])
    x.flatten().sort()
    x.T.ravel().sort()
    assert await values(x) == [[4, 3], [2, 1]]
    x.ravel().sort()
    assert await values(x) == [[1, 2], [3, 4]]


@conformance
async def test_a_row_that_a_buffer_chose_follows_its_source_and_is_written_through_it(device):
    x, scores = upload(device, [[1, 2], [3, 4]], [0, 1])
    k = scores.argmax()
    row = x[k]
    for write in (lambda: row.fill(0), lambda: row[:1].fill(0), lambda: clear(ms.writes(row))):
        with pytest.raises(ms.UsageError, match=r"read-only.*x\[k\] = row"):
            write()
    x[k] += 10
    x[k, 0] = 7
    assert await values(row) == [7, 14]
    x -= row
    assert (await values(x), await values(row)) == ([[-6, -12], [0, 0]], [0, 0])


def clear_and_add(x, row):
    x[...] = 0
    x += row


as_kernel = ms.kernel(clear_and_add, outputs=0)
LAGGING = {
    "function": lambda x, k: x.device.default_stream.submit(clear_and_add, ms.writes(x), x[k]),
    "kernel": lambda x, k: as_kernel(ms.writes(x), x[k]),
    "planned": lambda x, k: ms.kernel(lambda row, *, out: clear_and_add(out, row), infer=wide)(
        x[k], out=x
    ),
    "graph": lambda x, k: ms.graph(clear_and_add)(x, x[k]),
    "captured": lambda x, k: ms.graph(lambda x, row=x[k]: clear_and_add(x, row))(x),
    "kernel in a graph": ms.graph(lambda x, k: as_kernel(ms.writes(x), x[k])),
    "by way of another": lambda x, k: as_kernel(ms.writes(x), x[None][k - 1][k]),
}


def wide(row):
    return ms.Spec((2, *row.shape), row.dtype)


@pytest.mark.parametrize("how", LAGGING)
@conformance
async def test_a_call_that_would_miss_its_own_writes_in_such_a_row_is_refused(device, how):
    x, scores = upload(device, [[1, 2], [3, 4]], [0, 1])
    with pytest.raises(ms.UsageError, match="wouldn't show the call's own writes"):
        LAGGING[how](x, scores.argmax())
    assert await values(x) == [[1, 2], [3, 4]]
    as_kernel(ms.writes(x), x[scores.argmax()].copy())
    assert await values(x) == [[3, 4], [3, 4]]


@conformance
async def test_what_is_not_known_of_a_shape_raises_and_the_rest_is_told(device):
    (x,) = upload(device, [1, 2, 3])
    hold = Hold(device.default_stream, ms.writes(x))
    chosen, hidden = x[x > 1], hide_shape(x)
    assert (x.shape_known, chosen.shape_known, hidden.shape_known) == (True, False, False)
    assert (chosen.dtype, chosen.ndim) == (x.dtype, 1)
    for buffer, names in ((chosen, "shape size nbytes"), (hidden, "shape dtype ndim size nbytes")):
        for name in names.split():
            with pytest.raises(ms.ShapeError, match="Await"):
                getattr(buffer, name)
    hold.release()
    await chosen.numpy()
    assert (chosen.shape_known, chosen.shape, chosen.size) == (True, (2,), 2)


@conformance
async def test_an_attribute_that_only_arrays_have_says_what_to_write(device):
    (x,) = upload(device, [1, 2, 3])
    assert not hasattr(x, "ctypes")
    with pytest.raises(ms.MillstreamError, match=r"no \.ctypes.*@ms\.kernel"):
        _ = x.ctypes


@conformance
async def test_fortran_order_reads_and_shares_as_in_numpy(device):
    for order in "CF":
        for take in (
            lambda x: x.flatten("F"),
            lambda x: x.ravel("F"),
            lambda x: x.reshape(2, 2, -1, order="F"),
        ):
            array = np.arange(12.0).reshape(4, 3).copy(order)
            buffer = device.default_stream.upload(array)
            expected, found = take(array), take(buffer)
            array += 1
            buffer += 1
            assert (await found.numpy()).tolist() == expected.tolist()
    with pytest.raises(ms.DTypeError, match="'C' or 'F'"):
        buffer.ravel("K")


@conformance
async def test_what_numpy_would_do_in_another_way_is_refused(device):
    numbers = device.zeros(3, "int32")
    with pytest.raises(ms.DTypeError, match="repeated"):
        [0.0] * numbers.sum()
    with pytest.raises(ms.DTypeError, match="reshape"):
        numbers.shape = (3, 1)
    with pytest.raises(ValueError, match="NaN"):
        numbers[0] = float("nan")


async def test_any_basic_key_or_shape_gives_numpys_view():
    chance, array = random.Random(0), np.arange(24.0).reshape(2, 3, 4)
    items = [None, ..., 0, -1, 3, np.int64(1), slice(None), slice(np.int64(1), 9), slice(3, 0, -2)]
    async with ms.open_device() as device:
        buffer = device.default_stream.upload(array)
        for _ in range(400):
            key = tuple(chance.choices(items, k=chance.randrange(5)))
            shape = tuple(chance.choices([-1, 0, 1, 2, 3, 4, 12], k=chance.randrange(1, 4)))
            for view in (operator.itemgetter(key), operator.methodcaller("reshape", *shape)):
                try:
                    expected = view(array)
                except (IndexError, ValueError):
                    with pytest.raises(ms.MillstreamError):
                        view(buffer)
                else:
                    assert view(buffer).is_scalar() == np.isscalar(expected)
                    np.testing.assert_array_equal(
                        await view(buffer).T.numpy(), expected.T, strict=True
                    )
