"""A span's name, along with what its text alone can't tell."""

import time
from typing import Self


class Span(str):
    """`outer/inner`, for one entry into a span.

    A record's `span` may be plain text, but then a loop's spans of one name are a single step,
    a slash in a name looks like nesting, and a step begins only with its first task.
    """

    opened: int  # By `time.perf_counter_ns`.
    outer: "Span | None"

    def __new__(cls, name: str, outer: "Span | None" = None) -> Self:
        span = super().__new__(cls, name if outer is None else f"{outer}/{name}")
        span.opened, span.outer = time.perf_counter_ns(), outer
        return span

    def outermost(self) -> "Span":
        return self if self.outer is None else self.outer.outermost()
