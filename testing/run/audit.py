"""What a run may do wrong without raising: lose a failure, or leave a task behind."""

import logging
import threading
from collections.abc import Iterator, Sequence
from types import TracebackType

from millstream.base.contexts import bracket
from millstream.base.errors import CollectiveError, TaskCancelled
from millstream.base.log import logger
from millstream.streams.engine.core import Node, Observer
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.failure import Failure, add_note
from millstream.testing.errors import LeakError
from millstream.testing.report.tasks import unfinished

LOST = "This failure was lost: it was only logged, and never retrieved."

ECHOES = (CollectiveError, TaskCancelled)
"""Errors that only pass on the news of some other task's end."""


class Audit(Observer):
    def __init__(self) -> None:
        self._failures: dict[Failure, None] = {}
        self._logged: list[tuple[BaseException, TracebackType | None]] = []

    def failed(self, failure: Failure, node: Node) -> None:
        self._failures[failure] = None

    @bracket
    def listening(self, *, quiet: bool) -> Iterator[None]:
        """Note the errors that this thread logs, and if `quiet` keep them out of the log."""
        thread = threading.get_ident()

        def note(record: logging.LogRecord) -> bool:
            if threading.get_ident() != thread:
                return True
            if record.exc_info and record.exc_info[1] is not None:
                self._logged.append((record.exc_info[1], record.exc_info[1].__traceback__))
            return not quiet

        logger.addFilter(note)
        yield
        logger.removeFilter(note)

    def lost(self) -> BaseException | None:
        """The first error that reached nothing but the log."""
        of_tasks = {id(failure.error) for failure in self._failures}
        errors = [each.error for each in self._failures if _is_lost(each)]
        errors += [
            error
            for error, traceback in self._logged
            if id(error) not in of_tasks and error.__traceback__ is traceback  # Or it was raised.
        ]
        for error in errors:
            if not isinstance(error, ECHOES):
                add_note(error, LOST)
                return error
        return None


def _is_lost(failure: Failure) -> bool:
    # An error can have a second way out, as a rank's has. Being raised lengthens its traceback.
    was_raised = failure.error.__traceback__ is not failure.traceback
    return failure.logged and not (failure.settled or was_raised)


def leak(engines: Sequence[Engine], who: str, remedy: str) -> LeakError | None:
    """The error for tasks that are still to run, if there are any."""
    leaky = [
        engine
        for engine in engines
        if any(not (node.dropped or node.is_marker) for node in engine.unfinished())
    ]
    if not leaky:
        return None
    return LeakError(f"{who} left tasks unfinished.\n{unfinished(leaky)}\n{remedy}")
