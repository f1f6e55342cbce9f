"""What the page is given: a description as JSON, and the columns as packed binary.

The page knows a task by its place in the drawing, where each row is one sorted run of tasks.
"""

import base64
import zlib

import numpy as np

from millstream.tracing.analysis.critical import critical_path
from millstream.tracing.analysis.summary import summarise
from millstream.tracing.model import layout
from millstream.tracing.model.columns import NO_INDEX, NO_TIME, Column, Numbering, distinct, lookup
from millstream.tracing.model.peers import missing_ranks
from millstream.tracing.model.steps import work_of_steps
from millstream.tracing.model.timeline import Category, Reason, SliceState, Tasks, Timeline
from millstream.tracing.page.bands import Banding, find_bands
from millstream.tracing.page.rows import arrange
from millstream.tracing.text import cause_named

_MEMORY_POINTS = 200_000
_LABEL_TEXTS = ("name", "shapes", "note", "source", "error", "stack")


def payload(timeline: Timeline) -> tuple[dict[str, object], str]:
    lanes, order = arrange(timeline)
    position = np.full(len(timeline.tasks), NO_INDEX)
    position[order] = np.arange(len(order))
    tasks = timeline.tasks[order]
    flows = timeline.flows[np.argsort(position[timeline.flows.target], kind="stable")]
    path = critical_path(timeline)
    summary = summarise(timeline, path)
    texts = Numbering[str]()
    banding = find_bands(timeline, summary.ranks, texts)
    bands = banding.bands

    contents, packed = _pack(
        {
            **_task_columns(tasks),
            "launcher": lookup(position, tasks.launcher),
            "band": banding.innermost[order],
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
            **_batch_columns(timeline, position, banding, texts),
            **_memory_columns(timeline),
        }
    )
    mentioned = [row for it in summary.findings for row in (it.task, it.stall) if row is not None]
    mentioned += [line.longest for rank in summary.ranks for line in rank.stalls]
    mentioned += [task.id for task in summary.unfinished]
    causes = {cause for rank in summary.ranks for step in rank.steps for cause in step.causes_us}
    return {
        "start": timeline.start,
        "end": timeline.end,
        "ranked": timeline.ranked or len(timeline.ranks) > 1,
        "categories": [category.word for category in Category],
        "states": [state.word for state in SliceState],
        "reasons": [reason.word for reason in Reason],
        "causes": {cause: cause_named(cause) for cause in sorted(causes)},
        "texts": list(texts),
        "lanes": lanes,
        "bandPiles": banding.piles,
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

    examples, pair = distinct(tasks.label[order], tasks.span[order])
    examples = order[examples]
    spans = texts.column(timeline.span_at(span).text for span in tasks.span[examples].tolist())
    columns = {f"label.{field}": values[tasks.label[examples]] for field, values in fields.items()}
    return columns | {"label.span": spans, "label": pair}


def _batch_columns(
    timeline: Timeline, position: Column, banding: Banding, texts: Numbering[str]
) -> dict[str, Column]:
    """The items, batch by batch, and each pair of a batch and a band that it worked for."""
    tasks = timeline.tasks
    rows = np.flatnonzero(tasks.batch != NO_INDEX)
    rows = rows[np.lexsort((tasks.submitted[rows], position[tasks.batch[rows]]))]
    items = tasks[rows]
    # An item that another batch's function added has no band, but serves that batch's steps.
    served, step = work_of_steps(timeline) if len(rows) else (rows, rows)
    band = np.where(tasks.step[served] == step, banding.innermost[served], banding.of_step[step])
    is_item = (tasks.batch[served] != NO_INDEX) & (band != NO_INDEX)
    return {
        "itemBatch": position[items.batch],
        "itemBand": banding.innermost[rows],
        "itemState": items.state,
        "itemError": texts.column(timeline.labels[each].error for each in items.label.tolist()),
        "itemAdded": items.submitted,
        "itemDue": items.ready,
        "servedBatch": position[tasks.batch[served[is_item]]],
        "servedBand": band[is_item],
    }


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
