"""Plan the temporaries into one allocation, where those whose lives don't overlap share bytes."""

import heapq

import attrs
import numpy as np

from millstream.base.units import size_text
from millstream.kernels.graphs.program import Base, GraphStep, LaneName, Program, Segment, View
from millstream.memory.layout import layout_of
from millstream.memory.spec import has_padding, round_up

_ALIGNMENT = 64  # A cache line, so that two lanes never write to the same one.
_DEVICE_ALIGNMENT = 256


@attrs.define(eq=False)
class _Life:
    """A temporary's first and last use on each lane."""

    firsts: dict[LaneName, Segment] = attrs.field(factory=dict)
    lasts: dict[LaneName, int] = attrs.field(factory=dict)
    start: int = 0

    def ends_before(self, other: "_Life") -> bool:
        """Given that it does in the list of steps, whether the waits make it so."""
        return all(
            lane == first.lane or last <= first.clock.get(lane, -1)
            for lane, last in self.lasts.items()
            for first in other.firsts.values()
        )


@attrs.define(eq=False)
class _Slot:
    size: int
    tenant: _Life
    offset: int = 0


def plan(program: Program) -> str:
    lives = _lives(program)
    if not lives:
        return "no temporaries"
    alignment = _ALIGNMENT if program.on_host else _DEVICE_ALIGNMENT
    sizes = {base: round_up(base.layout.nbytes or 1, alignment) for base in lives if base.layout}
    slots: dict[Base, _Slot] = {}
    vacant: list[_Slot] = []  # The latest goes first, while it is in cache.
    taken: list[tuple[int, int, _Slot]] = []
    for base, life in lives.items():
        while taken and taken[0][0] < life.start:
            vacant.insert(0, heapq.heappop(taken)[2])
        slot = _best([each for each in vacant if each.tenant.ends_before(life)], sizes[base])
        if slot is None:
            slot = _Slot(0, life)
        else:
            vacant.remove(slot)
        slot.size, slot.tenant = max(slot.size, sizes[base]), life
        slots[base] = slot
        heapq.heappush(taken, (max(life.lasts.values()), len(slots), slot))

    total = 0
    for slot in dict.fromkeys(slots.values()):
        slot.offset, total = total, total + slot.size
    arena = Base("temporary", layout_of((total,), np.dtype("uint8")))

    def place(view: View) -> View:
        slot = slots.get(view.base)
        return view if slot is None else View(arena, view.layout, slot.offset + view.offset)

    program.rewrite(place)
    apart = size_text(sum(sizes.values()))
    return f"{size_text(total)} for temporaries that would take {apart} apart, {len(lives)} in all"


def _best(slots: list[_Slot], size: int) -> _Slot | None:
    """The tightest that fits, or else the one that must grow least. Never one of another order."""
    near = [slot for slot in slots if slot.size <= 8 * size + 4096]
    return min(near, key=lambda slot: (slot.size < size, abs(slot.size - size)), default=None)


def _lives(program: Program) -> dict[Base, _Life]:
    segments = program.segments or [Segment(program.steps)]
    segment_of: dict[GraphStep, Segment] = {step: each for each in segments for step in each.steps}
    apart = program.returned | program.lent
    lives: dict[Base, _Life] = {}
    for position, step in enumerate(program.steps):
        segment = segment_of[step]
        for view in (*step.reads, *step.writes):
            if view.base.kind == "temporary" and view.base not in apart and not _is_padded(view):
                life = lives.setdefault(view.base, _Life(start=position))
                life.firsts.setdefault(segment.lane, segment)
                life.lasts[segment.lane] = position
    return lives


def _is_padded(view: View) -> bool:
    """The pool wipes the padding of a structured dtype, which an arena would leave as it was."""
    return view.layout is not None and has_padding(view.layout.dtype)
