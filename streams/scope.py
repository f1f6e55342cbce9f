"""Scopes, which own tasks and see to it that no failure is lost."""

import os
import threading
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Self

from millstream.base.errors import UsageError
from millstream.streams import ambient
from millstream.streams.bridge import current_bridge, logger, uninterrupted
from millstream.streams.failure import Failure
from millstream.streams.node import Node, next_id
from millstream.streams.waiting import observe, until, worth_waiting_for
from millstream.tracing.records import Track

MOST_FAILURES = 100
_CROWD = 64


class Scope:
    """`async with ms.scope():` owns the tasks submitted inside, on every device that is open.

    Left normally, it waits for them and raises the failures that nobody has retrieved. Left by an
    exception, it cancels them, and waits only for those that a thread is running.
    """

    def __init__(self) -> None:
        self.id = 0  # Positive while it is open.
        self.parent: Scope | None = None
        self.nodes: list[Node] = []  # The loop's own.
        self._crowd = _CROWD
        self._entered = False
        self._pid = os.getpid()
        # Each unsettled failure, with its first task on each stream. Workers add to it.
        self._failures: dict[Failure, dict[Track, int]] = {}
        self._lock = threading.RLock()

    async def __aenter__(self) -> Self:
        if self._entered:
            raise UsageError("A scope can be entered only once. Call ms.scope() again.")
        self._entered = True
        self.id = next_id()
        self.parent = ambient.current().scope
        while self.parent is not None and not self.parent.id:
            self.parent = self.parent.parent
        ambient.update(scope=self)
        return self

    @uninterrupted
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._pid == os.getpid():  # A forked child has none of the tasks to wait for.
                await self.leave(error)
        finally:
            ambient.update(scope=self.parent)

    async def leave(self, error: BaseException | None) -> None:
        """Close the scope, after a body that raised `error` or else ended normally."""
        try:
            if isinstance(error, GeneratorExit):  # It may not wait.
                self.cancel()
            elif error is not None:
                await self._abort(error)
            else:
                await self._drain()
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            with self._lock:
                self.id = 0
                kept = sorted(self._failures.items(), key=lambda item: min(item[1].values()))
                failures = [failure for failure, _ in kept if not failure.settled]
                self._failures.clear()
            self._close()
            if error is not None:
                for failure in failures:
                    self._log(failure, "its scope was left by another exception")
        if error is None and failures:
            errors = [failure.retrieve() for failure in failures]
            raise BaseExceptionGroup("Tasks failed, and nothing awaited them", errors)

    def cancel(self) -> list[Node]:
        """Cancel all its tasks. Returns those that must be waited for all the same."""
        nodes = [node for node in self._unfinished() if not node.lane.core.stranded]
        # The last go first, so that none starts because the one before it has gone.
        for node in reversed(nodes):
            node.lane.core.cancel(node, abandon=True)
        return [node for node in nodes if not (node.dropped or node.is_marker)]

    async def _drain(self) -> None:
        try:
            await current_bridge().checkpoint()
            # Callbacks and async functions may submit more meanwhile.
            while nodes := self._outstanding():
                for node in reversed(nodes):
                    if node.callbacks or not (node.done or node.dropped):
                        await until(node, or_dropped=True)
        except GeneratorExit:
            self.cancel()
            raise
        except BaseException as error:
            await self._abort(error)
            raise

    async def _abort(self, error: BaseException) -> None:
        while nodes := self.cancel():
            if not worth_waiting_for(nodes, error):
                return
            for node in nodes:
                await until(node, shield=True)
        current_bridge().drain()  # The cancelled tasks' callbacks. What they submit is cancelled.
        for node in self.cancel():
            await until(node, shield=True)

    def _unfinished(self) -> list[Node]:
        return [node for node in self.nodes if not node.done]

    def _outstanding(self) -> list[Node]:
        current_bridge().drain()
        return [node for node in self.nodes if _is_outstanding(node)]

    def _close(self) -> None:
        for node in self.nodes:
            observe(node)
        self.nodes = []

    def enlist(self, node: Node) -> None:
        """Own a task, and now and then forget those that no longer matter."""
        self.nodes.append(node)
        if len(self.nodes) > self._crowd:
            self.nodes = [each for each in self.nodes if each.callbacks or not each.spent]
            self._crowd = max(_CROWD, 2 * len(self.nodes))

    def report(self, failure: Failure, node: Node) -> None:
        """`node` has ended in `failure`. From any thread."""
        if failure.settled or failure.excused is self:
            return
        with self._lock:
            is_open = self.id > 0
            if is_open and (failure in self._failures or len(self._failures) < MOST_FAILURES):
                if failure not in self._failures:
                    failure.scopes.append(self)
                firsts = self._failures.setdefault(failure, {})
                firsts[node.track] = min(node.id, firsts.get(node.track, node.id))
                if failure.settled:  # Just now, perhaps too early to tell this scope.
                    self.forget(failure)
                return
        heir = node.lane.core.owner(self)
        if not is_open and heir is not self:
            heir.report(failure, node)
        else:
            self._log(failure, f"its scope is closed or keeps {MOST_FAILURES} failures already")

    def failures(self) -> list[Failure]:
        """Those that it keeps now."""
        with self._lock:
            return list(self._failures)

    def forget(self, failure: Failure) -> None:
        with self._lock:
            self._failures.pop(failure, None)

    def raise_first(self, before: int, track: Track | None, origin: object) -> None:
        """Raise the earliest unsettled failure of the tasks on `track`, or else on the device."""
        with self._lock:
            covered = [
                (first, failure)
                for failure, firsts in self._failures.items()
                for each, first in firsts.items()
                if first < before and not failure.settled
                if (each.origin is origin if track is None else each is track)
            ]
        if covered:
            raise min(covered, key=lambda entry: entry[0])[1].retrieve()

    def _log(self, failure: Failure, reason: str) -> None:
        if not failure.logged:
            failure.logged = True
            logger.error("A task failed, and %s.", reason, exc_info=failure.error)


class RootScope(Scope):
    """A device's own scope. Leaving it ends every task on the device, whoever owns it."""

    def __init__(self, unfinished: Callable[[], Iterable[Node]]) -> None:
        super().__init__()
        self.id = next_id()
        self._all = unfinished

    def _unfinished(self) -> list[Node]:
        return sorted(self._all(), key=lambda node: node.id)

    def _outstanding(self) -> list[Node]:
        nodes = self._unfinished()
        # After the snapshot, so that a task which ended before it has its callbacks called.
        current_bridge().drain()
        # Its own list has the tasks with callbacks, which those may have submitted just now.
        nodes = [*(nodes or self._unfinished()), *self.nodes]
        return [node for node in nodes if _is_outstanding(node)]


def _is_outstanding(node: Node) -> bool:
    if node.dropped:
        return bool(node.callbacks) and any((node.callbacks or {}).values())
    return not node.done or bool(node.callbacks)


def scope() -> Scope:
    """`async with ms.scope():` owns the tasks that are submitted inside it."""
    return Scope()
