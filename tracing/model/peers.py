"""Who waited for whom in collectives."""

import collections
import re
from collections.abc import Sequence

import attrs
import numpy as np

from millstream.tracing.model.columns import NO_INDEX, Column, Mask, largest
from millstream.tracing.model.timeline import Flows, Reason, SliceState, Timeline

# The end of a meeting's name, as in `world#3`, `[0-2, 5]#3` or, for a send, `world:1>0#3`.
_CHANNEL = re.compile(r"(?:\[([\d, -]{1,9999})\][.\d]*)?(?::(\d{1,9})>(\d{1,9}))?#\d+$")


def stranded_parts(timeline: Timeline) -> Mask:
    """The parts of collectives that were still waiting for peers when they, or the trace, ended."""
    tasks = timeline.tasks
    gave_up = (tasks.state != SliceState.OK) & (tasks.joined >= tasks.end)
    stranded: Mask = (tasks.meeting != NO_INDEX) & gave_up & ~tasks.never_started()
    return stranded


def missing_ranks(timeline: Timeline) -> dict[int, list[int]]:
    """For the row of each stranded part, the ranks in this trace that had not come."""
    tasks, rank = timeline.tasks, timeline.task_ranks()
    stranded = np.flatnonzero(stranded_parts(timeline))
    arrivals = collections.defaultdict(list)
    for row in np.flatnonzero(np.isin(tasks.meeting, tasks.meeting[stranded])).tolist():
        arrivals[tasks.meeting[row]].append((int(rank[row]), int(tasks.start[row])))
    missing = {}
    for row in stranded.tolist():
        meeting, end = tasks.meeting[row], int(tasks.end[row])
        came = {peer for peer, arrived in arrivals[meeting] if arrived <= end}
        members = _members(timeline.meetings[meeting], timeline.ranks)
        missing[row] = [peer for peer in members if peer not in came]
    return missing


def _members(meeting: str, ranks: Sequence[int]) -> list[int]:
    """Those of the ranks that a meeting is for."""
    channel = _CHANNEL.search(meeting)
    if channel is None:
        return list(ranks)
    group, *pair = channel.groups()
    seats = list(range(min(ranks[-1], 2**20) + 1))
    if group:
        runs = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", group)
        last_rank = len(seats) - 1
        seats = [
            rank
            for first, last in runs
            for rank in range(int(first), max(int(first), min(int(last or first), last_rank)) + 1)
        ]
    if pair[0]:
        seats = [seats[seat] for seat in map(int, pair) if seat < len(seats)]
    return sorted(set(seats).intersection(ranks))


def late_arrivals(timeline: Timeline) -> tuple[Column, Column]:
    """Pairs of rows: the last part to reach a collective, and a part that was there before it."""
    tasks = timeline.tasks
    parts = np.flatnonzero((tasks.meeting != NO_INDEX) & ~tasks.never_started())
    parts = parts[np.argsort(tasks.start[parts], kind="stable")]
    position = largest(len(timeline.meetings), tasks.meeting[parts], np.arange(len(parts)))
    last = parts[position[tasks.meeting[parts]]]
    waited = (tasks.start[parts] < tasks.start[last]) & (tasks.start[last] <= tasks.end[parts])
    # Where someone never came, the last of those who did is not to blame.
    waited &= ~stranded_parts(timeline)[parts]
    return last[waited], parts[waited]


def with_peer_flows(timeline: Timeline) -> Timeline:
    """The timeline with a flow from each late arrival to the parts that waited for it."""
    last, waiting = late_arrivals(timeline)
    peers = Flows.of(len(last), source=last, target=waiting, reason=[Reason.PEERS] * len(last))
    others = timeline.flows[timeline.flows.reason != Reason.PEERS]
    return attrs.evolve(timeline, flows=Flows.joined_from([others, peers]))
