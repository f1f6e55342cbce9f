"""Scopes, which own tasks and see to it that no failure is lost."""

import os
import weakref
from collections.abc import Callable
from threading import get_ident
from types import TracebackType
from typing import Self

from millstream.base.errors import UsageError
from millstream.base.log import log_error
from millstream.base.native import Lock
from millstream.streams import ambient
from millstream.streams.engine.core import Node, Owner, current_owner, next_id
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.work import FAILED
from millstream.streams.error_hook import ErrorHook
from millstream.streams.loop.current import current_bridge
from millstream.streams.loop.interrupts import uninterrupted
from millstream.streams.wait import until, worth_waiting_for
from millstream.tracing.record.records import Track

MOST_FAILURES = 100


class Scope(Owner):
    """`async with ms.scope():` owns the tasks submitted inside, on every device that is open.

    Left normally, it waits for them and raises the failures that nobody has retrieved. Left by an
    exception, it cancels them, and waits only for those that a thread is running.
    """

    def __init__(self, why_aborted: str = "its scope was left by another exception") -> None:
        self._why_aborted = why_aborted  # For the log.
        self._entered = False
        self._pid = os.getpid()
        # Each unsettled failure, with its first task on each stream. Workers add to it.
        self._failures: dict[Failure, dict[Track, int]] = {}
        self._lock = Lock()  # For adding to that, and for closing.

    async def __aenter__(self) -> Self:
        self.open()
        current_owner.set(self)
        return self

    def open(self) -> None:
        """It owns what is submitted while it is the `current_owner`, until `leave`."""
        if self._entered:
            raise UsageError("A scope can be entered only once. Call ms.scope() again.")
        self._entered = True
        self.id, self.thread = next_id(), get_ident()
        self.parent = current_owner.get()
        while self.parent is not None and not self.parent.id:
            self.parent = self.parent.parent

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
            current_owner.set(self.parent)

    async def leave(self, error: BaseException | None) -> None:
        """Close the scope, after a body that raised `error` or else ended normally."""
        aborted = error is not None
        try:
            if isinstance(error, GeneratorExit):  # It may not wait.
                self.cancel()
            elif error is not None:
                await self._abort(error)
            else:
                await self._drain()
        except BaseException:
            aborted = True
            raise
        finally:
            kept = sorted(
                self._lock.call(self._seal).items(), key=lambda item: min(item[1].values())
            )
            failures = [failure for failure, _ in kept if not failure.settled]
            self._close()
            if aborted:
                for failure in failures:
                    self._log(failure, self._why_aborted)
        if failures and not aborted:
            errors = [failure.retrieve() for failure in failures]
            raise BaseExceptionGroup("Tasks failed, and nothing awaited them", errors)

    def cancel(self) -> list[Node]:
        """Cancel all its tasks. Returns those that must be waited for all the same."""
        for context in ambient.neighbours():
            context.engine.asked()
        nodes = [node for node in self._unfinished() if not node.engine.halted]
        # The last go first, so that none starts because the one before it has gone.
        for node in reversed(nodes):
            node.engine.cancel(node, True)
        return [node for node in nodes if not (node.dropped or node.is_marker)]

    async def wait(self) -> None:
        """Wait for its tasks and their callbacks, which may submit more meanwhile."""
        await current_bridge().checkpoint()
        while nodes := self._outstanding():
            for node in reversed(nodes):
                if node.callbacks or not (node.done or node.dropped):
                    await until(node, or_dropped=True)

    async def _drain(self) -> None:
        try:
            await self.wait()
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
            node.engine.see(node)
        self.nodes = []

    def report(self, failure: Failure, node: Node) -> None:
        if failure.settled or failure.excused is self:
            return
        was_open, kept = self._lock.call(self._keep, failure, node)
        if kept:
            if failure.settled:  # Just now, perhaps too early to tell this scope.
                self._forget(failure)
        elif not was_open and (outer := node.engine.owner(self)) is not self:
            outer.report(failure, node)
        else:
            self._log(failure, f"its scope is closed or keeps {MOST_FAILURES} failures already")

    def failures(self) -> list[Failure]:
        """Those that it keeps now."""
        return list(self._failures.copy())

    def first_failure(self, before: int, track: Track | None, origin: object) -> Failure | None:
        """The earliest unsettled one of the tasks on `track`, or else on the device."""
        covered = [
            (first, failure)
            for failure, firsts in self._failures.copy().items()
            for each, first in firsts.copy().items()
            if first < before and not failure.settled
            if (each.origin is origin if track is None else each is track)
        ]
        return min(covered, key=lambda entry: entry[0])[1] if covered else None

    def _keep(self, failure: Failure, node: Node) -> tuple[bool, bool]:
        """Returns whether the scope is open, and whether it keeps the failure."""
        firsts = self._failures.get(failure)
        if not self.id or (firsts is None and len(self._failures) >= MOST_FAILURES):
            return self.id > 0, False
        if firsts is None:
            failure.keepers.append(self._forget)
            self._failures[failure] = {node.track: node.id}
        else:
            firsts[node.track] = min(node.id, firsts.get(node.track, node.id))
        return True, True

    def _forget(self, failure: Failure) -> None:
        self._failures.pop(failure, None)

    def _seal(self) -> dict[Failure, dict[Track, int]]:
        self.id = 0
        kept, self._failures = self._failures, {}
        return kept.copy()

    def _log(self, failure: Failure, reason: str) -> None:
        if not failure.logged:
            failure.logged = True
            log_error("A task failed, and %s.", reason, error=failure.error)


class RootScope(Scope):
    """A device's own scope. Leaving it ends every task on the device, whoever owns it."""

    def __init__(self, unfinished: Callable[[], list[Node]], hook: ErrorHook | None) -> None:
        super().__init__()
        self.id = next_id()
        self.hook = hook
        self.awaited = None if hook is None else {}
        self.on_second_round: Callable[[], None] = lambda: None
        """Called when the tasks that it had as it was left are over."""
        self._all = unfinished
        self._rounds = 0
        self._disowned = weakref.WeakSet[Node]()

    def report(self, failure: Failure, node: Node) -> None:
        if self.hook is None:
            self.log_if_disowned(failure, node)
            super().report(failure, node)
        else:
            self.hook.report(failure, node)

    def disown(self, node: Node) -> None:
        """Nobody awaits the task any more, so no `synchronize` or close is to raise its failure."""
        if self.hook is None:
            self._disowned.add(node)

    def log_if_disowned(self, failure: Failure, node: Node) -> None:
        """From any thread. A task that was only skipped has another's failure, which stays."""
        if node.ending is FAILED and node in self._disowned and not failure.settled:
            failure.retrieve()
            self._log(failure, "the call that awaited it had been cancelled")

    def adopt_callback(self, node: Node) -> None:
        self.enlist(node)

    def report_unread(self, error: BaseException, node: Node) -> bool:
        engine = node.engine
        if self.hook is None or not engine.is_open:
            return False
        engine.bridge.post(self.hook.report, Failure(error), node)
        return True

    def cancel(self) -> list[Node]:
        self._count_round()
        return super().cancel()

    def _count_round(self) -> None:
        self._rounds += 1
        if self._rounds == 2:
            self.on_second_round()

    def _unfinished(self) -> list[Node]:
        return self._all()

    def _outstanding(self) -> list[Node]:
        self._count_round()
        nodes = self._unfinished()
        # After the snapshot, so that a task which ended before it has its callbacks called.
        current_bridge().drain()
        # Its own list has the tasks with callbacks, which those may have submitted just now.
        nodes = [*(nodes or self._unfinished()), *self.nodes]
        return [node for node in nodes if _is_outstanding(node)]


def first_failure(engine: Engine, before: int, track: Track | None) -> Failure | None:
    """What a `synchronize` raises, of the failures that the caller's scope keeps."""
    owner = engine.owner(current_owner.get())
    return owner.first_failure(before, track, engine.origin) if isinstance(owner, Scope) else None


def _is_outstanding(node: Node) -> bool:
    if node.dropped:
        return bool(node.callbacks) and any((node.callbacks or {}).values())
    return not node.done or bool(node.callbacks)


def scope() -> Scope:
    """`async with ms.scope():` owns the tasks that are submitted inside it."""
    return Scope()
