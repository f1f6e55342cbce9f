"""bfloat16 in ops that compute: it promotes as float16 does, and is rounded once, from float32.

NumPy alone would sum it in its own eight bits, in which a thousand ones make 256.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.kernels.kernel import Kernel
from millstream.kernels.plans.cache import Plan
from millstream.memory.layout import layout_of
from millstream.memory.spec import DType, Spec, bfloat16, is_bfloat16

_HALF, _SINGLE = np.dtype("float16"), np.dtype("float32")
_ONLY_MOVE = {
    *("ascontiguousarray", "astype", "broadcast_to", "column_stack", "concatenate", "copy"),
    *("copyto", "diag", "diagonal", "full", "full_like", "getitem", "hstack", "nan_to_num"),
    *("repeat", "roll", "setitem", "sliding_window_view", "stack", "take", "take_along_axis"),
    *("tile", "vstack", "where"),
}


def needs_widening(kernel: Kernel, specs: Sequence[object], attributes: dict[str, Any]) -> bool:
    """A ufunc has loops of its own for bfloat16, and an op that only moves elements needs none.

    An op with no output changes an operand in place, and must not be given a wider copy of that.
    """
    if kernel.ufunc is not None or kernel.name in _ONLY_MOVE or kernel.outputs == 0:
        return False
    return any(map(is_bfloat16, _dtypes(*specs, attributes.get("dtype"))))


def infer_widened(infer: Callable[..., Any], /, *specs: Any, **attributes: Any) -> Any:
    """Beside a true float16, it stands as float32, which is their common dtype."""
    asked = attributes.get("dtype")
    stand_in = _SINGLE if _HALF in _dtypes(*specs, asked) else _HALF
    results = _call_as(stand_in, infer, specs, attributes)
    if stand_in is _SINGLE and not _is_narrow(asked):
        return results

    def restored(result: Any) -> Any:
        stood_in = isinstance(result, Spec) and result.dtype == stand_in
        return Spec(result.shape, bfloat16()) if stood_in else result

    return _map(restored, results)


def plan_widened(planner: Callable[..., Plan], /, *specs: object, **attributes: object) -> Plan:
    wide = _call_as(_SINGLE, planner, specs, attributes)

    def run(*operands: object, out: object, **workspace: object) -> Any:
        results = _map(_widen, out)  # With its values, which an op may add to.
        shapes = wide.run(*map(_widen, operands), out=results, **workspace)
        with np.errstate(invalid="ignore"):  # The unused end of a bounded output holds any bits.
            for target, result in zip(_as_tuple(out), _as_tuple(results), strict=True):
                if result is not target:
                    target[...] = result
        return shapes

    return Plan(
        run,
        workspace=wide.workspace,
        clean_workspace=wide.clean_workspace,
        release=wide.release,
        check=wide.check,
    )


def _call_as(
    dtype: DType,
    function: Callable[..., object],
    specs: Sequence[object],
    attributes: dict[str, Any],
) -> Any:
    def retyped(value: object) -> Any:
        if not _is_narrow(value):
            return value
        return layout_of(value.shape, dtype).spec if isinstance(value, Spec) else dtype

    changed = {key: _map(retyped, attributes[key]) for key in ("dtype", "out") if key in attributes}
    return function(*map(retyped, specs), **(attributes | changed))


def _widen(operand: Any) -> Any:
    narrow = isinstance(operand, np.ndarray) and is_bfloat16(operand.dtype)
    return operand.astype(_SINGLE, order="C") if narrow else operand


def _dtypes(*values: object) -> list[DType]:
    found = (each.dtype if isinstance(each, Spec) else each for each in values)
    return [each for each in found if isinstance(each, np.dtype)]


def _is_narrow(value: object) -> bool:
    return any(map(is_bfloat16, _dtypes(value)))


def _as_tuple(value: object) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _map(function: Callable[[Any], object], value: object) -> Any:
    return tuple(map(function, value)) if isinstance(value, tuple | list) else function(value)
