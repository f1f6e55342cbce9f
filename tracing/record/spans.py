"""The labels that `ms.span` puts on tasks."""

import time
from typing import Self


class Span(str):
    """`outer/inner`, for one entry into a span, so that a loop's spans of one name stay apart."""

    opened: int  # By `time.perf_counter_ns`.
    closed: int | None = None
    outer: "Span | None"

    def __new__(cls, name: str, outer: "Span | None" = None) -> Self:
        span = super().__new__(cls, name if outer is None else f"{outer}/{name}")
        span.opened, span.outer = time.perf_counter_ns(), outer
        return span

    def close(self) -> None:
        self.closed = time.perf_counter_ns()

    def outermost(self) -> "Span":
        return self if self.outer is None else self.outer.outermost()
