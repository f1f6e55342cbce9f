"""The streams on which a replay's branches are submitted."""

import weakref
from collections.abc import Sequence

from millstream.base.sites import Site
from millstream.streams.core import BaseStream
from millstream.streams.engine.branches import Fork
from millstream.streams.engine.core import Node, Outcome
from millstream.streams.engine.work import Work
from millstream.tracing.record.records import Track

_tracks: weakref.WeakKeyDictionary[Track, dict[str, Track]] = weakref.WeakKeyDictionary()


def _track(outer: Track, role: str) -> Track:
    """Every replay on a stream draws its branches on the same tracks."""
    known = _tracks.setdefault(outer, {})
    if role not in known:
        known[role] = Track(outer.origin, f"{outer.name}/{role}", outer.concurrent)
    return known[role]


class Branch(BaseStream):
    """One lane of one replay. Its next step waits for `after`, and is skipped if any failed."""

    last: Outcome

    def __init__(self, fork: Fork, outer: BaseStream, title: str) -> None:
        lane = fork.branch(_track(outer.lane.track, title), outer.lane.priority)
        super().__init__(outer.context, lane)
        self.reuse_strand = outer.reuse_strand
        self._fork = fork
        self.after: Sequence[Outcome] = ()

    def enqueue(
        self, work: Work, site: Site, after: Sequence[Node] = (), outcome: Outcome | None = None
    ) -> Node:
        self.last = outcome or Outcome()
        return self._fork.add(work, self.lane, site, self.after, self.last)
