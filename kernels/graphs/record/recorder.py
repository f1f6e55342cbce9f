"""Takes down what a function submits, in place of running it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from millstream.base.contexts import bracket
from millstream.base.errors import UsageError
from millstream.base.sites import Site
from millstream.kernels.collectives.core import Participation
from millstream.kernels.collectives.plan import describe_early, foresee_dtype
from millstream.kernels.collectives.request import CollectiveRequest, Role
from millstream.kernels.graphs.call import alignment_of
from millstream.kernels.graphs.core import Base, GraphStep, KernelStep, PlaceholderLease, Tape, View
from millstream.kernels.graphs.program import (
    Anchor,
    CleanStep,
    CollectiveStep,
    CopyStep,
    DynamicStep,
    UploadStep,
    total_label,
)
from millstream.kernels.graphs.record.placeholders import (
    Placeholder,
    RecordedTask,
    refusal,
)
from millstream.kernels.launch.call import KernelCall, pack
from millstream.kernels.launch.core import Binding
from millstream.kernels.launch.dynamic_call import DynamicCall
from millstream.kernels.launch.request import LaunchRequest
from millstream.kernels.plans.binding import obtain
from millstream.kernels.plans.cache import PlanCache
from millstream.kernels.plans.context import KernelContext
from millstream.kernels.signature import attributes_key, keep_attributes
from millstream.kernels.values import Key, keep
from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Buffer
from millstream.memory.core import Lease, Pending
from millstream.memory.layout import Layout, layout_of
from millstream.memory.outline import Outline
from millstream.memory.read_only import ReadOnly
from millstream.streams import ambient
from millstream.streams.copies.transfers import CleanRequest, CopyAsideRequest, UploadRequest
from millstream.streams.core import BaseStream
from millstream.streams.dependents import Dependents
from millstream.streams.engine.core import Node
from millstream.streams.engine.work import Kind
from millstream.streams.sink import Request
from millstream.streams.task import Task


class Recorder(Tape):
    """The `Sink` of one call."""

    context: KernelContext
    dependents: Dependents

    def __init__(self, name: str, context: KernelContext) -> None:
        super().__init__(name, context, Dependents(context), Placeholder)
        self.arguments: list[Base] = []
        self.nbytes = 0  # Of the arrays and strings among the steps' attributes.
        self._waiting: set[int] = set()  # The streams whose next step with effects `waits`.
        self._stood_in: list[tuple[Buffer, Buffer]] = []  # Each argument, and what it was.
        self._sharing: dict[Lease, list[Base]] = {}  # The external bases of each real lease.

    @property
    def captured_buffers(self) -> list[Buffer]:
        return [base.buffer for base in self.captured.values() if base.buffer is not None]

    @bracket
    def listening(self) -> Iterator[None]:
        """Divert this thread's devices: the others too, lest their work be silently left out."""
        contexts, outer = ambient.neighbours(), self.context.dependents
        try:
            self.context.dependents = self.dependents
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
        return [each for each in self.placeholders() if each.lease.owner is not None]

    def expire(self) -> None:
        """Any placeholder that has not become a buffer by now never will."""
        self._restore_arguments()  # In case Ctrl-C has cut that short.
        for buffer in self.placeholders():
            buffer.lease.expired = True
            buffer.lease.free()

    def separate_elements(self) -> None:
        self.dependents.separate_all()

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
                buffer.move_to(self.known(base))
            buffer.read_only = real.read_only and ReadOnly(real.read_only.reason)
        for first, second, _ in overlaps:
            _alias(self.arguments[first], self.arguments[second])

    def _restore_arguments(self) -> None:
        for buffer, real in self._stood_in:
            buffer.move_to(real)
            buffer.read_only = real.read_only
        self._stood_in = []

    # What the rest of the library hands over.

    def allocate(self, owner: object, layout: Layout, site: Site) -> Buffer:
        self._check_device(owner, site)
        return self.known(Base("temporary", layout))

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

    def launch_dynamic(self, *arguments: Any) -> Any:
        """Record a built-in op whose call has been checked before, and return its output."""
        self.context.check_thread()
        step, out = self._dynamic_step(*arguments)
        self.add(step)
        return out

    def task(self, out: object = None) -> Task:
        return RecordedTask.of(self.name, out)

    def wait(self, stream: BaseStream) -> None:
        self._waiting.add(self.number_of(stream))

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
        return self._added(UploadStep(values, label=label, outs=outs, **common), out)

    def _copy(self, stream: BaseStream, source: Buffer, out: Buffer, site: Site) -> Task:
        operands, outs = [self.view(source)], [self.view(out)]
        label, common = total_label("copy", outs, "copy"), self._origin(stream, site)
        self.steps.append(CopyStep(label=label, operands=operands, outs=outs, **common))
        return self.task(out)

    def _clean(
        self, stream: BaseStream, buffers: Sequence[Buffer], out: object, site: Site
    ) -> Task:
        common, outs = self._origin(stream, site), [self.view(buffer) for buffer in buffers]
        return self._added(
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
            collective,
            fixed,
            label=total_label(request.name, [*operands, *outs], "collective"),
            operands=operands,
            outs=outs,
            count=request.count if request.count > 1 else 0,
            has_counts=has_counts,
            allocates=request.outs is None and any(out.layout is None for out in outs),
            **common,
        )
        return self._added(step, pack(buffers, request.several))

    def _launch(self, request: KernelCall, plans: PlanCache | None) -> Task:
        kernel = request.kernel
        self._check_device(request.stream.context, request.site)
        request.intake.commit(None)
        attributes = keep_attributes(request.attributes)
        options = attributes_key(attributes)
        step, out = (
            self._dynamic_launch(request, plans)
            if request.is_dynamic
            else self._call(request, options, plans)
        )
        step.written, step.adds = request.written, request.adds
        if isinstance(step, KernelStep):
            step.attributes = attributes  # Its plan holds some of them only weakly.
        step.shares = tuple(id(each) for each in (*options.identified, *options.unknown))
        self.nbytes += options.nbytes
        step.effects = not (kernel.pure and step.outs) or bool(step.shares)
        if not kernel.pure:
            reads, writes = step.reads, step.writes
            self.dependents.refuse_lagging(
                functools.partial(self._touches, reads), functools.partial(self._touches, writes)
            )
        if step.effects and step.stream in self._waiting:
            self._waiting.remove(step.stream)
            step.waits = True
        return self._added(step, out)

    def _added(self, step: GraphStep, out: object) -> Task:
        self.add(step)
        return self.task(out)

    def add(self, step: GraphStep) -> None:
        if not self.dependents.any:
            self.steps.append(step)
            return
        touches = functools.partial(self._touches, step.writes)
        self.dependents.before_write(touches)
        self.steps.append(step)
        self.dependents.after_write(touches, list(self.streams)[step.stream])

    def _touches(self, writes: Sequence[View], buffer: Buffer) -> bool:
        """Unlike `view`, this captures nothing."""
        lease, layout = buffer.lease, buffer.layout
        if isinstance(lease, PlaceholderLease):
            views = [View(lease.stands_for, layout, buffer.offset)]
        else:
            views = [
                View(base, layout if base is self.captured.get(lease) else None, buffer.offset)
                for base in self._sharing.get(lease, ())
            ]
        return any(each.overlaps(view) for each in writes for view in views)

    def _origin(self, stream: BaseStream, site: Site) -> dict[str, Any]:
        self._check_device(stream.context, site)
        return {"site": site, "stream": self.number_of(stream)}

    def _received(self, request: CollectiveRequest, role: Role, layouts: Any) -> list[Buffer]:
        """The outputs of a collective that has no `out=`."""
        if not (role.receives or role.kind.to_root):
            return []
        if layouts is None:
            dtypes = [foresee_dtype(each, role.op) for each in request.operands]
            if role.receives:
                return [self._dynamic(Outline(each)) for each in dtypes or [None] * request.count]
            layouts = [layout_of((0,), np.dtype(dtype)) for dtype in dtypes]
        return [self.known(Base("temporary", layout)) for layout in layouts]

    def _dynamic(self, outline: Outline) -> Buffer:
        """An output that its step is to allocate."""
        return self._unknown(Base("dynamic", None), outline)

    def _overlap(self, first: Buffer, second: Buffer) -> bool:
        """Placeholders never share a lease, so a request can't see that arguments overlap."""
        return self.view(first).overlaps(self.view(second))

    def _call(
        self, request: KernelCall, options: Key, plans: PlanCache | None
    ) -> tuple[KernelStep, Any]:
        kernel, signature = request.kernel, request.signature(request.is_aliased(self._overlap))
        binding = obtain(kernel, self.context, signature, options, plans)
        operands = tuple(request.operands)
        if binding.check is not None:
            binding.check(
                *(_blank(each) if isinstance(each, Buffer) else each for each in operands)
            )
        outs = request.outs or tuple(self.result(kernel, each) for each in binding.outputs)
        step = self.kernel_step(kernel, binding, request.stream, operands, outs, request.site)
        return step, pack(outs, binding.several)

    def _dynamic_launch(
        self, request: KernelCall, plans: PlanCache | None
    ) -> tuple[DynamicStep, Any]:
        call, binding = DynamicCall.check(request, plans, aliased=request.is_aliased(self._overlap))
        operands, site = request.operands, request.site
        return self._dynamic_step(call, binding, request.stream, operands, request.outs, site)

    def _dynamic_step(
        self,
        call: DynamicCall,
        binding: Binding | None,
        stream: BaseStream,
        operands: Sequence[object],
        outs: Sequence[Buffer] | None,
        site: Site,
    ) -> tuple[DynamicStep, Any]:
        if call.number is not None:
            outs = [self.result(call.kernel, call.number)]
        elif outs is None:
            outs = [self._dynamic(outline) for outline in call.outlines]
            for out, outline in zip(outs, call.outlines, strict=True):
                out.scalar = call.kernel.scalars and not outline.ndim
        step = DynamicStep(
            call,
            binding,
            [self.view(each) if isinstance(each, Buffer) else each for each in operands],
            outs=[self.view(buffer) for buffer in outs],
            settings=self.settings(),
            **self._origin(stream, site),
        )
        return step, pack(outs, call.several)

    def _unknown(self, base: Base, outline: Outline) -> Buffer:
        return Placeholder.awaiting(self.lease_for(base), Pending(outline))

    def capture(self, buffer: Buffer) -> Base:
        lease, pending, block = buffer.lease, buffer.pending, buffer.lease.block
        # A view of its own, which `free_parts` can't move to a lease that covers less.
        own = buffer.twin()
        own.read_only = None
        base = Base("captured", None if pending or block is None else block.layout, own)
        base.anchor = None if pending or block is None else Anchor(block.segment, lease.base)
        self.captured[pending or lease] = base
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
    first.aliases += (second,)
    second.aliases += (first,)


def _blank(buffer: Buffer) -> HostArray:
    """An array like the buffer, for a plan's check of the scalars beside it."""
    return np.broadcast_to(np.zeros((), buffer.dtype), buffer.shape)
