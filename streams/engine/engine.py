"""The engine: it alone decides when a task is ready, skipped or over.

Every task comes in through `submit`, and leaves through `Runner._finish`. This half has the ways in
that a program's own threads take.

Ctrl-C can raise at any instruction on the main thread. So each of these hands an exception to
`_recover`, which completes whatever was under way. That is sound because every step outside the
lock can be taken twice, and because a lane that is woken for nothing just stops again.
"""

from collections.abc import Sequence
from typing import Any

from millstream.base import native
from millstream.base.errors import ClosedError, QueueFullError
from millstream.base.locks import inside, later
from millstream.base.sites import Site
from millstream.memory.history import conflicts, record
from millstream.streams.engine import spoilage
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.frontier import Frontier
from millstream.streams.engine.gate import Gate
from millstream.streams.engine.ledger import Ledger, is_foreign
from millstream.streams.engine.node import (
    CANCELLED,
    DISCARDED,
    DROPPED,
    FAILED,
    QUEUED,
    RUNNING,
    SUCCEEDED,
    SUSPENDED,
    Backlog,
    Lane,
    Node,
    Outcome,
    fire,
    new_lane,
    new_node,
)
from millstream.streams.engine.roles import Executor, Observer, Owner, current_owner
from millstream.streams.engine.runner import Runner
from millstream.streams.engine.work import Kind, Placement, Work, marker
from millstream.streams.loop.bridge import Bridge
from millstream.tracing.records import Origin, Track

compiled = bool(native.IS_COMPILED)
"""Whether the engine's hot modules are running as C."""

_SPOT, _LOOP = Placement.SPOT, Placement.LOOP
_MOST_STEPS_ON_LOOP = 64


class Engine(Runner):
    """One device's tasks."""

    def __init__(
        self,
        executor: Executor,
        bridge: Bridge,
        origin: Origin,
        root: Owner,
        *,
        debug: bool,
        max_tasks: int,
    ) -> None:
        Runner.__init__(self, executor, bridge, debug)
        self.origin = origin
        self.root = root  # Owns the tasks that no scope does.
        self._born = root.id
        self._max_tasks = min(max_tasks, 2**62)
        self._host_track = Track(origin, "host", concurrent=True)
        self._host_backlog = Backlog()
        executor.start(self)

    # Submitting, on the loop's thread.

    def lane(
        self,
        track: Track,
        priority: int,
        backlog: Backlog,
        gate: Gate | None = None,
        executor: Executor | None = None,
    ) -> Lane:
        """`executor` is from `Executor.set_apart`."""
        executor = self.executor if executor is None else executor
        asynchronous = executor.asynchronous
        return new_lane(self, self._lock, track, priority, backlog, gate, executor, asynchronous)

    def lone_lane(self, priority: int = 0) -> Lane:
        """A lane for one task that is on no stream."""
        return self.lane(self._host_track, priority, self._host_backlog)

    def owner(self, scope: Owner | None) -> Owner:
        """The nearest open scope from `scope` outwards, not looking beyond the device."""
        while scope is not None and not scope.id:
            scope = scope.parent
        return scope if scope is not None and scope.id > self._born else self.root

    def preflight(
        self, work: Work, lane: Lane, site: Site, after: Sequence[Node], tasks: int
    ) -> None:
        """Raise now if `submit` would, for a call that makes this many tasks, with `work` last."""
        self.check_open()
        if self._ledger.unfinished + tasks > self._max_tasks:
            raise self._full()
        if self._observers and not inside():
            error = self._lock.call(self._objection, work, lane, site, None, after)
            if error is not None:
                try:
                    raise error
                finally:
                    del error  # The traceback holds this frame, and with it the call's buffers.

    def submit(
        self,
        work: Work,
        lane: Lane,
        site: Site,
        after: Sequence[Node] = (),
        outcome: Outcome | None = None,
    ) -> Node:
        """Put work on a lane, behind `after`, its inputs, and all that it conflicts with."""
        if native.thread_id() != self._submitter:
            self.check_open()
        owner = native.value_of(current_owner) if lane.fork is None else lane.fork.owner
        node = new_node(work, lane, site, self.root if owner is None else self.owner(owner))
        if self._ledger.unfinished >= self._max_tasks and node.counted and not work.exempt:
            raise self._full()
        if work.inputs:
            after = [*after, *[source.node for source in work.inputs]]
        if outcome is None and self.debug:
            outcome = Outcome()
        if outcome is not None:
            outcome.node = node
            node.outcome = outcome
        error = self._admit(node, work, after, True)
        if error is not None:
            try:
                raise error
            finally:
                del error  # See `preflight`.
        if self.debug and node.state is FAILED:
            assert outcome is not None and outcome.failure is not None
            raise outcome.failure.retrieve()
        return node

    def hold(self, site: Site) -> Node:
        """A marker for others to come after, which stays open until it is resolved."""
        node = new_node(marker(Kind.HOLD), self.lone_lane(), site, self.root)
        self._lock.call(_open_hold, self._ledger, node)
        return node

    def tie(self, hold: Node, task: Node) -> None:
        """Let a search for deadlocks see that the hold won't be resolved before the task's turn."""
        if self._lock.call(_tie, hold, task):
            for observer in self._observers:
                observer.blocked(hold.lane)

    def assist(self, task: Node, work: Work) -> None:
        """From any thread: have a free worker do a share of a running task's work."""
        node = new_node(work, self.lone_lane(task.lane.priority), task.site, self.root)
        node.context = native.copy_context()
        try:
            self._lock.acquire()
            self._ledger.append(node)
            self._lock.release()
            self.wake_lane(node.lane)
        except BaseException:
            self._recover(node, True)
            raise

    def _admit(
        self, node: Node, work: Work, after: Sequence[Node], refusable: bool
    ) -> Exception | None:
        """Enter a new task, and set it going if it is first. Returns an observer's objection."""
        lane = node.lane
        try:
            if not self._lock.enter():  # It comes from a finalizer or a signal handler.
                node.context = native.copy_context()
                later(self._admit, node, work, after, False)
                return None
            earlier = conflicts(lane, work.reads, work.writes) if node.counted else ()
            if self._observers:
                if earlier and refusable:
                    error = self._objection(work, lane, node.site, earlier, after)
                    if error is not None:
                        self._lock.release()
                        return error
                for observer in self._observers:
                    observer.submitted(node, work, earlier, after)
            if earlier or after:
                node.deps = _unfinished(earlier, after)
            if node.owner is not self.root and not node.is_marker:
                node.owner.enlist(node)
            is_first = not lane.queue
            here = is_first and (
                (self.debug and node.executor is self.executor) or self._suits_loop(node)
            )
            at_once = (
                here and node.placement is _SPOT and not (node.deps or node.gates or self.debug)
            )
            if not at_once and node.context is None:
                node.context = native.copy_context()
            self._ledger.append(node)
            if node.counted:
                record(node, lane, work.reads, work.writes)

            if not is_first:
                self._lock.release()
            elif here:
                if self._proceed(lane, self._home) is not None:
                    lanes = self._execute(node, False, True, 0)
                    if lanes:
                        self.wake(lanes)
            elif self.executor.shares_loop:
                if self._proceed(lane, 0) is not None:
                    self.wake_lane(lane)
            else:
                self._lock.release()
                self.wake_lane(lane)
        except BaseException:
            self._recover(node, False)
            raise
        return None

    def _objection(
        self,
        work: Work,
        lane: Lane,
        site: Site,
        earlier: Sequence[Node] | None,
        after: Sequence[Node],
    ) -> Exception | None:
        if earlier is None:
            earlier = conflicts(lane, work.reads, work.writes)
        for observer in self._observers:
            error = observer.objection(work, lane, site, earlier, after)
            if error is not None:
                return error
        return None

    def _full(self) -> QueueFullError:
        return QueueFullError(
            f"The device holds {self._ledger.unfinished:,} unfinished tasks, its limit. Let them "
            "drain with `await stream.throttle(n)`, or raise open_device(max_tasks=...)."
        )

    # Tasks that no worker is free for, on the loop's thread.

    def suits_loop(self, lane: Lane) -> bool:
        """Whether `advance` would run the lane's first task itself."""
        node = lane.first()
        return node is not None and self._suits_loop(node)

    def advance(self, lane: Lane) -> None:
        """On the loop's thread: run the lane's tasks until one needs a worker."""
        for _ in range(_MOST_STEPS_ON_LOOP):
            node = lane.first()
            if node is None or not self._suits_loop(node):
                break
            try:
                if self.begin(lane) is None:
                    return
                lanes = self._execute(node, False, True, 0)
                if not lanes or lanes[-1] is not lane:
                    self.wake(lanes)
                    return
                self.wake(lanes[:-1])
            except BaseException:
                self._recover(node, True)
                raise
        self.wake_lane(lane)

    def reject(self, lane: Lane, error: BaseException) -> None:
        """The executor has no thread for this lane, so its first task fails with `error`."""
        node = self.begin(lane)
        if node is not None:
            if node.state is RUNNING and not node.is_marker:
                assert node._work is not None
                failure = Failure.of(error, node)
                node._work.forgo(node, failure)
                self._conclude(node, failure, FAILED)
                self.wake(self._finish(node, 0))
            else:
                self.wake(self.execute(node))

    def _suits_loop(self, node: Node) -> bool:
        if not self.executor.shares_loop or node.issuable:  # Only the executor can issue a task.
            return False
        if node.placement is _LOOP or node.state is DROPPED:
            return True
        return node.placement is _SPOT and not self.executor.asynchronous

    # Ending, from any thread.

    def resolve(self, node: Node, result: object = None, error: Any = None) -> None:
        """End a PENDING task, with an exception or a `Failure` if it has failed.

        Only the first call counts.
        """
        if inside():
            later(self.resolve, node, result, error)
            return
        verdict = result, error
        try:
            self._lock.acquire()
            in_hand = self._ledger.resolve(node, verdict, native.thread_id())
            self._lock.release()
            if in_hand:
                self.wake(self._settle(node))
        except BaseException:
            self._recover(node, True)
            raise

    def cancel(self, node: Node, abandon: bool = False) -> bool:
        """Drop a task that hasn't started, or tell one that has. Returns whether it ends so."""
        if node.is_marker or node.done:
            return False
        if node.dropped:
            return True
        if inside():
            later(self.cancel, node, abandon)
            return False
        work = node.work
        if work is None:
            return False
        failure = Failure.cancellation(node)
        try:
            if not self._lock.call(self._drop, node, failure):
                return not node.done and work.interrupt(node, abandon)
            self._announce_drop(node, work, failure)
        except BaseException:
            if node.dropped:
                self._announce_drop(node, work, failure)
            raise
        return True

    def _drop(self, node: Node, failure: Failure) -> bool:
        node.cancel_requested = True
        if node.state is not QUEUED:
            return False
        for observer in self._observers:
            observer.dropped(node)
        self._ledger.drop(node, failure)
        if node.outcome is not None:
            node.outcome.failure = failure
        return True

    def _announce_drop(self, node: Node, work: Work, failure: Failure) -> None:
        work.forgo(node, failure)
        if node.callbacks:
            self.bridge.post(fire, node)
        if self.executor.shares_loop and node.lane.first() is node:
            self.wake_lane(node.lane)  # It may be waiting for a worker, and now needs none.

    def _recover(self, node: Node, promised: bool) -> None:
        """Complete what an exception has cut short, whether or not this thread has the lock.

        Unless `promised`, the call that submits `node` is itself about to raise. If that had begun
        to run, its outputs then count as written, as after an interrupted NumPy call.
        """
        lane, me = node.lane, native.thread_id()
        self._lock.acquire()
        work = node._work
        if node.state is QUEUED and node not in lane.queue:
            node.state = node.ending = DISCARDED
        elif node.counted and work is not None and not (promised or node.done):
            record(node, lane, work.reads, work.writes)
        self._ledger.repair(node)
        in_hand = lane.first() is node and (
            lane.runner == me or (node.state is SUSPENDED and node.verdict is not None)
        )
        if in_hand:
            lane.runner = me
            node.state = DROPPED if node.state is DROPPED else RUNNING
        stalled = [each for each in self._ledger.busy if not each.runner]
        self._lock.release()

        if node.done:
            node._work = node.context = node.outcome = node.failure = node.verdict = None
            if node.callbacks:
                self.bridge.post(fire, node)
            self.wake(self._announce(node, False))
        elif in_hand:
            self.wake(self._resume(node, promised))
        self.wake(stalled)

    def _resume(self, node: Node, promised: bool) -> Sequence[Lane]:
        """See an interrupted task, which this thread has in hand, to its end."""
        if node.ending is not None:
            self._publish(node)
        elif node.state is DROPPED or node.placement is _LOOP or node.is_marker:
            return self.execute(node) if node.verdict is None else self._settle(node)
        elif node.verdict is not None:
            return self._settle(node)
        elif promised or self.debug:
            node.cancel_requested = True
            self._conclude(node, Failure.cancellation(node), CANCELLED)
        else:
            node.ending = CANCELLED
        lanes: Sequence[Lane] = self._finish(node, 0)
        return lanes

    # Looking on, from any thread.

    def attach(self, observer: Observer) -> None:
        self._lock.call(self._observers.append, observer)

    def detach(self, observer: Observer) -> None:
        if observer in self._observers:
            self._lock.call(self._observers.remove, observer)

    def is_remembered(self, node: Node) -> bool:
        for observer in self._observers:  # noqa: SIM110 - a generator would show in a launch.
            if observer.remembers(node):
                return True
        return False

    def synchronized(self, before: int) -> None:
        """The program has seen that all tasks with lower ids are over."""
        for observer in self._observers.copy():
            self._lock.call(observer.synchronized, before)

    def busy_lanes(self) -> list[Lane]:
        """Those with unfinished tasks, in the order that they became so."""
        return sorted(self._ledger.busy.copy(), key=_since)

    def unfinished(self) -> list[Node]:
        return [node for lane in self.busy_lanes() for node in lane.unfinished()]

    def frontier(self) -> Frontier | None:
        """Once these tasks have ended, so have all that there are now."""
        return self._lock.call(self._ledger.frontier)

    def counts(self) -> tuple[int, int, int, int, int, int]:
        """Tasks submitted, unfinished, succeeded, failed, skipped and cancelled."""
        return self._lock.call(self._ledger.counts)

    def inherited(self, node: Node) -> Failure | None:
        """The failure that would have the task skipped, if it began now."""
        needs = self._lock.call(_needs, node)
        return None if needs is None else spoilage.inherited(node, *needs)

    def validate(self) -> None:
        """Raises AssertionError if the engine's invariants don't hold."""
        self._lock.call(self._ledger.validate)

    def forsake(self, reason: str) -> None:
        """Once it is stranded, while its loop runs on: end every wait for its unfinished tasks."""
        nodes = self.unfinished()
        for node in nodes:
            self._lock.call(
                _forsake, node, Failure(ClosedError(f"{node} was left behind. {reason}"))
            )
        self.forsaken = True
        for node in nodes:
            self.bridge.post(fire, node)
        for backlog in {node.lane.backlog for node in nodes}:
            for watcher in backlog.watchers.copy():
                watcher()

    def cut_loose(self) -> None:
        """With every task cancelled, stop waiting for what is not this device's to end."""
        self._ledger.closing = True
        for lane in self.busy_lanes():
            blocker = lane.blocked_by()
            if isinstance(blocker, Node) and is_foreign(blocker, lane):
                self.wake(self._unblocked([lane], blocker))


def _unfinished(earlier: Sequence[Node], after: Sequence[Node]) -> list[Node] | None:
    found: list[Node] | None = None
    for dep in (*earlier, *after) if after else earlier:
        if dep.state is not SUCCEEDED and dep.state < SUCCEEDED:  # The first test is the cheaper.
            if found is None:
                found = []
            found.append(dep)
    return found


def _open_hold(ledger: Ledger, node: Node) -> None:
    ledger.open_hold(node)


def _tie(hold: Node, task: Node) -> bool:
    """Returns whether any lane is waiting for the hold."""
    if hold.done or hold.deps is None:
        return False
    hold.deps.append(task)
    return bool(hold.waiters)


def _forsake(node: Node, failure: Failure) -> None:
    node.doubtful = True
    if node.outcome is not None and node.outcome.failure is None:
        node.outcome.failure = failure


def _needs(node: Node) -> tuple[Any, Any, Any] | None:
    work = node._work
    return None if work is None else (work.inputs, work.reads, work.writes)


def _since(lane: Lane) -> int:
    return lane.since
