"""`Buffer.__array_ufunc__`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from millstream.kernels.ops.protocols.methods import method_op
from millstream.kernels.ops.protocols.refusals import (
    array_written,
    asks_for_c_order,
    in_c_order,
    no_op,
    taken_keywords,
)
from millstream.memory.buffer import Buffer

REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
"""The ops that are the `reduce` of a ufunc."""

_DEFAULTS = {"casting": "same_kind", "dtype": None, "order": "K"}
_KEYWORDS = {
    "__call__": ("dtype", "where", "casting"),
    "accumulate": ("axis", "dtype"),
    "at": (),
    "outer": ("dtype",),
    "reduce": ("axis", "dtype", "keepdims", "initial", "where"),
    "reduceat": ("axis", "dtype"),
}
_KNOWN = (None, np.ndarray.__array_ufunc__, Buffer.__array_ufunc__)


def are_known(*values: object) -> bool:
    """Whether they are all buffers of known shape, and no scalars."""
    return all(isinstance(each, Buffer) and each.layout and not each.scalar for each in values)


class Ufuncs:
    """Turns the call of a ufunc, or of one of its methods, into the call of an op."""

    def __init__(self, ops: Mapping[str, Any]) -> None:
        self._ops = {
            ufunc: op for name, op in ops.items() if type(ufunc := vars(np).get(name)) is np.ufunc
        }
        self._reductions = {ufunc: ops[name] for name, ufunc in REDUCTIONS.items()}

    def call(
        self, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        for each in inputs + keywords.get("out", ()):
            kind = type(each)
            if kind is np.ndarray and method == "__call__":
                # NumPy makes an array of the scalar in `scalar < buffer`, which would be uploaded.
                inputs = tuple(x[()] if x is each and not x.ndim else x for x in inputs)
            elif kind is not Buffer and getattr(kind, "__array_ufunc__", None) not in _KNOWN:
                return NotImplemented  # Another library's array, which gets its turn.
        op = self._ops.get(ufunc)
        if op is None:
            raise no_op(f"np.{name}" if vars(np).get(name := ufunc.__name__) is ufunc else name)
        if method == "__call__" and not keywords:
            return op(*inputs)
        if ufunc.signature is None and ufunc.nout == 1:
            (out,) = keywords.get("out", (None,))
            if method == "__call__" and len(keywords) == 1 and type(out) is Buffer:
                return op(*inputs, out=out)
            if method == "outer" and not keywords and are_known(*inputs):
                return op(inputs[0][(..., *(None,) * inputs[1].ndim)], inputs[1])
        if asks_for_c_order(keywords):
            out = keywords.get("out")
            return in_c_order(self.call(ufunc, method, inputs, keywords), out)

        name = f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")
        outs = keywords.pop("out", ())
        for operand in ("array", "indices"):  # Given by name, these are among the inputs as well.
            keywords.pop(operand, None)
        if any(isinstance(each, np.ndarray) for each in (inputs[:1] if method == "at" else outs)):
            raise array_written(name)
        out = outs[0] if len(outs) == 1 else outs or None
        plain = ufunc.nout == 1 and ufunc.signature is None
        if not (plain or method == "__call__"):
            raise no_op(name)
        taken = _KEYWORDS[method] if plain else ("dtype",)
        options = taken_keywords(name, keywords, taken, _DEFAULTS)

        if method == "__call__":
            if options.keys() <= {"dtype"}:
                return op(*inputs, out=out, **options)
            return method_op(ufunc, method)(*inputs, target=out, **options)
        # Other devices have code of their own for the common reductions.
        reduction = self._reductions.get(ufunc) if method == "reduce" else None
        if reduction is not None and options.keys() <= {"axis", "keepdims"}:
            return reduction(*inputs, out=out, **{"axis": 0, **options})
        return method_op(ufunc, method)(*inputs, out=out, **options)
