"""`@ms.graph`."""

import dis
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Self, overload

import attrs

from millstream.base.errors import DTypeError, UsageError
from millstream.base.options import at_least
from millstream.base.sites import Site, caller
from millstream.kernels.context import context_of
from millstream.kernels.graphs import explain, passes, trees
from millstream.kernels.graphs.cache import Cache, CacheEntry, Overlaps, overlaps
from millstream.kernels.graphs.placeholders import refusal
from millstream.kernels.graphs.program import Program
from millstream.kernels.graphs.recorder import Recorder
from millstream.kernels.graphs.recording import Recording, Result
from millstream.kernels.request import stream_for
from millstream.memory.buffer import Buffer, Writes
from millstream.streams import ambient
from millstream.streams.context import BaseStream
from millstream.streams.engine.helpers import most_threads
from millstream.streams.loop.bridge import uninterrupted
from millstream.streams.operands import Operands
from millstream.streams.submitting import Launchable
from millstream.streams.task import Task


@attrs.define(eq=False)
class _GraphDefinition:
    """What a graph shares with its bound methods. Devices keep their recordings under it."""

    function: Callable[..., Any]
    name: str
    cache_size: int
    skip: Collection[str]


class Graph(Launchable):
    """A function of buffers that is recorded once per signature, and replayed as one task.

    Call it like the function, with `stream=` if need be, or pass it to `stream.submit`.
    """

    def __init__(self, definition: _GraphDefinition) -> None:
        self._definition = definition
        self._instance: Sequence[object] = ()  # The one that it is a method of, if any.

    @property
    def name(self) -> str:
        return self._definition.name

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None or self._instance:
            return self
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), _instance=(instance,))
        return bound

    def __call__(self, /, *args: Any, stream: Any = None, **kwargs: Any) -> Any:
        return self._submit(stream, args, kwargs, caller()).out

    def explain(self, /, *args: Any, stream: Any = None, **kwargs: Any) -> str:
        """Print and return what each pass does for these arguments, without running the graph."""
        call = _Call(self._instance, stream, args, kwargs, caller())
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
        call = _Call(self._instance, stream, args, kwargs, site)
        if (sink := call.context.sink) is not None:
            call.intake.commit(None)
            return sink.task(self._invoke(call, call.buffers))
        return _replay(self._entry(call).recording, call)

    def _entry(self, call: "_Call") -> CacheEntry:
        caches = call.context.recordings
        cache: Cache | None = caches.get(self._definition)
        if cache is None:
            cache = caches[self._definition] = Cache(self._definition.cache_size)
        shared = overlaps(call.buffers)
        entry, key = cache.find((*call.key, shared), call.buffers)
        if entry is None:
            entry = self._record(call, shared)
            cache.add(key, entry, call.identified)
        return entry

    def _record(self, call: "_Call", shared: Overlaps) -> CacheEntry:
        context = call.context
        recorder = Recorder(self.name, context)
        results: dict[Any, Result] = {}
        with recorder.listening():
            stand_ins = recorder.stand_in(call.buffers, shared)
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
        reports = explain.recorded(program) | passes.optimise(program, self._definition.skip)
        report = explain.describe(self.name, program, reports)
        leases = dict.fromkeys(buffer._lease for buffer in recorder.captured)
        captured = {lease: number for number, lease in enumerate(leases)}
        entry = CacheEntry(
            Recording(self.name, program, returned, context.allocator), report, captured
        )
        entry.shared = entry.sharing(call.buffers)
        return entry

    def _invoke(self, call: "_Call", buffers: Sequence[Buffer]) -> Any:
        """Call the function, with these buffers in place of its operands."""
        remaining = iter(buffers)
        args, kwargs = given = trees.transform(
            call.given, lambda leaf: next(remaining) if trees.is_operand(leaf) else leaf
        )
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
        left = [leaf for leaf in trees.leaves(given) if isinstance(leaf, Buffer)]
        if list(map(id, left)) != list(map(id, buffers)):
            raise UsageError(
                f"Graph {self.name!r} changes which buffers an argument holds, which a replay "
                "can't do. Return the new buffers, or update the old in place: `x[...] = new`."
            )
        return result


class _Call:
    """A call's stream, its operands as buffers, and the key of all the rest."""

    __slots__ = ("buffers", "context", "given", "identified", "intake", "key", "stream")

    def __init__(
        self,
        instance: Sequence[object],
        stream: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        site: Site,
    ) -> None:
        described = trees.Description([], [], [])
        for each in instance:
            described.identify(each)
        for each in args:
            described.add(each)
        if kwargs:
            described.key.append(...)
            described.add(kwargs)
        self.given = args, kwargs
        self.identified = described.identified
        self.stream = stream_for(stream, *described.operands)
        self.context = context = context_of(self.stream)
        context.engine.check_open()
        self.intake = Operands(self.stream, site)
        self.buffers: list[Buffer] = []
        self.key: list[Hashable] = described.key
        for operand in described.operands:
            if type(operand) is not Buffer or operand._lease.owner is not context:
                operand = operand.buffer if isinstance(operand, Writes) else operand
                operand = self.intake.buffer(operand, "A graph's operand")
            self.buffers.append(operand)
            pending = operand._pending
            form = (
                operand._layout if pending is None else (pending.source.dtype, pending.contiguous)
            )
            self.key += (form, operand._lease.writable)


def _as_results(returned: Any, recorder: Recorder, results: dict[Any, Result]) -> Any:
    """Were `take` to call itself, that cycle would keep the recorder and the arguments' memory."""

    def take(leaf: Any) -> Any:
        if isinstance(leaf, Task):
            return _as_results(leaf.out, recorder, results)
        if not isinstance(leaf, Buffer):
            return leaf
        return results.setdefault(recorder.view(leaf), Result(len(results)))

    return trees.transform(returned, take)


@uninterrupted
def _replay(recording: Recording, call: _Call) -> Task:
    return recording.replay(call.intake, call.buffers)


def _first_await(code: Any) -> Site:
    awaits = (each for each in dis.get_instructions(code) if each.opname == "GET_AWAITABLE")
    return code, next((each.offset for each in awaits), 0)


@overload
def graph(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = ...,
    cache_size: int = ...,
    skip: Collection[str] = ...,
) -> Graph: ...
@overload
def graph(
    *, name: str | None = ..., cache_size: int = ..., skip: Collection[str] = ...
) -> Callable[[Callable[..., Any]], Graph]: ...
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

    def make(function: Callable[..., Any]) -> Graph:
        if not callable(function):
            raise DTypeError(f"@ms.graph goes on a function, not on {function!r}.")
        title = name or getattr(function, "__name__", type(function).__name__)
        made = Graph(_GraphDefinition(function, title, cache_size, skipped))
        functools.update_wrapper(made, function, updated=())
        return made

    return make if function is None else make(function)
