"""`on_error`: the last stop of a failure that no scope or waiter will see to."""

import threading
from collections.abc import Callable

from millstream.streams import deadlock
from millstream.streams.bridge import Bridge, logger
from millstream.streams.failure import Failure, inherited
from millstream.streams.node import Node
from millstream.streams.waiting import fire, watch

_MOST_SEARCHED = 1000  # With more tasks queued, a flood of failures would take quadratic time.


class ErrorHook:
    """Stands in for the device's scope, so that failures don't pile up until the device closes."""

    def __init__(self, on_error: Callable[[BaseException], object], bridge: Bridge) -> None:
        self._on_error = on_error
        self._bridge = bridge
        self._lock = threading.Lock()
        # Those not yet reported, each with the task that raised it and those that it has skipped.
        self._pending: dict[Failure, list[Node]] = {}
        self._closed = False
        self.awaited: dict[Node, None] = {}  # The tasks that the loop is waiting for.

    def report(self, failure: Failure, node: Node) -> None:
        """From any thread."""
        if failure.settled or failure.excused is node.scope:
            return
        with self._lock:
            nodes = self._pending.setdefault(failure, [])
            nodes.append(node)
            is_new = len(nodes) == 1
        if self._closed:
            self.close()
        elif is_new:
            self._bridge.post(self._after_callbacks, failure, node)

    def close(self) -> None:
        """The loop may never run again, so from now on failures are logged."""
        self._closed = True
        with self._lock:
            pending, self._pending = self._pending, {}
        for failure in pending:
            if not (failure.settled or failure.logged):
                failure.logged = True
                logger.error("A task failed as its device closed.", exc_info=failure.error)

    def _after_callbacks(self, failure: Failure, node: Node) -> None:
        if node.done or node.dropped:
            fire(node)
            self._deliver(failure)
        else:
            watch(node, lambda: self._deliver(failure))

    def _deliver(self, failure: Failure) -> None:
        nodes = self._pending.get(failure)
        if nodes is None:
            return
        seen = len(nodes)
        if not failure.settled and any(node.awaited for node in nodes):
            # The waiter is about to resume. Should it be cancelled first, the failure is ours.
            self._bridge.post(self._deliver, failure)
            return
        if not failure.settled and (reader := self._awaited_reader(failure, seen)):
            watch(reader, lambda: self._deliver(failure))
            return
        with self._lock:
            self._pending.pop(failure, None)
        if not failure.settled:
            try:
                self._on_error(failure.retrieve())
            except Exception as error:
                if error.__context__ is None and error is not failure.error:
                    error.__context__ = failure.error
                logger.exception("on_error itself failed.")

    def _awaited_reader(self, failure: Failure, seen: int) -> Node | None:
        """A task that the failure is about to skip, on its way to one that is awaited."""

        def is_next(node: Node) -> bool:
            work = node.work
            return work is not None and inherited(work) is failure

        skipped = self._pending.get(failure)
        if skipped is None:
            return None
        if skipped[0].lane.core.queued <= _MOST_SEARCHED:
            for target in self.awaited:
                if (path := deadlock.find_path(target, is_next)) is not None:
                    return path[-1][0] if path else target
        # A worker may have skipped more during the search, behind its back.
        return skipped[-1] if len(skipped) > seen else None
