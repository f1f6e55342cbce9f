"""Kernels: array functions that run as tasks, on pool memory."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from numpy.typing import DTypeLike

from millstream.base.errors import DTypeError, UsageError
from millstream.base.sites import Site
from millstream.kernels.definition import Definition
from millstream.kernels.launch import launch, launch_task
from millstream.kernels.plans import Plan
from millstream.kernels.prepared import Prepared
from millstream.kernels.selection import HOST, Implementation
from millstream.memory.spec import as_dtype
from millstream.streams.context import BaseStream
from millstream.streams.submitting import Launchable
from millstream.streams.task import Task

Function = TypeVar("Function", bound=Callable[..., Any])
DTypes = DTypeLike | Iterable[DTypeLike | tuple[DTypeLike, ...]]


class Kernel(Definition, Launchable):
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
        self, stream: BaseStream, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        if "stream" in kwargs:
            raise UsageError("stream.submit() already names the stream. Leave stream= out.")
        return launch_task(self, stream, args, kwargs, site, None)


def _alternatives(dtypes: Any) -> tuple[Any, ...]:
    return tuple(
        tuple(map(as_dtype, each)) if isinstance(each, tuple) else as_dtype(each)
        for each in (dtypes if isinstance(dtypes, list | tuple | set) else [dtypes])
    )
