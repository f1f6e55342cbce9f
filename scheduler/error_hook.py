"""`on_error`: the last stop of a failure that no scope or waiter will see to."""

from collections.abc import Callable

from millstream.streams.core import Core
from millstream.streams.failure import Failure
from millstream.streams.node import Node


class ErrorHook:
    def __init__(self, core: Core, on_error: Callable[[BaseException], object]) -> None:
        self._core = core
        self._on_error = on_error

    def offer(self, failure: Failure, node: Node) -> None:
        """From any thread."""
        core = self._core
        if failure.settled or failure.excused is node.scope:
            return
        if core.owner(node.scope) is core.root:
            core.bridge.post(self._report, failure, node)

    def _report(self, failure: Failure, node: Node) -> None:
        if not (failure.settled or node.awaited):
            try:
                self._on_error(failure.retrieve())
            except BaseException as error:
                self._core.root.report(Failure.of(error, node, "on_error, for"), node)
