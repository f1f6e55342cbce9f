"""The ordering core: it alone decides when a task is ready, skipped or over.

The loop's thread submits, and back ends call `begin` and `execute`. They share no lock per task,
which would make them take turns at the GIL: see `handover`. That relies on the GIL itself, which
makes single reads, writes and `+=` of an int atomic and ordered.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from threading import get_ident
from typing import Any

from millstream.base.errors import ClosedError, QueueFullError, UsageError
from millstream.base.sites import Site
from millstream.memory.history import conflicts, record, record_alone
from millstream.streams import ambient, handover
from millstream.streams.bridge import Bridge, uninterrupted
from millstream.streams.error_hook import ErrorHook
from millstream.streams.executor import Executor
from millstream.streams.failure import Failure, inherited
from millstream.streams.handover import lock
from millstream.streams.locals import WorkerLocals
from millstream.streams.node import Lane, Node, causes_of
from millstream.streams.outcomes import conclude, fail, perform
from millstream.streams.precedence import Horizon, link
from millstream.streams.races import RaceChecker
from millstream.streams.recording import Recorder
from millstream.streams.scope import RootScope, Scope
from millstream.streams.waiting import fire
from millstream.streams.work import POOL, Work
from millstream.tracing import records
from millstream.tracing.records import Origin, State, Track

_logs = records.active
_current = ambient.current
_MOST_STEPS_ON_LOOP = 64


class Core:
    """One device's tasks."""

    # With this many attributes and no slots, CPython would look each one up in a dict.
    __slots__ = (
        *("__weakref__", "asynchronous", "born", "bridge", "busy", "closing", "debug"),
        *("endings", "error_hook", "executor", "fault", "home", "horizon", "host_track"),
        *("inline", "locals", "max_tasks", "now", "on_block", "on_failure", "origin", "pid"),
        *("promised", "queued", "races", "recorder", "root", "stranded", "submitted"),
        *("succeeded", "thread", "troubled", "why_closed"),
    )

    def __init__(
        self,
        executor: Executor,
        bridge: Bridge,
        origin: Origin,
        *,
        explicit: bool,
        debug: bool,
        max_tasks: int,
    ) -> None:
        self.executor = executor
        self.asynchronous = executor.asynchronous
        self.now = executor.now
        self.bridge = bridge
        self.origin = origin
        self.host_track = Track(origin, "host", concurrent=True)
        self.races = RaceChecker() if explicit else None
        self.horizon = Horizon()
        self.root = RootScope(self.unfinished)
        self.born = self.root.id
        self.home = get_ident()
        self.pid = os.getpid()
        self.thread: int | None = self.home  # None once it takes no more tasks.
        self.closing = False  # All its tasks are cancelled, and wait for no other device.
        self.fault: Failure | None = None  # Of the device itself. It fails every later task.
        self.on_failure: Callable[[Failure, Node], None] | None = None  # Only looks on.
        self.on_block: Callable[[Lane], None] | None = None  # A lane has begun to wait.
        self.why_closed: str | None = None  # If not by its owner.
        self.stranded = False  # It has ended, with tasks that never may: none can be waited for.
        self.error_hook: ErrorHook | None = None
        self.recorder: Recorder | None = None  # Takes the submits while a graph is recorded.
        self.debug = debug
        self.max_tasks = max_tasks
        self.submitted = self.queued = 0
        self.endings: dict[State, int] = {"failed": 0, "skipped": 0, "cancelled": 0}
        self.succeeded = 0  # Worked out by `statistics`, which keeps the highest here.
        self.busy: dict[Lane, None] = {}  # Those with unfinished tasks. A set's order would vary.
        self.locals = WorkerLocals()
        self.promised: set[Future[Any]] = set()  # To other threads, and not yet kept.
        self.inline = executor.inline and not executor.asynchronous
        self.troubled = False  # Whether any task has failed. Until then no byte is marked.
        executor.start(self)

    # Submitting, on the loop's thread.

    def check_thread(self) -> None:
        if os.getpid() != self.pid:
            raise UsageError("This device was opened before a fork. Open a new one in the child.")
        if get_ident() != self.home:
            raise UsageError(
                "A device belongs to the thread of its event loop. "
                "From another thread, use stream.submit_threadsafe()."
            )

    def check_open(self) -> None:
        if self.thread != get_ident():
            self.check_thread()
            raise ClosedError(
                self.why_closed or "The device is closed. Use it inside its `async with` block."
            )

    def owner(self, scope: Scope | None) -> Scope:
        """The nearest open scope from `scope` outwards, not looking beyond the device."""
        while scope is not None and not scope.id:
            scope = scope.parent
        return scope if scope is not None and scope.id > self.born else self.root

    def lone_lane(self) -> Lane:
        """A lane for one task that is on no stream."""
        return Lane(self, self.host_track)

    def preflight(self, work: Work, lane: Lane, site: Site, after: Sequence[Node]) -> None:
        """Raise now if `submit` would, for a launch that first submits other tasks."""
        if self.races is not None:
            self.races.check(work, lane, site, conflicts(lane, work.reads, work.writes), after)
        if self.queued + 1 >= self.max_tasks:
            raise self._full()

    @uninterrupted
    def submit(self, work: Work, lane: Lane, site: Site, after: Sequence[Node] = ()) -> Node:
        """Put work on a lane, behind `after` and behind all that it conflicts with."""
        if self.thread != get_ident():
            self.check_open()
        if self.recorder is not None:
            raise self.recorder.refuse(work, site)
        if self.queued >= self.max_tasks and work.is_task and not work.exempt:
            raise self._full()
        around = _current()
        scope = self.root if around.scope is None else self.owner(around.scope)
        reads, writes = work.reads, work.writes
        node = Node(work, lane, site, scope)
        earlier: Sequence[Node] = ()
        if self.races is not None and work.is_task:
            if earlier := conflicts(lane, reads, writes):
                self.races.check(work, lane, site, earlier, after)
            self.races.admit(node, work, earlier, after)
            record(node, reads, writes)
        else:
            # A checked task may be ordered through this one. The pool's waits depend on timing.
            if after and work.label is not POOL:
                link(node, after)
            if not (len(writes) == 1 and record_alone(node, reads, writes[0])):
                earlier = conflicts(lane, reads, writes)
                record(node, reads, writes)
        if _logs:
            node.span = around.span
            node.causes = causes_of(node, earlier, after) if earlier or after else ()
            node.submitted = self.now()
            for log in _logs:
                log.tasks.append(node)
        if earlier or after:
            node.deps = [dep for dep in (*earlier, *after) if not dep.done]
        is_task = work.is_task

        if work.cheap and lane.idle and self.inline and not (node.deps or lane.queue or lane.gate):
            # All that could come before it is over, and nothing can wait for it yet.
            node.started = node.submitted
            perform(self, node, work)
            node.ended = self.now()
            work.release()
            node.work = None
            node.done = True
            if self.races is not None and is_task and scope is not self.root:
                node.scope.enlist(node)
        else:
            self._enqueue(node, work, is_task)
        self.submitted += is_task  # Last, so that no other thread takes it for a success.
        if self.debug and node.state == "failed" and work.failure is not None:
            raise work.failure.retrieve()
        return node

    def _enqueue(self, node: Node, work: Work, is_task: bool) -> None:
        lane = node.lane
        work.context = copy_context()
        if is_task:
            self.queued += 1
            backlog = lane.backlog
            backlog.tasks += 1
            backlog.nbytes += node.label.nbytes
            if node.scope is not self.root:
                node.scope.enlist(node)
        lane.queue.append(node)
        if lane.idle and handover.claim(lane):
            self.advance(lane)

    def adopt_callback(self, node: Node) -> None:
        """Have the task's scope wait for a callback, as it may have forgotten the task itself."""
        scope = node.scope
        if scope is self.root or (scope.id and (node.done or node.is_marker)):
            scope.enlist(node)

    def _full(self) -> QueueFullError:
        return QueueFullError(
            f"The device holds {self.queued:,} unfinished tasks, its limit. Let them drain with "
            "`await stream.throttle(n)`, or raise open_device(max_tasks=...)."
        )

    def advance(self, lane: Lane) -> None:
        """On the loop's thread, which holds the lane: do what needs no worker, then pass it on."""
        lanes = [lane]
        for _ in range(_MOST_STEPS_ON_LOOP if self.executor.inline or self.debug else 0):
            if not lanes:
                return
            lane = lanes.pop()
            if lane.core is not self:
                lane.core.executor.wake(lane)
            elif lane.queue and not (self.debug or self.suits_loop(lane.queue[0])):
                if self._is_ready(lane.queue[0]):
                    self.executor.wake(lane)
            elif (node := self.begin(lane)) is not None:
                woken = self.execute(node)
                if woken is not None:
                    lanes += (*woken, lane)
        for lane in lanes:
            lane.core.executor.wake(lane)

    def suits_loop(self, node: Node) -> bool:
        """Whether `advance` would take this task's step itself."""
        work = node.work
        assert work is not None
        if self.asynchronous:  # Only the executor can issue a task.
            return self.executor.inline and not work.native and (work.light or node.dropped)
        return self.inline and (work.cheap or work.light or node.dropped)

    @uninterrupted
    def cancel(self, node: Node, *, abandon: bool = False) -> bool:
        """Drop a task that hasn't started, or tell one that has. Returns whether it ends so."""
        work = node.work
        if work is None or node.done or node.is_marker:
            return False
        if node.dropped:
            return True
        failure = Failure.cancellation(node)
        with lock:
            # `begin` sets the state and then reads this flag, so one of us sees the other.
            node.cancel_requested = True
            if node.state == "queued":
                work.failure = failure
                node.hides = self.races.hidden_by(work) if self.races else ()
                node.dropped = True
        if not node.dropped:
            return work.interrupt(node, abandon=abandon)
        work.forgo(node, failure)
        if node.callbacks:
            self.bridge.post(fire, node)
        return True

    def unfinished(self) -> Iterator[Node]:
        for lane in list(self.busy):
            yield from lane.unfinished()

    def cut_loose(self) -> None:
        """With every task cancelled, stop waiting for what is not this device's to end."""
        self.closing = True
        for lane in list(self.busy):
            if handover.unblock_from_foreign(lane):
                self.executor.wake(lane)

    # Running, on whichever thread holds the lane.

    def begin(self, lane: Lane) -> Node | None:
        """Start the lane's next task. If there is none that can start, the lane is given up."""
        queue = lane.queue
        if not queue and handover.rest(lane):
            return None
        node = queue[0]
        work = node.work
        assert work is not None
        if (node.deps or lane.flying or work.gates or lane.gate) and not self._is_ready(node):
            return None
        node.state = "running"
        if node.cancel_requested:
            with lock:  # Let `cancel` finish deciding.
                pass
        if node.submitted is not None:
            node.started = self.now()
        return node

    def _is_ready(self, node: Node) -> bool:
        """If not, its lane is left with what it waits for."""
        lane, work = node.lane, node.work
        assert work is not None
        issue = self.asynchronous and work.native
        if self.closing:  # The executor reads these too.
            node.deps = [dep for dep in node.deps if not handover.is_foreign(dep, lane)]
        deps: Any = node.deps
        while deps and deps[-1].done:  # So that each is passed once, however often the lane wakes.
            deps.pop()
        for dep in reversed(deps):
            if not dep.done and handover.block(lane, dep, issued_will_do=issue):
                return False
        # A task that won't run has nothing to issue, so it holds its place on the host instead.
        doubtful = self.troubled or work.inputs
        if issue and (node.dropped or (doubtful and (self.fault or inherited(work)))):
            work.native = False
            return self._is_ready(node)
        if lane.flying and not issue:
            for dep in list(lane.flying)[-1:]:
                if handover.block(lane, dep, issued_will_do=False):
                    return False
        return not (work.gates or lane.gate) or node.dropped or handover.enter_gates(node, work)

    def execute(self, node: Node) -> Sequence[Lane] | None:
        """Run or skip a task that has begun.

        Returns the lanes that this has unblocked, which the caller now holds, along with its own.
        Returns None if the task goes on without a thread, and has kept the lane.
        """
        work = node.work
        assert work is not None
        if perform(self, node, work):
            with lock:
                work.suspended = True
                if work.outcome is None:
                    return None
            conclude(self, node, work, *work.outcome)
        elif self.asynchronous and work.native:
            # Even if it failed: it may have issued part of its work, and must keep its place.
            return self._issue(node)
        return self._retire(node, work, pop=True)

    def call(self, node: Node) -> object:
        """Run the task's work, for `Executor.run`."""
        work = node.work
        assert work is not None and work.context is not None
        return work.context.run(work.run, node)

    def report(self, failure: Failure, node: Node) -> None:
        if self.error_hook is not None and self.owner(node.scope) is self.root:
            self.error_hook.report(failure, node)
        else:
            node.scope.report(failure, node)
        if self.on_failure is not None:
            self.on_failure(failure, node)

    def resolve(
        self, node: Node, result: object = None, error: BaseException | None = None
    ) -> bool:
        """End a PENDING task, from any thread. Only the first call counts, and returns True."""
        with lock:
            work = node.work
            if work is None or work.outcome is not None:
                return False
            work.outcome = result, error
            if not work.suspended:
                return True  # Its `run` has yet to return, and `execute` will take it from there.
        conclude(self, node, work, result, error)
        self.pass_on([*self._retire(node, work, pop=True), node.lane])
        return True

    pass_on = staticmethod(handover.pass_on)

    def _issue(self, node: Node) -> Sequence[Lane]:
        lane = node.lane
        assert lane.flying is not None
        if node.state == "ok":
            node.state = "running"
        lane.flying.append(node)
        lane.queue.popleft()
        node.issued = True
        return handover.unblock(node) if node.blocked else ()

    def fail_device(self, node: Node, error: BaseException) -> Failure:
        """The device itself has faulted, as found at this task. No task will run any more."""
        self.fault = self.fault or Failure.of(error, node)
        self.troubled = True
        return self.fault

    def complete(self, node: Node, error: BaseException | None = None) -> None:
        """An asynchronous device has completed an issued task, or has faulted with `error`."""
        work, lane = node.work, node.lane
        assert work is not None and lane.flying
        fault = None if error is None else self.fail_device(node, error)
        if work.failure is None:  # One that failed at issue has been reported already.
            if fault is None:
                node.state = "ok"
            else:
                fail(self, node, work, fault, "failed")
        woken = self._retire(node, work, pop=False)
        handover.land(lane)
        self.pass_on(woken)

    def _retire(self, node: Node, work: Work, *, pop: bool) -> Sequence[Lane]:
        lane = node.lane
        if node.ended is None:  # An asynchronous device may have given its own time.
            node.ended = self.now()
        work.release()
        work.context = node.work = None
        node.deps = ()
        backlog = lane.backlog
        if work.is_task:
            self.queued -= 1
            backlog.nbytes -= node.label.nbytes
            backlog.tasks -= 1
        node.done = True
        if node.callbacks:
            self.bridge.post(fire, node)
        if pop:  # Only now, so that an empty lane means that its callbacks have been posted.
            lane.queue.popleft()
        if (watcher := backlog.watcher) is not None:
            watcher()
        woken = handover.unblock(node) if node.blocked else ()
        if work.gates or lane.gate:
            woken = [*woken, *handover.leave_gates(node, work)]
        return woken

    def end_hold(self, hold: Node) -> None:
        """End a node that is on no lane's queue, and stands only for a use of memory."""
        hold.work = None
        hold.done = True
        if hold.blocked:
            self.pass_on(handover.unblock(hold))
