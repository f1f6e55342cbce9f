"""Who launched each of another profiler's tasks: the ranges, modules, ops and line around it."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from millstream.tracing.columns import NEVER, NO_INDEX, Column, Mask, Numbering, distinct, lookup
from millstream.tracing.formats.dialects import HostRole
from millstream.tracing.timeline import SliceLabel, Tasks, Timeline

_MODULE = "nn.Module: "
_LONGEST_SPAN = 2000  # Ranges that are never closed would otherwise nest without end.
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
    timeline: Timeline, role: Column, detail: Column, details: Sequence[Details]
) -> Timeline:
    """Gives the work its `span`, `source`, `shapes` and `op`. Work on the host is its own call."""
    tasks, names = timeline.tasks, [label.name for label in timeline.labels]
    on_host = timeline.work() & (role != HostRole.NONE)
    call = np.where(on_host, np.arange(len(tasks)), tasks.launcher)
    rows = np.flatnonzero(timeline.work() & ((call != NO_INDEX) | (detail != 0)))
    if not len(rows):
        return timeline
    call = call[rows]

    stacks = _Stacks(tasks, role != HostRole.NONE, call[call != NO_INDEX])
    is_frame = role == HostRole.FRAME
    is_module = is_frame & _named(timeline, [name.startswith(_MODULE) for name in names])
    is_line = is_frame & _named(timeline, [bool(_LINE.search(name)) for name in names])
    is_users = is_line & _named(timeline, [not _FRAMEWORK.search(name) for name in names])
    op, line = stacks.around(role == HostRole.OP, call), stacks.around(is_users, call)
    line = np.where(line == NO_INDEX, stacks.around(is_line, call), line)
    in_span = is_module | (role == HostRole.OP) | (role == HostRole.RANGE)
    spans, span = stacks.paths(in_span, call, [name.removeprefix(_MODULE) for name in names])

    told = np.where(detail[rows] != 0, detail[rows], lookup(detail, op, 0))
    columns = tasks.label[rows], span, lookup(tasks.label, op), lookup(tasks.label, line), told
    examples, number = distinct(*columns)
    labels, names = list(timeline.labels), [*names, ""]  # NO_INDEX finds the last.
    for own, path, op_name, frame, given in zip(
        *(column[examples].tolist() for column in columns), strict=True
    ):
        shapes, source, own_op = details[given]
        name, category = labels[own][:2]
        source, op_text = names[frame] or source, names[op_name] or own_op
        labels.append(
            SliceLabel(name, category, shapes, 0, "", source, spans[path] or own_op, "", op_text)
        )
    label = tasks.label.copy()
    label[rows] = len(timeline.labels) + number
    return attrs.evolve(timeline, labels=labels, tasks=attrs.evolve(tasks, label=label))


def _named(timeline: Timeline, by_label: list[bool]) -> Mask:
    return np.array(by_label, bool)[timeline.tasks.label]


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

    def paths(self, wanted: Mask, rows: Column, names: list[str]) -> tuple[list[str], Column]:
        """The wanted slices around each row as `outer/inner`: the texts, and each row's index."""
        own = self._rows[wanted[self._rows]]
        place = np.full_like(self._parent, NO_INDEX)
        place[own] = np.arange(len(own))
        outer = place[self.around(wanted, own)]

        known = Numbering[tuple[int, int]]({(NO_INDEX, NO_INDEX): 0})
        path = [0] * (len(own) + 1)  # The last is that of NO_INDEX.
        for index, (parent, label) in enumerate(
            zip(outer.tolist(), self._label[own].tolist(), strict=True)
        ):
            path[index] = known[path[parent], label]
        texts = [""]
        for parent, label in list(known)[1:]:
            text = f"{texts[parent]}/{names[label]}" if parent else names[label]
            texts.append(text if len(text) <= _LONGEST_SPAN else _elided(text))
        return texts, np.array(path)[place[self.around(wanted, rows)]]


def _elided(text: str) -> str:
    return f"{text[: _LONGEST_SPAN // 2]}...{text[-_LONGEST_SPAN // 2 :]}"


def _parents(start: Column, end: Column) -> Column:
    """For one thread's slices in order, the index of the one that each is directly inside.

    Its middle decides, since rounded times can make a slice stick out of its parent.
    """
    ends = [*end.tolist(), NEVER]
    parents: list[int] = []
    enclosing = NO_INDEX
    for index, middle in enumerate((start + (end - start) // 2).tolist()):
        while ends[enclosing] <= middle:
            enclosing = parents[enclosing]
        parents.append(enclosing)
        enclosing = index
    return np.array(parents, np.int64)
