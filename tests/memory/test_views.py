import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import millstream as ms
from millstream.memory import views
from millstream.memory.history.byteset import ByteSet, overlap
from millstream.memory.layout import layout_of
from support import conformance

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


def realize(base, layout, offset):
    return np.ndarray(layout.shape, layout.dtype, base, offset, layout.strides)


@st.composite
def view_of(draw, base):
    """A view made by NumPy, and the layout and offset that the same steps give here."""
    array, layout, offset = base, layout_of(base.shape, base.dtype), 0
    for _ in range(draw(st.integers(0, 3))):
        axes = tuple(draw(st.permutations(range(array.ndim))))
        array, (layout, _) = array.transpose(axes), views.transpose(layout, axes)
        key = views.basic_key(draw(arrays.basic_indices(array.shape, allow_newaxis=True)))
        array = array[key if ... in key else (*key, ...)]
        layout, moved = views.index(layout, key)
        offset += moved
    return array, layout, offset


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int), dtype="int16").reshape(shape)


@quick
@given(shapes, st.data())
def test_views_and_reshapes_are_numpys(shape, data):
    base = numbered(shape)
    array, layout, offset = data.draw(view_of(base))
    np.testing.assert_array_equal(realize(base, layout, offset), array, strict=True)

    divisors = [n for n in range(1, array.size + 1) if array.size % n == 0] or [1]
    new = data.draw(st.permutations([data.draw(st.sampled_from(divisors)), 1, -1]))
    expected = array.reshape(new)
    is_view = not array.size or np.shares_memory(expected, base)
    assert views.can_reshape(layout, tuple(new)) == is_view
    if is_view:
        reshaped, _ = views.reshape(layout, tuple(new))
        np.testing.assert_array_equal(realize(base, reshaped, offset), expected, strict=True)


@quick
@given(arrays.array_shapes(max_dims=3, min_side=2, max_side=5), st.data())
def test_byte_sets_are_exact(shape, data):
    base = numbered(shape)
    (a, a_layout, a_offset), (b, b_layout, b_offset) = (data.draw(view_of(base)) for _ in "ab")
    first, second = ByteSet.of(a_layout, a_offset), ByteSet.of(b_layout, b_offset)
    mine, theirs = set(a.flat), set(b.flat)
    assert len(first & second) == 2 * len(mine & theirs)
    assert len(first - second) == 2 * len(mine - theirs)
    assert overlap(a_layout, b_layout, b_offset - a_offset) == bool(mine & theirs)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x[1, ::-2],
        lambda x: x[..., None, 1:3],
        lambda x: x[1, 0, 2],
        lambda x: x[5:],
        lambda x: x.T,
        lambda x: x.transpose(1, 0, 2),
        lambda x: x.swapaxes(0, -1),
        lambda x: x.reshape(4, -1),
        lambda x: x[:1].squeeze(),
        lambda x: x.ravel(),
    ],
)
@conformance
async def test_a_view_takes_no_task_and_no_memory(device, step):
    array = numbered((2, 3, 4))
    x = device.default_stream.upload(array)
    before = device.statistics()
    view = step(x)
    after = device.statistics()
    assert (after.tasks.submitted, after.memory) == (before.tasks.submitted, before.memory)
    assert (view.shape, view.dtype) == (step(array).shape, array.dtype)
    np.testing.assert_array_equal(await view.numpy(), step(array))


@conformance
async def test_a_reshape_that_strides_cannot_express_is_a_copy(device):
    array = numbered((2, 3))
    flat = device.default_stream.upload(array).T.reshape(6)
    np.testing.assert_array_equal(await flat.numpy(), array.T.reshape(6))


@pytest.mark.parametrize(
    ("error", "step"),
    [
        (IndexError, lambda x: x[2]),
        (IndexError, lambda x: x[0, 0, 0]),
        (IndexError, lambda x: x[..., ...]),
        (ValueError, lambda x: x[::0]),
        (TypeError, lambda x: x[0.5:]),
        (ms.ShapeError, lambda x: x.reshape(4)),
        (ms.ShapeError, lambda x: x.reshape(-1, -1)),
        (ms.ShapeError, lambda x: x.transpose(0, 0)),
        (ms.ShapeError, lambda x: x.squeeze(0)),
        (ms.ShapeError, lambda x: x.device.empty((-1, 2))),
        (ms.DTypeError, lambda x: x.device.empty(1, object)),
        (ms.DTypeError, lambda x: x.device.empty(1.5)),
    ],
)
async def test_a_bad_view_raises_at_once(error, step):
    async with ms.open_device() as device:
        with pytest.raises(error) as caught:
            step(device.zeros((2, 3)))
    assert isinstance(caught.value, ms.MillstreamError)


@conformance
async def test_operators_are_the_matching_ops_with_weak_scalars(device):
    def compute(a, b):
        a += b
        a[1:] *= 2
        a[0] = 7
        return [1 - a, a @ b, a > b, -a / 2, np.ones(3, "float32") + a, a**2, abs(b) % 2, a == 7]

    a, b = np.arange(3, dtype="float32"), np.float32([3, -1, 2])
    buffers = compute(*map(device.default_stream.upload, (a, b)))
    for buffer, expected in zip(buffers, compute(a, b), strict=True):
        np.testing.assert_array_equal(await buffer.numpy(), expected, strict=True)


@conformance
async def test_a_buffer_never_waits_implicitly(device):
    x = device.zeros(1, "float32")
    assert repr(x) == "<Buffer float32[1]>"
    for convert in (np.asarray, float, bool, int, pickle.dumps, copy.copy):
        with pytest.raises(TypeError, match=r"numpy\(\)"):
            convert(x)
