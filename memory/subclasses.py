"""Subclasses of NumPy's array, whose own meaning a buffer can't hold."""

import numpy as np

from millstream.base.errors import DTypeError

_MEANINGS = (
    *("__array_function__", "__array_ufunc__"),
    *("__add__", "__eq__", "__matmul__", "__mul__", "mean", "sum"),
)


def check_plain(values: object) -> None:
    """Refuse hidden values and other meanings, in an array or in nested lists of them."""
    if isinstance(values, list | tuple):
        if any(map(_may_hide, set(map(type, values)))):
            for each in values:
                check_plain(each)
    elif type(values) is not np.ndarray and isinstance(values, np.ndarray):
        _check_subclass(values)


def _may_hide(kind: type) -> bool:
    return kind is not np.ndarray and issubclass(kind, list | tuple | np.ndarray)


def _check_subclass(array: object) -> None:
    if isinstance(array, np.ma.MaskedArray):
        if np.ma.flatten_mask(array.mask).any() if array.dtype.names else array.mask.any():
            raise DTypeError(
                "A buffer has no mask, so this array's masked values would count. Pass "
                "array.filled(value) or array.compressed(), or array.data and array.mask apart."
            )
    elif any(getattr(type(array), name) is not getattr(np.ndarray, name) for name in _MEANINGS):
        raise DTypeError(
            f"A buffer computes as a plain array does, not as a {type(array).__name__}. "
            "Pass np.asarray(array) if that is what you mean."
        )
