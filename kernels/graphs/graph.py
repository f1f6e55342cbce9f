"""`@ms.graph`."""

import dis
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Self, overload

import attrs

from millstream.base.errors import DTypeError, UsageError
from millstream.base.log import logger
from millstream.base.options import at_least
from millstream.base.sites import Site, caller, where
from millstream.kernels.graphs import explain, passes, reasons
from millstream.kernels.graphs.cache import Cache, CacheEntry
from millstream.kernels.graphs.call import Call, is_operand
from millstream.kernels.graphs.placeholders import refusal
from millstream.kernels.graphs.program import Program
from millstream.kernels.graphs.recorder import Recorder
from millstream.kernels.graphs.recording import Recording, Result
from millstream.kernels.graphs.typed import P, Q, R, Typed
from millstream.kernels.values import Key, transform
from millstream.memory.buffer import Buffer
from millstream.streams import ambient
from millstream.streams.context import BaseStream
from millstream.streams.engine.helpers import most_threads
from millstream.streams.loop.bridge import uninterrupted
from millstream.streams.submitting import Launchable
from millstream.streams.task import Task

_CHURNING = (
    "Graph %r records again on nearly every call, as at %s, which is slower than having no graph: "
    "%s. Pass a number that changes as an array, pad to a few shapes, or raise cache_size."
)


@attrs.define(eq=False)
class _GraphDefinition:
    """What a graph shares with its bound methods. Devices keep their recordings under it."""

    function: Callable[..., Any]
    name: str
    cache_size: int
    skip: Collection[str]
    has_warned: bool = False


class Graph(Launchable, Typed[P, R]):
    """A function of buffers that is recorded once per signature, and replayed as one task.

    Call it like the function, with `stream=` if need be, or pass it to `stream.submit`.
    """

    def __init__(self, definition: _GraphDefinition) -> None:
        self._definition = definition
        self._instance: Sequence[object] = ()  # The one that it is a method of, if any.

    @property
    def name(self) -> str:
        return self._definition.name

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

    def explain(self, /, *args: Any, stream: Any = None, **kwargs: Any) -> str:
        """Print and return what each pass does for these arguments, without running the graph."""
        call = Call(self._instance, stream, args, kwargs, caller())
        if call.context.sink is not None:
            raise UsageError("explain() can't be called while a graph is being recorded.")
        report = self._entry(call).report
        print(report)
        return report

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}>"

    def _launch(
        self, stream: BaseStream, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        if "stream" in kwargs:
            raise UsageError("stream.submit() already names the stream. Leave stream= out.")
        return self._submit(stream, args, kwargs, site)

    def _submit(self, stream: Any, args: Sequence[Any], kwargs: dict[str, Any], site: Site) -> Task:
        call = Call(self._instance, stream, args, kwargs, site)
        if (sink := call.context.sink) is not None:
            call.intake.commit(None)
            return sink.task(self._invoke(call, call.buffers))
        return _replay(self._entry(call).recording, call)

    def _entry(self, call: Call) -> CacheEntry:
        definition, caches = self._definition, call.context.recordings
        cache: Cache | None = caches.get(definition)
        if cache is None:
            cache = caches[definition] = Cache(definition.cache_size)
        entry, key = cache.find(None if call.key.unknown else tuple(call.key.items), call.buffers)
        if entry is None:
            facets = reasons.facets_of(definition.function, call)
            why = cache.why(key, facets)
            entry = self._record(call, cache, facets, why)
            cache.add(key, entry, [definition, *call.key.identified])
            if cache.churns and not definition.has_warned:
                definition.has_warned = True
                logger.warning(_CHURNING, self.name, where(call.intake.site), why)
        return entry

    def _record(self, call: Call, cache: Cache, facets: reasons.Facets, why: str) -> CacheEntry:
        context = call.context
        recorder = Recorder(self.name, context)
        results: dict[Any, Result] = {}
        with recorder.listening():
            stand_ins = recorder.stand_in(call.buffers, call.overlaps)
            returned = _as_results(self._invoke(call, stand_ins), recorder, results)
        for buffer in (*call.buffers, *recorder.captured):
            buffer._check(context)  # The function may have freed it.
        program = Program(
            recorder.arguments,
            recorder.steps,
            list(results),
            on_host=context.allocator.on_host,
            asynchronous=context.engine.executor.asynchronous,
            threads=most_threads(context.engine.executor),
        )
        weights = cache.weigh(program.steps, call.key.nbytes)
        reports = explain.recorded(program, why) | passes.optimise(program, self._definition.skip)
        report = explain.describe(self.name, program, reports)
        leases = dict.fromkeys(buffer._lease for buffer in recorder.captured)
        captured = {lease: number for number, lease in enumerate(leases)}
        recording = Recording(self.name, program, returned, context.allocator)
        entry = CacheEntry(recording, report, facets, captured, weights)
        entry.shared = entry.sharing(call.buffers)
        return entry

    def _invoke(self, call: Call, buffers: Sequence[Buffer]) -> Any:
        """Call the function, with these buffers in place of its operands."""
        remaining = iter(buffers)
        args, kwargs = given = transform(call.given, is_operand, lambda _: next(remaining))
        ambient.enter_stream(call.stream)
        try:
            result = self._definition.function(*self._instance, *args, **kwargs)
        finally:
            ambient.leave_stream()
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise UsageError(f"Graph {self.name!r} is a generator. Return its buffers in a list.")
        if inspect.iscoroutine(result):
            site = _first_await(result.cr_code)
            result.close()
            raise refusal(self.name, "awaits", site, "Make it a plain function, and await outside.")
        left = Key(lambda each: isinstance(each, Buffer))
        left.add(given)
        if list(map(id, left.apart)) != list(map(id, buffers)):
            raise UsageError(
                f"Graph {self.name!r} changes which buffers an argument holds, which a replay "
                "can't do. Return the new buffers, or update the old in place: `x[...] = new`."
            )
        return result


def _as_results(returned: Any, recorder: Recorder, results: dict[Any, Result]) -> Any:
    """Were `take` to call itself, that cycle would keep the recorder and the arguments' memory."""

    def take(leaf: Any) -> Any:
        if isinstance(leaf, Task):
            return _as_results(leaf.out, recorder, results)
        return results.setdefault(recorder.view(leaf), Result(len(results)))

    return transform(returned, lambda each: isinstance(each, Buffer | Task), take)


@uninterrupted
def _replay(recording: Recording, call: Call) -> Task:
    return recording.replay(call.intake, call.buffers)


def _first_await(code: Any) -> Site:
    awaits = (each for each in dis.get_instructions(code) if each.opname == "GET_AWAITABLE")
    return code, next((each.offset for each in awaits), 0)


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
    function: Callable[..., Any] | None = None,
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

    def make(function: Callable[..., Any]) -> Graph[..., Any]:
        if not callable(function):
            raise DTypeError(f"@ms.graph goes on a function, not on {function!r}.")
        title = name or getattr(function, "__name__", type(function).__name__)
        made: Graph[..., Any] = Graph(_GraphDefinition(function, title, cache_size, skipped))
        functools.update_wrapper(made, function, updated=())
        return made

    return make if function is None else make(function)
