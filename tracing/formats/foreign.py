"""Reads another profiler's Chrome trace.

Events are only gathered into columns here. What they mean can't be decided yet, since the metadata
may well come last.
"""

import collections
import operator
from typing import Any, TypeAlias

import attrs
import msgspec
import numpy as np

from millstream.base.errors import TraceError
from millstream.tracing.formats.backward import OpStart
from millstream.tracing.formats.callers import Details, describe_shapes, users_line
from millstream.tracing.formats.dialects import Names, Place, Scalar
from millstream.tracing.formats.document import Document
from millstream.tracing.formats.launches import StreamWait
from millstream.tracing.formats.profile import Profile
from millstream.tracing.formats.slices import Slices
from millstream.tracing.formats.times import nanoseconds, parse_nanoseconds
from millstream.tracing.model.columns import NO_TIME, Numbering
from millstream.tracing.model.timeline import Samples, SliceState

_ABSENT = msgspec.Raw(b"")


class _ForeignArgs(msgspec.Struct, frozen=True, gc=False):
    stream: Scalar = None
    task_type: Scalar = msgspec.field(name="Task Type", default=None)
    type: Scalar = None
    correlation: Scalar = None
    correlation_id: Scalar = None
    hlo_category: Scalar = None
    dims: msgspec.Raw = msgspec.field(name="Input Dims", default=_ABSENT)
    dtypes: msgspec.Raw = msgspec.field(name="Input type", default=_ABSENT)
    stack: msgspec.Raw = msgspec.field(name="Call stack", default=_ABSENT)
    layout: msgspec.Raw = msgspec.field(name="shape_with_layout", default=_ABSENT)
    op: msgspec.Raw = msgspec.field(name="hlo_op", default=_ABSENT)
    sequence: Scalar = msgspec.field(name="Sequence number", default=None)
    forward_thread: Scalar = msgspec.field(name="Fwd thread id", default=None)
    name: Any = None
    labels: Any = None
    wait_on_stream: Scalar = None
    recorded_by: Scalar = msgspec.field(name="wait_on_cuda_event_record_corr_id", default=None)
    allocated: int | None = msgspec.field(name="Total Allocated", default=None)
    reserved: int | None = msgspec.field(name="Total Reserved", default=None)
    device_type: Scalar = msgspec.field(name="Device Type", default=None)
    device_id: Scalar = msgspec.field(name="Device Id", default=None)


class _ForeignEvent(msgspec.Struct, gc=False):
    ph: Scalar = None
    cat: Scalar = None
    name: Scalar = ""
    pid: Scalar = None
    tid: Scalar = None
    ts: msgspec.Raw = msgspec.Raw(b"null")
    dur: float | None = None
    id: msgspec.Raw = _ABSENT
    args: _ForeignArgs = _ForeignArgs()


class _Distributed(msgspec.Struct):
    rank: int


_SLICE_PHASES = frozenset("XBE")
_AUTOGRAD_FLOWS = frozenset(["fwdbwd", "forward_backward"])
_PLACE = operator.attrgetter(
    "ph", "cat", "pid", "tid", "args.stream", "args.task_type", "args.type", "args.hlo_category"
)
_DetailKey: TypeAlias = tuple[bytes, ...]


class _Gathered:
    def __init__(self) -> None:
        self.places = Numbering[tuple[Scalar, ...]]()
        self.slice_names = Numbering[Scalar]()
        self.details = Numbering[_DetailKey]({(b"",) * 5: 0})
        self.names = Names()
        self.slices: list[Slices] = []
        self.waits: list[StreamWait] = []
        self.memory: dict[str, list[Samples]] = collections.defaultdict(list)
        self.flow_ends: dict[tuple[Scalar, bytes], OpStart] = {}  # By phase and id.
        self.has_events = False

    def add(self, batch: list[_ForeignEvent]) -> None:
        self.has_events = self.has_events or any(event.ph for event in batch)
        slices = [event for event in batch if event.ph in _SLICE_PHASES]
        if len(slices) < len(batch):
            for event in [event for event in batch if event.ph == "M"]:
                self._add_name(event)
            self._add_memory([event for event in batch if event.args.allocated is not None])
            self._add_flow_ends([event for event in batch if event.cat in _AUTOGRAD_FLOWS])
        args = [event.args for event in slices]
        for event in [event for event in slices if event.name == "Stream Wait Event"]:
            self._add_wait(event)
        # Hashing keeps an integer as it is, and makes one of JAX's strings.
        correlations = [hash(each.correlation or each.correlation_id or 0) for each in args]
        self.slices.append(
            Slices.of(
                len(slices),
                place=self.places.column(map(_PLACE, slices)),
                name=self.slice_names.column([event.name for event in slices]),
                details=[
                    self._detail(each) if each.dims or each.stack or each.layout or each.op else 0
                    for each in args
                ],
                start=parse_nanoseconds([event.ts for event in slices]),
                duration=nanoseconds([event.dur for event in slices]),
                correlation=correlations,
                sequence=[0 if each.sequence is None else _sequence(each) for each in args],
            )
        )

    def _detail(self, args: _ForeignArgs) -> int:
        texts = args.dims, args.dtypes, args.stack, args.layout, args.op
        return self.details[tuple(map(bytes, texts))]

    def _add_name(self, event: _ForeignEvent) -> None:
        pid, args = str(event.pid), event.args
        if event.name == "process_name" and args.name is not None:
            self.names.processes[pid] = str(args.name).strip()
        elif event.name == "process_labels" and args.labels is not None:
            self.names.labels[pid] = str(args.labels).strip()
        elif event.name == "thread_name" and args.name is not None:
            self.names.threads[pid, str(event.tid)] = str(args.name).strip()

    def _add_wait(self, event: _ForeignEvent) -> None:
        args = event.args
        waiting, awaited = (str(event.pid), str(args.stream)), str(args.wait_on_stream)
        if isinstance(args.recorded_by, int) and args.recorded_by >= 0:
            calls = hash(args.correlation), hash(args.recorded_by)
            self.waits.append(StreamWait(waiting, (str(event.pid), awaited), *calls))

    def _add_flow_ends(self, events: list[_ForeignEvent]) -> None:
        times = parse_nanoseconds([event.ts for event in events]).tolist()
        for event, time in zip(events, times, strict=True):
            if time != NO_TIME:
                thread = str(event.pid), str(event.tid)
                self.flow_ends[event.ph, bytes(event.id)] = OpStart(thread, time)

    def _add_memory(self, events: list[_ForeignEvent]) -> None:
        by_device = collections.defaultdict(list)
        for event in events:
            by_device[event.args.device_type, event.args.device_id].append(event)
        for (kind, number), own in by_device.items():
            sizes = [(event.args.allocated, event.args.reserved or 0) for event in own]
            in_use, reserved = np.array(sizes, np.float64).clip(0, 2**62).T
            time = parse_nanoseconds([event.ts for event in own])
            samples = Samples.of(len(own), time=time, in_use=in_use, reserved=reserved)
            self.memory[f"GPU {number}" if kind else "CPU"].append(samples[time != NO_TIME])


def read(document: Document) -> Profile:
    gathered = _Gathered()
    for batch in document.events(_ForeignEvent):
        gathered.add(batch)
        if not gathered.has_events and (batch or document.skipped):
            raise TraceError('is not a trace: its entries are not events with a "ph"')

    places = [Place._make(place) for place in gathered.places]
    slices = Slices.joined_from(gathered.slices)
    gathered.slices.clear()
    timed = slices.start != NO_TIME
    if not timed.all():
        document.skipped += int((~timed).sum())
        slices = slices[timed]

    info, ends = document.field("distributedInfo", _Distributed), gathered.flow_ends
    return Profile(
        slices=_pair_begins_with_ends(slices, places),
        places=places,
        slice_names=list(gathered.slice_names),
        details=[_details(key) for key in gathered.details],
        names=gathered.names,
        waits=gathered.waits,
        autograd=[
            (start, ends["f", flow])
            for (phase, flow), start in ends.items()
            if phase == "s" and ("f", flow) in ends
        ],
        memory={device: Samples.joined_from(parts) for device, parts in gathered.memory.items()},
        rank=info.rank if info and 0 <= info.rank < 2**31 else None,
        epoch=document.field("baseTimeNanoseconds", int) or 0,
    )


def _sequence(args: _ForeignArgs) -> int:
    """Only an op of the backward pass names the thread of a forward one."""
    if type(args.sequence) is not int or not 0 <= args.sequence < 2**62:
        return 0
    return -args.sequence - 1 if args.forward_thread else args.sequence + 1


def _details(key: _DetailKey) -> Details:
    """What PyTorch says of an op, or XLA of a kernel, from the JSON text of those arguments."""
    dims, dtypes, stack, layout, op = map(_decoded, key)
    shapes = describe_shapes(dims, dtypes) or str(layout)
    return Details(shapes, users_line(str(stack).split(";")) if stack else "", str(op))


def _decoded(text: bytes) -> object:
    try:
        return msgspec.json.decode(text) if text else ""
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return ""


def _pair_begins_with_ends(slices: Slices, places: list[Place]) -> Slices:
    """Makes a slice of each B event. One that is never closed runs to the end, unfinished."""
    if all(place.phase == "X" for place in places):
        return slices
    phase = np.array([ord(str(place.phase)) for place in places], np.uint8)[slices.place]
    threads = Numbering[tuple[str, str]]()
    thread = threads.column((str(place.pid), str(place.tid)) for place in places)[slices.place]
    rows = np.flatnonzero(phase != ord("X"))
    rows = rows[np.lexsort((slices.start[rows], thread[rows]))]

    # A begin and its end are neighbours among the events of one thread at one depth.
    step = np.where(phase[rows] == ord("B"), 1, -1)
    depth = np.cumsum(step) + (step < 0)
    order = np.lexsort((depth, thread[rows]))
    rows, depth = rows[order], depth[order]
    begins, ends = rows[:-1], rows[1:]
    paired = (phase[begins] == ord("B")) & (phase[ends] == ord("E"))
    paired &= (thread[begins] == thread[ends]) & (depth[:-1] == depth[1:])
    begins, ends = begins[paired], ends[paired]

    last = (slices.start + slices.duration.clip(0)).max(initial=NO_TIME)
    duration = np.where(phase == ord("B"), last - slices.start, slices.duration)
    duration[begins] = slices.start[ends] - slices.start[begins]
    state = np.where(phase == ord("B"), SliceState.RUNNING, SliceState.OK).astype(np.int8)
    state[begins] = SliceState.OK
    kept = phase != ord("E")
    return attrs.evolve(slices, duration=duration, state=state)[kept]
