"""How long each rank kept its peers waiting."""

from typing import NamedTuple

import numpy as np

from millstream.tracing.model.columns import NO_INDEX
from millstream.tracing.model.peers import late_arrivals, missing_ranks
from millstream.tracing.model.timeline import Timeline


class Delays(NamedTuple):
    by_rank: dict[int, int]
    straggler: int | None
    worst: int | None  # The row of the straggler's latest arrival, or of a part that it left alone.


def peer_delays(timeline: Timeline) -> Delays | None:
    """None if no two parts of a collective are known, and nobody is known to be missing."""
    tasks, window = timeline.tasks, (timeline.start, timeline.end)
    absences = [(row, rank) for row, ranks in missing_ranks(timeline).items() for rank in ranks]
    if not absences and np.bincount(tasks.meeting[tasks.meeting != NO_INDEX]).max(initial=0) < 2:
        return None
    last, waiting = late_arrivals(timeline)
    stranded, absent = np.array(absences, np.int64).reshape(-1, 2).T
    culprit = np.r_[timeline.task_ranks()[last], absent]
    until = np.r_[tasks.start[last], tasks.end[stranded]]
    waited = until.clip(*window) - tasks.start[np.r_[waiting, stranded]].clip(*window)

    by_rank = {rank: int(waited[culprit == rank].sum()) for rank in timeline.ranks}
    if not waited.any():
        return Delays(by_rank, None, None)
    # A rank that never came holds the others up for good, however early the trace was saved.
    straggler = max(sorted(set(absent.tolist())) or by_rank, key=by_rank.__getitem__)
    worst = np.where(culprit == straggler, waited, -1).argmax()
    return Delays(by_rank, straggler, int(np.r_[last, stranded][worst]))
