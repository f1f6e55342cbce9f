"""Reads the SQLite export of Nsight Systems, in PyTorch's terms, as a profile for each process."""

import collections
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from millstream.base.errors import TraceError
from millstream.tracing.formats.callers import Details, describe_shapes
from millstream.tracing.formats.database import Database
from millstream.tracing.formats.dialects import Names, Place, Scalar
from millstream.tracing.formats.launches import StreamWait
from millstream.tracing.formats.profile import Profile
from millstream.tracing.formats.slices import Slices
from millstream.tracing.model.columns import NEVER, Column, Numbering

_ID_BITS = 24  # A global id ends in this many bits of pid, and as many of tid.
_COPY_KINDS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP", 11: "HtoD", 12: "DtoH"}
_STREAM_WAIT = 2  # Among the kinds of synchronization.
_WAIT_CALL = re.compile(r"cu(da)?StreamWaitEvent")
_API_VERSION = re.compile(r"_v\d{4,}$")
# What PyTorch's `emit_nvtx` appends to a name.
_NVTX_SUFFIX = re.compile(r", (?:seq|stashed seq|op_id|sizes|input_op_ids) ?= ?")
_NVTX_SIZES = re.compile(r", sizes = (\[[\d\[\], ]*\])")
_NVTX_OP = re.compile(r"\w+::\w+$|autograd::|\w+Backward\d*$")
_NO_EVENT_RECORDS = (
    "Streams waited for events that this export doesn't record, so what they waited for can only "
    "be inferred. Record with `nsys profile --cuda-event-trace=true`."
)


def is_export(database: Database) -> bool:
    return "StringIds" in database.tables


def read(database: Database) -> list[Profile]:
    """The processes that used a GPU, in the order of their GPUs. Failing those, all of them."""
    return _Export(database).profiles()


class _Process:
    def __init__(self) -> None:
        self.places = Numbering[Place]()
        self.slices: list[Slices] = []
        self.waits: list[StreamWait] = []
        self.devices: set[int] = set()


class _Export:
    def __init__(self, database: Database) -> None:
        self._rows, self._slices = database.rows, database.slices
        self._strings = dict(self._rows("StringIds", "id", "value"))
        self._processes: dict[int, _Process] = collections.defaultdict(_Process)
        self._names = Numbering[Scalar]()
        self._details = Numbering[str]({"": 0})
        self._notes: list[str] = []

    def profiles(self) -> list[Profile]:
        self._read_tasks()
        self._read_calls()
        self._read_ranges()
        self._read_waits()
        if not self._processes:
            raise TraceError(
                "has no CUDA or NVTX events; record it with `nsys profile --trace=cuda,nvtx`"
            )
        with_devices = [each for each in self._processes.values() if each.devices]
        with_devices.sort(key=lambda process: min(process.devices))
        threads = {
            (f"process {_pid(thread)}", str(_tid(thread))): str(self._strings.get(name, ""))
            for thread, name in self._rows("ThreadNames", "globalTid", "nameId")
        }
        starts = list(self._rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"))
        names, details = list(self._names), [Details(_shapes(sizes)) for sizes in self._details]
        return [
            Profile(
                slices=Slices.joined_from(process.slices),
                places=list(process.places),
                slice_names=names,
                details=details,
                names=Names(threads=threads),
                waits=process.waits,
                notes=self._notes,
                epoch=int(starts[0][0] or 0) if starts else 0,
            )
            for process in with_devices or self._processes.values()
        ]

    def _read_tasks(self) -> None:
        kinds: dict[str, tuple[str, str, Callable[[Any], str]]] = {
            "KERNEL": ("kernel", "demangledName", lambda name: self._strings.get(name, "kernel")),
            "MEMCPY": ("gpu_memcpy", "copyKind", _copy_name),
            "MEMSET": ("gpu_memset", "memKind", lambda _: "Memset"),
            # Unless it is asked for their nodes, the profiler records each graph as a whole.
            "GRAPH_TRACE": ("kernel", "graphId", "CUDA graph {}".format),
        }
        for table, (category, named_by, name_of) in kinds.items():
            columns = "globalPid", "deviceId", "streamId", named_by
            for batch in self._batches(f"CUPTI_ACTIVITY_KIND_{table}", *columns):
                owner, device, stream, key = batch[3:]
                self._add(
                    batch,
                    list(zip(owner, device, stream, strict=True)),
                    lambda _, gpu, number, kind=category: Place("X", kind, gpu, number, number),
                    self._named(key, name_of),
                )

    def _read_calls(self) -> None:
        for batch in self._batches("CUPTI_ACTIVITY_KIND_RUNTIME", "globalTid", "nameId"):
            thread, key = batch[3:]
            names = self._named(key, lambda key: _API_VERSION.sub("", self._strings.get(key, "")))
            self._add(batch, [(each, "cuda_runtime") for each in thread], _host_place, names)

    def _read_ranges(self) -> None:
        for batch in self._batches("NVTX_EVENTS", "globalTid", "text", "textId"):
            thread, written, registered = batch[3:]
            texts = [
                text or self._strings.get(key, "")
                for text, key in zip(written, registered, strict=True)
            ]
            names = [_NVTX_SUFFIX.split(text, 1)[0] for text in texts]
            kinds = {
                name: "cpu_op" if _NVTX_OP.match(name) else "user_annotation" for name in set(names)
            }
            sizes = (found[1] if (found := _NVTX_SIZES.search(text)) else "" for text in texts)
            places = list(zip(thread, map(kinds.__getitem__, names), strict=True))
            self._add(
                batch, places, _host_place, self._names.column(names), self._details.column(sizes)
            )

    def _read_waits(self) -> None:
        """Pairs each stream's wait for an event with the latest call that recorded the event."""
        columns = "correlationId", "globalPid", "eventId", "deviceId", "streamId"
        records = self._rows("CUPTI_ACTIVITY_KIND_CUDA_EVENT", *columns)
        syncs = self._rows("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", *columns, "syncType")
        calls = [(*row, False) for row in records]
        stream_waits = [(*row[:-1], True) for row in syncs if row[-1] == _STREAM_WAIT]
        if not calls and (stream_waits or any(map(_WAIT_CALL.match, map(str, self._names)))):
            self._notes.append(_NO_EVENT_RECORDS)
        calls += stream_waits
        recorded = {}
        for call, owner, event, device, stream, waits in sorted(calls, key=lambda row: row[0] or 0):
            key = str(device), str(stream)
            if not waits:
                recorded[owner, event] = key, call or 0
            elif (owner, event) in recorded:
                awaited, recorded_by = recorded[owner, event]
                self._process(owner).waits.append(StreamWait(key, awaited, call, recorded_by))

    def _add(
        self,
        batch: Sequence[Sequence[Any]],
        keys: Sequence[tuple[Any, ...]],
        place_of: Callable[..., Place],
        name: Column,
        details: Column | None = None,
    ) -> None:
        """Shares a batch out among the processes. Each row's key starts with its global id."""
        start, end = np.array(batch[:2], np.int64).clip(-NEVER // 2, NEVER // 2)
        slices = Slices.of(
            len(start),
            name=name,
            details=np.zeros_like(name) if details is None else details,
            start=start,
            duration=end - start,
            correlation=[each or 0 for each in batch[2]],
        )
        known = Numbering[tuple[Any, ...]]()
        number = known.column(keys)
        for index, key in enumerate(known):
            process, place, own = self._process(key[0]), place_of(*key), slices[number == index]
            own.place[:] = process.places[place]
            process.slices.append(own)
            if place.stream is not None:
                process.devices.add(key[1])

    def _process(self, global_id: int | None) -> _Process:
        return self._processes[(global_id or 0) >> _ID_BITS]

    def _named(self, keys: Sequence[object], name_of: Callable[[Any], str]) -> Column:
        numbers = {key: self._names[name_of(key)] for key in dict.fromkeys(keys)}
        return np.fromiter(map(numbers.__getitem__, keys), np.int32)

    def _batches(self, table: str, *columns: str) -> Iterator[list[tuple[Any, ...]]]:
        """The columns `start`, `end`, `correlationId` and those given."""
        return self._slices(table, "correlationId", *columns)


def _pid(global_id: int | None) -> int:
    return _tid((global_id or 0) >> _ID_BITS)


def _tid(global_id: int | None) -> int:
    return (global_id or 0) % (1 << _ID_BITS)


def _host_place(thread: int | None, category: str) -> Place:
    return Place("X", category, f"process {_pid(thread)}", _tid(thread))


def _copy_name(kind: int) -> str:
    return f"Memcpy {_COPY_KINDS.get(kind, '')}".rstrip()


def _shapes(sizes: str) -> str:
    try:
        return describe_shapes(json.loads(sizes))
    except (ValueError, RecursionError):
        return ""
