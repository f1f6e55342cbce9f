"""The engine: it alone decides when a task is ready, skipped or over.

Every task comes in through `submit` and leaves through `_finish`. The loop's thread submits, and an
executor calls `begin` and `execute`. Each of those takes the lock once, to change the `Ledger`, and
runs work, wakes lanes and posts callbacks only after it has let go.

Ctrl-C can raise at any instruction on the main thread. So each way in that is open to it hands an
exception to `_recover`, which completes whatever was under way. That is sound because every step
outside the lock can be taken twice, and because a lane that is woken for nothing just stops again.
"""

import os
from collections.abc import Callable, Sequence
from contextvars import copy_context
from threading import get_ident
from typing import Any

from millstream.base.errors import ClosedError, QueueFullError, UsageError
from millstream.base.locks import Lock, inside, later
from millstream.base.sites import Site
from millstream.memory.history import conflicts, record
from millstream.streams.engine import spoilage
from millstream.streams.engine.failure import Failure, shed_frames, summary
from millstream.streams.engine.frontier import Frontier
from millstream.streams.engine.gate import Gate
from millstream.streams.engine.ledger import Ledger, is_foreign
from millstream.streams.engine.node import (
    CANCELLED,
    DISCARDED,
    DROPPED,
    FAILED,
    ISSUED,
    NOT_YET,
    QUEUED,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    SUSPENDED,
    Backlog,
    Lane,
    Node,
    Outcome,
    State,
)
from millstream.streams.engine.roles import Executor, Observer, Owner, current_owner
from millstream.streams.engine.work import PENDING, Kind, Placement, Work, marker
from millstream.streams.loop.bridge import Bridge
from millstream.tracing.records import Origin, Track

_SPOT, _LOOP = Placement.SPOT, Placement.LOOP
_MOST_STEPS_ON_LOOP = 64
_current_owner = current_owner.get


class Engine:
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
        # These never change.
        self.executor = executor
        self.bridge = bridge
        self.origin = origin
        self.root = root  # Owns the tasks that no scope does.
        self.debug = debug
        self._max_tasks = max_tasks
        self._born = root.id
        self._pid = os.getpid()
        self._host_track = Track(origin, "host", concurrent=True)
        self._host_backlog = Backlog()

        self._lock = Lock()
        self._ledger = Ledger()
        self._observers: list[Observer] = []  # Changed under the lock.
        self._troubled = False  # Whether any task has failed. Until then no byte is marked.
        self._fault: Failure | None = None  # Of the device itself. It fails every later task.

        # These belong to the loop's thread.
        self._home = get_ident()
        self._submitter = self._home  # The thread that may submit without more ado, or else 0.
        self._admits: Callable[[], bool] | None = None  # Which others may, while it is closing.
        self._why_closed: str | None = None
        self.is_open = True
        self.stranded = False  # It has ended, with tasks that never may: none can be waited for.
        self.awaited: dict[Node, int] = {}  # How many are waiting for each task's outcome.
        executor.start(self)

    # Who may call.

    def is_home(self) -> bool:
        """Whether this is the thread of the device's loop."""
        return get_ident() == self._home

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("This device was opened before a fork. Open a new one in the child.")

    def check_thread(self) -> None:
        if get_ident() != self._submitter:
            self.check_process()
            if not self.is_home():
                raise UsageError(
                    "A device belongs to the thread of its event loop. "
                    "From another thread, use stream.submit_threadsafe()."
                )

    def check_open(self) -> None:
        if get_ident() != self._submitter:
            self.check_thread()
            if self._admits is None or not self._admits():
                raise ClosedError(
                    self._why_closed
                    or "The device is closed. Use it inside its `async with` block."
                )

    def call_as_worker(self, function: Callable[[Node], object], node: Node) -> object:
        """For an executor that has no threads: refuse `function` what a worker may not do."""
        home, submitter = self._home, self._submitter
        self._home = self._submitter = 0
        try:
            return function(node)
        finally:
            self._home, self._submitter = home, submitter if self.is_open else 0

    # Submitting, on the loop's thread.

    def lane(self, track: Track, priority: int, backlog: Backlog, gate: Gate | None = None) -> Lane:
        lane = Lane(self, self._lock, track, priority, backlog, self.executor.asynchronous)
        lane.gate = gate
        return lane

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
                raise error

    def submit(
        self,
        work: Work,
        lane: Lane,
        site: Site,
        after: Sequence[Node] = (),
        outcome: Outcome | None = None,
    ) -> Node:
        """Put work on a lane, behind `after`, its inputs, and all that it conflicts with."""
        if get_ident() != self._submitter:
            self.check_open()
        owner = self.owner(_current_owner()) if lane.fork is None else lane.fork.owner
        node = Node(work, lane, site, owner)
        if node.counted and self._ledger.unfinished >= self._max_tasks and not work.exempt:
            raise self._full()
        if work.inputs:
            after = [*after, *[source.node for source in work.inputs]]
        if outcome is None and self.debug:
            outcome = Outcome()
        if outcome is not None:
            outcome.node = node
            node.outcome = outcome
        if inside():
            node.context = copy_context()
            later(self._admit, node, work, after, False)
            return node
        error = self._admit(node, work, after, True)
        if error is not None:
            raise error
        if self.debug and node.state is FAILED:
            assert outcome is not None and outcome.failure is not None
            raise outcome.failure.retrieve()
        return node

    def hold(self, site: Site) -> Node:
        """A marker for others to come after, which stays open until it is resolved."""
        node = Node(marker(Kind.HOLD), self.lone_lane(), site, self.root)
        self._lock.call(self._ledger.open_hold, node)
        return node

    def tie(self, hold: Node, task: Node) -> None:
        """Let a search for deadlocks see that the hold won't be resolved before the task's turn."""
        if self._lock.call(_tie, hold, task):
            for observer in self._observers:
                observer.blocked(hold.lane)

    def assist(self, task: Node, work: Work) -> None:
        """From any thread: have a free worker do a share of a running task's work."""
        node = Node(work, self.lone_lane(task.lane.priority), task.site, self.root)
        node.context = copy_context()
        try:
            self._lock.acquire()
            self._ledger.append(node)
            self._lock.release()
            self.executor.wake(node.lane)
        except BaseException:
            self._recover(node, True)
            raise

    def _admit(
        self, node: Node, work: Work, after: Sequence[Node], refusable: bool
    ) -> Exception | None:
        """Enter a new task, and set it going if it is first. Returns an observer's objection."""
        lane = node.lane
        try:
            self._lock.acquire()
            earlier = conflicts(lane, work.reads, work.writes) if node.counted else []
            if self._observers:
                if earlier and refusable:
                    error = self._objection(work, lane, node.site, earlier, after)
                    if error is not None:
                        self._lock.release()
                        return error
                for observer in self._observers:
                    observer.submitted(node, work, earlier, after)
            if earlier or after:
                node.deps = [dep for dep in (*earlier, *after) if not dep.done] or None
            if node.owner is not self.root and not node.is_marker:
                node.owner.enlist(node)
            is_first = not lane.queue
            here = is_first and (self.debug or self._suits_loop(node))
            at_once = (
                here and node.placement is _SPOT and not (node.deps or lane.gate or self.debug)
            )
            if not at_once and node.context is None:
                node.context = copy_context()
            self._ledger.append(node)
            if node.counted:
                record(node, work.reads, work.writes)

            if here:
                if self._proceed(lane, self._home) is not None:
                    self.wake(self._execute(node, False, True))
            elif is_first and self.executor.shares_loop:
                if self._proceed(lane, 0) is not None:
                    self.executor.wake(lane)
            else:
                self._lock.release()
                if is_first:
                    self.executor.wake(lane)
        except BaseException:
            self._recover(node, False)
            raise
        return None

    def _objection(
        self, work: Work, lane: Lane, site: Site, earlier: list[Node] | None, after: Sequence[Node]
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

    # Running, for executors.

    def wake(self, lanes: Sequence[Lane]) -> None:
        """Hand lanes that can go on to their executors."""
        for lane in lanes:
            lane.engine.executor.wake(lane)

    def is_ready(self, lane: Lane) -> bool:
        """Whether the lane's first task could begin. If not, the lane is woken when it may."""
        self._lock.acquire()
        return self._proceed(lane, 0) is not None

    def begin(self, lane: Lane) -> Node | None:
        """Take the lane's first task in hand, if it is ready. If not, as for `is_ready`."""
        self._lock.acquire()
        return self._proceed(lane, get_ident())

    def execute(self, node: Node, issue: bool = False) -> Sequence[Lane]:
        """Run or skip a task that has begun. With `issue`, the device has yet to complete it.

        Returns the lanes that can now go on, for the caller to begin or wake. The task's own is
        last, if it is among them.
        """
        return self._execute(node, issue, False)

    def call(self, node: Node) -> object:
        """Run the task's work in its submitter's context, for `Executor.run`."""
        work = node._work
        assert work is not None
        return work.run(node) if node.context is None else node.context.run(work.run, node)

    def complete(
        self, node: Node, error: BaseException | None = None, ended: int = NOT_YET
    ) -> None:
        """An asynchronous device has completed an issued task, or has faulted with `error`."""
        if error is not None:
            fault = self.fail_device(node, error)
            if node.failure is None:  # One that failed at issue has been reported already.
                self._conclude(node, None, fault, FAILED)
        node.ended = ended
        self.wake(self._finish(node))

    def restart_clock(self, node: Node, started: int) -> None:
        """An asynchronous device tells when it began on a timed task."""
        node.started = started

    def fail_device(self, node: Node, error: BaseException) -> Failure:
        """The device itself has faulted, as found at this task. No task will run any more."""
        failure = Failure.of(error, node) if self._fault is None else None
        return self._lock.call(self._set_fault, failure)

    def reject(self, lane: Lane, error: BaseException) -> None:
        """The executor has no thread for this lane, so its first task fails with `error`."""
        node = self.begin(lane)
        if node is not None:
            if node.state is RUNNING and not node.is_marker:
                assert node._work is not None
                failure = Failure.of(error, node)
                node._work.forgo(node, failure)
                self._conclude(node, None, failure, FAILED)
                self.wake(self._finish(node))
            else:
                self.wake(self.execute(node))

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
                lanes = self._execute(node, False, True)
                if not lanes or lanes[-1] is not lane:
                    self.wake(lanes)
                    return
                self.wake(lanes[:-1])
            except BaseException:
                self._recover(node, True)
                raise
        self.executor.wake(lane)

    def _suits_loop(self, node: Node) -> bool:
        if not self.executor.shares_loop or node.issuable:  # Only the executor can issue a task.
            return False
        if node.placement is _LOOP or node.state is DROPPED:
            return True
        return node.placement is _SPOT and not self.executor.asynchronous

    def _proceed(self, lane: Lane, runner: int) -> Node | None:
        """Return the lane's first task if it is ready, and start it unless `runner` is 0.

        The caller has taken the lock, and this lets go of it. It also does so on the way, to ask
        whatever has a lock of its own: failure marks, gates and other devices.
        """
        vetted = False
        while True:
            if lane.runner or not lane.queue:
                self._lock.release()
                return None
            node: Node = lane.queue[0]
            work = node._work
            assert work is not None
            blocker: Any = None
            if node.deps or lane.flying or lane.gate is not None or work.gates:
                blocker = self._ledger.dependency(node)
                if (
                    blocker is None
                    and node.issuable
                    and not vetted
                    and self._may_not_run(node, work)
                ):
                    # With nothing to issue, it had better wait for its predecessors on the host.
                    vetted = True
                    self._lock.release()
                    if node.state is DROPPED or self._veto(node, work) is not None:
                        node.issuable = False
                    self._lock.acquire()
                    continue
                if blocker is None and node.state is QUEUED:
                    blocker = _gate_ahead(node, work)
            lane.blocker = blocker
            if blocker is None:
                if runner:
                    self._ledger.start(node, runner)
                self._lock.release()
                if runner and node.timed:
                    node.started = self.executor.now()
                return node
            if self._waits_at(node, blocker):
                for observer in self._observers:
                    observer.blocked(lane)
                return None
            self._lock.acquire()

    def _waits_at(self, node: Node, blocker: Any) -> bool:
        """Leave the task's lane with `blocker`, unless it needn't wait. Lets go of the lock."""
        if isinstance(blocker, Gate):
            self._lock.release()
            return not blocker.enter(node)
        other: Engine = blocker.lane.engine
        if other is self:
            self._ledger.follow(blocker, node.lane)
            self._lock.release()
            return True
        self._lock.release()
        return other._lock.call(other._ledger.follow, blocker, node.lane)

    def _may_not_run(self, node: Node, work: Work) -> bool:
        if self._troubled or work.inputs:
            return True
        return node.state is DROPPED or node.lane.fork is not None

    def _veto(self, node: Node, work: Work) -> Failure | None:
        """The failure that keeps a task from running, if there is one."""
        if node.is_marker:
            return None
        return self._fault or spoilage.inherited(node, work.inputs, work.reads, work.writes)

    def _execute(self, node: Node, issue: bool, on_loop: bool) -> Sequence[Lane]:
        work = node._work
        assert work is not None
        if self._may_not_run(node, work) and self._skip(node, work):
            return self._issue(node) if issue and node.issuable else self._finish(node)
        try:
            result = self.executor.run(node)
        except BaseException as error:
            if on_loop and not (isinstance(error, Exception) or self.debug):
                raise  # It is Ctrl-C, and not the task's own doing.
            self._fail(node, error)
        else:
            if result is PENDING:
                self._lock.acquire()
                suspended = self._ledger.suspend(node)
                self._lock.release()
                return () if suspended else self._settle(node)
            self._conclude(node, result, None, SUCCEEDED)
        # Even if it has failed: it may have issued a part of its work, and must keep its place.
        return self._issue(node) if issue else self._finish(node)

    def _skip(self, node: Node, work: Work) -> bool:
        if node.state is DROPPED:
            self._conclude(node, None, node.failure, DISCARDED)
            return True
        failure = self._veto(node, work)
        if failure is None:
            return False
        work.forgo(node, failure)
        self._conclude(node, None, failure, SKIPPED)
        return True

    def _issue(self, node: Node) -> Sequence[Lane]:
        self._lock.acquire()
        self._ledger.issue(node)
        waiters, node.waiters = node.waiters, None
        has_more = bool(node.lane.queue)
        self._lock.release()
        lanes = _unblocked(waiters, node) if waiters else []
        return [*lanes, node.lane] if has_more else lanes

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
            in_hand = self._ledger.resolve(node, verdict, get_ident())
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

    def report(self, failure: Failure, node: Node) -> None:
        """Hand a failure of the task, or of one of its callbacks, to its owner."""
        node.owner.report(failure, node)
        for observer in self._observers:
            observer.failed(failure, node)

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
            self.bridge.post(self.fire, node)

    def _settle(self, node: Node) -> Sequence[Lane]:
        """End a task that has been resolved, and that this thread has in hand."""
        assert node.verdict is not None
        result, error = node.verdict
        if error is None:
            self._conclude(node, result, None, SUCCEEDED)
        else:
            self._fail(node, error)
        return self._finish(node)

    def _fail(self, node: Node, error: Any) -> None:
        if isinstance(error, Failure):
            failure = error
        else:
            if node.placement is _SPOT and node.counted and not self.debug:
                shed_frames(error)
            failure = Failure.of(error, node)
        self._conclude(node, None, failure, FAILED if failure.excused is None else CANCELLED)

    def _conclude(self, node: Node, result: object, failure: Failure | None, ending: State) -> None:
        """Decide what a task comes to, and tell its bytes and its owner."""
        outcome = node.outcome
        if failure is None:
            if outcome is not None:
                outcome.result = result
        else:
            node.failure = failure
            if outcome is not None:
                outcome.failure = failure
            self._troubled = True
        node.ending = ending
        if self._troubled:
            self._publish(node)

    def _publish(self, node: Node) -> None:
        work, failure = node._work, node.failure
        assert work is not None
        if node.counted:
            spoilage.overwrite(work.writes, failure)
        if failure is not None and not node.is_marker:
            if node.timed:
                node.tell().error = summary(failure.error)
            self.report(failure, node)

    def _finish(self, node: Node) -> Sequence[Lane]:
        """The one way out. Returns as `execute` does."""
        lane, work, ending = node.lane, node._work, node.ending
        assert work is not None and ending is not None
        if node.ended == NOT_YET:  # An asynchronous device may have given its own time.
            node.ended = self.executor.now()
        work.release()
        was_issued = node.state is ISSUED

        self._lock.acquire()
        self._ledger.retire(node, ending)
        # These may be the last references to a program's objects, so they go after the lock does.
        kept = node.context, node.outcome, node.failure, node.verdict, work.reads, work.writes
        inputs, work.inputs = work.inputs, ()
        node._work = node.context = node.outcome = node.failure = node.verdict = None
        work.reads = work.writes = ()
        if node.deps:
            node.deps.clear()
        for observer in self._observers:
            observer.ended(node)
        if node.callbacks:
            self.bridge.add(self.fire, node)
        has_more = bool(lane.queue) and not was_issued
        self._lock.release()
        del kept, inputs

        if node.callbacks or node.waiters or lane.backlog.watchers or lane.gate or work.gates:
            return self._announce(node, work, has_more)
        return (lane,) if has_more else ()

    def _announce(self, node: Node, work: Work | None, has_more: bool) -> list[Lane]:
        """Tell all who wait for a task that has ended. Returns as `execute` does."""
        lane = node.lane
        if node.callbacks:
            self.bridge.ring()
        for watcher in lane.backlog.watchers.copy():
            watcher()
        lanes = _unblocked(node.waiters, node) if node.waiters else []
        node.waiters = None
        for gate in _gates(lane, work):
            heir = gate.leave(node)
            if heir is not None:
                lanes += _unblocked([heir.lane], gate)
        if has_more:
            lanes.append(lane)
        return lanes

    def _set_fault(self, failure: Failure | None) -> Failure:
        if self._fault is None:
            assert failure is not None
            self._fault, self._troubled = failure, True
        return self._fault

    def _recover(self, node: Node, promised: bool) -> None:
        """Complete what an exception has cut short, whether or not this thread has the lock.

        Unless `promised`, the call that submits `node` is itself about to raise. If that had begun
        to run, its outputs then count as written, as after an interrupted NumPy call.
        """
        lane, me = node.lane, get_ident()
        self._lock.acquire()
        work = node._work
        if node.state is QUEUED and node not in lane.queue:
            node.state = node.ending = DISCARDED
        elif node.counted and work is not None and not (promised or node.done):
            record(node, work.reads, work.writes)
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
                self.bridge.post(self.fire, node)
            self.wake(self._announce(node, work, False))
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
            self._conclude(node, None, Failure.cancellation(node), CANCELLED)
        else:
            node.ending = CANCELLED
        return self._finish(node)

    # Callbacks, on the loop's thread.

    def watch(self, node: Node, callback: Callable[[], object], or_dropped: bool = False) -> None:
        """Call `callback` soon after the task's end. Only Ctrl-C can make that happen twice."""
        if self._lock.call(_watch, node, callback, or_dropped):
            self.bridge.post(self.fire, node)

    def unwatch(self, node: Node, callback: Callable[[], object]) -> None:
        if node.callbacks:
            node.callbacks.pop(callback, None)

    def adopt_callback(self, node: Node) -> None:
        """Have the task's owner wait for a callback, as it may have forgotten the task itself."""
        owner = node.owner
        if owner is self.root or (owner.id and (node.done or node.is_marker)):
            owner.enlist(node)

    def fire(self, node: Node) -> None:
        """Call the callbacks that are due."""
        callbacks = node.callbacks
        if not callbacks:
            return
        done, dropped = node.done, node.dropped
        for callback, or_dropped in list(callbacks.items()):
            if (done or (or_dropped and dropped)) and callback in callbacks:
                callback()
                callbacks.pop(callback, None)

    def add_waiter(self, node: Node) -> None:
        self.awaited[node] = self.awaited.get(node, 0) + 1

    def remove_waiter(self, node: Node) -> None:
        others = self.awaited.pop(node, 1) - 1
        if others:
            self.awaited[node] = others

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

    def now(self) -> int:
        return self.executor.now()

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

    # Closing, on the loop's thread.

    def restrict(self, admits: Callable[[], bool]) -> None:
        """From now on, take a task only if `admits()`."""
        if self.is_open:
            self._admits, self._submitter = admits, 0

    def close(self, reason: str | None = None) -> None:
        """Take no more tasks. `reason` is for those who try, if its owner has not closed it."""
        self._why_closed = reason or self._why_closed
        self._admits, self._submitter, self.is_open = None, 0, False

    def strand(self) -> None:
        """Its unfinished tasks may never end."""
        self.stranded = True

    def cut_loose(self) -> None:
        """With every task cancelled, stop waiting for what is not this device's to end."""
        self._ledger.closing = True
        for lane in self.busy_lanes():
            blocker = lane.blocked_by()
            if isinstance(blocker, Node) and is_foreign(blocker, lane):
                self.wake(_unblocked([lane], blocker))


def _gates(lane: Lane, work: Work | None) -> Sequence[Gate]:
    own = () if work is None else work.gates
    return own if lane.gate is None else (lane.gate, *own)


def _gate_ahead(node: Node, work: Work) -> Gate | None:
    for gate in _gates(node.lane, work):
        if node not in gate.holders:
            return gate
    return None


def _unblocked(lanes: list[Lane], blocker: object) -> list[Lane]:
    """Those of the lanes, of any devices, that were still waiting for `blocker`."""
    found = []
    for lane in lanes:
        engine: Engine = lane.engine
        if engine._lock.call(engine._ledger.unblock, lane, blocker):
            found.append(lane)
    return found


def _tie(hold: Node, task: Node) -> bool:
    """Returns whether any lane is waiting for the hold."""
    if hold.done or hold.deps is None:
        return False
    hold.deps.append(task)
    return bool(hold.waiters)


def _watch(node: Node, callback: Callable[[], object], or_dropped: bool) -> bool:
    if node.callbacks is None:
        node.callbacks = {}
    node.callbacks[callback] = or_dropped
    return node.done or (or_dropped and node.dropped)


def _needs(node: Node) -> tuple[Any, Any, Any] | None:
    work = node._work
    return None if work is None else (work.inputs, work.reads, work.writes)


def _since(lane: Lane) -> int:
    return lane.since
