"""Finding the inner loop that a ufunc would use."""

import functools
import sys
from typing import Any

import numpy as np

from millstream.kernels.loops.machine import AVAILABLE, CAST_TYPES, Loop
from millstream.memory.spec import DType

MISSTRIDING = frozenset({np.isfinite, np.isinf, np.isnan, np.negative, np.signbit})
"""NumPy's vector loops for these write wrong values if the output has gaps."""

# IEEE 754 fixes their results. The others' last bit may depend on the path that a loop takes.
_EXACT_IF_COMPLEX = frozenset({np.add, np.conjugate, np.positive, np.subtract})
_EXACT = _EXACT_IF_COMPLEX | {
    *(np.absolute, np.ceil, np.copysign, np.divide, np.equal, np.fabs, np.floor, np.greater),
    *(np.greater_equal, np.less, np.less_equal, np.maximum, np.minimum, np.multiply, np.not_equal),
    *(np.reciprocal, np.rint, np.sign, np.sqrt, np.square, np.trunc),
}


def numpys(name: str) -> Any:
    """NumPy's own ufunc of this name, though it may not be public. None if there is none."""
    return getattr(sys.modules.get("numpy._core.umath"), name, None)


def is_plain(dtype: DType) -> bool:
    return dtype.kind in "biufc" and dtype.isnative


@functools.lru_cache(maxsize=1024, typed=True)
def of_ufunc(ufunc: Any, *given: DType | type, out: DType) -> Loop | None:
    """For operands of these dtypes, or of these types of Python number.

    Here and below, None means that only a call of NumPy is sure to do what NumPy does.
    """
    if not (AVAILABLE and ufunc and ufunc is numpys(ufunc.__name__) and ufunc.nout == 1):
        return None
    try:
        dtypes, capsule = ufunc._resolve_dtypes_and_context((*given, None))
        ufunc._get_strided_loop(capsule)
        kinds = {dtype.kind for dtype in dtypes}
        exact = kinds <= set("biu") or ufunc in (_EXACT_IF_COMPLEX if "c" in kinds else _EXACT)
        loop = Loop.of_ufunc(capsule, ufunc.__name__, dtypes, exact and ufunc not in MISSTRIDING)
    except (AttributeError, TypeError, ValueError):  # NumPy may change these two methods.
        return None
    if dtypes[-1] != out or not all(map(is_plain, dtypes)):
        return None
    # With a scalar, these two loops leave their vector path.
    return _after_casts(loop, given, dtypes, spreads=ufunc in (np.maximum, np.minimum))


@functools.lru_cache(maxsize=256)
def cast(source: DType, target: DType) -> Loop | None:
    """A copy, if they are the same."""
    # For a float that is out of range, the processor's answer is the same only for these.
    defined = not (source.kind == "f" and target.kind in "iu") or target in (np.int32, np.int64)
    if source == target:
        known = is_plain(source)
    else:
        known = defined and source in CAST_TYPES and target in CAST_TYPES
    return Loop.cast(source, target) if AVAILABLE and known else None


def choice(*given: DType | type, out: DType) -> Loop | None:
    if not (AVAILABLE and is_plain(out)):
        return None
    return _after_casts(Loop.choose(out), given, (np.dtype(bool), out, out))


def scalar_power(*given: DType | type, out: DType) -> Loop | None:
    if not (AVAILABLE and out.char in "fd"):
        return None
    return _after_casts(Loop.scalar_power(out), given, (out, out))


def _after_casts(
    loop: Loop, given: tuple[DType | type, ...], taken: tuple[DType, ...], *, spreads: bool = False
) -> Loop | None:
    casts = {}
    for position, (form, dtype) in enumerate(zip(given, taken, strict=False)):
        if isinstance(form, np.dtype) and form != dtype:
            if (conversion := cast(form, dtype)) is None:
                return None
            casts[position] = conversion
    return loop.after(casts, spreads=spreads)
