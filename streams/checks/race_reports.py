"""A race, in words, with the wait that would mend it."""

from typing import NamedTuple

from millstream.base.sites import quote, where
from millstream.base.units import size_text
from millstream.streams.engine.core import Lane, Node
from millstream.streams.observers import follows, order_of

_MOST_WAITS = 4


class Clash(NamedTuple):
    other: Node
    their_verb: str
    verb: str
    nbytes: int | None  # That they share, unless that is a buffer of unknown shape.


def report(node: Node, clashes: list[Clash]) -> str:
    lane = node.lane
    needed: list[Node] = []  # Waiting for these orders the work after the rest too.
    for clash in clashes:
        if len(needed) > _MOST_WAITS:
            break
        if not any(follows(later, clash.other) for later in needed):
            needed.append(clash.other)
    other, their_verb, verb, nbytes = clashes[0]
    lines = [
        f"{node} {verb}s "
        f"{'a buffer' if nbytes is None else size_text(nbytes)} that {other} {their_verb}s, "
        "and nothing orders them.",
        f"  {their_verb:<5}  {quote(other.site)}",
        f"  {verb:<5}  {quote(node.site)}",
        f"Order them with {_remedy(lane, other)}",
    ]
    lines += (
        f"It races with {each} too: add {_remedy(lane, each)}" for each in needed[1:_MOST_WAITS]
    )
    if len(needed) > _MOST_WAITS:
        lines.append("It races with others besides.")
    return "\n".join(lines)


def _remedy(lane: Lane, other: Node) -> str:
    mine, place = lane.track.name, where(other.site)
    if other.track.concurrent:
        return f"{mine}.wait_event(task), for the task submitted at {place}."
    remedy = f"{mine}.wait_event({other.track.name}.record()) after {place}."
    order = order_of(other.strand)
    later = sum(node.id > other.id for node in (order and order.unobserved) or ())
    if later:
        tasks = "task" if later == 1 else f"{later} tasks"
        remedy += f" Record it right there, so as not to wait for the {tasks} submitted since."
    return remedy
