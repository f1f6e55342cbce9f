"""What a function gets in place of buffers, tasks and events while it is being recorded."""

from collections.abc import Callable
from typing import NoReturn, Self

from millstream.base.errors import ClosedError, DTypeError, UsageError
from millstream.base.sites import Site, caller, quote
from millstream.kernels.graphs.core import PlaceholderLease
from millstream.memory.buffer import Buffer
from millstream.memory.core import Owner
from millstream.streams.engine.core import Outcome
from millstream.streams.task import Task


class Placeholder(Buffer):
    """Has a shape and a dtype, but no memory."""

    __slots__ = ()

    lease: PlaceholderLease

    def owner(self) -> Owner:
        if self.lease.expired:
            raise ClosedError(
                f"This buffer was made while graph {self.lease.graph!r} was being recorded, and "
                "holds no values, since that call failed. Make it again."
            )
        return super().owner()

    def _no_value(self, *args: object, **options: object) -> NoReturn:
        self.owner()
        raise DTypeError(
            f"Graph {self.lease.graph!r} reads a buffer's value, which it doesn't have while it "
            f"is being recorded.\n  {quote(caller())}\n"
            "Choose with ops.where(), move the code into an @ms.kernel, or return the buffer."
        )

    __array__ = __bool__ = __float__ = __int__ = __complex__ = __index__ = item = tolist = _no_value


class RecordedTask(Task):
    """Only `out` is real. As an event, it orders only users' kernels: data orders the rest."""

    __slots__ = ("_graph",)

    _graph: str

    @classmethod
    def of(cls, graph: str, out: object) -> Self:
        task = cls.giving(Outcome(), out)
        task._graph = graph
        return task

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
