"""A function that blocks its worker on the future of another task, and may so wait for ever.

Most such waits are brief. One that isn't has the loop look, now and then, for a cycle through it,
and for whether every worker is waiting likewise for a task that needs one.
"""

import threading

from millstream.base.errors import DeadlockError
from millstream.streams.checks.deadlock import Await, find_path, name
from millstream.streams.engine.core import Node, running
from millstream.streams.engine.work import QUEUED, Placement
from millstream.streams.loop.bridge import always
from millstream.streams.loop.threadsafe import TaskFuture

_FIRST_LOOK, _LONGEST_PAUSE = 0.02, 1.0  # Seconds.

_waits: dict["_Wait", Node] = {}  # Each with the task that it is for.


def wait_on_worker(future: TaskFuture) -> None:
    """On a task's own thread, wait for the future or raise DeadlockError. On others, return."""
    waiter = running.get()
    if waiter is None or not _runs_here(waiter):
        return
    wait, bridge, pause = _Wait(waiter), waiter.engine.bridge, _FIRST_LOOK
    future.add_done_callback(lambda _: wait.over.set())
    while not wait.over.wait(pause):
        bridge.post(wait.look, future)
        pause = min(2 * pause, _LONGEST_PAUSE)
    if pause != _FIRST_LOOK:
        bridge.post(wait.end)
    if wait.problem is not None:
        raise DeadlockError(wait.problem)


def _runs_here(node: Node) -> bool:
    return threading.get_ident() in (node.runner, _guest(node)[1])


def _guest(node: Node) -> tuple[object, int]:
    work = node.work
    return (None if work is None else work.guest()) or (None, 0)


def _threads_of(node: Node) -> object:
    """The executor whose thread it takes."""
    theirs = _guest(node)[0]
    return node.executor if theirs is None else theirs


class _Wait:
    """Its methods are called on the loop's thread."""

    def __init__(self, waiter: Node) -> None:
        self.waiter = waiter
        self.over = threading.Event()
        self.problem: str | None = None
        self._await: Await | None = None

    def look(self, future: TaskFuture) -> None:
        if future.node is None or self.over.is_set():
            return
        try:
            if self._await is None:
                self._await = Await(self.waiter, future.node, always)
                self._await.begin()
                _waits[self] = future.node
            elif self._await.needs_review:
                self._await.review()
            self._check_workers()
        except DeadlockError as error:
            self.problem = str(error)
            self.end()
            self.over.set()

    def end(self) -> None:
        _waits.pop(self, None)
        if self._await is not None:
            self._await.end()

    def _check_workers(self) -> None:
        threads = _threads_of(self.waiter)
        is_ours = threads is self.waiter.executor

        def needs_worker(node: Node) -> bool:
            if not is_ours:
                return _guest(node) == (threads, 0)
            suits_loop = node.placement in (Placement.SPOT, Placement.LOOP) and not node.issuable
            return node.executor is threads and node.state is QUEUED and not suits_loop

        targets = [
            target
            for wait, target in _waits.copy().items()
            if _threads_of(wait.waiter) is threads and not wait.over.is_set()
        ]
        if is_ours:
            exhausted = self.waiter.executor.is_exhausted(len(targets))
            remedy = "raise open_device(workers=...)"
        else:  # Of other executors than the standard library's, the size is unknown.
            exhausted = len(targets) == getattr(threads, "_max_workers", None)
            remedy = "give the executor more threads"
        if self not in _waits or not exhausted:
            return
        if all(find_path(target, needs_worker) is not None for target in targets):
            raise DeadlockError(
                f"{self.waiter} waits for a task that needs a worker, and so do all {len(targets)} "
                f"tasks that have one.\n  {name(self.waiter)}\n    waits for {name(_waits[self])}\n"
                f"Make the outer function async and await the inner task, or {remedy}."
            )
