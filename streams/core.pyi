"""From `stream.submit` to the engine."""

from collections.abc import Callable, Coroutine, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from millstream.base.sites import Site
from millstream.memory.allocator import HostArray
from millstream.memory.core import Owner, Region, Strand
from millstream.memory.layout import Layout
from millstream.streams.context import DeviceContext
from millstream.streams.engine.core import Lane, Node, Outcome, Roster
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.work import Work
from millstream.streams.sink import Sink
from millstream.streams.task import Task
from millstream.tracing.record.records import Label

_Entered: TypeAlias = tuple[BaseStream, _Entered] | None

entered: ContextVar[_Entered]
"""The stream of the innermost `with stream:`, and those around it."""

class BaseContext(Owner):
    """The part of a `DeviceContext` that every submit needs."""

    engine: Engine
    default_stream: BaseStream
    sink: Sink | None  # Set while a graph is being recorded.
    def current_stream(self) -> BaseStream:
        """The ambient stream if it is on this device, else the default stream."""

    def submit(
        self,
        work: Work | Node,
        lane: Lane,
        site: Site,
        after: Sequence[Node] = (),
        outcome: Outcome | None = None,
    ) -> Node:
        """`Engine.submit`, with what the buffers that depend on the work's writes need."""

class BaseStream:
    """Puts work on a lane: what the rest of the library asks of a stream or a queue."""

    context: DeviceContext
    lane: Lane
    reuse_strand: Strand | None  # That of its next task, if known: the pool reuses memory by it.
    remote: Callable[[Any, Arguments], Work] | None  # Makes a plain function's work, for elsewhere.

    # These are a queue's.
    waits: tuple[Node, ...]  # Every later task comes after these.
    roster: Roster
    heaviest: int  # The most bytes that any of its tasks has had.
    def __init__(self, context: DeviceContext, lane: Lane) -> None: ...
    def submit(self, work: Any, /, *args: Any, **kwargs: Any) -> Task: ...
    def run(self, work: Any, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]: ...
    def enqueue(
        self, work: Work, site: Site, after: Sequence[Node] = (), outcome: Outcome | None = None
    ) -> Node: ...
    def put(
        self, work: Work | Node, site: Site, out: Any = None, after: Sequence[Node] = ()
    ) -> Task:
        """`enqueue`, for a task that a program is to hold."""

    def preflight(self, work: Work | Node, site: Site, after: Sequence[Node], tasks: int) -> None:
        """Raise now if it would be refused, as the last of this many tasks."""

class Launchable:
    """Work that lowers itself to tasks, as a kernel does."""

    def submit_to(
        self, stream: BaseStream, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> Task: ...

def new_task() -> Task[Any]:
    """One that is yet to be submitted, as an `outcome`."""

def submit_at(
    stream: BaseStream, work: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
) -> Task:
    """`stream.submit`, for a call that was made at `site`."""

def new_call(
    stream: BaseStream,
    function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> Node:
    """The record of a plain function's call on a worker, which is yet to be submitted."""

def conclude(node: Node, result: object, arguments: Arguments) -> object:
    """What a task's `run` is to return, now that its function has returned `result`.

    A coroutine, as from a plain wrapper around an async function, is awaited on the loop.
    """

class Arguments:
    """A call's arguments, with slots in place of the buffers and tasks among them."""

    reads: Sequence[Region]
    writes: Sequence[Region]
    inputs: Sequence[Outcome]
    layouts: Sequence[Layout]
    nbytes: int  # Of buffers and arrays, and of arguments that are themselves `bytes`.
    written: list[HostArray]  # After `fill`, the arrays that it gave for `ms.writes`.
    only_read: list[HostArray]  # And those that it gave for the other buffers.
    def __init__(
        self, stream: BaseStream, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None: ...
    def call(self, function: Callable[..., Any], *first: object) -> Any:
        """Call the function with `first`, and then the arguments as it is to see them."""

    def fill(self) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments as the function is to see them. Once only."""

    def close(self, result: object) -> object:
        """Take the arrays back. Returns the result, with copies of those that are found in it."""

    def release(self) -> None:
        """Let go of what leads to marks and outcomes, and so to a traceback that holds this."""

def as_of_now(value: Any) -> Any:
    """From any thread: the arguments, with a copy of each container that a submit copies."""

def weigh(value: object) -> int:
    """The bytes of the arrays in an argument, or -1 if it holds a buffer, a task or an `opaque`."""

def mark_running(node: Node) -> None:
    """In a task's own context, before a thread that has no event loop runs the program's code."""

def is_async(function: object) -> bool: ...
def name_of(function: object) -> str: ...
def function_label(name: str, layouts: tuple[Layout, ...], nbytes: int) -> Label: ...
