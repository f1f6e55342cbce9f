"""Who launched each of another profiler's tasks: the ranges, modules, ops and line around it."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from millstream.tracing.formats.dialects import HostRole
from millstream.tracing.model.columns import (
    NEVER,
    NO_INDEX,
    Column,
    Mask,
    Numbering,
    distinct,
    lookup,
)
from millstream.tracing.model.timeline import NO_SPAN, SliceLabel, SpanPath, Tasks, Timeline

_MODULE = "nn.Module: "
_LONGEST_SPAN = 2000  # Ranges that are never closed would otherwise nest without end.
_HIGHEST_DERIVATIVE = 4
_LINE = re.compile(r"\(\d+\): ")  # A frame is named as in `model.py(41): forward`.
_FRAMEWORK = re.compile(r"(^|[/\\])(torch|triton|torchinductor_\w+)[/\\]|^(<|contextlib\.py)")


class Details(NamedTuple):
    """What a slice's own arguments say."""

    shapes: str = ""
    source: str = ""
    op: str = ""


def describe_shapes(dims: object, dtypes: object = None) -> str:
    """PyTorch's lists of an op's inputs, as in `float[64, 512], float[512]`, without scalars."""
    if not isinstance(dims, list):
        return ""
    if not isinstance(dtypes, list) or len(dtypes) != len(dims):
        dtypes = [""] * len(dims)
    shapes = zip(dtypes, dims, strict=True)
    return ", ".join(f"{dtype}{shape}" for dtype, shape in shapes if shape)


def users_line(frames: Iterable[str]) -> str:
    """Of frames from the innermost outwards, the first that is not the framework's own."""
    lines = [frame for frame in frames if _LINE.search(frame)]
    return next((line for line in lines if not _FRAMEWORK.search(line)), lines[0] if lines else "")


def with_callers(
    timeline: Timeline, role: Column, detail: Column, details: Sequence[Details], forward: Column
) -> Timeline:
    """Gives the work its `span`, `source`, `shapes` and `op`. Work on the host is its own call.

    `forward` has the forward op of each op in a backward pass, whose line that op takes.
    """
    tasks, names = timeline.tasks, [label.name for label in timeline.labels]
    on_host = timeline.work() & (role != HostRole.NONE)
    call = np.where(on_host, np.arange(len(tasks)), tasks.launcher)
    rows = np.flatnonzero(timeline.work() & ((call != NO_INDEX) | (detail != 0)))
    if not len(rows):
        return timeline
    call = call[rows]

    is_frame = role == HostRole.FRAME
    if not (is_frame.any() or any(each.source for each in details)):
        forward = np.full_like(forward, NO_INDEX)  # There are no lines to find.
    asked = np.r_[call, forward]
    stacks = _Stacks(tasks, role != HostRole.NONE, asked[asked != NO_INDEX])
    is_module = timeline.named(lambda name: name.startswith(_MODULE), is_frame)
    is_line = timeline.named(_LINE.search, is_frame)
    is_users = is_line & ~timeline.named(_FRAMEWORK.search, is_line)
    op, written = stacks.around(role == HostRole.OP, call), stacks.origins(call, forward, is_users)
    line = stacks.around(is_users, written)
    line = np.where(line == NO_INDEX, stacks.around(is_line, written), line)
    in_span = is_module | (role == HostRole.OP) | (role == HostRole.RANGE)
    spans, path = stacks.paths(in_span, call, [name.removeprefix(_MODULE) for name in names])

    told = np.where(detail[rows] != 0, detail[rows], lookup(detail, op, 0))
    stack = np.where(written == call, told, detail[written])
    columns = tasks.label[rows], lookup(tasks.label, op), lookup(tasks.label, line), told, stack
    examples, number = distinct(*columns)
    labels, names = list(timeline.labels), [*names, ""]  # NO_INDEX finds the last.
    for own, op_name, frame, given, stack_given in zip(
        *(column[examples].tolist() for column in columns), strict=True
    ):
        shapes, source, own_op = details[given]
        name, category = labels[own][:2]
        source = names[frame] or details[stack_given].source or source
        op_text = names[op_name] or own_op
        labels.append(SliceLabel(name, category, shapes, source=source, op=op_text))

    # A kernel of XLA names its own op, which stands in where no range is around its launch.
    names_op = np.array([bool(each.op) for each in details])
    fallback = np.where(names_op[told], len(spans) + told, NO_INDEX)
    spans += [SpanPath(each.op) for each in details]
    label, span = tasks.label.copy(), tasks.span.copy()
    label[rows] = len(timeline.labels) + number
    span[rows] = np.where(path == NO_INDEX, fallback, path)
    tasks = attrs.evolve(tasks, label=label, span=span)
    return attrs.evolve(timeline, labels=labels, spans=spans, tasks=tasks)


class _Stacks:
    """How the host's slices nest, for those that have a call inside them."""

    def __init__(self, tasks: Tasks, on_host: Mask, calls: Column) -> None:
        is_call = np.zeros(len(tasks), bool)
        is_call[calls] = True
        rows = np.flatnonzero(on_host | is_call)
        rows = rows[
            np.lexsort((is_call[rows], -tasks.end[rows], tasks.start[rows], tasks.lane[rows]))
        ]
        places = np.flatnonzero(is_call[rows])
        next_call = lookup(rows[places], np.searchsorted(places, np.arange(len(rows))))
        same_thread = lookup(tasks.lane, next_call) == tasks.lane[rows]
        rows = rows[same_thread & (tasks.start[next_call] <= tasks.end[rows])]

        self._label = tasks.label
        self._rows = rows  # Each comes after those that it is inside.
        self._parent = np.full(len(tasks) + 1, NO_INDEX)  # The last is that of NO_INDEX.
        for own in np.split(rows, np.flatnonzero(np.diff(tasks.lane[rows])) + 1):
            self._parent[own] = lookup(own, _parents(tasks.start[own], tasks.end[own]))

    def around(self, wanted: Mask, rows: Column) -> Column:
        """For each row, the innermost wanted slice that it is inside, or NO_INDEX."""
        own = self._rows
        found = np.full_like(self._parent, NO_INDEX)
        found[own] = np.where(wanted[own], own, self._parent[own])
        # Each round doubles how far up an unanswered slice has looked.
        while not np.array_equal(further := found[found[own]], found[own]):
            found[own] = further
        return lookup(found[:-1], self._parent[rows])

    def origins(self, calls: Column, forward: Column, is_users: Mask) -> Column:
        """For each call, the slice that has its line: the forward op if it is in a backward one.

        A call keeps its own line if the user's code runs inside the backward op.
        """
        is_backward = forward != NO_INDEX
        # A gradient of a gradient leads to a forward op that is in a backward one itself.
        for _ in range(_HIGHEST_DERIVATIVE if is_backward.any() else 0):
            inside = self.around(is_backward | is_users, calls)
            source = lookup(forward, np.where(lookup(forward, calls) == NO_INDEX, inside, calls))
            if (source == NO_INDEX).all():
                break
            calls = np.where(source == NO_INDEX, calls, source)
        return calls

    def paths(self, wanted: Mask, rows: Column, names: list[str]) -> tuple[list[SpanPath], Column]:
        """The distinct paths of wanted slices, and the index of the one around each row."""
        own = self._rows[wanted[self._rows]]
        place = np.full_like(self._parent, NO_INDEX)
        place[own] = np.arange(len(own))
        outer = place[self.around(wanted, own)]

        known = Numbering[tuple[int, int]]()
        path = [NO_INDEX] * (len(own) + 1)  # The last is that of NO_INDEX.
        for index, (parent, label) in enumerate(
            zip(outer.tolist(), self._label[own].tolist(), strict=True)
        ):
            path[index] = known[path[parent], label]
        spans: list[SpanPath] = []
        for parent, label in known:
            spans.append(_inside(NO_SPAN if parent == NO_INDEX else spans[parent], names[label]))
        return spans, np.array(path)[place[self.around(wanted, rows)]]


def _inside(outer: SpanPath, name: str) -> SpanPath:
    text = f"{outer.text}/{name}" if outer.text else name
    if len(text) > _LONGEST_SPAN:
        return SpanPath(f"{text[: _LONGEST_SPAN // 2]}...{text[-_LONGEST_SPAN // 2 :]}")
    return SpanPath(text, (*outer.nesting(), (name, 0)) if outer.exact or "/" in name else ())


def _parents(start: Column, end: Column) -> Column:
    """For one thread's slices in order, the index of the one that each is directly inside.

    Its middle decides, since rounded times can make a slice stick out of its parent.
    """
    middle = start + (end - start) // 2
    # Most slices hold no other, and lie in the last one before them that does. They need no search.
    holds = np.r_[end[:-1] > start[1:], False][: len(start)]
    holder = np.r_[
        NO_INDEX, np.maximum.accumulate(np.where(holds, np.arange(len(start)), NO_INDEX))
    ]
    parent: Column = holder[:-1]
    rest = np.flatnonzero(holds | (lookup(end, parent, NEVER) <= middle))

    ends = [*end[rest].tolist(), NEVER]
    found: list[int] = []
    enclosing = NO_INDEX
    for index, time in enumerate(middle[rest].tolist()):
        while ends[enclosing] <= time:
            enclosing = found[enclosing]
        found.append(enclosing)
        enclosing = index
    parent[rest] = lookup(rest, np.array(found, np.int64))
    return parent
