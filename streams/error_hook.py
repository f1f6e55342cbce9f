"""`on_error`: the last stop of a failure that no scope or waiter will see to."""

from collections.abc import Callable

from millstream.base.log import log_error, logger
from millstream.base.native import Lock
from millstream.streams.checks import deadlock
from millstream.streams.engine.core import Node
from millstream.streams.engine.failure import Failure, set_context
from millstream.streams.loop.bridge import Bridge

_MOST_SEARCHED = 1000  # With more tasks queued, a flood of failures would take quadratic time.


class ErrorHook:
    """Stands in for the device's scope, so that failures don't pile up until the device closes."""

    def __init__(self, on_error: Callable[[BaseException], object], bridge: Bridge) -> None:
        self._on_error = on_error
        self._bridge = bridge
        self._lock = Lock()
        # Those not yet reported, each with the task that raised it and those that it has skipped.
        self._pending: dict[Failure, list[Node]] = {}
        self._closed = False

    def report(self, failure: Failure, node: Node) -> None:
        """From any thread."""
        if failure.settled or failure.excused is node.owner:
            return
        is_new = self._lock.call(self._keep, failure, node)
        if self._closed:
            self.close()
        elif is_new:
            self._bridge.post(self._after_callbacks, failure, node)

    def close(self) -> None:
        """The loop may never run again, so from now on failures are logged."""
        self._closed = True
        for failure in self._pending.copy():
            if self._lock.call(self._pending.pop, failure, None) is None:
                continue
            if not (failure.settled or failure.logged):
                failure.logged = True
                log_error("A task failed as its device closed.", error=failure.error)

    def _keep(self, failure: Failure, node: Node) -> bool:
        nodes = self._pending.setdefault(failure, [])
        nodes.append(node)
        return len(nodes) == 1

    def _after_callbacks(self, failure: Failure, node: Node) -> None:
        if node.done or node.dropped:
            node.fire()
            self._deliver(failure)
        else:
            node.watch(lambda: self._deliver(failure))

    def _deliver(self, failure: Failure) -> None:
        nodes = self._pending.get(failure)
        if nodes is None:
            return
        seen = len(nodes)
        if not failure.settled and any(node in (node.engine.root.awaited or ()) for node in nodes):
            # The waiter is about to resume. Should it be cancelled first, the failure is ours.
            self._bridge.post(self._deliver, failure)
            return
        if not failure.settled and (reader := self._awaited_reader(failure, seen)):
            reader.watch(lambda: self._deliver(failure))
            return
        self._lock.call(self._pending.pop, failure, None)
        if not failure.settled:
            try:
                self._on_error(failure.retrieve())
            except Exception as error:
                if error.__context__ is None and error is not failure.error:
                    set_context(error, failure.error)
                logger.exception("on_error itself failed.")

    def _awaited_reader(self, failure: Failure, seen: int) -> Node | None:
        """A task that the failure is about to skip, on its way to one that is awaited."""

        def is_next(node: Node) -> bool:
            return node.engine.inherited(node) is failure

        skipped = self._pending.get(failure)
        if skipped is None:
            return None
        engine = skipped[0].engine
        if engine.counts()[1] <= _MOST_SEARCHED:
            for target in engine.root.awaited or ():
                if (path := deadlock.find_path(target, is_next)) is not None:
                    return path[-1][0] if path else target
        # A worker may have skipped more during the search, behind its back.
        return skipped[-1] if len(skipped) > seen else None
