"""A failure, shared by the task that raised it and all that were skipped because of it."""

import contextlib
from typing import TYPE_CHECKING

from millstream.base.errors import TaskCancelled
from millstream.base.sites import locate, quote, where
from millstream.memory import marks
from millstream.streams.node import Node
from millstream.streams.work import Work

if TYPE_CHECKING:
    from millstream.streams.scope import Scope

_MOST_NOTES = 16  # One exception object can be raised by any number of tasks.


class Failure:
    __slots__ = ("_traceback", "error", "excused", "logged", "scopes", "settled")

    def __init__(self, error: BaseException, excused: "Scope | None" = None) -> None:
        self.error = error
        self.excused = excused  # For a cancellation, the scope in which it is no failure.
        self.settled = False
        self.logged = False
        self.scopes: list[Scope] = []  # Those that keep it.
        self._traceback = error.__traceback__

    @classmethod
    def of(cls, error: BaseException, node: Node, doing: str = "task") -> "Failure":
        """The failure of `node`, with a note that says which task that is."""
        if isinstance(error, TaskCancelled) and node.cancel_requested:
            return cls(error, excused=node.scope)
        path, line = locate(node.site)
        source = quote(node.site).removeprefix(where(node.site))
        add_note(error, f"in {doing} {node}, submitted at {path}:{line}{source}")
        return cls(error)

    @classmethod
    def cancellation(cls, node: Node) -> "Failure":
        return cls(cancelled(node), excused=node.scope)

    def retrieve(self) -> BaseException:
        """Settle it, and return its error with the traceback that it first had."""
        self.settled = True
        while self.scopes:
            self.scopes.pop().forget(self)
        return self.error.with_traceback(self._traceback)


def cancelled(node: Node) -> TaskCancelled:
    return TaskCancelled(f"{node}, submitted at {where(node.site)}, was cancelled.")


def shed_frames(error: BaseException) -> None:
    """For work that may run inside its submit, where its frames lead back to the caller's.

    They would keep all of the caller's buffers alive, for as long as any byte bears the failure.
    """
    link: BaseException | None = error
    while link is not None and link.__traceback__ is not None:
        link.__traceback__ = link.__context__ = None
        link = link.__cause__


def add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(AttributeError, TypeError):  # A frozen exception takes no notes.
        notes = getattr(error, "__notes__", ())
        if note not in notes and len(notes) < _MOST_NOTES:
            error.add_note(note)


def inherited(work: Work) -> Failure | None:
    """The failure that keeps this work from running, if there is one."""
    for source in work.inputs:
        if source.failure is not None:
            return source.failure
    for regions, writing in ((work.reads, False), (work.writes, True)):
        for region in regions:
            if region.marks and (cause := marks.find(region, writing=writing)):
                assert isinstance(cause, Failure)
                return cause
    return None


def summary(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
