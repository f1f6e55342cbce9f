"""Finding the inner loop that a ufunc would use."""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from millstream.kernels.loops import machine as machine
from millstream.kernels.loops.machine import AVAILABLE as AVAILABLE
from millstream.memory.spec import DType

# IEEE 754 fixes their results. The others' last bit may depend on the path that a loop takes.
_EXACT = frozenset(
    {
        *(np.absolute, np.add, np.ceil, np.copysign, np.divide, np.equal, np.fabs, np.floor),
        *(np.greater, np.greater_equal, np.isfinite, np.isinf, np.isnan, np.less, np.less_equal),
        *(np.maximum, np.minimum, np.multiply, np.negative, np.not_equal, np.positive),
        *(np.reciprocal, np.rint, np.sign, np.signbit, np.sqrt, np.square, np.subtract, np.trunc),
    }
)


class NoLoop(Exception):
    """Only a call of NumPy itself is sure to do what NumPy does."""


class Resolved(NamedTuple):
    loop: "machine.Loop"
    dtypes: tuple[DType, ...]  # What it takes, and then what it gives.
    name: str | None  # In a report of its floating-point errors. None if it has none.
    exact: bool = True  # Whether its bits are the same for any strides.


def numpys(name: str) -> Any:
    """NumPy's own ufunc of this name, though it may not be public. None if there is none."""
    return getattr(sys.modules.get("numpy._core.umath"), name, None)


@functools.lru_cache(maxsize=1024, typed=True)
def resolve(ufunc: Any, *given: DType | type) -> Resolved:
    """For operands of these dtypes, or of these types of Python number."""
    if not (AVAILABLE and ufunc is numpys(ufunc.__name__) and ufunc.nout == 1):
        raise NoLoop
    try:
        dtypes, capsule = ufunc._resolve_dtypes_and_context((*given, None))
        ufunc._get_strided_loop(capsule)
        loop = machine.Loop.of_ufunc(capsule)
    except (AttributeError, TypeError, ValueError):  # NumPy may change these two methods.
        raise NoLoop from None
    kinds = {dtype.kind for dtype in dtypes}
    raises = ufunc is np.power and "i" in kinds  # For a negative exponent.
    if raises or not all(dtype.kind in "biufc" and dtype.isnative for dtype in dtypes):
        raise NoLoop
    exact = kinds <= set("biu") or (ufunc in _EXACT and "c" not in kinds)
    return Resolved(loop, dtypes, ufunc.__name__ if loop.sets_errors else None, exact)


@functools.lru_cache(maxsize=256)
def cast(source: DType, target: DType) -> Resolved:
    """A copy, if they are the same."""
    if source == target:
        return Resolved(machine.Loop.copy(source.itemsize), (source, target), None)
    # For a float that is out of range, the processor's answer is the same only for these.
    defined = not (source.kind == "f" and target.kind in "iu") or target in (np.int32, np.int64)
    if not (defined and source in machine.CAST_TYPES and target in machine.CAST_TYPES):
        raise NoLoop
    return Resolved(machine.Loop.cast(source, target), (source, target), "cast")


@functools.lru_cache(maxsize=64)
def choice(dtype: DType) -> Resolved:
    return Resolved(machine.Loop.choose(dtype.itemsize), (np.dtype(bool), *[dtype] * 3), None)
