"""An op remembers what it has made of a call's arguments, and tells apart all that differ."""

import numpy as np
import pytest

import millstream as ms

VALUES = np.arange(24.0).reshape(4, 6) - 7

ALIKE = [
    ["np.full_like(a, 0.0)", "np.full_like(a, -0.0)", "np.full_like(a, False)"],
    ["np.full((2, 2), 1, like=a)", "np.full((2, 2), True, like=a)", "np.full(2, 1.0, like=a)"],
    ["np.zeros_like(a)", "np.zeros_like(a.T)", "np.zeros_like(a[1:])", "np.zeros_like(a[0, 0])"],
    ["np.concatenate([a, a])", "np.concatenate([a, b])", "np.concatenate([b, a])"],
    ["np.stack((a, b, a), 1)", "np.stack((a, b, b), 1)", "np.stack((a, a, b), 1)"],
    ["np.sum(a, (0,))", "np.sum(a, (0, 1))", "np.sum(a, 0, None, b[0])", "np.sum(a, 0, out=b[1])"],
    [
        "np.max(a)",
        "np.max(a, axis=1)",
        "np.max(a, axis=(1,), keepdims=True)",
        "np.argmax(a, axis=0)",
    ],
    ["np.sum(a[a > 0])", "np.sum(a[ids > 0])", "np.sum(a[ids > 0], axis=0)", "a.T[b[0] > 20]"],
    [
        "a[a > 0] + 1",
        "a[ids > 0] + 1",
        "a[ids > 0] + b[0]",
        "(a > 0)[a > 0] + 1",
        "a[ids > 0].T + 1",
    ],
    ["a[ids]", "a.T[ids]", "a[:, ids]", "a[1:, ids]", "a[ids, ...]", "a[ids, None]", "a[ids > 0]"],
    ["a[ids, 1]", "a[1, ids]", "a[ids, ids]", "a[ids, ids[::-1]]", "a[ids, ::-2]"],
    ["a.astype('d', copy=False) is a", "a.astype('d') is a", "a.astype('f', copy=False) is a"],
    ["put(a, a > 0, 1)", "put(a, b > 0, 2.5)", "put(a, ids > 1, 1)", "put(a, ids, 1)"],
    ["put(a > 0, a > 3, 2)", "put(a.astype(int), a > 0, 2.5)", "put(a.astype('f'), a > 0, 0.1)"],
]


def put(x, key, value):
    x[key] = value
    return x


@pytest.mark.parametrize("calls", ALIKE, ids=lambda calls: calls[0])
async def test_calls_that_look_alike_each_give_numpys_result(calls):
    async with ms.open_device() as device:
        for call in [*calls, *calls[::-1]]:
            function = eval(f"lambda a, b, ids: {call}", {"np": np, "put": put})
            arrays = [VALUES.copy(), VALUES[::-1] * 2, np.array([3, 0, 2, 1])]
            found = function(*map(device.default_stream.upload, arrays))
            expected = np.asarray(function(*arrays))
            found = await found.numpy() if isinstance(found, ms.Buffer) else np.asarray(found)
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), call
            assert found.tobytes("A") == expected.tobytes("A"), call


async def test_a_list_that_has_changed_is_read_again():
    async with ms.open_device() as device:
        x, shifts = device.default_stream.upload(VALUES), []
        for shift in (1, 2):
            shifts.append(shift)
            assert (await np.roll(x, shifts).numpy() == np.roll(VALUES, shifts)).all()


async def test_a_remembered_call_keeps_no_buffer_and_follows_its_device():
    async with ms.open_device() as first, ms.open_device() as second:
        for device in (first, second, first):
            x = device.zeros(1 << 16)
            assert np.zeros_like(x).device is np.concatenate([x, x], out=None).device is device
            del x
            await device.synchronize()
            assert device.statistics().memory.in_use == 0


async def test_the_programs_implementation_of_full_fills_zeros_too(monkeypatch):
    monkeypatch.setattr(ms.ops.full, "implementations", [*ms.ops.full.implementations])
    ms.ops.full.implement(dtypes="int64")(lambda value, *, out, **attributes: out.fill(7))
    async with ms.open_device():
        assert (await ms.ops.zeros(2, "int64").numpy()).tolist() == [7, 7]
