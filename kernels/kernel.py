"""Kernels: array functions that run as tasks, on pool memory."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from millstream.base.errors import DTypeError, MillstreamError, UsageError
from millstream.base.options import at_least
from millstream.base.sites import Site
from millstream.kernels import registry
from millstream.kernels.launch import Submission, launch
from millstream.kernels.plans import Plan
from millstream.kernels.prepared import Prepared
from millstream.kernels.selection import HOST, Implementation
from millstream.memory.spec import as_dtype
from millstream.streams.node import Gate
from millstream.streams.stream import Launchable, Stream
from millstream.streams.task import Task

Function = TypeVar("Function", bound=Callable[..., Any])
DTypes = DTypeLike | Iterable[DTypeLike | tuple[DTypeLike, ...]]


class Kernel(Launchable):
    """An operation, with any number of implementations. `@ms.kernel` makes one with its first.

    Calling it submits a task and returns the output. Positional arguments are operands, and
    keywords other than `out`, `add_to` and `stream` are attributes.

    Args:
        infer: Gets a `Spec` for each operand and the attributes, and returns the output's spec, or
            a tuple of them. Without it, an implementation returns its result, whose shape is then
            dynamic.
        accumulates: Whether it adds into its outputs, or the positions of those that it adds into.
            They are zeroed before each launch, unless passed as `add_to=`.
        outputs: The length of its tuple of outputs, for launches whose shapes are not known at
            submit. Or a function like `infer` that says, which gets None for an unknown spec.
        values: The positions of the operands for which `infer` gets the value, not the spec.
        bounded: `infer` gives only an upper bound. The run fills the output's leading elements and
            returns their shape, or their number of rows.
        exclusive: It never runs twice at once, on any device.
        per_worker: A context manager factory, entered once on each thread that runs the kernel.
            What it yields, unless None, is passed as `state=`.
        cache: Whether its plans are cached.
        elementwise: Like a ufunc, it broadcasts to its output, which may overlap an operand.
        casting: How a result may be cast to fit `out=`, as for `numpy.can_cast`.
        inline: It never blocks, is quick on small arrays and writes only its outputs. It may then
            run on the loop's thread, and its operands are not made read-only. Its errors on small
            arrays have a traceback only under `debug=True`.
        arguments: Turns a call's arguments, but for `out`, `add_to` and `stream`, into
            `(operands, attributes)`. An attribute named `out` is the output buffer.
        arity: A call with this many arguments and no keywords has its operands in order already,
            and skips `arguments`.
    """

    ufunc: np.ufunc | None = None
    """The elementwise ufunc that a launch with no attributes amounts to, if there is one."""

    def __init__(
        self,
        name: str,
        *,
        infer: Callable[..., Any] | None = None,
        accumulates: bool | Sequence[int] = False,
        outputs: int | Callable[..., int | None] | None = None,
        values: Sequence[int] = (),
        bounded: bool = False,
        exclusive: bool = False,
        per_worker: Callable[[], AbstractContextManager[Any]] | None = None,
        cache: bool = True,
        elementwise: bool = False,
        casting: Literal["no", "safe", "same_kind", "unsafe"] = "no",
        inline: bool = False,
        arguments: Callable[..., tuple[Sequence[Any], dict[str, Any]]] | None = None,
        arity: int | None = None,
    ) -> None:
        if infer is None and (accumulates or values or bounded):
            raise UsageError(f"Kernel {name!r} needs infer= for accumulates, values or bounded.")
        if not (infer is None or callable(infer)):
            raise UsageError(f"infer= takes a function of the operands' specs, not {infer!r}.")
        if not (isinstance(values, Collection) and isinstance(accumulates, bool | Collection)):
            raise UsageError("values= and accumulates= take positions as a sequence, like (0,).")
        if casting not in ("no", "equiv", "safe", "same_kind", "unsafe"):
            raise UsageError(f"casting= takes a rule of numpy.can_cast, not {casting!r}.")
        if accumulates and bounded:
            raise UsageError(f"Kernel {name!r} can't both accumulate and be bounded.")
        if not (outputs is None or callable(outputs)):
            at_least(0, "outputs", outputs)
        self.name = name
        self._infer = infer
        self._accumulates = accumulates
        self._outputs = outputs
        self._values = tuple(values)
        self._bounded = bounded
        self._gates = (Gate(1),) if exclusive else ()
        self._per_worker = per_worker
        self._cache = cache
        self._elementwise = elementwise
        self._casting = casting
        self._inline = inline
        self._arguments = arguments
        self._arity = arity
        # Whether a launch needs nothing but a cached plan and its one output.
        self._plain = infer is not None and not (accumulates or values or bounded)
        self._implementations: list[Implementation] = []
        self._parameters: inspect.Signature | None = None
        self._token = object()  # Stands for it in plan keys, until its implementations change.
        registry.remember(self)

    __call__ = launch

    def implement(
        self, *, device: str = HOST, dtypes: DTypes | None = None, contiguous: bool = False
    ) -> Callable[[Function], Function]:
        """Add `function(*operands, out, **attributes)` as an implementation.

        `dtypes` lists what it takes: each entry is one dtype for all operands, or a tuple with one
        for each. With `contiguous`, it gets only C-contiguous arrays.
        """

        def add(function: Function) -> Function:
            if inspect.iscoroutinefunction(function):
                raise DTypeError(f"Kernel {self.name!r} can't be async. Submit it as a function.")

            def plan(*specs: object, out: object = None, **attributes: object) -> Plan:
                return Plan(functools.partial(function, **attributes) if attributes else function)

            self.planner(device=device, dtypes=dtypes, contiguous=contiguous)(plan)
            return function

        return add

    def planner(
        self, *, device: str = HOST, dtypes: DTypes | None = None, contiguous: bool = False
    ) -> Callable[[Function], Function]:
        """Add `plan(*specs, out, **attributes) -> ms.Plan` as an implementation in two phases.

        It may return `NotImplemented`, to leave these operands to the next best implementation.
        """
        alternatives = None if dtypes is None else _alternatives(dtypes)

        def add(plan: Function) -> Function:
            self._implementations.append(Implementation(plan, device, alternatives, contiguous))
            self._token = object()
            return plan

        return add

    def prepare(
        self, /, *args: Any, out: Any = None, stream: Any = None, **attributes: Any
    ) -> Prepared:
        """Plan a launch now, and hold the plan. A `Spec` can stand for a contiguous operand."""
        return Prepared(self, stream, args, out, attributes)

    def __repr__(self) -> str:
        return f"<Kernel {self.name!r}>"

    def _launch(
        self, stream: Stream, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        if "stream" in kwargs:
            raise UsageError("stream.submit() already names the stream. Leave stream= out.")
        task: Task = launch(self, *args, stream=stream, _submission=Submission(site), **kwargs)
        return task

    def _normalize(
        self, args: Sequence[Any], out: Any, keywords: dict[str, Any]
    ) -> tuple[Any, Any, dict[str, Any]]:
        assert self._arguments is not None
        add_to = keywords.pop("add_to", None)
        try:
            operands, attributes = self._arguments(*args, **keywords)
        except TypeError as error:
            if isinstance(error, MillstreamError) or error.__traceback__.tb_next:  # type: ignore[union-attr]
                raise
            parameters = ", ".join(inspect.signature(self._arguments).parameters)
            problem = str(error).partition("() ")[2]
            raise DTypeError(f"{self.name}({parameters}) {problem}.") from None
        if add_to is not None:
            attributes["add_to"] = add_to
        named = attributes.pop("out", None)
        if named is not None and out is not None:
            raise UsageError(f"{self.name!r} was given its output twice. Leave out= out.")
        return operands, out if named is None else named, attributes

    def _check_call(self, operands: int, attributes: Mapping[str, Any]) -> None:
        """Raise at submit if the kernel's own function could never take these arguments."""
        if self._parameters is None or self._arguments is not None:
            return
        provided = ("workspace", "state", *(() if self._infer is None else ("out",)))
        ours = {name: None for name in provided if name in self._parameters.parameters}
        try:
            self._parameters.bind(*[None] * operands, **{**attributes, **ours})
        except TypeError as error:
            raise DTypeError(
                f"Bad call of kernel {self.name}{self._parameters}: {error}. "
                "Operands go by position, and attributes by keyword."
            ) from None

    def _check_takes_out(self) -> None:
        """Likewise, once `infer` has given it an output."""
        if self._parameters is not None and len(self._implementations) == 1:
            taken = self._parameters.parameters.values()
            if not any(each.name == "out" or each.kind is each.VAR_KEYWORD for each in taken):
                raise DTypeError(
                    f"Kernel {self.name}{self._parameters} has infer=, so it must take `out` and "
                    "write its result there. Add that keyword, or leave infer= out."
                )

    def _accumulates_into(self, position: int) -> bool:
        chosen = self._accumulates
        return chosen if isinstance(chosen, bool) else position in chosen


def _alternatives(dtypes: Any) -> tuple[Any, ...]:
    return tuple(
        tuple(map(as_dtype, each)) if isinstance(each, tuple) else as_dtype(each)
        for each in (dtypes if isinstance(dtypes, list | tuple | set) else [dtypes])
    )


@overload
def kernel(function: Callable[..., Any], /, **options: Any) -> Kernel: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    device: str = HOST,
    dtypes: DTypes | None = None,
    contiguous: bool = False,
    **options: Any,
) -> Any:
    """Make a kernel of an array function. Takes the options of `Kernel` and `Kernel.implement`.

    A ufunc needs no options: it knows its results' shapes and dtypes.
    """

    def make(function: Callable[..., Any]) -> Kernel:
        if not callable(function):
            raise DTypeError(f"@ms.kernel goes on a function, not on {function!r}.")
        if isinstance(function, np.ufunc) and not options and (device, dtypes) == (HOST, None):
            from millstream.kernels.ops.ufuncs import from_ufunc  # Ops are built on this module.

            return from_ufunc(function, name=name)
        made = Kernel(name or getattr(function, "__name__", type(function).__name__), **options)
        made.implement(device=device, dtypes=dtypes, contiguous=contiguous)(function)
        functools.update_wrapper(made, function, updated=())
        if inspect.isfunction(function):
            made._parameters = inspect.signature(function, follow_wrapped=False)
        return made

    return make if function is None else make(function)
