"""What the page is given: a description as JSON, and the columns as packed binary.

The page knows a task by its place in the drawing, where each row is one sorted run of tasks.
"""

import base64
import zlib

import numpy as np

from millstream.tracing.analysis.critical import critical_path
from millstream.tracing.analysis.summary import summarise
from millstream.tracing.model import layout
from millstream.tracing.model.columns import NO_TIME, Column, Numbering, distinct, lookup
from millstream.tracing.model.peers import missing_ranks
from millstream.tracing.model.timeline import Category, Reason, SliceState, Tasks, Timeline
from millstream.tracing.page.bands import find_bands
from millstream.tracing.page.rows import arrange

_MEMORY_POINTS = 200_000
_LABEL_TEXTS = ("name", "shapes", "note", "source", "error")


def payload(timeline: Timeline) -> tuple[dict[str, object], str]:
    lanes, order = arrange(timeline)
    position = np.empty_like(order)
    position[order] = np.arange(len(order))
    tasks = timeline.tasks[order]
    flows = timeline.flows[np.argsort(position[timeline.flows.target], kind="stable")]
    path = critical_path(timeline)
    summary = summarise(timeline, path)
    texts = Numbering[str]()
    bands, band_piles, innermost = find_bands(timeline, summary.ranks, texts)

    contents, packed = _pack(
        {
            **_task_columns(tasks),
            "launcher": lookup(position, tasks.launcher),
            "band": innermost[order],
            "flowSource": position[flows.source],
            "flowTarget": position[flows.target],
            "flowReason": flows.reason,
            "flowInferred": flows.inferred,
            "pathStep": np.diff(position[path.rows] if path else order[:0], prepend=0),
            "pathInferred": path.inferred.astype(np.int8) if path else order[:0],
            "bandName": bands.name,
            "bandStep": bands.step,
            "bandParent": bands.parent,
            "bandStart": bands.start,
            "bandEnd": bands.end,
            **_label_columns(timeline, order, texts),
            **_memory_columns(timeline),
        }
    )
    mentioned = [each.task for each in summary.findings if each.task is not None]
    mentioned += [task.id for task in summary.unfinished]
    return {
        "start": timeline.start,
        "end": timeline.end,
        "ranked": timeline.ranked or len(timeline.ranks) > 1,
        "categories": [category.word for category in Category],
        "states": [state.word for state in SliceState],
        "reasons": [reason.word for reason in Reason],
        "texts": list(texts),
        "lanes": lanes,
        "bandPiles": band_piles,
        "memory": [{"rank": curve.rank, "device": curve.device} for curve in timeline.memory],
        "summary": summary.to_dict(),
        "taskById": {row: position.item(row) for row in mentioned},
        "missingRanks": {position.item(row): who for row, who in missing_ranks(timeline).items()},
        "columns": contents,
    }, packed


def _task_columns(tasks: Tasks) -> dict[str, Column]:
    """Times are sent as differences, which are small, and so take few bytes and pack well."""

    def before_start(times: Column) -> Column:
        return np.where(times == NO_TIME, -1, tasks.start - times)

    return {
        "state": tasks.state,
        "reason": tasks.reason,
        "startStep": np.diff(tasks.start, prepend=0),
        "duration": tasks.end - tasks.start,
        "sinceSubmit": before_start(tasks.submitted),
        "sinceHead": before_start(tasks.head),
        "sinceReady": before_start(tasks.ready),
        "forPeers": tasks.work_start() - tasks.start,
    }


def _label_columns(timeline: Timeline, order: Column, texts: Numbering[str]) -> dict[str, Column]:
    """The page has a label for each pair of a label and a span. It holds its texts by number."""
    tasks, labels = timeline.tasks, timeline.labels
    fields = {
        field: texts.column(getattr(label, field) for label in labels) for field in _LABEL_TEXTS
    }
    # As in the summary, our own tasks and a host's work are ops in themselves.
    is_op = np.zeros(len(labels), bool)
    is_op[tasks.label[(timeline.categories() == Category.FUNCTION) | ~timeline.is_foreign()]] = True
    fields["op"] = np.where(is_op, fields["name"], texts.column(label.op for label in labels))
    fields["category"] = np.array([label.category for label in labels], np.int8)
    fields["bytes"] = np.array([min(label.nbytes, 2**62) for label in labels], np.int64)

    examples, pair = distinct(tasks.label, tasks.span)
    spans = texts.column(timeline.span_at(span).text for span in tasks.span[examples].tolist())
    columns = {f"label.{field}": values[tasks.label[examples]] for field, values in fields.items()}
    return columns | {"label.span": spans, "label": pair[order]}


def _memory_columns(timeline: Timeline) -> dict[str, Column]:
    columns = {}
    for index, curve in enumerate(timeline.memory):
        kept = curve.samples[layout.thin(curve.samples.in_use, _MEMORY_POINTS)]
        columns[f"memoryStep{index}"] = np.diff(kept.time, prepend=0)
        columns[f"inUse{index}"], columns[f"reserved{index}"] = kept.in_use, kept.reserved
    return columns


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
