"""Ops that NumPy computes, each declared by its function and a rule for the result's shape.

A rule takes a `Spec` for each operand, and the attributes. It returns the result's shape, or a list
with a shape for each of several results. The dtypes are then NumPy's own answer for operands that
have one element, and that trial also has NumPy refuse, at submit, any option that it doesn't take.
A rule that knows the dtype returns a `Spec`, and there is no trial.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, overload

import numpy as np

from millstream.base.errors import BoundsError, DTypeError, MillstreamError, UsageError
from millstream.kernels.ops import rules
from millstream.kernels.ops.blas_turns import THREADED_PRODUCTS, in_turn
from millstream.kernels.ops.builders import AnOp, Call, Op, op
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer
from millstream.memory.spec import Shape, Spec
from millstream.streams.task import Task

Rule: TypeAlias = Callable[..., Shape | list[Shape] | Spec]

_OPERAND = (Spec, Spec | None)


@overload
def computed(
    function: Callable[..., Any], kind: type[AnOp], /, **options: Any
) -> Callable[[Rule], AnOp]: ...
@overload
def computed(function: Callable[..., Any], /, **options: Any) -> Callable[[Rule], Op[Buffer]]: ...
def computed(
    function: Callable[..., Any], kind: type[Op[Any]] = Op, /, **options: Any
) -> Callable[[Rule], Op[Any]]:
    """Make an op of a rule that has the parameters of `function`. Takes the options of `by_numpy`.

    The parameters that are annotated as `Spec` are its operands.
    """

    def make(rule: Rule) -> Op[Any]:
        name = options.pop("name", rule.__name__)
        parameters = _Parameters(name, inspect.signature(rule))
        call, shapes = parameters.calling(function), parameters.calling(rule)
        options.update(arity=parameters.arity)
        return by_numpy(
            name, call, parameters, shapes, kind, required=parameters.required, **options
        )

    return make


def by_numpy(
    name: str,
    function: Callable[..., Any],
    arguments: Callable[..., Call],
    rule: Rule,
    kind: type[Op[Any]] = Op,
    /,
    *,
    trial: Mapping[str, Any] | None = None,
    writes_out: bool = False,
    inline: bool = False,
    blas: Callable[..., int] | None = None,
    **options: Any,
) -> Op[Buffer]:
    """An op that gives `function(*operands, **attributes)`. Takes the options of `op` too.

    Args:
        trial: Attributes for the trial, in place of those that would make it large or not fit.
        writes_out: Whether the function gives its result in C order, and the same bits in such an
            `out=`, which saves a copy.
        blas: For a function that calls BLAS, its multiplications, from the specs of the operands
            and the result.
    """

    small = dict(trial or {})

    def infer(*specs: Spec | None, **attributes: object) -> Any:
        shapes = rule(*specs, **attributes)
        if isinstance(shapes, Spec):
            return shapes
        found = _try(function, specs, attributes | small)
        if isinstance(shapes, list):
            return tuple(Spec(shape, each.dtype) for shape, each in zip(shapes, found, strict=True))
        return Spec(shapes, np.asarray(found).dtype)

    def shape(*specs: Spec | None, **attributes: object) -> Any:
        """A call that takes turns at BLAS needs a plan of its own."""
        found: Any = rule(*specs, **attributes)
        if blas is None:
            return found
        result = found if isinstance(found, Spec) else Spec(found, bool)
        return None if blas(*specs, result) >= THREADED_PRODUCTS else found

    def plan(*specs: Spec | None, out: Any, **attributes: Any) -> Plan:
        compute = functools.partial(function, **attributes)

        def one(*operands: Any, out: Any) -> None:
            out[...] = compute(*operands)

        def several(*operands: Any, out: Any) -> None:
            for target, values in zip(out, compute(*operands), strict=True):
                target[...] = values

        run: Callable[..., Any] = several if isinstance(out, tuple) else one
        if (run is one and writes_out and out.ndim and rules.is_packed(out)) or (
            options.get("casts_out") and out.dtype != infer(*specs, **attributes).dtype
        ):
            run = compute
        if blas is not None:
            run = in_turn(run, blas(*specs, out[-1] if isinstance(out, tuple) else out))
        return Plan(run)

    plan.__doc__ = f"`numpy.{name}`."
    options.setdefault("model", lambda *arrays, **given: function(*arrays, **given | small))
    options = {"name": name, "inline": inline, "casting": "same_kind", "can_fail": True, **options}
    return op(arguments, infer, kind, shape=shape, **options)(plan)


def _try(
    function: Callable[..., object], specs: tuple[Spec | None, ...], attributes: dict[str, Any]
) -> Any:
    """Call the function on operands whose axes are no longer than 1."""
    operands = [
        rules.sample(spec)
        if spec is None or spec.weak
        else np.ones([min(length, 1) for length in spec.shape], spec.dtype)
        for spec in specs
    ]
    try:
        with np.errstate(all="ignore"):
            return function(*operands, **attributes)
    except MillstreamError:
        raise
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        kinds = {IndexError: BoundsError, TypeError: DTypeError, Exception: UsageError}
        kind = next(ours for theirs, ours in kinds.items() if isinstance(error, theirs))
        raise kind(f"{str(error).rstrip('.')}.") from None


class _Parameters:
    """Sorts a call's arguments into operands and attributes, by the signature of a rule."""

    def __init__(self, name: str, signature: inspect.Signature) -> None:
        every = signature.parameters.values()
        self.__signature__ = signature
        self._name = name
        self._operands = {each.name: each.default for each in every if each.annotation in _OPERAND}
        # NumPy takes some of these only by position, or under another name.
        self._leading = [each.name for each in every if each.default is each.empty]
        self._placed = [each.name for each in every if each.kind is not each.KEYWORD_ONLY]
        self._names, self._needed = frozenset(signature.parameters), frozenset(self._leading)
        self.required = len(self._operands.keys() & self._leading)
        self.arity = self.required if self._leading == list(self._operands) else None

    def __call__(self, /, *args: object, **keywords: object) -> Call:
        given = dict(zip(self._placed, args, strict=False), **keywords)
        if (
            len(given) < len(args) + len(keywords)
            or not self._needed <= given.keys() <= self._names
        ):
            try:  # Binding costs as much as a launch, so it is only asked what is wrong.
                self.__signature__.bind(*args, **keywords)
            except TypeError as error:
                names = ", ".join(self.__signature__.parameters)
                raise DTypeError(f"{self._name}({names}): {error}.") from None
        operands = [given.pop(name, default) for name, default in self._operands.items()]
        for name, value in given.items():
            if name != "out" and isinstance(value, (Buffer, Task)):
                raise DTypeError(
                    f"{self._name}() needs the value of {name}= at submit, so it can't be a "
                    f"{'buffer' if isinstance(value, Buffer) else 'task'}. Await it first, or "
                    "make the call inside an @ms.kernel."
                )
        if "dtype" in given:
            given["dtype"] = rules.optional_dtype(given["dtype"])
        return operands, given

    def calling(self, function: Callable[..., object]) -> Callable[..., Any]:
        """A function of the operands and attributes, which passes them as they were given."""
        if self.arity is not None:
            return function

        def call(*operands: object, **keywords: object) -> Any:
            for name, operand in zip(self._operands, operands, strict=True):
                if operand is not None:
                    keywords[name] = operand
            leading = [keywords.pop(name) for name in self._leading]
            return function(*leading, **keywords)

        return call
