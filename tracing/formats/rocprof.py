"""Reads the rocpd database of rocprofv3, in PyTorch's terms, as one profile for each process."""

import collections
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from millstream.base.errors import TraceError
from millstream.tracing.formats.callers import Details
from millstream.tracing.formats.conversions import RECORD_WITH_ROCPROF
from millstream.tracing.formats.database import Database
from millstream.tracing.formats.dialects import Names, Place, Scalar
from millstream.tracing.formats.profile import Profile
from millstream.tracing.formats.slices import Slices
from millstream.tracing.model.columns import NEVER, Numbering

_Described: TypeAlias = tuple[Place, str]
"""Where a slice is, and its name."""


def is_rocpd(database: Database) -> bool:
    return any(table.startswith("rocpd_") for table in database.tables)


def read(database: Database) -> list[Profile]:
    places: dict[object, Numbering[Place]] = collections.defaultdict(Numbering)
    slices: dict[object, list[Slices]] = collections.defaultdict(list)
    names = Numbering[Scalar]()
    for view, columns, describe in _views():
        # A kernel or a copy has the `stack_id` of the call that launched it.
        for start, end, call, guid, pid, *more in database.slices(
            view, "stack_id", "guid", "pid", *columns
        ):
            place, name = zip(*map(describe, *more), strict=True)
            processes = Numbering[object]()
            process = processes.column(zip(guid, pid, strict=True))
            keys = list(processes)
            first, last = np.array([start, end], np.int64).clip(-NEVER // 2, NEVER // 2)
            batch = Slices.of(
                len(first),
                place=[places[keys[n]][each] for n, each in zip(process, place, strict=True)],
                name=names.column(name),
                start=first,
                duration=last - first,
                correlation=[each or 0 for each in call],
            )
            for key, number in processes.items():
                slices[key].append(batch[process == number])
    if not slices:
        raise TraceError(
            f"is a rocprofv3 database without kernels, copies or calls; {RECORD_WITH_ROCPROF}"
        )
    return [
        Profile(
            slices=Slices.joined_from(parts),
            places=list(places[key]),
            slice_names=list(names),
            details=[Details()],
            names=Names(),
        )
        for key, parts in slices.items()
    ]


def _views() -> Iterator[tuple[str, list[str], Callable[..., _Described]]]:
    """Each view that holds slices, and the function that describes a row from these columns."""
    yield "kernels", ["name", "agent_type_index", "stream_id", "queue_id"], _kernel
    ends = ["src_agent_type", "src_agent_type_index", "dst_agent_type_index"]
    yield "memory_copies", ["name", *ends, "stream_id"], _copy
    yield "regions", ["name", "category", "extdata", "pid", "tid"], _region


def _kernel(name: str, gpu: int, stream: int | None, queue: int | None) -> _Described:
    # Stream 0 also stands for a stream that is unknown, and then only the queue keeps an order.
    return Place("X", "kernel", gpu, stream or f"queue {queue}"), name


def _copy(name: str, source_kind: str, source: int, target: int, stream: int | None) -> _Described:
    gpu = source if source_kind == "GPU" else target
    return Place("X", "gpu_memcpy", gpu, stream or name), name


def _region(name: str, category: str | None, extra: Any, pid: int, tid: int) -> _Described:
    if "MARKER" not in str(category).upper():
        return Place("X", "hip_runtime", f"process {pid}", tid), name
    # A ROCTx range is named after the function that opened it, and has its own text beside that.
    fields = json.loads(extra or "{}")
    text = fields.get("message") if isinstance(fields, dict) else None
    return Place("X", "user_annotation", f"process {pid}", tid), str(text or name)
