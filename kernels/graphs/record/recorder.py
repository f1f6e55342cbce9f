"""Takes down what a function submits, in place of running it."""

import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from millstream.base.contexts import bracket
from millstream.base.errors import UsageError
from millstream.base.sites import Site
from millstream.kernels.collectives.core import Participation
from millstream.kernels.collectives.plan import describe_early, foresee_dtype
from millstream.kernels.collectives.request import CollectiveRequest, Role
from millstream.kernels.graphs.ambient import set_since
from millstream.kernels.graphs.call import alignment_of
from millstream.kernels.graphs.program import (
    Base,
    CleanStep,
    CollectiveStep,
    CopyStep,
    DynamicStep,
    GraphStep,
    KernelStep,
    UploadStep,
    View,
    total_label,
)
from millstream.kernels.graphs.record.placeholders import (
    Placeholder,
    PlaceholderLease,
    RecordedTask,
    refusal,
)
from millstream.kernels.launch.call import KernelCall, pack
from millstream.kernels.launch.dynamic import DynamicLaunch, as_result
from millstream.kernels.launch.request import LaunchRequest
from millstream.kernels.plans.binding import obtain
from millstream.kernels.plans.cache import PlanCache
from millstream.kernels.plans.context import KernelContext
from millstream.kernels.signature import attributes_key, keep_attributes
from millstream.kernels.values import keep
from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Buffer
from millstream.memory.core import Lease
from millstream.memory.layout import Layout, layout_of
from millstream.memory.pending import DynamicShape, Outline, Pending
from millstream.memory.read_only import ReadOnly
from millstream.streams import ambient
from millstream.streams.copies.transfers import CleanRequest, CopyAsideRequest, UploadRequest
from millstream.streams.core import BaseStream
from millstream.streams.dependents import Dependents
from millstream.streams.engine.core import Node
from millstream.streams.engine.work import Kind
from millstream.streams.sink import Request
from millstream.streams.task import Task


class Recorder:
    """The `Sink` of one call."""

    def __init__(self, name: str, context: KernelContext) -> None:
        self.name = name
        self.context = context
        self.steps: list[GraphStep] = []
        self.arguments: list[Base] = []
        self._outer = contextvars.copy_context()
        self._streams: dict[BaseStream, int] = {}
        self._waiting: set[int] = set()  # The streams whose next step with effects `waits`.
        self._dependents = Dependents(context)
        self._placeholders: dict[Any, Base] = {}
        self._captured: dict[Lease | Pending, Base] = {}
        self._stood_in: list[tuple[Buffer, Buffer]] = []  # Each argument, and what it was.
        self._sharing: dict[Lease, list[Base]] = {}  # The external bases of each real lease.

    @property
    def captured(self) -> list[Buffer]:
        return [base.buffer for base in self._captured.values() if base.buffer is not None]

    @bracket
    def listening(self) -> Iterator[None]:
        """Divert this thread's devices: the others too, lest their work be silently left out."""
        contexts, outer = ambient.neighbours(), self.context.dependents
        try:
            self.context.dependents = self._dependents
            for context in contexts:
                context.sink = self
            yield
        finally:
            self._restore_arguments()
            self.context.dependents = outer
            for context in contexts:
                context.sink = None

    def survivors(self) -> list[Buffer]:
        """The placeholders that something still refers to, but for those that have been freed."""
        leases = [lease for lease in self._placeholders if lease.owner is not None]
        found = [(lease, reference()) for lease in leases for reference in lease.buffers or ()]
        return [each for lease, each in found if each is not None and each.lease is lease]

    def expire(self) -> None:
        """Any placeholder that has not become a buffer by now never will."""
        self._restore_arguments()  # In case Ctrl-C has cut that short.
        for lease in self._placeholders:
            lease.expire()

    def separate_elements(self) -> None:
        self._dependents.separate_all()

    def stand_in(self, buffers: Sequence[Buffer], overlaps: Sequence[Any]) -> None:
        """Make a call's buffers placeholders while it listens, given the pairs that overlap.

        They stay the same objects, since the function may have them as keys, or by other ways too.
        """
        self._stood_in = [(each, each.duplicate()) for each in buffers]
        same = {second: first for first, second, is_same in reversed(overlaps) if is_same}
        for position, (buffer, real) in enumerate(self._stood_in):
            base = Base("argument", real.layout, alignment=alignment_of(real))
            self.arguments.append(base)
            self._sharing.setdefault(real.lease, []).append(base)
            if isinstance(buffer, Placeholder):  # It is given twice.
                continue
            if position in same:
                buffer.move_to(buffers[same[position]])
            elif (pending := real.pending) is not None:
                buffer.move_to(self._unknown(base, pending.outline))
            else:
                buffer.move_to(self._known(base))
            buffer.read_only = real.read_only and ReadOnly(real.read_only.reason)
        for first, second, _ in overlaps:
            _alias(self.arguments[first], self.arguments[second])

    def _restore_arguments(self) -> None:
        for buffer, real in self._stood_in:
            buffer.move_to(real)
            buffer.read_only = real.read_only
        self._stood_in = []

    def view(self, buffer: Buffer) -> View:
        buffer.check_use(self.context)
        base = self._placeholders.get(buffer.lease)
        if base is None:
            return View(self._capture(buffer), buffer.layout, buffer.offset)
        return View(base, buffer.layout, buffer.offset, buffer.pending)

    # What the rest of the library hands over.

    def allocate(self, owner: object, layout: Layout, site: Site) -> Buffer:
        self._check_device(owner, site)
        return self._known(Base("temporary", layout))

    def take(self, request: Request) -> Task:
        match request:
            case LaunchRequest():
                return self._launch(request.call, request.plans)
            case UploadRequest():
                return self._upload(request.stream, request.values, request.out, request.site)
            case CleanRequest():
                return self._clean(request.stream, request.buffers, request.out, request.site)
            case CopyAsideRequest():
                return self._copy(request.stream, request.source, request.out, request.site)
            case Participation():
                return self._communicate(request.collective, *request.check(), request.keywords)
        return request.submit()  # Which is refused.

    def task(self, out: object = None) -> Task:
        return RecordedTask.of(self.name, out)

    def wait(self, stream: BaseStream) -> None:
        self._waiting.add(self._streams.setdefault(stream, len(self._streams)))

    def refuse(self, node: Node, site: Site) -> UsageError:
        if node.kind is Kind.FUNCTION:
            doing = f"submits the function {node.label.name!r}"
            return refusal(self.name, doing, site, "Make it an @ms.kernel, or submit it outside.")
        if node.kind >= Kind.RECORD:
            return refusal(self.name, "waits for an event from outside", site, "Wait before it.")
        return refusal(self.name, "reads a value, or takes it off the device", site)

    def _upload(self, stream: BaseStream, values: HostArray, out: Buffer, site: Site) -> Task:
        common, outs = self._origin(stream, site), [self.view(out)]
        label = total_label("upload", outs, "copy")
        return self._add(UploadStep(label=label, outs=outs, values=values, **common), out)

    def _copy(self, stream: BaseStream, source: Buffer, out: Buffer, site: Site) -> Task:
        operands, outs = [self.view(source)], [self.view(out)]
        label, common = total_label("copy", outs, "copy"), self._origin(stream, site)
        self.steps.append(CopyStep(label=label, operands=operands, outs=outs, **common))
        return self.task(out)

    def _clean(
        self, stream: BaseStream, buffers: Sequence[Buffer], out: object, site: Site
    ) -> Task:
        common, outs = self._origin(stream, site), [self.view(buffer) for buffer in buffers]
        return self._add(
            CleanStep(label=total_label("atomic_clean", outs), outs=outs, **common), out
        )

    def _communicate(
        self,
        collective: object,
        roles: Sequence[Role],
        request: CollectiveRequest,
        keywords: dict[str, Any],
    ) -> Task:
        common, role = self._origin(request.stream, request.site), roles[-1]
        request.intake.commit(None)
        has_counts = isinstance(request.counts, Buffer)
        operands = [self.view(each) for each in [*request.operands, *[request.counts] * has_counts]]
        calls = describe_early(request, roles)
        buffers = request.outs or self._received(request, role, calls and calls[-1].outs)
        outs = [self.view(buffer) for buffer in buffers] if role.receives else []
        fixed = {name: value for name, value in keywords.items() if name not in ("out", "counts")}
        if request.counts is not None and not has_counts:
            fixed["counts"] = keep(request.counts)
        step = CollectiveStep(
            label=total_label(request.name, [*operands, *outs], "collective"),
            operands=operands,
            outs=outs,
            effects=True,
            collective=collective,
            keywords=fixed,
            count=request.count if request.count > 1 else 0,
            has_counts=has_counts,
            allocates=request.outs is None and any(out.layout is None for out in outs),
            **common,
        )
        return self._add(step, pack(buffers, request.several))

    def _launch(self, request: KernelCall, plans: PlanCache | None) -> Task:
        kernel, origin = request.kernel, self._origin(request.stream, request.site)
        request.intake.commit(None)
        operands = [
            self.view(each) if isinstance(each, Buffer) else each for each in request.operands
        ]
        attributes = keep_attributes(request.attributes)
        options = attributes_key(attributes)
        common: dict[str, Any] = {
            **origin,
            "operands": operands,
            "written": request.written,
            "adds": request.adds,
            "gates": kernel.gates,
            "settings": set_since(self._outer),
            "shares": [id(each) for each in (*options.identified, *options.unknown)],
            "kernel": kernel,
            "attributes": attributes,
        }
        record = self._dynamic_launch if request.is_dynamic else self._call
        step, out = record(request, plans, common)
        step.effects = not (kernel.pure and step.outs) or bool(step.shares)
        if not kernel.pure:
            reads, writes = step.reads, step.writes
            self._dependents.refuse_lagging(
                functools.partial(self._touches, reads), functools.partial(self._touches, writes)
            )
        if step.effects and step.stream in self._waiting:
            self._waiting.remove(step.stream)
            step.waits = True
        return self._add(step, out)

    def _add(self, step: GraphStep, out: object) -> Task:
        if not self._dependents.any:
            self.steps.append(step)
            return self.task(out)
        touches = functools.partial(self._touches, step.writes)
        self._dependents.before_write(touches)
        self.steps.append(step)
        self._dependents.after_write(touches, list(self._streams)[step.stream])
        return self.task(out)

    def _touches(self, writes: Sequence[View], buffer: Buffer) -> bool:
        """Unlike `view`, this captures nothing."""
        lease = buffer.lease
        if lease in self._placeholders:
            views = [View(self._placeholders[lease], buffer.layout, buffer.offset)]
        else:
            views = [
                View(
                    base,
                    buffer.layout if base is self._captured.get(lease) else None,
                    buffer.offset,
                )
                for base in self._sharing.get(lease, ())
            ]
        return any(each.overlaps(view) for each in writes for view in views)

    def _origin(self, stream: BaseStream, site: Site) -> dict[str, Any]:
        self._check_device(stream.context, site)
        return {"site": site, "stream": self._streams.setdefault(stream, len(self._streams))}

    def _received(self, request: CollectiveRequest, role: Role, layouts: Any) -> list[Buffer]:
        """The outputs of a collective that has no `out=`."""
        if not (role.receives or role.kind.to_root):
            return []
        if layouts is None:
            dtypes = [foresee_dtype(each, role.op) for each in request.operands]
            if role.receives:
                return [self._dynamic(Outline(each)) for each in dtypes or [None] * request.count]
            layouts = [layout_of((0,), np.dtype(dtype)) for dtype in dtypes]
        return [self._known(Base("temporary", layout)) for layout in layouts]

    def _dynamic(self, outline: Outline) -> Buffer:
        """An output that its step is to allocate."""
        return self._unknown(Base("dynamic", None), outline)

    def _call(
        self, request: KernelCall, plans: PlanCache | None, common: dict[str, Any]
    ) -> tuple[GraphStep, Any]:
        kernel, operands = request.kernel, common["operands"]
        signature = request.signature()
        if request.outs and not (kernel.elementwise and not kernel.accumulates):
            # Placeholders never share a lease, so the request can't see that arguments overlap.
            inputs = [each for each in operands if type(each) is View]
            aliased = any(self.view(out).overlaps(each) for out in request.outs for each in inputs)
            signature = attrs.evolve(signature, aliased=aliased)
        binding = obtain(kernel, self.context, signature, plans)
        if binding.check is not None:
            binding.check(*(_blank(each) if type(each) is View else each for each in operands))
        buffers = request.outs or [self._known(Base("temporary", e)) for e in binding.outputs]
        if request.outs is None:
            buffers = [as_result(kernel, each) for each in buffers]
        outs = [self.view(buffer) for buffer in buffers]
        scratch = [Base("temporary", layout).root for layout in binding.scratch]
        step = KernelStep(
            label=binding.label,
            binding=binding,
            outs=outs,
            scratch=scratch,
            cleans=[(*outs, *scratch)[place] for place in binding.cleans],
            **common,
        )
        return step, pack(buffers, binding.several)

    def _dynamic_launch(
        self, request: KernelCall, plans: PlanCache | None, common: dict[str, Any]
    ) -> tuple[GraphStep, Any]:
        trial = DynamicLaunch(request, plans)  # It raises what a submit would.
        if request.outs is None:
            foreseen, several = trial.foresee(request)
            buffers = [as_result(request.kernel, self._dynamic(each)) for each in foreseen]
        else:
            buffers, several = list(request.outs), len(request.outs) > 1
        outs = [self.view(buffer) for buffer in buffers]
        step = DynamicStep(
            label=trial.label, plans=plans, outs=outs, allocates=not request.outs, **common
        )
        return step, pack(buffers, several)

    def _lease_for(self, base: Base) -> PlaceholderLease:
        lease = PlaceholderLease(self.context, self.name)
        self._placeholders[lease] = base
        return lease

    def _known(self, base: Base) -> Buffer:
        lease = self._lease_for(base)
        return Placeholder(lease, base.layout)

    def _unknown(self, base: Base, outline: Outline) -> Buffer:
        pending = Pending(DynamicShape(self.context.allocator), outline)
        return Placeholder.awaiting(self._lease_for(base), pending)

    def _capture(self, buffer: Buffer) -> Base:
        lease, pending = buffer.lease, buffer.pending
        base = self._captured.get(pending or lease)
        if base is None:
            layout = None if pending or lease.block is None else lease.block.layout
            # A view of its own, which `free_parts` can't move to a lease that covers less.
            own = buffer.twin()
            own.read_only = None
            base = self._captured[pending or lease] = Base("captured", layout, own)
            sharing = self._sharing.setdefault(lease, [])
            for other in sharing:
                _alias(base, other)
            sharing.append(base)
        return base

    def _check_device(self, device: object, site: Site) -> None:
        if device is not self.context:
            advice = "A graph runs on the device of its arguments, or else of stream=."
            raise refusal(self.name, f"is for {self.context!r} but uses {device!r}", site, advice)


def _alias(first: Base, second: Base) -> None:
    first.aliases.append(second)
    second.aliases.append(first)


def _blank(view: View) -> HostArray:
    """An array like the view, for a plan's check of the scalars beside it."""
    assert view.layout is not None
    return np.broadcast_to(np.zeros((), view.layout.dtype), view.layout.shape)
