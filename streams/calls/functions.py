"""The base of the tasks that do more with a function than the native core's plain call does."""

from collections.abc import Callable
from types import CoroutineType
from typing import Any

from millstream.streams.calls.continuation import Continuation
from millstream.streams.core import Arguments, function_label, mark_running, name_of
from millstream.streams.engine.core import Node
from millstream.streams.engine.work import PENDING, Kind, Placement, Work


def _nothing(*args: object) -> None:
    """Takes the place of a function, whose closure may hold buffers, once it has run."""


class FunctionWork(Work):
    """Runs on a worker."""

    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, placement: Placement
    ) -> None:
        label = function_label(name_of(function), tuple(arguments.layouts), arguments.nbytes)
        super().__init__(label, Kind.FUNCTION, placement, arguments.reads, arguments.writes)
        self.inputs = arguments.inputs
        self._function = function
        self._arguments = arguments
        self._continuation: Continuation | None = None

    def run(self, node: Node) -> object:
        mark_running(node)
        return self.conclude(node, self._arguments.call(self._function))

    def conclude(self, node: Node, result: Any) -> object:
        """What `run` is to return, now that the function has."""
        if type(result) is not CoroutineType:
            return self._arguments.close(result)
        # It is a plain wrapper around an async function.
        return self.go_on(Continuation(node, lambda: result, self._arguments.close, result.close))

    def go_on(self, continuation: Continuation) -> object:
        self._continuation = continuation
        continuation.begin()
        return PENDING

    def interrupt(self, node: Node, abandon: bool) -> bool:
        if self._continuation is None:
            return False
        self._continuation.cancel()
        return True

    def release(self) -> None:
        self._function, self._continuation = _nothing, None
        self._arguments.release()
