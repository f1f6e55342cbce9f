"""Which steps must come before which."""

import math
from collections.abc import Hashable, Sequence

import attrs

from millstream.kernels.graphs.core import Base, GraphStep, View
from millstream.kernels.graphs.program import CollectiveStep, Program

MOST_VIEWS = 32
"""Of one base, to tell apart. With no limit, every step may be compared with every other."""


@attrs.define
class _Users:
    writer: int | None = None
    readers: list[int] = attrs.field(factory=list)


def conflicts(program: Program) -> list[set[int]]:
    """For each step, the earlier ones that share bytes with it, and so must end before it.

    A step that finds too many views of a base in use is taken to write all of that, unless the
    collectives are interleaved: a wait that isn't needed could then deadlock.
    """
    most_views = math.inf if program.interleaved else MOST_VIEWS
    history: dict[Base, dict[View, _Users]] = {}
    found = []
    for position, step in enumerate(program.steps):
        before: set[int] = set()
        accesses = [(view, False) for view in step.reads] + [(view, True) for view in step.writes]
        for base in {view.base for view, _ in accesses}:
            if len(history.get(base, ())) > most_views:
                for users in history.pop(base).values():
                    before.update(users.readers, () if users.writer is None else (users.writer,))
                accesses.append((View(base, None), True))
        for view, writing in accesses:
            for base in (view.base, *view.base.aliases):
                for other, users in history.get(base, {}).items():
                    if view.overlaps(other) or view == other:
                        before.update(users.readers if writing else ())
                        before.update(() if users.writer is None else (users.writer,))
        for view, writing in accesses:
            known = history.setdefault(view.base, {})
            if writing:
                known[view] = _Users(position)
            else:
                known.setdefault(view, _Users()).readers.append(position)
        found.append(before)
    return found


def predecessors(program: Program) -> list[set[int]]:
    pairs = zip(conflicts(program), by_effects(program.steps), strict=True)
    return [data | effects for data, effects in pairs]


def by_effects(steps: Sequence[GraphStep]) -> list[set[int]]:
    """For each step with effects, the earlier ones that its recorded stream put before it.

    Collectives are in one order and kernels in another, so that a kernel which only one rank runs
    can't change that rank's buckets. A barrier is in both. Steps that share an object keep their
    order on whichever streams they are, and so does a kernel whose stream has waited for another.
    """
    found: list[set[int]] = [set() for _ in steps]
    last: dict[Hashable, int] = {}
    kernels = {(step.stream, False) for step in steps}
    for position, step in enumerate(steps):
        if step.effects:
            barrier = step.label.name == "barrier"
            kinds = (True, False) if barrier else (isinstance(step, CollectiveStep),)
            if step.waits:
                found[position].update(last[each] for each in kernels if each in last)
            for order in {*[(step.stream, kind) for kind in kinds], *step.shares}:
                if order in last:
                    found[position].add(last[order])
                last[order] = position
    return found
