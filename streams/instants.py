"""The record of a kernel that ran on the spot, for traces and for the race checker.

On an idle device a cheap kernel is over before anything could wait for it or cancel it, so the core
needs no record of it at all. When someone else does, this is the least that will serve.
"""

from collections.abc import Sequence

from millstream.base.sites import Site
from millstream.memory.history import Region, conflicts, record
from millstream.streams.ambient import Ambient
from millstream.streams.node import Lane, Node, causes_of, next_id
from millstream.streams.precedence import precedes
from millstream.tracing import records

_logs = records.active
_new = object.__new__


class Instant(Node):
    """A task that succeeded as it was submitted. What is the same for all is on the class."""

    __slots__ = ()

    work = detail = callbacks = blocked = None
    deps = ()
    state = "ok"
    done = True
    issued = dropped = cancel_requested = False


def admit(lane: Lane, reads: Sequence[Region], written: Region) -> Sequence[Node] | None:
    """The tasks on other lanes that a kernel comes after, or None if it might race with one."""
    earlier = conflicts(lane, reads, (written,))
    if earlier and lane.core.races is not None:
        for node in earlier:
            if not (node.spent or precedes(node, lane)):
                return None
    return earlier


def note(
    label: records.Label,
    lane: Lane,
    site: Site,
    around: Ambient,
    reads: Sequence[Region],
    written: Region,
    earlier: Sequence[Node],
    started: int,
) -> None:
    core = lane.core
    node = _new(Instant)
    node.id = next_id()
    node.label = label
    node.lane = lane
    node.site = site
    record(node, reads, (written,))
    if _logs:
        node.span = around.span
        node.causes = causes_of(node, earlier, ()) if earlier else ()
        node.submitted = node.started = started
        node.ended = core.now()
        for log in _logs:
            log.tasks.append(node)
    if core.races is not None:
        core.races.remember(node)
        if around.scope is not None and (scope := core.owner(around.scope)) is not core.root:
            scope.enlist(node)
