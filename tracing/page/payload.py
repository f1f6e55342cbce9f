"""What the page is given: a description as JSON, and the columns as packed binary.

Tasks are ordered by lane, level and start, so each row of the drawing is one sorted run of them.
"""

import base64
import zlib

import attrs
import numpy as np

from millstream.tracing import layout
from millstream.tracing.analysis.critical import critical_path
from millstream.tracing.analysis.summary import summarise
from millstream.tracing.timeline import NO_TIME, Category, Column, Reason, State, Timeline

_MEMORY_POINTS = 200_000


def payload(timeline: Timeline) -> tuple[dict[str, object], str]:
    lanes, order = _arrange(timeline)
    tasks = timeline.tasks[order]
    position = np.empty_like(order)
    position[order] = np.arange(len(order))
    flows = timeline.flows[np.argsort(position[timeline.flows.target], kind="stable")]
    path = critical_path(timeline)

    # Differences are small, so they take few bytes and pack well.
    def before_start(times: Column) -> Column:
        return np.where(times == NO_TIME, -1, tasks.start - times)

    columns = {
        "label": tasks.label,
        "state": tasks.state,
        "reason": tasks.reason,
        "startStep": np.diff(tasks.start, prepend=0),
        "duration": tasks.end - tasks.start,
        "sinceSubmit": before_start(tasks.submitted),
        "sinceHead": before_start(tasks.head),
        "sinceReady": before_start(tasks.ready),
        "forPeers": np.maximum(tasks.joined, tasks.start) - tasks.start,
        "flowSource": position[flows.source],
        "flowTarget": position[flows.target],
        "flowReason": flows.reason,
        "pathStep": np.diff(position[path.rows] if path else order[:0], prepend=0),
    }
    for index, curve in enumerate(timeline.memory):
        kept = curve.samples[layout.thin(curve.samples.in_use, _MEMORY_POINTS)]
        columns[f"memoryStep{index}"] = np.diff(kept.time, prepend=0)
        columns[f"inUse{index}"], columns[f"reserved{index}"] = kept.in_use, kept.reserved

    contents, packed = _pack(columns)
    return {
        "start": timeline.start,
        "end": timeline.end,
        "ranked": timeline.ranked or len(timeline.ranks) > 1,
        "categories": [category.word for category in Category],
        "states": [state.word for state in State],
        "reasons": [reason.word for reason in Reason],
        "lanes": lanes,
        "labels": timeline.labels,
        "memory": [{"rank": curve.rank, "device": curve.device} for curve in timeline.memory],
        "summary": summarise(timeline, path).to_dict(),
        "columns": contents,
    }, packed


def _arrange(timeline: Timeline) -> tuple[list[dict[str, object]], Column]:
    """The lanes, each with the number of tasks on each of its levels, and the tasks' order."""
    tasks = timeline.tasks
    lanes = []
    order: list[Column] = [np.zeros(0, np.int64)]
    for _, lane, rows in layout.lanes_in_order(timeline):
        if len(rows):
            levels = layout.stack(tasks.start[rows], tasks.end[rows])
            lanes.append(attrs.asdict(lane) | {"levels": np.bincount(levels).tolist()})
            order.append(rows[np.argsort(levels, kind="stable")])
    return lanes, np.concatenate(order)


def _pack(columns: dict[str, Column]) -> tuple[list[dict[str, object]], str]:
    """Each column in the narrowest type of array that JavaScript has for it."""
    contents: list[dict[str, object]] = []
    pieces = []
    for name, column in columns.items():
        largest = int(np.abs(column).max(initial=0))
        dtype = next((f"i{size}" for size in (1, 2, 4) if largest < 1 << (8 * size - 1)), "f8")
        piece = column.astype(f"<{dtype}").tobytes()
        contents.append({"name": name, "type": dtype, "length": len(column)})
        pieces += [piece, bytes(-len(piece) % 8)]
    return contents, base64.b64encode(zlib.compress(b"".join(pieces), 1)).decode()
