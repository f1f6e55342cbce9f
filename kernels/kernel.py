"""Kernels: array functions that run as tasks, on pool memory."""

import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar

from numpy.typing import DTypeLike

from millstream.base.errors import DTypeError, UsageError
from millstream.base.options import at_least
from millstream.base.sites import Site
from millstream.base.surface import Public
from millstream.kernels.definition import Definition, defined
from millstream.kernels.launch.call import KernelCall, stream_for
from millstream.kernels.launch.prepared import Prepared
from millstream.kernels.launch.request import LaunchRequest
from millstream.kernels.plans.cache import Plan, PlanCache
from millstream.kernels.plans.ties import Weak
from millstream.kernels.selection import HOST, Implementation
from millstream.kernels.signature import keep_attributes
from millstream.kernels.values import keep
from millstream.memory.spec import as_dtype
from millstream.streams.calls.containers import rewrite
from millstream.streams.core import Launchable
from millstream.streams.engine.core import Gate
from millstream.streams.task import Task

Function = TypeVar("Function", bound=Callable[..., Any])
DTypes = DTypeLike | Iterable[DTypeLike | tuple[DTypeLike, ...]]

_NATIVE_FLAGS = ("bounded", "may_alias", "plain", "pure", "scalars")
_NATIVE_FIELDS = ("arguments", "arity", "token", "view", *_NATIVE_FLAGS)


class Kernel(Definition, Launchable, metaclass=Public):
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

    def __init__(
        self,
        name: str,
        *,
        infer: Callable[..., object] | None = None,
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
        arguments: Callable[..., tuple[Sequence[object], dict[str, Any]]] | None = None,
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
        self.infer = infer
        self.accumulates = accumulates
        self.outputs = outputs
        self.value_operands = tuple(values)
        self.bounded = bounded
        self.gates = (Gate(1),) if exclusive else ()
        self.per_worker = per_worker
        self.caches_plans = cache
        self.elementwise = elementwise
        self.may_alias = elementwise and not accumulates
        self.casting = casting
        self.inline = inline
        self.arguments = arguments
        self.arity = -1 if arity is None else at_least(0, "arity", arity)
        self.plain = infer is not None and not (accumulates or values or bounded)
        self.pure = self.scalars = False
        self.implementations = []
        self.parameters = None
        self.token = object()
        defined[name] = self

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
                if self.pure:
                    return Plan(
                        functools.partial(function, **attributes) if attributes else function
                    )
                return Plan(_Run(weakref.ref(held), attributes))

            held = _Function(function)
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
            self.implementations.append(Implementation(plan, device, alternatives, contiguous))
            self.token = object()
            return plan

        return add

    def prepare(
        self, /, *args: object, out: object = None, stream: object = None, **attributes: object
    ) -> Prepared:
        """Plan a launch now, and hold the plan. A `Spec` can stand for a contiguous operand."""
        return Prepared(self, stream, args, out, attributes)

    _stream_for = staticmethod(stream_for)

    def _request(
        self,
        args: tuple[object, ...],
        out: object,
        stream: object,
        attributes: dict[str, Any],
        site: Site,
        plans: PlanCache | None,
    ) -> Task:
        stream = stream_for(stream, *args, out, attributes.get("add_to"))
        call = KernelCall.of(self, stream, args, out, attributes, site)
        return call.stream.context.take(LaunchRequest(call, plans))

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: getattr(self, name) for name in _NATIVE_FIELDS}
        return _blank, (type(self),), (vars(self), fields)

    def __repr__(self) -> str:
        return f"<Kernel {self.name!r}>"


class _Function:
    """A kernel's own hold on an implementation, which may be a model's method or closure."""

    def __init__(self, call: Callable[..., object]) -> None:
        self.call = call


class _Run:
    """Calls an implementation with its attributes. It holds weakly what `Weak` suits.

    Whoever runs it holds the kernel and the attributes. Each launch gets its own copy of those that
    can change, so that changing them can't spoil the plan.
    """

    def __init__(self, function: "weakref.ref[_Function]", attributes: dict[str, Any]) -> None:
        self._function = function
        self._attributes = rewrite(attributes, Weak.suits, Weak)
        self._copied = [name for name, each in attributes.items() if keep(each) is not each]
        self._weak = [
            name for name, each in attributes.items() if self._attributes[name] is not each
        ]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        function = self._function()
        assert function is not None
        return function.call

    def __call__(self, /, *operands: Any, **options: Any) -> Any:
        options |= self._attributes
        for name in self._weak:
            held = options[name]
            options[name] = held.get() if _is_weak(held) else rewrite(held, _is_weak, Weak.get)
        if self._copied:
            options |= keep_attributes({name: options[name] for name in self._copied})
        return self.__wrapped__(*operands, **options)


def _is_weak(value: object) -> bool:
    return isinstance(value, Weak)


def _blank(kind: type[Kernel]) -> Kernel:
    return kind.__new__(kind)


def _alternatives(dtypes: Any) -> tuple[Any, ...]:
    return tuple(
        tuple(map(as_dtype, each)) if isinstance(each, tuple) else as_dtype(each)
        for each in (dtypes if isinstance(dtypes, list | tuple | set) else [dtypes])
    )
