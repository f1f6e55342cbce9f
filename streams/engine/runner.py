"""The half of the engine that executors drive: from a task's turn to its end.

Each step takes the lock once, to change the `Ledger`. It runs work, wakes lanes and calls the loop
only after it has let go.
"""

from collections.abc import Sequence
from contextvars import Context
from typing import Any

from millstream.base import native
from millstream.base.locks import Lock
from millstream.streams.engine import spoilage
from millstream.streams.engine.admission import Admission
from millstream.streams.engine.failure import Failure, shed_frames, summary
from millstream.streams.engine.gate import Gate
from millstream.streams.engine.ledger import Ledger
from millstream.streams.engine.node import (
    CANCELLED,
    DISCARDED,
    DROPPED,
    FAILED,
    NOT_YET,
    QUEUED,
    SKIPPED,
    SUCCEEDED,
    Lane,
    Node,
    State,
    fire,
)
from millstream.streams.engine.roles import Executor, Observer
from millstream.streams.engine.work import PENDING, Placement
from millstream.streams.loop.bridge import Bridge

_SPOT = Placement.SPOT
_END_OF_TIME = 2**62  # Compiled, a time has 64 bits, which a virtual clock can outrun.
_run_in = Context.run


class Runner(Admission):
    def __init__(self, executor: Executor, bridge: Bridge, debug: bool) -> None:
        Admission.__init__(self)
        self.executor = executor
        self.bridge = bridge
        self.debug = debug
        self._clock = executor.clock
        self._lock = Lock()
        self._ledger = Ledger()
        self._observers: list[Observer] = []  # Changed under the lock.
        self._troubled = False  # Whether any task has failed. Until then no byte is marked.
        self._fault: Failure | None = None  # Of the device itself. It fails every later task.

    def now(self) -> int:
        """The device's time in nanoseconds."""
        return native.clock() if self._clock is None else min(self._clock(), _END_OF_TIME)

    def wake(self, lanes: Sequence[Lane]) -> None:
        """Hand lanes that can go on to their executors."""
        for lane in lanes:
            self.wake_lane(lane)

    def wake_lane(self, lane: Lane) -> None:
        executor: Executor = lane.next_executor()
        executor.wake(lane)

    def is_ready(self, lane: Lane) -> bool:
        """Whether the lane's first task could begin. If not, the lane is woken when it may."""
        self._lock.acquire()
        return self._proceed(lane, 0) is not None

    def begin(self, lane: Lane, executor: Executor | None = None) -> Node | None:
        """Take the lane's first task in hand, if it is ready. If not, as for `is_ready`.

        If the task is for another than the `executor` that asks, that other is woken instead.
        """
        self._lock.acquire()
        return self._proceed(lane, native.thread_id(), executor)

    def execute(self, node: Node, issue: bool = False, until: int = 0) -> Sequence[Lane]:
        """Run or skip a task that has begun. With `issue`, the device has yet to complete it.

        Returns the lanes that can now go on, for the caller to begin or wake. The task's own is
        last, if it is among them. Until the time `until`, this goes on by itself while there is
        just one such lane, and the executor has none that is waiting for a thread.
        """
        step = self._execute(node, issue, False, until)
        while type(step) is Node:
            step = self._execute(step, False, False, until)
        lanes: Sequence[Lane] = step
        return lanes

    def call(self, node: Node) -> object:
        """Run the task's work in its submitter's context, for `Executor.run`."""
        work = node._work
        assert work is not None
        if node.context is None:
            return work.run(node)
        return _run_in(node.context, type(work).run, work, node)

    def complete(
        self, node: Node, error: BaseException | None = None, ended: int = NOT_YET
    ) -> None:
        """An asynchronous device has completed an issued task, or has faulted with `error`."""
        if error is not None:
            fault = self.fail_device(node, error)
            if node.failure is None:  # One that failed at issue has been reported already.
                self._conclude(node, fault, FAILED)
        node.ended = ended
        self.wake(self._finish(node, 0))

    def restart_clock(self, node: Node, started: int) -> None:
        """An asynchronous device tells when it began on a timed task."""
        node.started = started

    def fail_device(self, node: Node, error: BaseException) -> Failure:
        """The device itself has faulted, as found at this task. No task will run any more."""
        failure = Failure.of(error, node) if self._fault is None else None
        return self._lock.call(self._set_fault, failure)

    def report(self, failure: Failure, node: Node) -> None:
        """Hand a failure of the task, or of one of its callbacks, to its owner."""
        node.owner.report(failure, node)
        for observer in self._observers:
            observer.failed(failure, node)

    def _proceed(self, lane: Lane, runner: int, executor: Executor | None = None) -> Node | None:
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
            if executor is not None and node.executor is not executor and not node.executor.closed:
                self._lock.release()
                self.wake_lane(lane)
                return None
            blocker: Any = None
            if node.deps or lane.flying or node.gates:
                blocker = self._ledger.dependency(node)
                doubtful = self._troubled or node.doubtful
                if blocker is None and node.issuable and doubtful and not vetted:
                    # With nothing to issue, it had better wait for its predecessors on the host.
                    vetted = True
                    self._lock.release()
                    if node.state is DROPPED or self._veto(node) is not None:
                        node.issuable = False
                    self._lock.acquire()
                    continue
                if blocker is None and node.state is QUEUED:
                    blocker = _gate_ahead(node)
            lane.blocker = blocker
            if blocker is None:
                if runner:
                    self._ledger.start(node, runner)
                self._lock.release()
                return node
            if self._waits_at(node, blocker):
                for observer in self._observers:
                    observer.blocked(lane)
                return None
            self._lock.acquire()

    def _waits_at(self, node: Node, blocker: Any) -> bool:
        """Leave the task's lane with `blocker`, unless it needn't wait. Lets go of the lock."""
        if isinstance(blocker, Gate):
            gate: Gate = blocker
            self._lock.release()
            return not gate.enter(node)
        dep: Node = blocker
        other: Runner = dep.lane.engine
        if other is self:
            self._ledger.follow(dep, node.lane)
            self._lock.release()
            return True
        self._lock.release()
        return other._lock.call(_follow, other._ledger, dep, node.lane)

    def _veto(self, node: Node) -> Failure | None:
        """The failure that keeps a task from running, if there is one."""
        work = node._work
        if node.is_marker or work is None:
            return None
        return self._fault or spoilage.inherited(node, work.inputs, work.reads, work.writes)

    def _execute(self, node: Node, issue: bool, on_loop: bool, until: int) -> Any:
        """Returns as `_finish` does."""
        if node.timed and node.started == NOT_YET:
            node.started = self.now()
        if (self._troubled or node.doubtful) and self._skip(node):
            return self._issue(node) if issue and node.issuable else self._finish(node, until)
        try:
            result = self.executor.run(node) if self.executor.wraps_work else self.call(node)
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
            if node.outcome is not None:
                node.outcome.result = result
            node.ending = SUCCEEDED
            if self._troubled:
                self._publish(node)
        # Even if it has failed: it may have issued a part of its work, and must keep its place.
        return self._issue(node) if issue else self._finish(node, until)

    def _skip(self, node: Node) -> bool:
        if node.state is DROPPED:
            self._conclude(node, node.failure, DISCARDED)
            return True
        failure = self._veto(node)
        if failure is None or node._work is None:
            return False
        node._work.forgo(node, failure)
        self._conclude(node, failure, SKIPPED)
        return True

    def _issue(self, node: Node) -> Sequence[Lane]:
        self._lock.acquire()
        self._ledger.issue(node)
        waiters, node.waiters = node.waiters, None
        has_more = bool(node.lane.queue)
        self._lock.release()
        lanes = self._unblocked(waiters, node) if waiters else []
        return [*lanes, node.lane] if has_more else lanes

    def _settle(self, node: Node) -> Sequence[Lane]:
        """End a task that has been resolved, and that this thread has in hand."""
        assert node.verdict is not None
        result, error = node.verdict
        if error is not None:
            self._fail(node, error)
        else:
            if node.outcome is not None:
                node.outcome.result = result
            self._conclude(node, None, SUCCEEDED)
        lanes: Sequence[Lane] = self._finish(node, 0)
        return lanes

    def _fail(self, node: Node, error: Any) -> None:
        if isinstance(error, Failure):
            failure = error
        else:
            if node.placement is _SPOT and node.counted and not self.debug:
                shed_frames(error)
            failure = Failure.of(error, node)
        self._conclude(node, failure, FAILED if failure.excused is None else CANCELLED)

    def _conclude(self, node: Node, failure: Failure | None, ending: State) -> None:
        """Decide what a task comes to, and tell its bytes and its owner."""
        if failure is not None:
            node.failure = failure
            if node.outcome is not None:
                node.outcome.failure = failure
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

    def _finish(self, node: Node, until: int) -> Any:
        """The one way out. Returns the lanes that can go on, or else a task that it has begun."""
        lane, work = node.lane, node._work
        assert work is not None
        runner, watchers = lane.runner, lane.backlog.watchers
        if node.ended == NOT_YET:  # An asynchronous device may have given its own time.
            node.ended = native.clock() if self._clock is None else self.now()
        work.release()
        # These may be the last references to a program's objects, so they go after the lock does.
        context, outcome, rest = node.context, node.outcome, None
        if node.failure is not None or node.verdict is not None:
            rest = node.failure, node.verdict, work.inputs, work.reads, work.writes

        self._lock.acquire()
        has_more = self._ledger.retire(node)
        if rest is not None:
            node.failure = node.verdict = None
            work.inputs = work.reads = work.writes = ()  # They lead to a traceback that holds it.
        if self._observers:
            for observer in self._observers:
                observer.ended(node)
        following = None
        if node.callbacks:
            self.bridge.add(fire, (node,))
        elif node.ended < until and not (self.executor.ready or node.gates or watchers):
            if node.waiters:
                following = self._ledger.start_heir(node, has_more, bool(self._observers))
            elif has_more:
                following = self._ledger.start_if_ready(lane, runner, node.executor)
        self._lock.release()
        del context, outcome, rest

        if following is not None:
            return following
        if node.callbacks or node.waiters or node.gates or watchers:
            return self._announce(node, has_more)
        return (lane,) if has_more else ()

    def _announce(self, node: Node, has_more: bool) -> list[Lane]:
        """Tell all who wait for a task that has ended. Returns as `execute` does."""
        lane = node.lane
        if node.callbacks:
            self.bridge.ring()
        if lane.backlog.watchers:
            for watcher in lane.backlog.watchers.copy():
                watcher()
        lanes = self._unblocked(node.waiters, node) if node.waiters else []
        node.waiters = None
        for gate in node.gates:
            heir: Node | None = gate.leave(node)
            if heir is not None:
                lanes += self._unblocked([heir.lane], gate)
        if has_more:
            lanes.append(lane)
        return lanes

    def _unblocked(self, lanes: list[Lane], blocker: object) -> list[Lane]:
        """Those of the lanes, of any devices, that were still waiting for `blocker`."""
        found = []
        for lane in lanes:
            other: Runner = lane.engine
            if other._lock.apply(_unblock, (other._ledger, lane, blocker)):
                found.append(lane)
        return found

    def _set_fault(self, failure: Failure | None) -> Failure:
        if self._fault is None:
            assert failure is not None
            self._fault, self._troubled = failure, True
        return self._fault


def _gate_ahead(node: Node) -> Gate | None:
    for gate in node.gates:
        if node not in gate.holders:
            return gate
    return None


# Compiled, another module's method can be called but not passed on. These stand for one each.


def _follow(ledger: Ledger, dep: Node, lane: Lane) -> bool:
    return ledger.follow(dep, lane)


def _unblock(ledger: Ledger, lane: Lane, blocker: object) -> bool:
    return ledger.unblock(lane, blocker)
