"""The engine's native core: it alone decides when a task is ready, skipped or over.

Anyone may read these records' fields, from any thread unless a comment says otherwise.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeVar, final

from millstream.base.sites import Site
from millstream.memory.core import Region, Strand, User
from millstream.scheduler.backends.blas import Share
from millstream.streams.checks.awaits import TaskBody
from millstream.streams.engine.branches import Fork
from millstream.streams.engine.crew import Crew
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.work import Kind, Placement, State, Work
from millstream.streams.loop.bridge import Bridge
from millstream.tracing.record.records import Detail, Label, Track

_T = TypeVar("_T")

running: ContextVar[Node | None]
"""The task whose user code this is. It is set in the task's own copy of the context."""

current_owner: ContextVar[Owner | None]

current_body: ContextVar[TaskBody | None]
"""The async function or borrow whose block this code is in, or was started from."""

def next_id() -> int:
    """Orders tasks, scopes and devices by when they began."""

class Outcome:
    """What a task comes to. A program's `Task` is one.

    It is apart from the task's `Node` since memory's history keeps that long after the program has
    dropped the task, and must not keep a result or an exception with it.
    """

    node: Node  # From its submit on.
    value: Any
    @property
    def failure(self) -> Failure | None: ...
    def __init__(self, node: Node = ...) -> None: ...
    @classmethod
    def giving(cls, outcome: Outcome, out: object) -> Self:
        """One that stands for `outcome`, and also holds the task's output buffers.

        The engine holds only `outcome`, so those are freed when the program drops them, though the
        task may still be queued.
        """

    @property
    def outcome(self) -> Outcome:
        """The one that the engine fills in."""

    @property
    def out(self) -> Any: ...
    def fail(self, failure: Failure) -> None: ...
    def take(self) -> Any:
        """The outputs or else the value. If it has failed, this settles and raises the error."""

@final
class Gate:
    """A limit on how many tasks run at once. Those that wait at it hold no worker."""

    capacity: int
    def __init__(self, capacity: int) -> None: ...
    def holds(self, node: Node) -> bool: ...
    def is_full(self) -> bool: ...
    def holders(self) -> list[Node]: ...

class Node(User):
    """The record of a task. A plain call and a launch are subclasses. Others have a `Work`."""

    lane: Lane
    site: Site
    owner: Owner
    executor: Executor
    kind: Kind
    placement: Placement
    gates: tuple[Gate, ...]  # Its queue's slots, and its kernel's.
    nbytes: int  # Its weight in its lane's backlog.
    priority: int
    is_marker: bool
    counted: bool  # Whether a program submitted it: neither a marker nor a step of a replay.
    exempt: bool  # See `Work`.
    runner: int  # The thread that has it in hand, or 0.
    issuable: bool  # Whether an asynchronous device is to take it, and complete it later.
    cancel_requested: bool
    # The loop's thread only. A value tells whether dropping the task is enough to call its key.
    callbacks: dict[Callable[[], object], bool] | None
    notes: Any  # The race checker's.

    # These belong to the thread that has it in hand, or that is submitting it.
    reads: Sequence[Region]
    writes: Sequence[Region]
    failure: Failure | None
    timed: bool  # Whether a trace wants `detail`, and exact times from an asynchronous device.
    started: int
    ended: int
    detail: Detail | None
    @property
    def engine(self) -> Engine: ...
    @property
    def track(self) -> Track: ...
    @property
    def label(self) -> Label: ...
    @property
    def state(self) -> State: ...
    @property
    def ending(self) -> State | None:
        """The final state that it is bound for."""

    @property
    def dropped(self) -> bool:
        """Whether it was cancelled before it started."""

    @property
    def work(self) -> Work | None: ...
    @property
    def outcome(self) -> Outcome | None:
        """None once it is done, or if nobody can ask for it."""

    @property
    def on_thread(self) -> bool:
        """Whether a thread is at work on it, so that cancelling it can only ask."""

    @property
    def may_wait(self) -> bool:
        """False if it is known to come after no unfinished task."""

    def is_over(self, or_dropped: bool) -> bool:
        """Whether there is no more to wait for."""

    def needs(self) -> tuple[Sequence[Outcome], Sequence[Region], Sequence[Region]]:
        """Its inputs, its reads and its writes. They are empty once it is done."""

    def neighbours(self) -> tuple[Node | None, Node | None]:
        """The unfinished tasks just before it and just after it, in its strand."""

    def waits_for(self) -> list[Node]:
        """The unfinished tasks that it comes after, other than by its lane's order."""

    def blocked_by(self) -> Node | Gate | None:
        """What it was last found to wait for."""

    def watch(self, callback: Callable[[], object], or_dropped: bool = False) -> None:
        """Call `callback` on the loop, soon after its end. Only Ctrl-C can make it come twice."""

    def unwatch(self, callback: Callable[[], object]) -> None: ...
    def fire(self) -> None:
        """Call its callbacks that are due. On the loop's thread."""

    def call(self) -> object:
        """Run its work in its submitter's context, for `Executor.run`."""

    def tell(self) -> Detail:
        """Where a timed task's work, or the engine, adds what a trace is to show."""

    def hand_over(self, work: Work) -> None:
        """Have this take the place of its work, to be interrupted and released."""

    def conclude(self, failure: Failure | None, ending: State) -> None:
        """For the engine: decide what it comes to."""

@final
class Lane(Strand):
    """The unfinished tasks of a stream, which run in order, or of a queue, which has `slots`."""

    engine: Engine
    executor: Executor  # The engine's, or one with threads that are set apart.
    track: Track
    priority: int
    serial: bool
    slots: Gate | None
    fork: Fork | None  # The replay of which it is a branch.
    tasks: int  # This and `nbytes` are its backlog, which leaves out markers.
    nbytes: int
    max_pending: int  # If not 0: how many of a queue's tasks may wait for a slot.
    watchers: list[Callable[[], None]]  # Called, on any thread, when a task ends.
    def __init__(
        self,
        engine: Engine,
        track: Track,
        priority: int = 0,
        *,
        serial: bool = True,
        slots: int | None = None,
        executor: Executor | None = None,
        fork: Fork | None = None,
    ) -> None: ...
    def first(self) -> Node | None:
        """If it is serial, the task whose turn it is. Those before it have been issued."""

    def last(self) -> Node | None: ...
    def unfinished(self, most: int | None = None) -> list[Node]:
        """Its tasks in order, or so many of the earliest."""

    def figures(self) -> tuple[int, int, int, int, int, float, float]:
        """The first seven fields of a `StreamStatistics`."""

    def dependent_tasks(self, most: int) -> list[Node]:
        """If it is serial, the earliest of its queued tasks that also wait for other strands."""

class Roster:
    """A list of tasks, which now and then forgets those that no longer matter."""

    nodes: list[Node]  # The loop's thread only.
    def enlist(self, node: Node) -> None: ...

class Owner(Roster):
    """Answers for the failures of its tasks, as a scope does."""

    id: int  # Positive while it is open.
    thread: int  # That on which it was opened.
    parent: Owner | None
    awaited: dict[Node, int] | None  # If it wants to know: how many wait for each task's outcome.
    def adopt_callback(self, node: Node) -> None:
        """Wait for a callback of the task's. This may have forgotten the task itself."""

    def report(self, failure: Failure, node: Node) -> None:
        """A subclass hears here that `node` has failed. From any thread, perhaps twice."""

class Executor:
    """A back end. For each task that is woken, it calls `engine.begin`, and then `engine.execute`.

    A wake is only a hint, and one too many does no harm: `begin` gives each task to one caller. A
    subclass defines `wake`, `spare` and `close`, and `run` if it `wraps_work`.
    """

    engine: Engine
    clock: Callable[[], int] | None  # The time in nanoseconds, unless that is `perf_counter_ns`.
    shares_loop: bool  # Whether work that needs no worker may run on the loop's thread.
    asynchronous: bool
    """Whether the device's own work is only *issued*, and *completed* later, as on a GPU.

    Such a task begins as soon as its predecessors on this device are issued, and the executor
    orders it after `node.waits_for()`. Any other begins when they have completed. For each task
    that it issues, the executor calls `engine.complete`, in order on each strand.
    """
    wraps_work: bool
    width: int  # How many threads can work on one task.
    has_threads: bool  # Whether it is `Workers`, whose functions run in real time.
    closed: bool
    def __init__(
        self,
        *,
        clock: Callable[[], int] | None = None,
        shares_loop: bool,
        asynchronous: bool,
        wraps_work: bool,
        width: int,
    ) -> None: ...
    def start(self, engine: Engine) -> None: ...
    def wake(self, node: Node) -> None:
        """The task may be able to start. From any thread."""

    def run(self, node: Node) -> object:
        """Return `node.call()`, with whatever the device needs set up around it."""

    def set_apart(self, count: int) -> Executor:
        """If it `has_threads`: an executor with so many of its own, which closes with this one."""

    def retire(self) -> None:
        """Its threads end once nothing is ready. Its parent then runs its later tasks."""

    def is_exhausted(self, waiting: int) -> bool:
        """Whether no thread is left for a task while this many of them wait."""

    def spare(self) -> int:
        """How many more threads could start now, each on a core. Negative if it is crowded."""

    def close(self, wait: bool) -> None:
        """Stop. `wait` is false only if tasks may still be running and must not be waited for."""

@final
class Worker:
    """What one thread passes to `Workers.serve`."""

class Workers(Executor):
    """The ready tasks, by priority, and the loop that runs them. A subclass has the threads."""

    limit: int
    started: int
    busy: int
    parent: Workers | None  # Of one that is set apart.
    def __init__(
        self, limit: int, *, width: int, asynchronous: bool, parent: Workers | None = None
    ) -> None: ...
    @property
    def waiting(self) -> int:
        """How many tasks are ready, and have no worker yet."""

    def serve(self, worker: Worker, share: Share) -> None:
        """A thread's whole life."""

    # A subclass defines these.
    def reserve(self, count: int) -> Callable[[], None]:
        """Allow so many more threads, unless the program has set the limit. Returns the undoing."""

    def adopt(self, crew: Crew) -> None:
        """Count a queue's processes among its workers, and end them with its own."""

    def blas_share(self, processes: int) -> int | None:
        """The most threads that BLAS may use in each of so many processes."""

    def start_thread(self, worker: Worker) -> None: ...
    def lack_thread(self, unserved: Sequence[Node], cause: RuntimeError) -> None:
        """`start_thread` has failed. If no worker is left, these are the tasks that were ready."""

    def issue(self, node: Node) -> Node | None:
        """On an asynchronous device, in place of `engine.execute`."""

class Observer:
    """Looks on, and keeps its own state. It hears of a change once that is complete."""

    def objection(self, node: Node, earlier: list[Node], after: Sequence[Node]) -> Exception | None:
        """An error for the submit to raise. It conflicts with `earlier`, and asks for `after`."""

    def submitted(self, node: Node, earlier: Sequence[Node] | None, after: Sequence[Node]) -> None:
        """The task is about to enter its lane and memory's history."""

    def dropped(self, node: Node) -> None:
        """It was cancelled before it started."""

    def blocked(self, node: Node) -> None:
        """It has begun to wait. From any thread."""

    def ended(self, node: Node) -> None:
        """From any thread."""

    def failed(self, failure: Failure, node: Node) -> None:
        """From any thread."""

    def seen(self, node: Node) -> None:
        """The program has seen that the task is over."""

    def synchronized(self, before: int) -> None:
        """The program has seen that all the device's tasks with lower ids are over."""

    def remembers(self, node: Node) -> bool:
        """Whether memory's history must keep this task, though it has ended."""

class Scheduler:
    """One device's tasks. `Engine` adds the methods that it calls for what is unusual."""

    executor: Executor
    bridge: Bridge
    root: Owner  # Owns the tasks that no scope does.
    host_lane: Lane  # For tasks that are on no stream, and in no order.
    observers: list[Observer]
    debug: bool
    fault: Failure | None  # Of the device itself. It fails every later task.

    # Only the loop's thread changes these.
    home: int  # That thread.
    submitter: int  # The thread that may submit without more ado, or else 0.
    is_open: bool
    traced: bool
    in_any_scope: bool  # Whether the scopes that its thread opened before it own its tasks too.
    # Whether other threads may submit too, one at a time. Only for calls that have no buffers and
    # no tasks among their arguments. No scope owns them.
    takes_any_thread: bool
    closing: bool  # Tasks no longer wait for what this device can't end.
    halted: bool  # It has ended, with tasks that never may: none can be waited for.
    abandoned: bool  # And those who were waiting for them have been told so.
    def __init__(
        self,
        executor: Executor,
        bridge: Bridge,
        root: Owner,
        host_track: Track,
        debug: bool,
        max_tasks: int,
    ) -> None: ...
    def now(self) -> int:
        """The device's time in nanoseconds."""

    def check_thread(self) -> None: ...
    def check_open(self) -> None: ...
    def owner(self, scope: Owner | None) -> Owner:
        """The nearest open scope from `scope` outwards, not looking beyond the device."""

    def submit(
        self,
        work: Work,
        lane: Lane,
        site: Site,
        after: Sequence[Node] = (),
        outcome: Outcome | None = None,
    ) -> Node:
        """Put work on a lane, behind `after`, its inputs, and all that it conflicts with."""

    def preflight(
        self, work: Work | Node, lane: Lane, site: Site, after: Sequence[Node], tasks: int
    ) -> None:
        """Raise now if `submit` would, for a call that makes this many tasks, with `work` last."""

    def hold(self, site: Site) -> Node:
        """A marker for others to come after, which stays open until it is resolved."""

    def tie(self, hold: Node, task: Node) -> None:
        """Let a search for deadlocks see that the hold won't be resolved before the task's turn."""

    def assist(self, task: Node, work: Work) -> None:
        """From any thread: have a free worker do a share of a running task's work."""

    def wake(self, node: Node | None) -> None:
        """Hand a task that may be able to start to its executor."""

    def is_ready(self, node: Node) -> bool:
        """Whether the task could begin. If something blocks it, it is woken when that ends."""

    def begin(self, node: Node) -> bool:
        """`is_ready`, and if it is, this thread has it in hand."""

    def execute(self, node: Node, issue: bool = False) -> Node | None:
        """Run or skip a task that has begun. With `issue`, the device has yet to complete it.

        It wakes the tasks that can now go on, but for one that it may return, for the caller to
        begin or wake. Without threads, that is only ever the next of the same lane.
        """

    def complete(self, node: Node, ended: int = ...) -> None:
        """An asynchronous device has completed an issued task."""

    def resolve(
        self,
        node: Node,
        result: object = None,
        error: BaseException | Failure | None = None,
        go_on: bool = False,
    ) -> None:
        """From any thread: end a task whose work returned PENDING. Only the first call counts.

        With `go_on`, this thread also runs what comes next, as far as that needs no worker.
        """

    def hand_over(self, node: Node, wait: Callable[[], _T]) -> _T:
        """`wait()`, which blocks until the task has ended. After a run of quick ones, it polls."""

    def drop(self, node: Node, failure: Failure) -> bool:
        """Note that the task is cancelled. Returns whether that was before it started."""

    def halt(self) -> None:
        """Its unfinished tasks may never end."""

    def set_fault(self, failure: Failure) -> None: ...
    def see(self, node: Node) -> None:
        """The program has seen that the task is over, which orders all that it submits from now."""

    def busy_lanes(self) -> list[Lane]: ...
    def last_tasks(self, since: int) -> list[Node]:
        """The last unfinished task of each strand that has had one with a higher id than this."""

    def counts(self) -> tuple[int, int, int, int, int, int]:
        """Tasks submitted, unfinished, succeeded, failed, skipped and cancelled."""

@final
class Wait:
    """The one way in which an async task waits for a device's: `with Wait(node) as over: await
    over`.

    Afterwards the callbacks of the task, and of those before it, have been called.
    """

    def __init__(
        self,
        node: Node,
        or_dropped: bool = False,
        takes_outcome: bool = False,
        shielded: bool = False,
    ) -> None:
        """`takes_outcome` says that the waiter is going to retrieve the task's failure."""

    def __enter__(self) -> Awaitable[object]:
        """If it is `shielded` and the task is over, this gives None, since it needn't yield."""

    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...
