"""What blocked the event loop."""

import collections
from collections.abc import Iterator, Mapping

import numpy as np

from millstream.tracing.analysis.results import Finding, StallSummary
from millstream.tracing.model.columns import NO_INDEX, Column, Numbering, total
from millstream.tracing.model.timeline import Category, Timeline
from millstream.tracing.text import duration, shortened


def _in_window(timeline: Timeline) -> tuple[Column, Column]:
    """The rows of the stalls, by lane and time, and how much of each lies in the window."""
    tasks, window = timeline.tasks, (timeline.start, timeline.end)
    rows = timeline.rows_of(Category.STALL)
    rows = rows[np.lexsort((tasks.start[rows], tasks.lane[rows]))]
    length = tasks.end[rows].clip(*window) - tasks.start[rows].clip(*window)
    return rows[length > 0], length[length > 0]


def stalls_by_line(timeline: Timeline) -> Mapping[int, list[StallSummary]]:
    """For each rank, the line that held its loop longest comes first."""
    tasks = timeline.tasks
    by_rank: dict[int, list[StallSummary]] = collections.defaultdict(list)
    rows, length = _in_window(timeline)
    rows, length = rows[order := np.argsort(-length, kind="stable")], length[order]
    labels = [timeline.labels[index] for index in tasks.label[rows].tolist()]
    ranks = [timeline.lanes[index].rank for index in tasks.lane[rows].tolist()]
    lines = Numbering[tuple[int, str, str]]()
    line = lines.column((rank, it.source, it.note) for rank, it in zip(ranks, labels, strict=True))
    totals, counts = total(len(lines), line, length), np.bincount(line)
    longest = np.unique(line, return_index=True)[1]
    for place in longest[np.argsort(-totals, kind="stable")].tolist():
        by_rank[ranks[place]].append(
            StallSummary(
                source=labels[place].source,
                note=labels[place].note,
                stalls=counts.item(line[place]),
                total_us=totals.item(line[place]) / 1000,
                max_us=length.item(place) / 1000,
                longest=rows.item(place),
                stack=labels[place].stack.splitlines(),
            )
        )
    return by_rank


def longest_stall(timeline: Timeline) -> Iterator[tuple[Finding, float]]:
    """Its finding, and its microseconds. Slices that lie end to end are parts of one stall."""
    tasks = timeline.tasks
    rows, length = _in_window(timeline)
    if not len(rows):
        return
    lane = tasks.lane[rows]
    is_new = (lane[1:] != lane[:-1]) | (tasks.start[rows[1:]] != tasks.end[rows[:-1]])
    stall = np.cumsum(np.r_[False, is_new])
    lengths = total(len(rows), stall, length)
    # Ranks that share a loop each have its stalls, and one of them may know whose code it was.
    is_placed = np.bincount(stall, tasks.step[rows] != NO_INDEX, len(rows)) > 0
    longest = int((2 * lengths + is_placed).argmax())
    part = int(np.where(stall == longest, length, 0).argmax())
    row, rank = rows.item(part), timeline.lanes[lane[part]].rank

    text = f"The event loop was blocked for {duration(lengths[longest] / 1000)}"
    if length[part] < lengths[longest]:
        text += f", {duration(length[part] / 1000)} of that"
    text += holder(timeline, row)
    here = lane == lane[part]
    if (count := len(np.unique(stall[here]))) > 1:
        text += f". That is the longest of {count:,} stalls, which took "
        text += f"{duration(length[here].sum() / 1000)} in all"
    step = None if tasks.step[row] == NO_INDEX else tasks.step.item(row)
    finding = Finding(kind="loop_blocked", text=f"{text}.", rank=rank, step=step, stall=row)
    yield finding, lengths.item(longest) / 1000


def holder(timeline: Timeline, row: int) -> str:
    """What held the loop, as in " by request 3, at app.py:12  time.sleep(1)"."""
    tasks = timeline.tasks
    label = timeline.label_of(row)
    line = shortened(label.source, 96)
    if label.note:
        return f" {label.note}" + (f", held at {line}" if line else "")
    if tasks.step[row] == NO_INDEX:
        return f" at {line}"
    step = timeline.steps[tasks.step.item(row)]
    of_rank = f" of rank {step.rank}" if len(timeline.ranks) > 1 else ""
    return f" by {shortened(step.name, 48)}{of_rank}, at {line}"
