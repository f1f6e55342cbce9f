"""Explicit ordering: would this submit race with an earlier task?

It does if they conflict, and neither waits nor the host's having observed the earlier one order
them. The check is all that explicit ordering adds: the engine still waits for every conflict, which
in a program that passes costs nothing.
"""

from collections.abc import Sequence
from typing import TypeAlias

from millstream.base.errors import RaceError
from millstream.memory.core import Region, Storage
from millstream.streams.checks.race_reports import Clash, report
from millstream.streams.engine.core import Node
from millstream.streams.observers import BaseRaceChecker, is_ordered, is_seen

Access: TypeAlias = tuple[Node, Region, bool]
"""A task, a region that it uses, and whether it writes that."""


class RaceChecker(BaseRaceChecker):
    """One device's. Its base sees every submit, and this looks into those that may be races."""

    def race(self, node: Node, after: Sequence[Node]) -> RaceError | None:
        found: dict[Node, Clash] = {}
        for verb, regions in (("write", node.writes), ("read", node.reads)):
            for region in regions:
                for other, theirs, wrote in self._accesses(region):
                    conflicts = (wrote or verb == "write") and other.strand is not node.strand
                    if not conflicts or other in found or is_ordered(other, node.strand, after):
                        continue
                    if (nbytes := _shared_bytes(region, theirs)) != 0:
                        found[other] = Clash(other, "write" if wrote else "read", verb, nbytes)
        clashes = sorted(found.values(), key=lambda clash: -clash.other.id)
        return RaceError(report(node, clashes)) if clashes else None

    def dropped(self, node: Node) -> None:
        """The accesses that it has displaced still count, since it will never run."""
        hidden: dict[Access, None] = {}
        for access in node.notes or ():
            for each in _hidden_by(access[0]) if access[0] in self.exempt else (access,):
                if not is_seen(each[0]):
                    hidden[each] = None
        node.notes = list(hidden)

    def _accesses(self, region: Region) -> list[Access]:
        """Those that may share bytes with the region. A dropped task gives those that it hides."""
        accesses, found, opened = region.accesses(), [], set()
        for access in accesses:
            node = access[0]
            if node not in self.exempt and not node.is_marker:
                found.append(access)
            elif node not in opened:
                opened.add(node)
                # The regions of one allocation share their list of marks.
                accesses += [each for each in _hidden_by(node) if each[1].marks is region.marks]
        return found


def _hidden_by(node: Node) -> Sequence[Access]:
    return (node.notes or ()) if node.dropped else ()


def _shared_bytes(one: Region, other: Region) -> int | None:
    if isinstance(one, Storage) and one is other:
        return one.nbytes
    return len(one.bytes() & other.bytes())
