"""Dropping a cache's entry when an object that it was made for is no longer in use.

A weak reference does that, if the object takes one and the entry doesn't lead to it. But a plan's
closure often holds the model that it was planned for, and a random generator takes no weak
reference. Such entries are looked over before each full collection, and as they multiply, to find
the objects that nothing else refers to. A wrong answer, if another thread is moving references
about, costs only a plan or a recording that must be made again.
"""

import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from millstream.memory.lease import Lease
from millstream.streams.context import DeviceContext
from millstream.streams.engine.engine import Engine

_MOST_OBJECTS = 50_000  # Searched from one entry. What lies beyond counts as in use.
_ENDS = (type, types.ModuleType, types.FrameType, DeviceContext, Engine, Lease)  # Lead anywhere.
_OLDEST_GENERATION = 2

_strong: set["weakref.ref[Tie]"] = set()
_crowd = 2  # At this many, they are looked over.


class Tie:
    """Calls `drop`, on any thread, once one of the objects is unused. The entry must hold this.

    Until then, no other object can take the id of one of them.
    """

    __slots__ = ("__weakref__", "drop", "entry", "held", "watched")

    def __init__(self, entry: object, objects: Sequence[object], drop: Callable[[], None]) -> None:
        self.drop = drop
        self.entry = weakref.ref(entry)
        self.held: list[object] = []
        self.watched: list[object] = []
        reached = _reach(entry)
        for each in objects:
            if id(each) in reached or not type(each).__weakrefoffset__:
                self.held.append(each)
            else:
                self.watched.append(weakref.ref(each, lambda _: drop()))
        if self.held:
            if _before_collection not in gc.callbacks:  # Most programs never need it.
                gc.callbacks.append(_before_collection)
            if len(_strong) >= _crowd:
                _look_over()
            _strong.add(weakref.ref(self, _strong.discard))


def _referents(value: object) -> Iterable[object]:
    found = gc.get_referents(value)
    if type(value) is types.FunctionType:
        shared = [id(getattr(value, name)) for name in ("__globals__", "__builtins__")]
        found = [each for each in found if id(each) not in shared]
    return [each for each in found if gc.is_tracked(each) and not issubclass(type(each), _ENDS)]


def _reach(start: object) -> dict[int, object]:
    reached, queue = {id(start): start}, [start]
    for each in queue:
        for other in _referents(each):
            if id(other) not in reached and len(reached) < _MOST_OBJECTS:
                reached[id(other)] = other
                queue.append(other)
    return reached


def _look_over() -> None:
    global _crowd
    ties = {tie: entry for ref in _strong.copy() if (tie := ref()) and (entry := tie.entry())}
    used = _in_use(ties)
    lapsed = [tie for tie in ties if not used.issuperset(map(id, tie.held))]
    _crowd = 2 * (len(ties) - len(lapsed)) + 2
    for tie in lapsed:
        tie.drop()


def _in_use(ties: dict[Tie, object]) -> set[int]:
    """The ids of all that the entries lead to, and that would outlive them.

    As in Python's own collector, an object is in use if it has more references than are found
    among these objects, or if one that is in use leads to it.
    """
    objects = _gather(ties)
    edges = {key: list(map(id, gc.get_referents(objects[key]))) for key in objects}
    objects[0] = object()  # It shows how many references the counting itself makes.
    counts = {key: sys.getrefcount(objects[key]) for key in objects}
    for targets in edges.values():
        for key in targets:
            if key in counts:
                counts[key] -= 1
    own = {*map(id, ties), *map(id, ties.values())}
    used = {key for key, count in counts.items() if count > counts[0]} - own
    queue = list(used)
    for key in queue:
        fresh = {each for each in edges[key] if each in objects} - used - own
        used |= fresh
        queue += fresh
    return used


def _gather(ties: dict[Tie, object]) -> dict[int, object]:
    objects: dict[int, object] = {}
    for tie, entry in ties.items():
        objects |= _reach(entry)
        objects |= {id(each): each for each in tie.held}
    return objects


def _before_collection(phase: str, details: dict[str, Any]) -> None:
    if _strong and phase == "start" and details["generation"] == _OLDEST_GENERATION:
        _look_over()
