"""`x[mask]` and `x[mask] = values` have loops of their own, which must do just what NumPy's do."""

import gc
import itertools

import numpy as np
import pytest

import millstream as ms
from support import Hold, conformance

VIEWS = {
    "all": lambda x: x,
    "reversed": lambda x: x[::-1],
    "every other row": lambda x: x[::2],
    "a column": lambda x: x[:, 0],
    "an inner block": lambda x: x[1:, 1:],
    "transposed": lambda x: x.T,
    "one row": lambda x: x[:1],
    "no rows": lambda x: x[:0],
}


def masks(shape):
    """With runs of each kind, and with bytes other than 1, which NumPy takes for true."""
    random, size = np.random.default_rng(0), int(np.prod(shape))
    for share in (0, 0.03, 0.5, 0.97, 1):
        yield random.random(shape) < share
    yield (np.arange(size) % 150 < 131).reshape(shape)
    yield (random.integers(0, 3, shape, "uint8") * 127).view(bool)
    yield (np.arange(size) == size - 1).reshape(shape)


def exchange(x, mask):
    chosen = x[mask]
    x[mask] = chosen[::-1].copy()
    x[~mask] = x[~mask][:1]
    return chosen


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("as_graph", [False, True])
async def test_masks_select_and_assign_as_in_numpy(view, as_graph):
    function, take = ms.graph(exchange) if as_graph else exchange, VIEWS[view]
    async with ms.open_device() as device:
        upload = device.default_stream.upload
        for dtype, shape in [("i1", (90, 3)), ("f4", (300, 2)), ("d", (30, 3, 2)), ("D", (50, 2))]:
            values = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
            covered = [take(values).shape[:axes] for axes in (1, 2)]
            for mask in itertools.chain(*map(masks, covered)):
                expected, whole = values.copy(), upload(values)
                chosen = function(take(whole), upload(mask))
                wanted = exchange(take(expected), mask)
                np.testing.assert_array_equal(await chosen.numpy(), wanted, strict=True)
                np.testing.assert_array_equal(await whole.numpy(), expected)


@pytest.mark.parametrize("values", [(), (1,), (3,)])
async def test_one_value_goes_to_every_place_and_several_to_one_each(values):
    expected, mask, values = np.zeros(40), np.arange(40) % 15 == 0, np.full(values, 7.0)
    async with ms.open_device() as device:
        x, *operands = map(device.default_stream.upload, (expected, mask, values))
        x[operands[0]], expected[mask] = operands[1], values
        np.testing.assert_array_equal(await x.numpy(), expected)


@pytest.mark.parametrize("length", [10, 1_000_000])
async def test_the_wrong_number_of_values_fails_and_changes_nothing(length):
    memory = np.zeros(length)
    async with ms.open_device() as device:
        x, upload = device.wrap(memory), device.default_stream.upload
        x[upload(np.arange(length) < 3)] = upload(np.ones(2))
        with pytest.raises(ValueError, match=r"2 .*values to the 3"):
            await x.numpy()
    assert not memory.any()


async def test_a_mask_of_the_wrong_shape_is_refused_at_submit_after_a_right_one_too():
    async with ms.open_device() as device:
        x = device.default_stream.upload(np.arange(6.0))
        assert (await x[x > 3].numpy()).tolist() == [4, 5]
        with pytest.raises(ms.BoundsError):
            x[x[1:] > 3]


async def test_a_selection_takes_only_the_memory_of_what_it_selects():
    async with ms.open_device() as device:
        x = device.default_stream.upload(np.arange(100_000.0))
        mask = x < 5
        await device.synchronize()
        before = device.statistics().memory.peak
        assert len(await x[mask].numpy()) == 5
        assert device.statistics().memory.peak == before + 512


@pytest.mark.parametrize("as_graph", [False, True])
async def test_selections_of_ever_new_lengths_are_planned_once(as_graph):
    def sieve(x):
        for prime in (2, 3, 5, 7, 11):
            x = x[x % prime != 0]
        return x * 2

    function = ms.graph(sieve) if as_graph else sieve
    async with ms.open_device() as device:
        for step in range(1, 12):
            numbers = np.arange(1000) + 97 * step
            found = await function(device.default_stream.upload(numbers)).numpy()
            np.testing.assert_array_equal(found, sieve(numbers))
            if step == 1:
                planned = device.plans.statistics().misses
        assert device.plans.statistics().misses == planned


async def test_selections_that_are_kept_or_still_read_keep_their_values_while_others_come_and_go():
    values = np.random.default_rng(0).random((200, 60))
    async with ms.open_device() as device:
        x, other, kept = device.default_stream.upload(values), device.stream(), []
        hold = Hold(other)
        for row in range(len(values)):
            chosen = x[row][x[row] > 0.5] * 2
            if row % 3 == 0:
                kept.append(chosen)
            elif row % 3 == 1:
                kept.append(ms.ops.copy(chosen, stream=other))
                chosen.free()
        await device.default_stream.synchronize()
        hold.release()
        rows = [row for number, row in enumerate(values) if number % 3 < 2]
        for found, row in zip(kept, rows, strict=True):
            np.testing.assert_array_equal(await found.numpy(), row[row > 0.5] * 2)


async def test_the_order_of_a_selections_axes_does_not_go_by_an_earlier_call():
    async with ms.open_device() as device:
        for rows in (1, 4, 1):
            values = np.arange(rows * 6.0).reshape(rows, 6)
            x = device.default_stream.upload(values)
            found = await x[:, x[0] > 1].reshape(-1).numpy()
            np.testing.assert_array_equal(found, values[:, values[0] > 1].reshape(-1))


@conformance
async def test_an_empty_selection_can_be_assigned_to_itself(device):
    x = device.default_stream.upload(np.arange(4.0))
    for empty in (x[x > 9], x[:0].copy()):
        empty[empty > 0] = empty
        assert (await empty.numpy()).shape == (0,)


async def test_near_the_limit_freed_results_are_taken_back_without_collecting_garbage(monkeypatch):
    random = np.random.default_rng(0)
    async with ms.open_device(memory_limit=3 << 20) as device:
        x = device.default_stream.upload(random.random(100_000))
        monkeypatch.setattr(gc, "collect", lambda: pytest.fail("The pool found no room."))
        for _ in range(30):
            await (x[x > random.random() * 0.8] * 2).sum().numpy()
            await (x[: random.integers(40_000, 100_000)] * 2).sum().numpy()
        assert device.statistics().memory.peak < 3.2 * x.nbytes


async def test_argwhere_lays_its_result_out_by_columns_as_numpy_does():
    values = np.arange(12).reshape(3, 4) % 3
    async with ms.open_device() as device:
        found = await np.argwhere(device.default_stream.upload(values)).numpy()
    assert found.tobytes("A") == np.argwhere(values).tobytes("A")
