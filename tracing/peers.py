"""Who waited for whom in collectives."""

import attrs
import numpy as np

from millstream.tracing.timeline import NO_INDEX, Column, Flows, Reason, Timeline


def late_arrivals(timeline: Timeline) -> tuple[Column, Column]:
    """Pairs of rows: the last part to reach a collective, and a part that was there before it."""
    tasks = timeline.tasks
    parts = np.flatnonzero((tasks.meeting != NO_INDEX) & ~tasks.never_started())
    parts = parts[np.argsort(tasks.start[parts], kind="stable")]
    position = np.zeros(len(timeline.meetings), np.int64)
    np.maximum.at(position, tasks.meeting[parts], np.arange(len(parts)))
    last = parts[position[tasks.meeting[parts]]]
    waited = (tasks.start[parts] < tasks.start[last]) & (tasks.start[last] <= tasks.end[parts])
    return last[waited], parts[waited]


def with_peer_flows(timeline: Timeline) -> Timeline:
    """The timeline with a flow from each late arrival to the parts that waited for it."""
    last, waiting = late_arrivals(timeline)
    peers = Flows.of(len(last), source=last, target=waiting, reason=[Reason.PEERS] * len(last))
    others = timeline.flows[timeline.flows.reason != Reason.PEERS]
    return attrs.evolve(timeline, flows=Flows.joined_from([others, peers]))
