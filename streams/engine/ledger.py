"""All that the engine's lock guards: which task is where, and what it waits for.

Every method is called under that lock, and calls nothing outside. The lanes' queues and the tasks'
states are the truth. The rest follows from them, which is what `repair` and `validate` rely on.
"""

from collections import deque

from millstream.base import native
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.frontier import Frontier
from millstream.streams.engine.node import (
    CANCELLED,
    DISCARDED,
    DROPPED,
    FAILED,
    ISSUED,
    QUEUED,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    SUSPENDED,
    TRANSITIONS,
    Lane,
    Node,
    State,
)
from millstream.streams.engine.work import Kind

NOBODY = 1
"""As a lane's runner while its first task is suspended. No thread has this number."""

_HOLD = Kind.HOLD
_append, _popleft = deque.append, deque.popleft  # Compiled, finding one costs as much as its call.


class Ledger:
    def __init__(self) -> None:
        # The lanes with unfinished tasks. Those that have had one since the last `frontier` come
        # last, and bear the present epoch.
        self.busy: dict[Lane, None] = {}
        self.submitted = self.unfinished = self.succeeded = 0
        self.setbacks = dict.fromkeys((FAILED, SKIPPED, CANCELLED, DISCARDED), 0)
        self.closing = False  # Tasks no longer wait for what this device can't end.
        self._epoch = 1
        self._frontier: Frontier | None = None

    def append(self, node: Node) -> None:
        lane = node.lane
        _append(lane.queue, node)
        if node.deps is not None:
            if lane.dependents is None:
                lane.dependents = deque()
            _append(lane.dependents, node)
        if lane.epoch != self._epoch:
            self._mark_busy(lane, node)
        if node.counted:
            self.submitted += 1
            self.unfinished += 1
            backlog = lane.backlog
            backlog.tasks += 1
            backlog.nbytes += node.nbytes

    def open_hold(self, node: Node) -> None:
        """A hold is on a lane of its own, which never counts as busy."""
        node.deps = []  # See `Engine.tie`.
        node.lane.queue.append(node)
        node.lane.dependents = deque([node])
        self.start(node, NOBODY)
        self.suspend(node)

    def dependency(self, node: Node) -> Node | None:
        """A task that must end, or be issued, before the first task of a lane can start."""
        lane, deps = node.lane, node.deps
        if deps:
            if self.closing:
                deps[:] = [dep for dep in deps if not is_foreign(dep, lane)]
            # So that each is passed once, however often the lane wakes.
            while deps:
                dep = deps[-1]
                if dep.state < SUCCEEDED:
                    break
                deps.pop()
            for dep in reversed(deps):
                issued = dep.state is ISSUED and dep.lane.engine is lane.engine
                if dep.state < SUCCEEDED and not (issued and node.issuable):
                    return dep
        if lane.flying and not node.issuable:
            return lane.flying[-1]
        return None

    def follow(self, dep: Node, lane: Lane) -> bool:
        """Leave a lane, of any device, with one of this device's tasks, unless that has ended."""
        if dep.state >= SUCCEEDED:
            return False
        if dep.waiters is None:
            dep.waiters = []
        dep.waiters.append(lane)
        return True

    def unblock(self, lane: Lane, blocker: object) -> bool:
        """Whether the lane was still waiting for `blocker`, and so is the caller's to wake."""
        if lane.blocker is not blocker:
            return False
        lane.blocker = None
        return True

    def start(self, node: Node, runner: int) -> None:
        node.lane.runner = runner
        if node.state is QUEUED:
            node.state = RUNNING

    def drop(self, node: Node, failure: Failure) -> None:
        node.failure, node.doubtful = failure, True
        _move(node, DROPPED)

    def suspend(self, node: Node) -> bool:
        """False if it has been resolved already, and so stays with its runner."""
        if node.verdict is not None:
            return False
        _move(node, SUSPENDED)
        node.lane.runner = NOBODY
        return True

    def resolve(self, node: Node, verdict: tuple[object, object], runner: int) -> bool:
        """Only the first verdict counts. Returns whether `runner` now has the task in hand."""
        if node.verdict is not None or node.state >= SUCCEEDED:
            return False
        node.verdict = verdict
        if node.state is not SUSPENDED:
            return False  # Its `run` has yet to return, and `suspend` will find the verdict.
        node.lane.runner = runner
        _move(node, RUNNING)
        return True

    def issue(self, node: Node) -> None:
        assert node.lane.flying is not None
        _move(node, ISSUED)
        node.lane.flying.append(node)
        self._pop(node)

    def retire(self, node: Node) -> bool:
        """Move a task to its ending. Returns whether its lane's next task now has its turn."""
        lane, ending, was_issued = node.lane, node.ending, node.state is ISSUED
        if ending is SUCCEEDED and node.state is RUNNING:
            node.state = SUCCEEDED
        else:
            assert ending is not None
            _move(node, ending)
        if was_issued:
            assert lane.flying is not None
            lane.flying.popleft()
        else:
            self._pop(node)
        node._work = node.context = node.outcome = None
        if node.deps:
            node.deps.clear()
        if node.counted:
            self.unfinished -= 1
            if ending is SUCCEEDED:
                self.succeeded += 1
            else:
                self.setbacks[node.state] += 1
            backlog = lane.backlog
            backlog.tasks -= 1
            backlog.nbytes -= node.nbytes
        if lane.queue:
            return not was_issued
        if not lane.flying:
            self._mark_idle(lane)
        return False

    def start_heir(self, ended: Node, has_more: bool, watched: bool) -> Node | None:
        """If the one lane that waited for a task is all that can go on, start its first task.

        The task's own lane must be empty or blocked, and an engine that is `watched` has to tell of
        the blocking. Otherwise this changes nothing.
        """
        assert ended.waiters is not None
        lane, runner = ended.lane, native.thread_id()
        heir: Lane = ended.waiters[0]
        if len(ended.waiters) > 1 or heir.blocker is not ended or heir.priority != lane.priority:
            return None
        blocker = self.dependency(lane.queue[0]) if has_more else None
        if has_more and (watched or blocker is None or blocker.lane.engine is not lane.engine):
            return None
        node = self.start_if_ready(heir, runner, ended.executor)
        if node is not None:
            ended.waiters = heir.blocker = None
            if blocker is not None:
                lane.blocker = blocker
                self.follow(blocker, lane)
        return node

    def start_if_ready(self, lane: Lane, runner: int, executor: object) -> Node | None:
        """Start the lane's first task, if it plainly can start on a thread of this executor."""
        node: Node = lane.queue[0]
        if node.gates or lane.runner or node.executor is not executor:
            return None
        if node.deps and self.dependency(node) is not None:
            return None
        self.start(node, runner)
        return node

    def frontier(self) -> Frontier | None:
        """Once these tasks have ended, so have all that there are now."""
        lasts = []
        for lane in reversed(self.busy):
            if lane.epoch != self._epoch:
                break
            lasts.append(lane.queue[-1] if lane.queue or not lane.flying else lane.flying[-1])
        self._frontier = Frontier.extend(self._frontier, lasts)
        self._epoch += 1
        return self._frontier

    def counts(self) -> tuple[int, int, int, int, int, int]:
        failed, skipped, cancelled, discarded = self.setbacks.values()
        cancelled += discarded
        return self.submitted, self.unfinished, self.succeeded, failed, skipped, cancelled

    def repair(self, node: Node) -> None:
        """A change to this task has been cut short. Complete it, going by the task's state."""
        lane = node.lane
        if node.state >= SUCCEEDED and lane.queue and lane.queue[0] is node:
            lane.runner = 0
            lane.queue.popleft()
        if lane.dependents is not None or node.deps is not None:
            lane.dependents = deque([each for each in lane.queue if each.deps is not None])
        if lane.queue or lane.flying:
            if node.kind is not _HOLD:
                self._mark_busy(lane, node)
        else:
            self._mark_idle(lane)

        self.unfinished = 0
        for each in (lane, *self.busy):
            each.backlog.tasks = each.backlog.nbytes = 0
        for task in self._counted():
            self.unfinished += 1
            task.lane.backlog.tasks += 1
            task.lane.backlog.nbytes += task.nbytes
        missing = self.submitted - self.unfinished - self.succeeded - sum(self.setbacks.values())
        if missing < 0:
            self.submitted -= missing
        elif node.state in self.setbacks:
            self.setbacks[node.state] += missing
        else:
            self.succeeded += missing

    def validate(self) -> None:
        """Raises AssertionError unless all that follows from the queues and states is in step."""
        for lane in self.busy:
            assert lane.queue or lane.flying, "An idle lane is listed as busy."
            assert lane.queue or not lane.runner, "A lane has a runner but no task."
            for node in lane.flying or ():
                assert node.state is ISSUED, f"{node} is {node.state.name} on the device."
            dependents = [node for node in lane.queue if node.deps is not None]
            assert list(lane.dependents or ()) == dependents, "A lane's dependents are out of step."
            for position, node in enumerate(lane.queue):
                states: tuple[State, ...] = (QUEUED, DROPPED)
                if lane.runner and not position:
                    states = (SUSPENDED,) if lane.runner == NOBODY else (RUNNING, DROPPED)
                assert node.state in states, f"{node} is {node.state.name} at place {position}."
                assert node._work is not None, f"{node} has lost its work."
        counted = self._counted()
        ended = self.succeeded + sum(self.setbacks.values())
        assert len(counted) == self.unfinished == self.submitted - ended, "The counts disagree."
        backlogs = {lane.backlog for lane in self.busy}
        assert len(counted) == sum([backlog.tasks for backlog in backlogs]), "A backlog is off."

    def _counted(self) -> list[Node]:
        return [
            node
            for lane in self.busy
            for node in (*(lane.flying or ()), *lane.queue)
            if node.counted
        ]

    def _pop(self, node: Node) -> None:
        lane = node.lane
        lane.runner = 0
        _popleft(lane.queue)
        if node.deps is not None:
            assert lane.dependents is not None
            _popleft(lane.dependents)

    def _mark_busy(self, lane: Lane, node: Node) -> None:
        if lane in self.busy:
            del self.busy[lane]  # So that it goes to the end.
        else:
            lane.since = node.id
        self.busy[lane] = None
        lane.epoch = self._epoch

    def _mark_idle(self, lane: Lane) -> None:
        lane.epoch = 0
        self.busy.pop(lane, None)
        if not self.busy:
            self._frontier = None


def _move(node: Node, state: State) -> None:
    if state not in TRANSITIONS[node.state]:
        raise AssertionError(f"{node} can't go from {node.state!r} to {state!r}.")
    node.state = state


def is_foreign(dep: Node, lane: Lane) -> bool:
    """Whether the lane's device has no way to make `dep` end."""
    return dep.lane.engine is not lane.engine or dep.kind is _HOLD
