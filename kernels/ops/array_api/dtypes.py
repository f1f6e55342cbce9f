"""The standard's dtypes, its questions about them, and `__array_namespace_info__`."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from millstream.base.errors import DTypeError
from millstream.memory.buffer import Buffer
from millstream.memory.spec import DType, is_bfloat16
from millstream.streams import ambient

__all__ = ["can_cast", "finfo", "iinfo", "isdtype", "result_type"]

STANDARD = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float32", "float64", "complex64", "complex128"),
    )
}


class FloatInfo(NamedTuple):
    """Unlike NumPy's scalars, these Python floats don't widen a narrower array."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


def _dtype(value: Any) -> Any:
    return value.dtype if isinstance(value, Buffer | np.ndarray) else value


def can_cast(from_: object, to: DType, /) -> bool:
    return np.can_cast(_dtype(from_), to)


def result_type(*arrays_and_dtypes: object) -> DType:
    return np.result_type(*map(_dtype, arrays_and_dtypes))


def isdtype(dtype: DType, kind: Any) -> bool:
    """NumPy's refuses bfloat16, which is of the kinds that float16 is."""
    if not (isinstance(dtype, np.dtype) and is_bfloat16(dtype)):
        return np.isdtype(dtype, kind)
    kinds = kind if isinstance(kind, tuple) else (kind,)
    return any(np.isdtype(np.half, each) if type(each) is str else each == dtype for each in kinds)


def finfo(type: object, /) -> FloatInfo:
    found = _limits(np.finfo, type, "NumPy's floating-point dtypes")
    numbers = found.eps, found.max, found.min, found.smallest_normal
    eps, largest, least, smallest_normal = map(float, numbers)
    return FloatInfo(found.bits, eps, largest, least, smallest_normal, found.dtype)


def iinfo(type: object, /) -> Any:
    return _limits(np.iinfo, type, "integer dtypes")


def _limits(ask: Any, value: object, taken: str) -> Any:
    dtype = _dtype(value)
    try:
        return ask(dtype)
    except ValueError:
        raise DTypeError(f"{ask.__name__}() takes {taken}, not {dtype}.") from None


@attrs.frozen
class Info:
    """Every device holds every dtype, so `device=` changes no answer."""

    _device: Any

    def capabilities(self) -> dict[str, Any]:
        """Masks and `unique` work, but the standard would have their results' shapes readable."""
        return {"boolean indexing": True, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> Any:
        return self._device

    def devices(self) -> list[Any]:
        return [each.device for each in ambient.neighbours()]

    def default_dtypes(self, *, device: object = None) -> dict[str, DType]:
        kinds = {"real floating": float, "complex floating": complex, "integral": int}
        return {kind: np.dtype(each) for kind, each in (kinds | {"indexing": np.intp}).items()}

    def dtypes(self, *, device: object = None, kind: Any = None) -> dict[str, DType]:
        return {
            name: each for name, each in STANDARD.items() if kind is None or isdtype(each, kind)
        }
