"""Those whom the engine works with: whoever owns its tasks, runs them, or only looks on."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from millstream.base.sites import Site
from millstream.streams.engine.node import Lane, Node
from millstream.streams.engine.work import Work

if TYPE_CHECKING:
    from millstream.streams.engine.engine import Engine
    from millstream.streams.engine.failure import Failure

_CROWD = 64


class Owner:
    """Answers for the failures of its tasks, as a scope does."""

    def __init__(self) -> None:
        self.id = 0  # Positive while it is open.
        self.parent: Owner | None = None
        self.nodes: list[Node] = []  # The loop's thread only.
        # If it wants to know: how many are waiting for each task's outcome. The loop's thread only.
        self.awaited: dict[Node, int] | None = None
        self._crowd = _CROWD

    def enlist(self, node: Node) -> None:
        """Own a task, and now and then forget those that no longer matter."""
        self.nodes.append(node)
        if len(self.nodes) > self._crowd:
            self.nodes = still_needed(self.nodes)
            self._crowd = max(_CROWD, 2 * len(self.nodes))

    def adopt_callback(self, node: Node) -> None:
        """Wait for a callback of the task's. This may have forgotten the task itself."""
        if self.id and (node.done or node.is_marker):
            self.enlist(node)

    def report(self, failure: "Failure", node: Node) -> None:
        """`node` has ended in `failure`. From any thread, perhaps twice."""
        raise NotImplementedError

    def report_unread(self, error: BaseException, node: Node) -> bool:
        """Nobody read the future that had the task's error. Returns whether this takes it."""
        return False


def still_needed(nodes: list[Node]) -> list[Node]:
    """Those of the tasks that whoever keeps a list of them can't yet forget."""
    return [each for each in nodes if each.callbacks or not each.spent]


current_owner: ContextVar[Owner | None] = ContextVar("millstream scope", default=None)


class Executor:
    """A back end. For each lane that is woken, it calls `engine.begin`, and then `engine.execute`.

    A wake is only a hint, and one too many does no harm: `begin` gives each task to one caller.
    """

    def __init__(
        self,
        *,
        clock: Callable[[], int] | None = None,
        shares_loop: bool,
        asynchronous: bool,
        wraps_work: bool,
        width: int,
    ) -> None:
        self.clock = clock
        """The time in nanoseconds, unless that is `time.perf_counter_ns`."""
        self.ready: list[Any] = []
        """Not empty while any lane is waiting for a thread."""
        self.closed = False
        """Whether it has closed or retired. Its parent then runs the tasks that it has left."""
        self.wraps_work = wraps_work
        """Whether work is to be run through `run`."""
        self.shares_loop = shares_loop
        """Whether work that needs no worker may run on the loop's thread."""
        self.asynchronous = asynchronous
        """Whether the device's own work is only *issued*, and *completed* later, as on a GPU.

        Such a task begins as soon as its predecessors on this device are issued, and the executor
        orders it after `node.waits_for()`. Any other begins when they have completed. For each
        task that it issues, the executor calls `engine.complete`, in order on each lane.
        """
        self.width = width
        """How many threads can work on one task."""

    def start(self, engine: "Engine") -> None:
        raise NotImplementedError

    def wake(self, lane: Lane) -> None:
        """The lane may be able to go on. From any thread."""
        raise NotImplementedError

    def run(self, node: Node) -> object:
        """Return `engine.call(node)`, with whatever the device needs set up around it."""
        raise NotImplementedError

    @property
    def has_threads(self) -> bool:
        """Whether functions run in real time, on threads other than the loop's."""
        return False

    def set_apart(self, threads: int) -> "Executor":
        """If it `has_threads`: an executor with so many of its own, which closes with this one."""
        raise NotImplementedError

    def retire(self) -> None:
        """For one that is set apart: its lanes have no more tasks that need its threads."""

    def is_exhausted(self, waiting: int) -> bool:
        """Whether no thread is left for a lane while this many of them wait."""
        return False

    def spare(self) -> int:
        """How many more threads could start now, each on a core. Negative if it is crowded."""
        return 0

    def close(self, wait: bool) -> None:
        """Stop. `wait` is false only if tasks may still be running and must not be waited for."""
        raise NotImplementedError


class Observer:
    """Looks on, and keeps its own state. All but `blocked` and `failed` come under the lock."""

    def objection(
        self, work: Work, lane: Lane, site: Site, earlier: Sequence[Node], after: Sequence[Node]
    ) -> Exception | None:
        """An error for the submit to raise. It conflicts with `earlier`, and asks for `after`."""
        return None

    def submitted(
        self, node: Node, work: Work, earlier: Sequence[Node], after: Sequence[Node]
    ) -> None:
        """The task is about to enter its lane and memory's history."""

    def dropped(self, node: Node) -> None:
        """It was cancelled before it started."""

    def ended(self, node: Node) -> None:
        """From any thread."""

    def blocked(self, lane: Lane) -> None:
        """The lane has begun to wait. From any thread."""

    def failed(self, failure: "Failure", node: Node) -> None:
        """From any thread."""

    def synchronized(self, before: int) -> None:
        """The program has seen that all the device's tasks with lower ids are over."""

    def remembers(self, node: Node) -> bool:
        """Whether memory's history must keep this task, though it has ended."""
        return False
