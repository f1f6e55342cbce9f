"""The base of the tasks that do something else with a function than call it on a worker."""

from collections.abc import Callable

from millstream.streams.core import Arguments, function_label, name_of
from millstream.streams.engine.work import Kind, Placement, Work


def _nothing(*args: object) -> None:
    """Takes the place of a function, whose closure may hold buffers, once it has run."""


class FunctionWork(Work):
    def __init__(
        self, function: Callable[..., object], arguments: Arguments, placement: Placement
    ) -> None:
        label = function_label(name_of(function), tuple(arguments.layouts), arguments.nbytes)
        super().__init__(label, Kind.FUNCTION, placement, arguments.reads, arguments.writes)
        self.inputs = arguments.inputs
        self._function = function
        self._arguments = arguments

    def release(self) -> None:
        self._function = _nothing
        self._arguments.release()
