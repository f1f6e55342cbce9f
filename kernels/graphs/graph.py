"""`@ms.graph`."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Self, overload

import attrs

from millstream.base.errors import DTypeError, UsageError
from millstream.base.log import logger
from millstream.base.options import at_least
from millstream.base.sites import Site, caller, where
from millstream.kernels.graphs import passes, reasons
from millstream.kernels.graphs.cache import Cache, CacheEntry
from millstream.kernels.graphs.call import Call
from millstream.kernels.graphs.capture import Capture, replay
from millstream.kernels.graphs.explain import describe
from millstream.kernels.graphs.guards.walk import Wrapper
from millstream.kernels.graphs.record.invocation import Invocation
from millstream.kernels.graphs.typed import P, Q, R, Typed
from millstream.kernels.plans.context import KernelContext
from millstream.streams.core import BaseStream, Launchable
from millstream.streams.task import Task

_CHURNING = (
    "Graph %r records again on nearly every call, as at %s, which is slower than having no graph: "
    "%s. Pass a number that changes as an array, pad to a few shapes, or raise cache_size."
)
_NEVER_KEPT = (
    "Graph %r is recorded at every call, as at %s, which is slower than having no graph: %s. "
    "Update buffers in place, as in `w -= step`. Draw random numbers, count calls and read what "
    "can't be watched outside the function, and pass it the values: those that vary, as arrays."
)


@attrs.define(eq=False)
class _GraphDefinition:
    """What a graph shares with its bound methods. Its recordings go when it does."""

    function: Callable[..., Any]
    name: str
    cache_size: int
    skip: Collection[str]
    recordings: int = 0
    has_warned: bool = False
    caches: dict[KernelContext, Cache] = attrs.field(factory=dict)  # Each open device's.

    def __reduce__(self) -> tuple[Any, ...]:
        return _GraphDefinition, (self.function, self.name, self.cache_size, self.skip)


class Graph(Launchable, Wrapper, Typed[P, R]):
    """A function of buffers that is recorded, and replayed as one task until what it reads changes.

    Call it like the function, with `stream=` if need be, or pass it to `stream.submit`.
    """

    def __init__(self, definition: _GraphDefinition) -> None:
        self._definition = definition
        self._instance: Sequence[object] = ()  # The one that it is a method of, if any.

    @property
    def name(self) -> str:
        return self._definition.name

    @property
    def recordings(self) -> int:
        """How many times the function has been recorded, on any device and for any object."""
        return self._definition.recordings

    @property
    def __signature__(self) -> inspect.Signature:
        function = self._definition.function
        return inspect.signature(functools.partial(function, *self._instance))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Graph[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Graph[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or self._instance:
            return self
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), _instance=(instance,))
        return bound

    if not TYPE_CHECKING:

        def __call__(self, /, *args, stream=None, **kwargs):
            return self._submit(stream, args, kwargs, caller()).out

    def explain(self, /, *args: object, stream: object = None, **kwargs: object) -> str:
        """Print and return what each pass does for these arguments.

        It replays nothing, unless the function has changed something as it was recorded.
        """
        call = Call(self._instance, stream, args, kwargs, caller())
        if call.context.sink is not None:
            raise UsageError("explain() can't be called while a graph is being recorded.")
        cache, key, entry = self._find(call)
        if entry is None:
            entry, _ = self._record(call, cache, key, submit=False)
        build = entry.recording.build()
        print(report := describe(self.name, build.program, entry.origin | build.reports))
        return report

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}>"

    def submit_to(
        self, stream: BaseStream, args: tuple[object, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        if "stream" in kwargs:
            raise UsageError("stream.submit() already names the stream. Leave stream= out.")
        return self._submit(stream, args, kwargs, site)

    def _submit(
        self, stream: object, args: Sequence[object], kwargs: dict[str, Any], site: Site
    ) -> Task:
        call = Call(self._instance, stream, args, kwargs, site)
        if (sink := call.context.sink) is not None:
            call.intake.commit(None)
            invocation = Invocation(self.name, self._definition.function, call)
            return sink.task(invocation.run())
        cache, key, entry = self._find(call)
        if entry is not None:
            return replay(entry.recording, call)
        task: Task = self._record(call, cache, key, submit=True)[1]
        return task

    def wrapped(self) -> Iterable[object]:
        return self._definition.function, *self._instance

    def _find(self, call: Call) -> tuple[Cache, Any, CacheEntry | None]:
        definition, context = self._definition, call.context
        cache = definition.caches.get(context)
        if cache is None:
            context.graphs.add(definition)
            cache = definition.caches[context] = Cache(definition.cache_size)
        entry, key = cache.find(None if call.key.unknown else tuple(call.key.items), call)
        return cache, key, entry

    def _record(
        self, call: Call, cache: Cache, key: object, *, submit: bool
    ) -> tuple[CacheEntry, Any]:
        """The new entry, and the task of its replay if there is one."""
        definition, site = self._definition, call.intake.site
        facets = reasons.facets_of(definition.function, call)
        why = cache.why(key, facets)
        invocation = Invocation(self.name, definition.function, call)
        capture = Capture(invocation, definition.skip, cache, key, facets, why)
        try:
            entry = capture.record(submit=submit)
            definition.recordings += 1
            cache.count(facets)
            if capture.obstacle:
                cache.forget(key, capture.obstacle)
            elif key is not None:
                cache.add(key, entry, call.key.identified)
            # A function that fills in a cache of its own changes something only the first time.
            cache.unkept = cache.unkept + 1 if capture.obstacle and key is not None else 0
            if cache.unkept > 1:
                self._warn(_NEVER_KEPT, site, capture.obstacle)
            elif cache.churns:
                self._warn(_CHURNING, site, why)
            needed = submit or capture.has_changed_something
            return entry, replay(entry.recording, call) if needed else None
        finally:
            capture.close()

    def _warn(self, message: str, site: Site, cause: str) -> None:
        if not self._definition.has_warned:
            self._definition.has_warned = True
            logger.warning(message, self.name, where(site), cause)


@overload
def graph(
    function: Callable[P, R],
    /,
    *,
    name: str | None = ...,
    cache_size: int = ...,
    skip: Collection[str] = ...,
) -> Graph[P, R]: ...
@overload
def graph(
    *, name: str | None = ..., cache_size: int = ..., skip: Collection[str] = ...
) -> Callable[[Callable[P, R]], Graph[P, R]]: ...
def graph(
    function: Callable[..., object] | None = None,
    /,
    *,
    name: str | None = None,
    cache_size: int = 64,
    skip: Collection[str] = (),
) -> Any:
    """Make a graph of a function of buffers.

    Args:
        name: What its replays are called in traces and errors. By default, the function's name.
        cache_size: How many signatures it keeps a recording for, on each device.
        skip: The passes to leave out, by the names that `explain` shows.
    """
    at_least(1, "cache_size", cache_size)
    skipped = passes.check_names(skip)

    def make(function: Callable[..., object]) -> Graph[..., Any]:
        if not callable(function):
            raise DTypeError(f"@ms.graph goes on a function, not on {function!r}.")
        title = name or getattr(function, "__name__", type(function).__name__)
        made: Graph[..., Any] = Graph(_GraphDefinition(function, title, cache_size, skipped))
        functools.update_wrapper(made, function, updated=())
        return made

    return make if function is None else make(function)
