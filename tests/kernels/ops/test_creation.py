import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support.arrays import DTYPES, assert_close, quiet


@quiet
async def test_filled_arrays_match_numpy(cases):
    for _ in range(60):
        x, dtype = cases.array(), cases.pick(None, None, *DTYPES)
        value = cases.pick(True, 2, -1, 300, 1.5, np.int16(3), cases.array(x.shape[-1:], "uint8"))
        await cases.check(ops.full, np.full, x.shape, value, dtype)
        await cases.check(ops.full_like, np.full_like, x, value, dtype)
        for name in ("zeros", "ones"):
            await cases.check(getattr(ops, name), getattr(np, name), x.shape, dtype)
            await cases.check(getattr(ops, f"{name}_like"), getattr(np, f"{name}_like"), x, dtype)


async def test_zeros_of_strings_are_empty(cases):
    for zeros in (ops.zeros(2, "U2"), ops.zeros_like(np.array(["a", "bc"]))):
        assert_close(await zeros.numpy(), np.zeros(2, "U2"))


async def test_zeros_like_needs_no_values(cases):
    broken = ops.take(np.zeros(2), [5])
    assert_close(await ops.zeros_like(broken).numpy(), np.zeros(1))
    with pytest.raises(IndexError):
        await broken.numpy()


async def test_zeros_like_is_on_the_device_of_its_model(cases):
    x = cases.stream.upload(np.ones(2))
    async with ms.open_device():
        assert ops.zeros_like(x).device is x.device


async def test_arange_matches_numpy(cases):
    for _ in range(150):
        bounds = [
            cases.pick(
                cases.integer(-4, 9),
                np.array(cases.integer(0, 9), "int32"),
                cases.integer(-9, 30) / 10,
            )
            for _ in range(cases.integer(1, 3))
        ]
        if len(bounds) < 3 or bounds[2]:
            await cases.check(
                ops.arange, np.arange, *bounds, dtype=cases.pick(None, None, "float32")
            )


async def test_arange_of_scalars_has_a_known_shape(cases):
    assert ops.arange(2, 9, 3).shape == (3,)
    assert ops.arange(stop=4).shape == (4,)


async def test_what_is_known_at_submit_raises_there(cases):
    x = cases.stream.upload(np.zeros(3))
    for error, text, call in [
        (ms.ShapeError, "single numbers", lambda: ops.arange(x)),
        (ms.ShapeError, "step not zero", lambda: ops.arange(0, 3, 0)),
        (ms.ShapeError, "finite", lambda: ops.arange(np.inf)),
        (ms.DTypeError, "None", lambda: ops.arange()),
        (ms.ShapeError, "negative", lambda: ops.zeros(-1)),
        (ms.ShapeError, "broadcast", lambda: ops.full(2, x)),
        (ms.DTypeError, "shape", lambda: ops.ones()),
    ]:
        with pytest.raises(error, match=text):
            call()
