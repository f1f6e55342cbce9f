"""The record of a kernel that ran on the spot, for traces and for the race checker.

On an idle device a cheap kernel is over before anything could wait for it or cancel it, so the core
needs no record of it at all. When someone else does, this is the least that will serve.
"""

from collections.abc import Sequence

from millstream.base.sites import Site
from millstream.memory.history import Region, conflicts, record, record_alone
from millstream.streams import ambient
from millstream.streams.node import Lane, Node, causes_of, next_id
from millstream.streams.precedence import is_ordered
from millstream.tracing import records

_logs = records.active
_current = ambient.current
_new = object.__new__


class Instant(Node):
    """A task that succeeded as it was submitted. What is the same for all is on the class."""

    __slots__ = ()

    work = detail = callbacks = blocked = None
    deps = ()
    state = "ok"
    done = True
    issued = dropped = cancel_requested = False


def enter(
    label: records.Label, lane: Lane, site: Site, reads: Sequence[Region], written: Region
) -> Node | None:
    """Put a kernel that is about to run into memory's history, unless it might race."""
    races = lane.core.races
    node = _new(Instant)
    node.id = next_id()
    node.label = label
    node.lane = lane
    node.site = site
    node.causes = ()
    if not record_alone(node, reads, written):
        earlier = conflicts(lane, reads, (written,))
        if races is not None:
            for dep in set(earlier):
                if not (is_ordered(dep, lane) or dep.spent):
                    return None
        record(node, reads, (written,))
        if earlier and _logs:
            node.causes = causes_of(node, earlier, ())
    if races is not None:
        races.remember(node)
        scope = _current().scope
        if scope is not None and (scope := lane.core.owner(scope)) is not lane.core.root:
            scope.enlist(node)
    return node
