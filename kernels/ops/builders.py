"""The few ways in which ops are put together."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, overload

import attrs
import numpy as np

from millstream.base.errors import DTypeError, MillstreamError
from millstream.base.sites import caller
from millstream.kernels import axis_order
from millstream.kernels.definition import Resolved
from millstream.kernels.kernel import Kernel
from millstream.kernels.launch.call import stream_for
from millstream.kernels.launch.core import Launcher
from millstream.kernels.ops.bfloat16 import infer_widened, needs_widening, plan_widened
from millstream.kernels.ops.docstrings import Documented
from millstream.kernels.ops.recipes import UNEVEN
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer
from millstream.memory.spec import Spec
from millstream.streams.core import Launchable

Call: TypeAlias = tuple[Sequence[Any], dict[str, Any]]
"""An op's operands and attributes, in the one form that its implementations see."""

Route: TypeAlias = tuple["Op[Any]", tuple[Any, ...], dict[str, Any]]
"""An op, and the arguments and keywords to call it with."""

# NumPy has other code, with other results, for when their later operands are one number. A piece
# of an operand could be that where the whole is not.
_SHORTCUTS = ("clip", "power")

Result = TypeVar("Result", covariant=True)


class Op(Kernel, Documented, Generic[Result]):
    """A built-in kernel. Type checkers know what a call of it returns."""

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **keywords: Any) -> Result: ...


class Viewing(Op[Buffer]):
    """An op for which NumPy may give a view of the operand, or the operand itself.

    Called on a buffer, with no `out=`, it does so too. Submitted, it is a task that makes a copy.
    """

    def copying(self, /, *args: object, stream: object = None, **keywords: Any) -> Buffer:
        made: Buffer = self.submit_to(stream_for(stream, *args), args, keywords, caller()).out
        return made

    def views(self, view: Callable[..., Buffer | None]) -> None:
        """`view` gets the operands and attributes, and returns None if NumPy would copy."""
        self.view = view


AnOp = TypeVar("AnOp", bound=Op[Any])


def one_operand(x: object) -> Call:
    return (x,), {}


@overload
def op(
    arguments: Callable[..., Call], infer: Callable[..., Any], kind: type[AnOp], /, **options: Any
) -> Callable[[Callable[..., Any]], AnOp]: ...
@overload
def op(
    arguments: Callable[..., Call], infer: Callable[..., Any], /, **options: Any
) -> Callable[[Callable[..., Any]], Op[Buffer]]: ...
def op(
    arguments: Callable[..., Call],
    infer: Callable[..., Any],
    kind: type[Op[Any]] = Op,
    /,
    *,
    name: str | None = None,
    required: int | None = None,
    inline: bool = True,
    contiguous: bool = False,
    takes_out: bool = True,
    model: Callable[..., Any] | None = None,
    shape: Callable[..., Any] | None = None,
    scalars: bool = True,
    can_fail: bool = False,
    casts_out: bool = False,
    **options: Any,
) -> Callable[[Callable[..., Any]], Op[Any]]:
    """Make an op of a plan step. Operands after the first `required` may be None.

    `kind` is its class, which is needed if it doesn't return one buffer. See `Definition` for
    `model`, `shape`, `scalars`, `can_fail` and `casts_out`. If the op is `plain` or `bounded`, what
    `arguments` makes of a call is remembered, so it must not look at a buffer's lengths.
    """

    def make(planner: Callable[..., Any]) -> Op[Any]:
        title = name or planner.__name__

        def checked(*specs: Spec | None, **attributes: object) -> Any:
            if any(spec is None for spec in specs[:required]):
                raise DTypeError(f"{title!r} takes buffers, arrays and numbers, but got None.")
            try:
                if needs_widening(made, specs, attributes):
                    return infer_widened(infer, *specs, **attributes)
                return infer(*specs, **attributes)
            except MillstreamError as error:
                operands = ", ".join(_describe(spec) for spec in specs)
                raise type(error)(f"{title}({operands}): {error}") from None

        def planned(*specs: Spec | None, **attributes: Any) -> Any:
            if needs_widening(made, specs, attributes):
                return plan_widened(planner, *specs, **attributes)
            return planner(*specs, **attributes)

        made = kind(title, infer=checked, arguments=arguments, inline=inline, **options)
        made.pure, made.scalars = True, scalars
        made.can_fail, made.casts_out = can_fail, casts_out
        made.spellings = {} if made.plain or made.bounded else None
        made.model = model or (axis_order.elementwise if made.elementwise else None)
        made.shape = shape or (infer if made.elementwise else None)
        made.planner(contiguous=contiguous)(
            _divisible(title, planned) if made.elementwise else planned
        )
        outputs = ["out"] * takes_out + ["add_to"] * bool(made.accumulates)
        made.document(title, planner.__doc__, arguments, outputs)
        return made

    return make


def _describe(operand: object) -> str:
    """What `infer` got for an operand: its spec, or its value."""
    if isinstance(operand, np.ndarray):
        operand = Spec(operand.shape, operand.dtype)
    if isinstance(operand, Spec) and operand.weak:
        return type(operand.dtype.type().item()).__name__
    return str(operand)


def _divisible(name: str, planner: Callable[..., Plan]) -> Callable[..., Plan]:
    """Every elementwise op's `run` must take pieces as well as the whole."""

    def plan(*specs: Spec | None, **options: object) -> Plan:
        varies = name in _SHORTCUTS and any(each and each.ndim for each in specs[1:])
        return attrs.evolve(planner(*specs, **options), divisible=not (varies or name in UNEVEN))

    return plan


class Routed(Launcher, Launchable, Documented):
    """An op that is a launch of another. Its function picks that one, and the arguments for it."""

    arguments: Callable[..., Any]
    _stream_for = staticmethod(stream_for)

    def __init__(self, route: Callable[..., Route]) -> None:
        self.name, self.arguments, self.arity = route.__name__, route, -1
        self.spellings, self.reads_lengths = {}, True
        self.document(self.name, route.__doc__, route, ["out"])

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **keywords: Any) -> Buffer: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.arguments,)

    def __repr__(self) -> str:
        return f"<Op {self.name!r}>"

    def resolve(self, args: Sequence[object], out: object, keywords: dict[str, Any]) -> Resolved:
        try:
            route: Route = self.arguments(*args, **keywords)
        except TypeError as error:
            if isinstance(error, MillstreamError):
                raise
            raise DTypeError(f"{error}.") from None
        kernel, args, keywords = route
        return kernel.resolve(args, keywords.pop("out", out), keywords)
