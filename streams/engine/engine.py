"""One device's engine: the native scheduler, with the parts that are not on every task's way."""

import os
from collections.abc import Callable
from threading import get_ident

from millstream.base.errors import ClosedError, QueueFullError, UsageError
from millstream.base.native import inside, later
from millstream.streams.engine import propagation
from millstream.streams.engine.core import (
    Executor,
    Lane,
    Node,
    Observer,
    Owner,
    Scheduler,
    next_id,
    running,
)
from millstream.streams.engine.failure import Failure, Unwound, shed_frames, summary
from millstream.streams.engine.frontier import Frontier
from millstream.streams.engine.witness import Witness
from millstream.streams.engine.work import (
    CANCELLED,
    DISCARDED,
    DROPPED,
    FAILED,
    NOT_YET,
    RUNNING,
    SKIPPED,
    Kind,
    Placement,
)
from millstream.streams.loop.bridge import Bridge
from millstream.tracing.record import records
from millstream.tracing.record.records import Origin, Track
from millstream.tracing.record.spans import current_span


class Engine(Scheduler):
    """It is made on the loop's thread, which alone submits to it and closes it."""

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
        host = Track(origin, "host", concurrent=True)
        super().__init__(executor, bridge, root, host, debug, max_tasks)
        self.origin = origin
        self.witnesses: tuple[Witness, ...] = ()  # Among its observers. A real run has none.
        self._pid = os.getpid()
        self._admits: Callable[[], bool] | None = None  # Which calls may submit while it closes.
        self._why_closed: str | None = None
        self._frontier: Frontier | None = None
        self._frontier_id = 0  # It covers the tasks with lower ids.
        executor.start(self)

    # Who may use it: which process, which thread, and until when.

    def is_home(self) -> bool:
        """Whether this is the thread of the device's loop."""
        return get_ident() == self.home

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("This device was opened before a fork. Open a new one in the child.")

    def refuse_other_thread(self) -> None:
        self.check_process()
        if not self.is_home():
            raise UsageError(
                "A device belongs to the thread of its event loop. "
                "From another thread, use stream.submit_threadsafe()."
            )

    def refuse_if_closed(self) -> None:
        if self._admits is None or not self._admits():
            raise ClosedError(
                self._why_closed or "The device is closed. Use it inside its `async with` block."
            )

    def full(self) -> QueueFullError:
        return QueueFullError(
            f"The device holds {self.counts()[1]:,} unfinished tasks, its limit. Let them "
            "drain with `await stream.throttle(n)`, or raise open_device(max_tasks=...)."
        )

    def lane_full(self, lane: Lane) -> QueueFullError:
        return QueueFullError(
            f"Queue {lane.track.name!r} has reached its max_pending of {lane.max_pending:,}. "
            "Try again later, or wait for room with `await queue.throttle(n)`."
        )

    def call_as_worker(self, function: Callable[[Node], object], node: Node) -> object:
        """For an executor that has no threads: refuse `function` what a worker may not do."""
        home, submitter = self.home, self.submitter
        self.home = self.submitter = 0
        try:
            return function(node)
        finally:
            self.home, self.submitter = home, submitter if self.is_open else 0

    def restrict(self, admits: Callable[[], bool]) -> None:
        """From now on, take a task only if `admits()`."""
        if self.is_open:
            self._admits, self.submitter = admits, 0

    def close(self, reason: str | None = None) -> None:
        """Take no more tasks. `reason` is for those who try, if its owner has not closed it."""
        self._why_closed = reason or self._why_closed
        self._admits, self.submitter, self.is_open = None, 0, False
        self.takes_any_thread = False

    def stop_waiting_for_others(self) -> None:
        """With every task cancelled, stop waiting for what is not this device's to end."""
        self.closing = True
        for node in self.unfinished():
            blocker = node.blocked_by()
            if isinstance(blocker, Node) and (
                blocker.engine is not self or blocker.kind is Kind.HOLD
            ):
                self.wake(node)

    def abandon_waiters(self, reason: str) -> None:
        """Once it has `halted`, while its loop runs on: end every wait for its unfinished tasks."""
        nodes = self.unfinished()
        for node in nodes:
            if (outcome := node.outcome) is not None and outcome.failure is None:
                outcome.fail(Failure(ClosedError(f"{node} was left behind. {reason}")))
        self.abandoned = True
        for node in nodes:
            self.bridge.post(node.fire)
        for lane in self.busy_lanes():
            for watcher in lane.watchers.copy():
                watcher()

    # Cancellations and failures, from any thread.

    def cancel(self, node: Node, abandon: bool = False) -> bool:
        """Drop a task that hasn't started, or tell one that has. Returns whether it ends so."""
        if node.is_marker or node.done:
            return False
        if node.dropped:
            return True
        if inside():
            later(self.cancel, node, abandon)
            return False
        if self.drop(node, Failure.cancellation(node)):
            return True
        work = node.work
        return work is not None and work.interrupt(node, abandon)

    def inherited(self, node: Node) -> Failure | None:
        """The failure that would have the task skipped, if it began now."""
        if node.is_marker or node.done:
            return None
        return self.fault or propagation.inherited(node)

    def reject(self, node: Node, error: BaseException) -> None:
        """The executor has no thread for this task, so it fails with `error`."""
        if not self.begin(node):
            return
        if node.state is RUNNING and not node.is_marker:
            failure = Failure.of(error, node)
            _forgo(node, failure)
            self.fail(node, failure)
            self.complete(node)
        else:
            self.wake(self.execute(node))

    def fail_device(self, node: Node, error: BaseException) -> Failure:
        """The device itself has faulted, as found at this task. No task will run any more."""
        if self.fault is None:
            self.set_fault(Failure.of(error, node))
        assert self.fault is not None
        return self.fault

    def report(self, failure: Failure, node: Node) -> None:
        """Hand a failure of the task, or of one of its callbacks, to its owner."""
        node.owner.report(failure, node)
        for observer in self.observers:
            observer.failed(failure, node)

    # The scheduler calls these four for a task that it has in hand, and again if Ctrl-C comes.

    def skip(self, node: Node) -> None:
        """Conclude the task, if it is not to run."""
        if node.state is DROPPED:
            node.conclude(node.failure, DISCARDED)
        elif node.ending is None:
            if (failure := self.inherited(node)) is None:
                return
            _forgo(node, failure)
            node.conclude(failure, SKIPPED)
        self.publish(node)

    def fail(self, node: Node, error: BaseException | Failure) -> None:
        if node.failure is None:
            if isinstance(error, Failure):
                failure = error
            elif isinstance(error, Unwound):
                failure = Failure.cancellation(node)
            else:
                if node.placement is Placement.SPOT and node.counted and not self.debug:
                    shed_frames(error)
                failure = Failure.of(error, node)
            node.conclude(failure, FAILED if failure.excused is None else CANCELLED)
        self.publish(node)

    def interrupt(self, node: Node) -> None:
        """Ctrl-C has cut the task short, on the loop."""
        self.fail(node, Failure.cancellation(node))

    def publish(self, node: Node) -> None:
        """Tell the task's bytes and its owner what it has come to."""
        failure = node.failure
        if node.counted:
            propagation.overwrite(node.writes, failure)
        if failure is not None and not node.is_marker:
            if node.timed:
                node.tell().error = summary(failure.error)
            self.report(failure, node)

    # Looking on.

    def attach(self, observer: Observer) -> None:
        self.observers.append(observer)
        if isinstance(observer, Witness):
            self.witnesses += (observer,)

    def detach(self, observer: Observer) -> None:
        if observer in self.observers:
            self.observers.remove(observer)
            self.witnesses = tuple(each for each in self.witnesses if each is not observer)

    def asked(self, node: Node | None = None) -> None:
        """The program has asked how far this task has come, or if None, any of them."""
        for witness in self.witnesses:
            witness.asked(node)

    def synchronized(self, before: int) -> None:
        """The program has seen that all tasks with lower ids are over."""
        for observer in self.observers.copy():
            observer.synchronized(before)

    def unfinished(self) -> list[Node]:
        """In the order that they were submitted."""
        nodes = [node for lane in self.busy_lanes() for node in lane.unfinished()]
        return sorted(nodes, key=lambda node: node.id)

    def heads(self) -> list[Node]:
        """The oldest unfinished task of each strand, in the order that they were submitted."""
        lanes = self.busy_lanes()
        nodes = [node for lane in lanes for node in lane.unfinished(1 if lane.serial else None)]
        return sorted(nodes, key=lambda node: node.id)

    def frontier(self) -> Frontier | None:
        """Once these tasks have ended, so have all that there are now."""
        now = next_id()
        self._frontier = Frontier.extend(self._frontier, self.last_tasks(self._frontier_id))
        self._frontier_id = now
        return self._frontier

    def await_begins(self) -> int:
        """The time to pass to `await_ends`, even if the program turns out not to have to wait."""
        return self.now() if self.traced and running.get() is None else NOT_YET

    def await_ends(self, began: int) -> None:
        if began != NOT_YET:
            for log in records.active:
                log.awaits.append((self.origin, began, self.now(), current_span.get()))


def _forgo(node: Node, failure: Failure) -> None:
    if (work := node.work) is not None:
        work.forgo(node, failure)
