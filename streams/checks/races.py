"""Explicit ordering: would this submit race with an earlier task?

It does if they conflict, and neither waits nor the host's having observed the earlier one order
them. The check is all that explicit ordering adds: the engine still waits for every conflict, which
in a program that passes costs nothing.
"""

import weakref
from collections.abc import Sequence

from millstream.base.errors import RaceError
from millstream.base.sites import Site
from millstream.memory.history import Access, Region, Storage
from millstream.streams.checks.happens_before import (
    HappensBefore,
    is_ordered,
    is_seen,
    order_of,
    see,
)
from millstream.streams.checks.race_reports import Clash, report
from millstream.streams.engine.node import Lane, Node
from millstream.streams.engine.work import Work


class RaceChecker(HappensBefore):
    """One device's. Only `ended` and `remembers` are called off the loop's thread."""

    def __init__(self) -> None:
        HappensBefore.__init__(self, True)
        # Tasks that can't be raced with: those ordered by their data, and those known not to run.
        self._exempt: weakref.WeakSet[Node] = weakref.WeakSet()
        # The accesses whose place in memory's history each unfinished task has taken.
        self._displaced: dict[Node, list[Access]] = {}
        # Those of a dropped task, which still count, since it will never run.
        self._hidden: weakref.WeakKeyDictionary[Node, list[Access]] = weakref.WeakKeyDictionary()

    def objection(
        self, work: Work, lane: Lane, site: Site, earlier: Sequence[Node], after: Sequence[Node]
    ) -> Exception | None:
        if work.exempt:
            return None
        for node in earlier:
            # A dropped task may stand in front of earlier ones on its lane that did run.
            if not is_ordered(node, lane, after) and (node.dropped or self.remembers(node)):
                clashes = self._clashes(work, lane, after)
                return RaceError(report(work, lane, site, clashes)) if clashes else None
        return None

    def submitted(
        self, node: Node, work: Work, earlier: Sequence[Node], after: Sequence[Node]
    ) -> None:
        if not node.counted:
            HappensBefore.submitted(self, node, work, earlier, after)
            return
        order = self.order(node.lane)
        if work.exempt:
            self._exempt.add(node)
            after = (*earlier, *after)
        elif work.reads or work.writes:
            self._displaced[node] = _displaced(work, node.lane)
        if after:
            self.link(order, node.id, after)
        if not node.lane.track.concurrent:
            order.remember(node)

    def dropped(self, node: Node) -> None:
        hidden: dict[Access, None] = {}
        for access in self._displaced.get(node, ()):
            for each in self._hidden_by(access[0]) if access[0] in self._exempt else (access,):
                if not is_seen(each[0]):
                    hidden[each] = None
        self._hidden[node] = list(hidden)

    def ended(self, node: Node) -> None:
        self._displaced.pop(node, None)

    def remembers(self, node: Node) -> bool:
        """Whether a later submit can race with it, or with a task that it hides."""
        if node.is_marker or is_seen(node):  # The markers in memory's history use no bytes.
            return False
        if node not in self._exempt:
            return True
        return not all(map(is_seen, [each[0] for each in self._hidden_by(node)]))

    def excuse(self, node: Node) -> None:
        """The host has seen that a task was dropped, which tells it nothing of those before."""
        self._exempt.add(node)

    def _hidden_by(self, node: Node) -> Sequence[Access]:
        return self._hidden.get(node, ()) if node.dropped else ()

    def _clashes(self, work: Work, lane: Lane, after: Sequence[Node]) -> list[Clash]:
        """Each task that the work races with, the latest first."""
        found: dict[Node, Clash] = {}
        for verb, regions in (("write", work.writes), ("read", work.reads)):
            for region in regions:
                for other, theirs, wrote in self._accesses(region):
                    if not (wrote or verb == "write") or other in found or other.lane is lane:
                        continue
                    nbytes = 0 if is_ordered(other, lane, after) else _shared_bytes(region, theirs)
                    if nbytes != 0:
                        found[other] = Clash(other, "write" if wrote else "read", verb, nbytes)
        return sorted(found.values(), key=_latest_first)

    def _accesses(self, region: Region) -> list[Access]:
        """Those that may share bytes with the region. A dropped task gives those that it hides."""
        accesses, found, opened = region.accesses(), [], set()
        for access in accesses:
            node = access[0]
            if node not in self._exempt and not node.is_marker:
                found.append(access)
            elif node not in opened:
                opened.add(node)
                # The regions of one allocation share their list of marks.
                accesses += [
                    each for each in self._hidden_by(node) if each[1].marks is region.marks
                ]
        return found


def observe(node: Node) -> None:
    """The host has seen that the task is over, which orders all that it submits from now on."""
    order = order_of(node.lane)
    if order is None:
        return
    if not node.dropped:
        if node.done:
            see(node.lane, node.id)
    elif isinstance(order.device, RaceChecker):
        order.device.excuse(node)


def _displaced(work: Work, lane: Lane) -> list[Access]:
    """The accesses that memory's history will forget for this work's."""
    found: list[Access] = []
    for region in work.reads:
        reader = region.readers.get(lane)
        if reader is not None:
            found.append((reader, region, False))
    for region in work.writes:
        has_parts = region.views is not None and isinstance(region, Storage)
        found += region.accesses() if has_parts else region.own_accesses()
    return found


def _shared_bytes(one: Region, other: Region) -> int | None:
    if isinstance(one, Storage) and one is other:
        return one.nbytes
    return len(one.bytes() & other.bytes())


def _latest_first(clash: Clash) -> int:
    return -clash.other.id
