"""What a function gets in place of buffers, tasks and events while it is being recorded."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, Self

from millstream.base.errors import ClosedError, DTypeError, UsageError
from millstream.base.sites import Site, caller, quote
from millstream.memory.buffer import Buffer
from millstream.memory.elements import Owner
from millstream.memory.history import Storage
from millstream.memory.lease import Lease
from millstream.memory.spec import Layout
from millstream.streams.engine.node import Outcome
from millstream.streams.task import Task

_NOWHERE: deque[Lease] = deque(maxlen=0)


class PlaceholderLease(Lease):
    """A lease of memory that only replays will have."""

    __slots__ = ("buffers", "expired", "graph")

    def __init__(self, owner: Owner, graph: str) -> None:
        super().__init__(owner, _NOWHERE, None, Storage(None))
        self.graph = graph
        self.expired = False
        self.buffers: list[weakref.ref[Buffer]] = []  # To find those that the function keeps.

    def expire(self) -> None:
        self.expired = True
        self.free()


class Placeholder(Buffer):
    """Has a shape and a dtype, but no memory."""

    __slots__ = ()

    _lease: PlaceholderLease

    def __init__(self, lease: PlaceholderLease, *place: Any) -> None:
        super().__init__(lease, *place)
        lease.buffers.append(weakref.ref(self))

    def _at(self, layout: Layout, offset: int) -> Self:
        view = type(self)(self._lease, layout, offset, self._region, None)
        view._read_only = self._read_only
        return view

    def _owner(self) -> Owner:
        if self._lease.expired:
            raise ClosedError(
                f"This buffer was made while graph {self._lease.graph!r} was being recorded, and "
                "holds no values, since that call failed. Make it again."
            )
        return super()._owner()

    def _no_value(self, *args: object, **options: object) -> NoReturn:
        self._owner()
        raise DTypeError(
            f"Graph {self._lease.graph!r} reads a buffer's value, which it doesn't have while it "
            f"is being recorded.\n  {quote(caller())}\n"
            "Choose with ops.where(), move the code into an @ms.kernel, or return the buffer."
        )

    __array__ = __bool__ = __float__ = __int__ = __complex__ = __index__ = item = tolist = _no_value


class RecordedTask(Task):
    """Only `out` is real. As an event, it orders only users' kernels: data orders the rest."""

    __slots__ = ("_graph",)

    def __init__(self, graph: str, out: Any = None) -> None:
        super().__init__(None, Outcome(), out)  # type: ignore[arg-type]
        self._graph = graph

    def _check_thread(self) -> NoReturn:
        raise refusal(self._graph, "waits for or asks after a task of its own", caller())

    def add_done_callback(self, fn: Callable[[Self], object]) -> NoReturn:  # type: ignore[override]
        self._check_thread()

    def cancelled(self) -> NoReturn:
        self._check_thread()

    def __repr__(self) -> str:
        return f"<Task recorded in graph {self._graph!r}>"


def refusal(graph: str, doing: str, site: Site, advice: str = "") -> UsageError:
    return UsageError(
        f"Graph {graph!r} {doing}, which can't be recorded.\n  {quote(site)}\n"
        f"{advice or 'Return the buffers that are needed, and do this outside the function.'}"
    )
