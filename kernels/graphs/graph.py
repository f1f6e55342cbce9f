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
from millstream.kernels.graphs import explain, passes, trees
from millstream.kernels.graphs.cache import Cache, CacheEntry, Overlaps, overlaps
from millstream.kernels.graphs.placeholders import refusal
from millstream.kernels.graphs.program import Program
from millstream.kernels.graphs.recorder import Recorder
from millstream.kernels.graphs.recording import Recording, Result
from millstream.kernels.request import stream_for
from millstream.memory.buffer import Buffer, Writes
from millstream.streams import parallel
from millstream.streams.bridge import uninterrupted
from millstream.streams.dynamic_output import upload_result
from millstream.streams.stream import Launchable, Stream
from millstream.streams.task import Task


@attrs.define(eq=False)
class _Definition:
    """What a graph shares with its bound methods. Devices keep their recordings under it."""

    function: Callable[..., Any]
    name: str
    cache_size: int
    skip: Collection[str]


class Graph(Launchable):
    """A function of buffers that is recorded once per signature, and replayed as one task.

    Call it like the function, with `stream=` if need be, or pass it to `stream.submit`.
    """

    def __init__(self, definition: _Definition) -> None:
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
        if call.stream._core.recorder is not None:
            raise UsageError("explain() can't be called while a graph is being recorded.")
        report = self._entry(call).report
        print(report)
        return report

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}>"

    def _launch(
        self, stream: Stream, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        if "stream" in kwargs:
            raise UsageError("stream.submit() already names the stream. Leave stream= out.")
        return self._submit(stream, args, kwargs, site)

    def _submit(self, stream: Any, args: Sequence[Any], kwargs: dict[str, Any], site: Site) -> Task:
        call = _Call(self._instance, stream, args, kwargs, site)
        recorder = call.stream._core.recorder
        if recorder is not None:
            return recorder.task(self._invoke(call, call.buffers))
        return _replay(self._entry(call).recording, call, site)

    def _entry(self, call: "_Call") -> CacheEntry:
        caches = call.stream._device._graphs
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
        device = call.stream._device
        recorder = Recorder(self.name, device)
        results: dict[Any, Result] = {}

        def take(leaf: Any) -> Any:
            if isinstance(leaf, Task):
                return trees.transform(leaf.out, take)
            if not isinstance(leaf, Buffer):
                return leaf
            return results.setdefault(recorder.view(leaf), Result(len(results)))

        with recorder.listening():
            stand_ins = recorder.stand_in(call.buffers, shared)
            returned = trees.transform(self._invoke(call, stand_ins), take)
        for buffer in (*call.buffers, *recorder.captured):
            buffer._check(device)  # The function may have freed it.
        program = Program(
            recorder.arguments,
            recorder.steps,
            list(results),
            on_host=device._allocator.on_host,
            asynchronous=device._core.asynchronous,
            threads=parallel.seats(device._core.executor),
        )
        reports = explain.recorded(program) | passes.optimise(program, self._definition.skip)
        report = explain.describe(self.name, program, reports)
        leases = dict.fromkeys(buffer._lease for buffer in recorder.captured)
        captured = {lease: number for number, lease in enumerate(leases)}
        entry = CacheEntry(Recording(self.name, program, returned, device), report, captured)
        entry.shared = entry.sharing(call.buffers)
        return entry

    def _invoke(self, call: "_Call", buffers: Sequence[Buffer]) -> Any:
        """Call the function, with these buffers in place of its operands."""
        remaining = iter(buffers)
        args, kwargs = given = trees.transform(
            call.given, lambda leaf: next(remaining) if trees.is_operand(leaf) else leaf
        )
        with call.stream:
            result = self._definition.function(*self._instance, *args, **kwargs)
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

    __slots__ = ("buffers", "given", "identified", "key", "sources", "stream")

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
        self.stream._core.check_open()
        self.sources: list[Task] = []
        self.buffers: list[Buffer] = []
        self.key: list[Hashable] = described.key
        device = self.stream._device
        for operand in described.operands:
            if type(operand) is not Buffer or operand._lease.owner is not device:
                operand = self._buffer(operand, site)
            self.buffers.append(operand)
            pending = operand._pending
            form = operand._layout or (pending.source.dtype, pending.contiguous)
            self.key += (form, operand._lease.writable)

    def _buffer(self, operand: Any, site: Site) -> Any:
        if isinstance(operand, Writes):
            operand = operand.buffer
        elif not isinstance(operand, Buffer):
            if not isinstance(operand, Task):
                operand = self.stream._upload(operand, None, site)
            elif operand.out is None:
                operand = upload_result(self.stream, operand, site)
            self.sources.append(operand)
            operand = operand.out
        self.stream._require(operand, "A graph's operand")
        return operand


@uninterrupted
def _replay(recording: Recording, call: _Call, site: Site) -> Task:
    return recording.replay(call.stream, call.buffers, site, call.sources)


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
        made = Graph(_Definition(function, title, cache_size, skipped))
        functools.update_wrapper(made, function, updated=())
        return made

    return make if function is None else make(function)
