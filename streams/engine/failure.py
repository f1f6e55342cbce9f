"""A failure, shared by the task that raised it and all that were skipped because of it.

An exception may be frozen, or falsy. So nothing here assigns to one, or asks for its truth.
"""

import contextlib
from collections.abc import Callable
from typing import Literal

from millstream.base.errors import TaskCancelled
from millstream.base.sites import locate, quote, where
from millstream.streams.engine.core import Node, Owner
from millstream.tracing.record import records

_MOST_NOTES = 16  # One exception object can be raised by any number of tasks.


class Failure:
    __slots__ = ("error", "excused", "keepers", "logged", "settled", "traceback")

    def __init__(self, error: BaseException, excused: Owner | None = None) -> None:
        self.error = error
        self.traceback = error.__traceback__  # As it first was.
        self.excused = excused  # For a cancellation, the scope in which it is no failure.
        self.settled = False
        self.logged = False
        self.keepers: list[Callable[[Failure], object]] = []  # Told when it is settled.

    @classmethod
    def of(cls, error: BaseException, node: Node, doing: str = "task") -> "Failure":
        """The failure of `node`, with a note that says which task that is."""
        if isinstance(error, TaskCancelled) and node.cancel_requested:
            return cls(error, excused=node.owner)
        path, line = locate(node.site)
        source = quote(node.site).removeprefix(where(node.site))
        add_note(error, f"in {doing} {node}, submitted at {path}:{line}{source}")
        return cls(error)

    @classmethod
    def cancellation(cls, node: Node) -> "Failure":
        return cls(cancelled(node), excused=node.owner)

    def retrieve(self) -> BaseException:
        """Settle it, and return its error with the traceback that it first had."""
        self.settled = True
        keepers, self.keepers = self.keepers, []
        for forget in keepers:
            forget(self)
        return BaseException.with_traceback(self.error, self.traceback)


class Unwound(SystemExit):
    """Raised in a task that is still running as the interpreter exits."""


def cancelled(node: Node) -> TaskCancelled:
    return TaskCancelled(f"{node}, submitted at {where(node.site)}, was cancelled.")


def shed_frames(error: BaseException) -> None:
    """For work that may run inside its submit, where its frames lead back to the caller's.

    They would keep all of the caller's buffers alive, for as long as any byte bears the failure.
    """
    link: BaseException | None = error
    while link is not None and link.__traceback__ is not None:
        BaseException.with_traceback(link, None)
        set_context(link, None)
        link = link.__cause__


def set_context(error: BaseException, context: BaseException | None) -> None:
    vars(BaseException)["__context__"].__set__(error, context)


def set_cause(error: BaseException, cause: BaseException) -> None:
    vars(BaseException)["__cause__"].__set__(error, cause)


def add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(Exception):  # A frozen exception takes no notes.
        notes = getattr(error, "__notes__", ())
        if note not in notes and len(notes) < _MOST_NOTES:
            error.add_note(note)


def record_crash(
    what: Literal["worker", "script"], rank: int | None, when: int, error: BaseException
) -> None:
    """Tell the traces of the exception that has ended a rank's worker, or the script."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    for log in records.active:
        from millstream.tracing.record.stacks import stack_of_error

        stack = stack_of_error(error.__traceback__)
        log.crashes.append(records.Crash(what, rank, when, summary(error), stack))


def summary(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
