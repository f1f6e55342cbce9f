"""Divides a stall among the lines that held the loop."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from millstream.tracing.model.timeline import Category, SliceLabel
from millstream.tracing.record.records import BLOCKED, NO_GIL, PULSE, Look, Stall
from millstream.tracing.record.spans import Span
from millstream.tracing.record.stacks import Stack

_NO_CODE = "in code that could not be seen"


class Hold(NamedTuple):
    """A stall, or the part of one for which one line held the loop."""

    thread: int
    since: int
    until: int
    label: SliceLabel
    span: Span | None


def holds(stalls: Iterable[Stall]) -> Iterator[Hold]:
    # Two threads may have reported one stall.
    by_length = sorted(stalls, key=lambda stall: (stall.since, stall.until))
    for stall in {(stall.thread, stall.since): stall for stall in by_length}.values():
        if stall.note:
            latest = max(stall.looks, key=lambda look: look.late, default=None)
            stack = latest and (latest.rival if stall.note == NO_GIL else latest.stack)
            label = _label(stack or Stack(), stall.note)
            yield Hold(stall.thread, stall.since, stall.until, label, None)
            continue
        for since, until, looks in _parts(stall):
            stack, span = _commonest(looks)
            label = _label(stack, "" if stack.sites else _NO_CODE)
            yield Hold(stall.thread, since, until, label, span)


def _label(stack: Stack, note: str) -> SliceLabel:
    return SliceLabel(
        "loop blocked", Category.STALL, note=note, source=stack.source(), stack=stack.text()
    )


def _holder(look: Look) -> tuple[str, Span | None]:
    return look.stack.source(), look.span


class _Part(NamedTuple):
    since: int
    until: int
    looks: list[Look]

    def is_long(self) -> bool:
        return self.until - self.since >= BLOCKED


def _parts(stall: Stall) -> list[_Part]:
    """A line that held the loop for long has a part to itself. The others share theirs."""
    runs = [list(run) for _, run in itertools.groupby(stall.looks, _holder)] or [[]]
    # A line that keeps the GIL is seen only as it ends, so a run lasts until its last look.
    bounds = [stall.since, *(run[-1].time for run in runs[:-1]), stall.until]
    parts: list[_Part] = []
    for is_long, group in itertools.groupby(map(_Part, bounds, bounds[1:], runs), _Part.is_long):
        for part in group if is_long else [_joined(list(group))]:
            if parts and not (part.is_long() and parts[-1].is_long()):
                parts[-1] = _joined([parts[-1], part])
            else:
                parts.append(part)
    return parts


def _joined(parts: Sequence[_Part]) -> _Part:
    return _Part(parts[0].since, parts[-1].until, [look for part in parts for look in part.looks])


def _commonest(looks: Sequence[Look]) -> tuple[Stack, Span | None]:
    """The line that held the loop longest, and its span if no other span was seen as much."""
    if not looks:
        return Stack(), None
    by_line, by_span = collections.Counter[str](), collections.Counter[Span | None]()
    for look in looks:
        weight = look.late + PULSE
        by_line[look.stack.source()] += weight
        by_span[look.span] += weight
    [(line, _)], [(span, share)] = by_line.most_common(1), by_span.most_common(1)
    stack = next(look.stack for look in looks if look.stack.source() == line)
    return stack, span if 2 * share > by_span.total() else None
