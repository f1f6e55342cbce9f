"""Whose work a task is: that of an `ms.span`, or of a batch, which serves the spans of its items.

Like the records of tasks, these go on changing, and are read only when a trace is asked for.
"""

import inspect
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType

import attrs

current_span: ContextVar["Span | Batch | None"] = ContextVar("millstream span", default=None)

_DEEPEST = 64

_open_in: dict[FrameType, "Span"] = {}
"""The traced spans that are open, by the coroutine that opened each."""


class Span:
    """One entry into a span, so that a loop's spans of one name stay apart."""

    __slots__ = (
        *("_frame", "batch", "clock", "closed", "depth"),
        *("name", "opened", "outer", "rank", "thread"),
    )

    def __init__(
        self,
        name: str,
        within: "Span | Batch | None" = None,
        rank: int | None = None,
        clock: Callable[[], int] | None = None,
    ) -> None:
        """`rank` and `clock` are those of the device around it. A real one has no clock."""
        self.name, self.rank, self.clock = name, rank, clock
        self.outer: Span | None = within if isinstance(within, Span) else None
        self.depth: int = 0 if self.outer is None else self.outer.depth + 1
        if self.depth == _DEEPEST:  # As when each job starts the next, which would never end.
            self.outer, self.depth = None, 0
        self.batch: Batch | None = batch_of(within)
        self.thread = threading.get_ident()
        self.opened = self._now()
        self.closed: int | None = None
        self._frame: FrameType | None = None

    def mark_caller(self) -> None:
        """Note the coroutine that is opening it, so that `span_around` can find it in a stack."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not _is_callers_coroutine(frame):
            frame = frame.f_back
        if frame is not None and _open_in.setdefault(frame, self) is self:
            self._frame = frame

    def close(self) -> None:
        self.closed = self._now()
        if self._frame is not None:
            del _open_in[self._frame]
            self._frame = None

    def _now(self) -> int:
        return time.perf_counter_ns() if self.clock is None else self.clock()


def still_open(within: "Span | Batch | None") -> "Span | Batch | None":
    """The innermost of a span and those around it that is open, or else their batch.

    A context outlives its spans: in an async task that a request has started, or in a connection's
    next request. What opens there later is no part of them.
    """
    while isinstance(within, Span) and within.closed is not None:
        within = within.outer or within.batch
    return within


def _is_callers_coroutine(frame: FrameType) -> bool:
    """Those of `contextlib` return as soon as they have entered a block for their caller."""
    is_coroutine = bool(frame.f_code.co_flags & inspect.CO_COROUTINE)
    return is_coroutine and frame.f_globals.get("__name__") != "contextlib"


def span_around(frame: FrameType | None) -> Span | None:
    """A span that the code of this stack is inside, if one of its own frames opened it."""
    while frame is not None and (span := _open_in.get(frame)) is None:
        frame = frame.f_back
    return None if frame is None else span


@attrs.define(eq=False)
class Batch:
    """It stands in place of a span around a batch's task, and around all that this submits."""

    task: int | None = None  # The id of its task.
    items: list["Item"] = attrs.field(factory=list)  # Known once it has started.


@attrs.define(eq=False)
class Item:
    """One call of a batcher. A time is None until it has come."""

    within: Span | Batch | None
    rank: int | None
    added: int
    due: int | None = None  # From then on it waits for a batch's turn, and not for more items.
    taken: int | None = None
    ended: int | None = None  # When it had its answer, or its caller gave up.
    batch: Batch | None = None
    error: str = ""
    is_cancelled: bool = False


def batch_of(within: Span | Batch | None) -> Batch | None:
    """The batch whose function is running the code that is within this."""
    return within.batch if isinstance(within, Span) else within
