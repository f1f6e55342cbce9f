"""`Buffer.__array_function__`."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from millstream.base.errors import UsageError
from millstream.kernels.launch.call import stream_for
from millstream.kernels.ops import reductions
from millstream.kernels.ops.builders import Op
from millstream.kernels.ops.protocols.refusals import (
    array_written,
    asks_for_c_order,
    in_c_order,
    no_op,
    taken_keywords,
)
from millstream.kernels.ops.protocols.ufuncs import REDUCTIONS, are_known
from millstream.memory import views
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout

Function = Callable[..., Any]

_OWN_CODE = frozenset(
    {
        *(np.shape, np.ndim, np.size, np.moveaxis, np.rollaxis, np.unstack),
        *(np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit),
        *(np.diag_indices_from, np.tril_indices_from, np.triu_indices_from),
        *(np.can_cast, np.common_type, np.result_type, np.iscomplexobj, np.isrealobj),
    }
)
"""NumPy's own code for these suits buffers, since it reads shapes or dtypes and takes views."""

# These have no operand to dispatch on, and come here only when they are given `like=buffer`.
_CREATING: set[object] = {np.zeros, np.ones, np.empty, np.full, np.arange}
_CONVERTING = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
_UPLOADED = (*_CONVERTING, np.eye, np.identity, np.tri)

_RENAMED = {"newshape": "shape"}  # NumPy dropped the older name in 2.4.


def as_they_are(ops: Mapping[str, Any]) -> dict[Function, tuple[Op[Any], int, Collection[str]]]:
    """NumPy's functions and ufuncs whose ops need nothing respelled in their commonest calls.

    Each has its op, its number of operands, and the keywords that may come with those.
    """
    return {
        function: (op, op.arity, ())
        for name, op in ops.items()
        if isinstance(op, Op) and op.arity > 0 and callable(function := vars(np).get(name))
        if function is not np.outer
    } | {vars(np)[name]: (ops[name], 1, ("axis", "keepdims")) for name in reductions.__all__}


class Functions:
    """Turns the call of a NumPy function into the call of an op."""

    def __init__(self, ops: Mapping[str, Any]) -> None:
        self._ops = ops

    def call(
        self,
        buffer: Buffer,
        function: Function,
        types: Collection[type],
        args: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> Any:
        for kind in types:
            if kind is not Buffer and not issubclass(kind, (Buffer, np.ndarray)):
                return NotImplemented  # Another library's array, which gets its turn.
        if (translation := self._translations.get(function)) is not None:
            if function in _CREATING:
                keywords = {**keywords, "stream": stream_for(None, buffer)}
            if type(translation) is _Respelled and not keywords and len(args) == translation.least:
                return translation.op(*args)
            return translation(*args, **keywords)
        if function in _OWN_CODE:
            return _run_own_code(function, args, keywords)
        if function in _CONVERTING and args and isinstance(args[0], Buffer):
            return _convert(function, *args, **keywords)
        if function in _UPLOADED:
            stream: Any = stream_for(None, buffer)
            return stream.upload(function(*args, **keywords))
        raise no_op(_name(function))

    @functools.cached_property
    def _translations(self) -> dict[Function, Function]:
        """Reading NumPy's signatures takes milliseconds, so it waits until one is needed."""
        ops, flip = self._ops, self._ops["flip"]
        targets = {
            function: op
            for theirs, ours in (
                (np, ops),
                (np.lib.stride_tricks, ops),
                (np.fft, _members(ops["fft"])),
                (np.linalg, _members(ops["linalg"])),
            )
            for name, op in ours.items()
            if callable(function := vars(theirs).get(name)) and function not in _CONVERTING
        }
        targets |= {np.empty: ops["zeros"], np.empty_like: ops["zeros_like"]}
        table: dict[Function, Function] = {
            function: _Respelled(function, op, inspect.signature(op).parameters)
            for function, op in targets.items()
            if not isinstance(function, np.ufunc)
        }
        for name in (*REDUCTIONS, "amax", "amin"):
            table[getattr(np, name)] = _reducing(getattr(np, name), ops[name])
        return table | {
            np.where: lambda *args: ops["nonzero" if len(args) == 1 else "where"](*args),
            np.outer: functools.partial(_outer, ops["multiply"], table[np.outer]),
            np.flipud: lambda m: flip(m, 0),
            np.fliplr: lambda m: flip(m, 1),
            np.atleast_1d: functools.partial(_at_least, 1),
            np.atleast_2d: functools.partial(_at_least, 2),
        }


class _Respelled:
    """Takes a call as a NumPy function does, and passes on what `taken` names.

    An op has the function's required parameters in the same order, though maybe under other names,
    and its optional ones under the same names, though maybe not all of them.
    """

    def __init__(self, function: Function, op: Function, taken: Collection[str]) -> None:
        self._name, self.op, self._taken = _name(function), op, frozenset(taken)
        try:
            every = list(inspect.signature(function).parameters.values())
        except ValueError:  # Before NumPy 2.4, those that are written in C have none.
            every = []
        placed = itertools.takewhile(lambda each: each.kind < each.VAR_POSITIONAL, every)
        self._placed = [each.name for each in placed]
        self._defaults = {
            each.name: each.default for each in every if each.default is not each.empty
        }
        self._defaults.setdefault("order", "K")  # Where it hides among `**kwargs`.
        self._required = [name for name in self._placed if name not in self._defaults]
        self.least = len(self._required) if self._placed else -1  # These need no respelling.

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if not self._placed:
            leading = args
        elif keywords or len(args) > len(self._required):
            keywords = dict(zip(self._placed, args, strict=False), **keywords)
            leading = tuple(keywords.pop(name) for name in self._required if name in keywords)
        else:
            return self.op(*args)
        for old, new in _RENAMED.items():
            if old in keywords:
                keywords[new] = keywords.pop(old)
        if isinstance(keywords.get("out"), np.ndarray):
            raise array_written(self._name)
        reordered = "order" not in self._taken and asks_for_c_order(keywords)
        options = taken_keywords(self._name, keywords, self._taken, self._defaults)
        result = self.op(*leading, **options)
        if reordered and self._defaults["order"] != "C":
            return in_c_order(result, options.get("out"))
        return result


def _reducing(function: Function, op: Any) -> Function:
    """The op lacks `initial=` and `where=`, which its ufunc's `reduce` has."""
    extras = {"initial", "where"}

    def reduce(x: Any, axis: Any = None, **keywords: Any) -> Any:
        chosen = op if extras.isdisjoint(keywords) else REDUCTIONS[op.name].reduce
        return chosen(x, axis, **keywords)

    return _Respelled(function, reduce, {*inspect.signature(op).parameters, *extras})


def _outer(multiply: Function, general: Function, *args: Any, **keywords: Any) -> Any:
    """Of two vectors it is a product by broadcasting, as in NumPy, which a graph can fuse."""
    if keywords or len(args) != 2 or not are_known(*args) or not args[0].ndim == args[1].ndim == 1:
        return general(*args, **keywords)
    return multiply(args[0][:, None], args[1])


def _at_least(ndim: int, *arrays: Any) -> Any:
    def widened(layout: Layout) -> views.Moved:
        return views.expand_dims(layout, tuple(range(ndim - len(layout.shape))))

    def one(x: Any) -> Any:
        if not isinstance(x, Buffer):
            return np.array(x, copy=None, ndmin=ndim)
        own = x.outline().ndim
        return x.view_by(widened, None if own is None else max(0, ndim - own), True)

    found = tuple(map(one, arrays))
    return found if len(found) > 1 else found[0]


def _run_own_code(function: Function, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if function in (np.can_cast, np.result_type):  # Their C code would hide the error.
        args = tuple(each.dtype if isinstance(each, Buffer) else each for each in args)
    return inspect.unwrap(function)(*args, **keywords)


def _convert(
    function: Function, x: Buffer, dtype: Any = None, order: Any = None, **keywords: Any
) -> Buffer:
    """`np.asarray(x, like=x)` and its kin, which copy only where NumPy's would."""
    copy = keywords.pop("copy", function is np.array or None)
    taken_keywords(_name(function), keywords, (), {})
    if function is np.ascontiguousarray:
        x = x if dtype is None else x.astype(dtype, copy=False)
        return x.op("ascontiguousarray")(x)
    if dtype is None and order is not None and not copy:
        dtype = x.dtype
    if dtype is not None:
        result = x.op("astype")(x, dtype, order, copy=bool(copy or x.is_scalar()))
    else:
        result = x.op("copy")(x, order) if copy or x.is_scalar() else x
    if copy is False and result is not x:
        raise UsageError(f"{_name(function)}() has to copy here. Pass copy=None to allow that.")
    return result


def _members(module: Any) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _name(function: Function) -> str:
    return f"{function.__module__}.{function.__name__}".replace("numpy.", "np.", 1)
