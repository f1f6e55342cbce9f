"""The base of the tasks that do something else with a function than call it on a worker."""

import inspect
from collections.abc import Callable

from millstream.base.errors import DTypeError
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


def not_callable(work: object) -> DTypeError:
    if inspect.iscoroutine(work):
        work.close()  # Or it would also warn that it was never awaited.
    return DTypeError(
        f"Can't submit {work!r}, which is not callable. "
        "Pass the function and then its arguments: submit(f, x), not submit(f(x))."
    )
