"""Views, as functions. They submit no task, unless NumPy would copy too."""

from millstream.base.errors import DTypeError
from millstream.memory import views
from millstream.memory.buffer import Buffer
from millstream.memory.spec import ShapeLike, as_integers

__all__ = [
    "expand_dims",
    "flatten",
    "flip",
    "matrix_transpose",
    "ravel",
    "reshape",
    "squeeze",
    "swapaxes",
    "transpose",
]

_BACKWARDS = slice(None, None, -1)


def _buffer(x: object) -> Buffer:
    if not isinstance(x, Buffer):
        raise DTypeError(
            f"A view is of a Buffer, not of a {type(x).__name__}. Upload an array first, and call "
            "a view function directly: it has no task to submit."
        )
    return x


def reshape(x: Buffer, shape: ShapeLike) -> Buffer:
    """A view if strides can express the new shape, and otherwise a copy."""
    return _buffer(x).reshape(shape)


def ravel(x: Buffer) -> Buffer:
    """With one axis: a view if `x` is contiguous, and otherwise a copy."""
    return _buffer(x).ravel()


def flatten(x: Buffer) -> Buffer:
    """A copy with one axis."""
    return _buffer(x).flatten()


def transpose(x: Buffer, axes: ShapeLike | None = None) -> Buffer:
    """A view with the axes in this order, by default reversed."""
    return _buffer(x).transpose(axes)


def swapaxes(x: Buffer, axis1: int, axis2: int) -> Buffer:
    """A view with two axes exchanged."""
    return _buffer(x).swapaxes(axis1, axis2)


def matrix_transpose(x: Buffer) -> Buffer:
    """A view with the last two axes exchanged."""
    return _buffer(x).mT


def flip(x: Buffer, axis: ShapeLike | None = None) -> Buffer:
    """A view in which these axes, by default all of them, run backwards."""
    if (layout := _buffer(x).layout) is not None and axis is None:
        return x[(_BACKWARDS,) * len(layout.shape)]
    axes = None if axis is None else as_integers(axis)
    if x.outline().ndim == 0 and not axes:
        return x[()]
    return x.view_by(lambda layout: views.flip(layout, axes))


def squeeze(x: Buffer, axis: ShapeLike | None = None) -> Buffer:
    """A view without these axes of length 1, by default all of them."""
    return _buffer(x).squeeze(axis)


def expand_dims(x: Buffer, axis: ShapeLike) -> Buffer:
    """A view with new axes of length 1."""
    return _buffer(x).expand_dims(axis)
