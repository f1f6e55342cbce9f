"""A process queue in the simulator, where its functions are ordinary ones."""

from collections.abc import Callable

from millstream.streams.calls.functions import FunctionWork
from millstream.streams.core import Arguments, conclude, mark_running
from millstream.streams.engine.core import Node
from millstream.streams.engine.work import Placement
from millstream.streams.remote.options import Processes


class Initializer:
    """It runs once, in this process, just before the first of the queue's functions."""

    def __init__(self, options: Processes) -> None:
        self._options: Processes | None = options

    def run(self) -> None:
        if self._options is not None and self._options.initializer is not None:
            self._options.initializer(*self._options.initargs)
        self._options = None


class InitializedWork(FunctionWork):
    def __init__(
        self, initializer: Initializer, function: Callable[..., object], arguments: Arguments
    ) -> None:
        super().__init__(function, arguments, Placement.WORKER)
        self._initializer = initializer

    def run(self, node: Node) -> object:
        mark_running(node)
        self._initializer.run()
        return conclude(node, self._arguments.call(self._function), self._arguments)
