"""What tracing and race checking do at every submit."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import final

from millstream.memory.core import Strand
from millstream.streams.engine.core import Node, Observer
from millstream.streams.engine.engine import Engine

@final
class Tracer(Observer):
    """Hands a device's tasks to the traces. It is attached only while some trace is recording."""

    def __init__(self, engine: Engine) -> None: ...
    def close(self) -> None: ...

@final
class Order:
    """What one strand comes after, and how much of it the host has seen to be over."""

    unobserved: deque[Node] | None  # On a checked stream, its tasks.

class HappensBefore(Observer):
    """Notes one device's waits. Even if it isn't `checked`, they may order another's tasks."""

    checked: bool

class BaseRaceChecker(HappensBefore):
    """Calls `self.race(node, after)` for a submit that nothing is known to order.

    A task's `notes` are the accesses whose place in memory's history it has taken.
    """

    exempt: weakref.WeakSet[Node]  # Those ordered by their data, and those known not to run.

def order_of(strand: Strand) -> Order | None:
    """None unless the strand may matter to a checked device."""

def is_seen(node: Node) -> bool:
    """Whether the host has observed the end of this task."""

def see(strand: Strand, task_id: int) -> None:
    """The host has observed that the strand's tasks up to this id are over."""

def see_backlog_below(strand: Strand, tasks: float, nbytes: float) -> None:
    """The host has observed that the strand has fewer unfinished tasks, and bytes, than these."""

def is_ordered(task: Node, strand: Strand, after: Sequence[Node]) -> bool:
    """Whether `task` is over before the strand's next starts, if that waits for `after` too."""

def follows(later: Node, task: Node) -> bool: ...
