"""Launches of dynamic shape, which select, infer, plan and allocate when they become ready."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.base.sites import Site
from millstream.kernels.launch.call import KernelCall, pack
from millstream.kernels.launch.dynamic_call import DynamicCall, places_of
from millstream.kernels.plans.binding import check_out
from millstream.kernels.plans.cache import PlanCache
from millstream.memory.allocator import Array
from millstream.memory.buffer import Buffer
from millstream.memory.core import Aliases, Lending, watch
from millstream.memory.layout import Layout, dense, layout_like, layout_of, memory_order
from millstream.memory.pending import Pending, Placed
from millstream.memory.spec import as_dtype, as_integers
from millstream.memory.subclasses import check_plain
from millstream.streams.dynamic_output import DynamicOutput
from millstream.streams.engine.core import Node, running
from millstream.streams.engine.work import Kind, Placement, Work
from millstream.streams.task import Task
from millstream.tracing.record.records import Label

_CLEAN = Label("atomic_clean", "kernel")


def launch_dynamic(request: KernelCall, plans: PlanCache | None) -> Task:
    call = DynamicCall(request, plans, aliased=request.is_aliased())
    stream, given = request.stream, request.outs
    work = DynamicLaunch(call, places_of(request.operands), given and places_of(given))
    work.outputs = [DynamicOutput(stream.context.pool, outline) for outline in call.outlines]
    outs = given or [call.result(output.buffer()) for output in work.outputs]
    if not call.kernel.pure:
        every = (*request.operands, *outs)
        work.watches = [watch(each.lease) if isinstance(each, Buffer) else None for each in every]
    work.reads, work.writes = request.accesses(outs)
    work.inputs, work.gates = request.intake.inputs, call.kernel.gates
    request.intake.commit(work)
    return stream.put(work, request.site, pack(outs, call.several))


class DynamicLaunch(Work):
    outputs: Sequence[DynamicOutput] = ()  # One for each of its call's outlines.
    watches: Sequence[Aliases | None] = ()  # For a user's kernel: the operands', then the outputs'.

    def __init__(self, call: DynamicCall, operands: list[Any], outs: Sequence[Any] | None) -> None:
        """The operands are places and scalars, and `outs` has the places of `out=`."""
        super().__init__(call.label, Kind.KERNEL, Placement.WORKER)
        self._call, self._kernel, self._context = call, call.kernel, call.context
        self._operands, self._outs, self._binding = operands, outs, call.binding
        self._count = len(call.outlines if outs is None else outs)
        self._leases: list[Any] = []  # Scratch, held until the task ends.

    def reads_as_it_writes(self) -> bool:
        return not self._kernel.pure

    def run(self, node: Node) -> None:
        running.set(node)
        operands = [each.resolve() if type(each) is Pending else each for each in self._operands]
        outs = None if self._outs is None else [out.resolve() for out in self._outs]
        if self._binding is None:
            self._binding = self._call.bind(operands, outs)
        self._run_bound(node, operands, outs)

    def _run_bound(self, node: Node, operands: list[Any], outs: Sequence[Placed] | None) -> None:
        # No local holds the binding: a failure's traceback would put off the plan's release.
        assert self._binding is not None
        layouts, site = self._binding.outputs, node.site
        arrays = [each.array if type(each) is Placed else each for each in operands]
        if self._binding.check is not None:
            self._binding.check(*arrays)
        if self._kernel.infer is not None:
            self._check_count(len(layouts))
        node.relabel(self, self._binding.label)

        final = self._call.in_order(operands, layouts)
        if outs is None and final == layouts:
            # Not by `zip`: stopped halfway, CPython's can hide an output from the collector.
            targets = [self.outputs[at].allocate(each, site) for at, each in enumerate(layouts)]
        elif outs is not None and self._call.writes_out:
            targets = [out.array for out in outs]
        else:
            targets = [self._temporary(layout, site) for layout in layouts]
        staged = len(self._leases)
        scratch = [self._temporary(layout, site) for layout in self._binding.scratch]
        if self._binding.cleans:
            self._clean(node, [(*targets, *scratch)[place] for place in self._binding.cleans])
        out = pack(targets, self._binding.several)
        result = self._caller(len(targets), staged)(*arrays, *scratch, out=out)

        if self._kernel.infer is None:
            self._keep(self._returned(result), outs, site)
        elif self._kernel.bounded:
            self._trim(result, final, outs, site)
        else:
            for output in self.outputs:
                output.publish()

    def _caller(self, targets: int, staged: int) -> Callable[..., Any]:
        """The first `staged` of the temporaries stand for the outputs, and the rest are scratch."""
        assert self._binding is not None
        if self._kernel.pure:
            return self._binding.call  # type: ignore[no-any-return]
        count, own = len(self._operands), [watch(lease) for lease in self._leases]
        outputs = own[:staged] or self.watches[count : count + targets]
        watches = [*self.watches[:count], *own[staged:], *outputs]
        return Lending(self._binding.call, self._context.allocator, watches, self._call.written)

    def _clean(self, node: Node, arrays: Sequence[Array]) -> None:
        """The outputs don't exist until this task runs, so their clean is a part of it."""
        now = node.engine.now
        start = now()
        for array in arrays:
            self._context.allocator.zero(array)
        if node.timed and node.work is self:  # In a replay, the step as a whole is a part.
            node.tell().parts = [(_CLEAN, start, now())]

    def _temporary(self, layout: Layout, site: Site) -> Array:
        self._leases.append(self._context.pool.allocate(layout, None, site, wait=False))
        return self._leases[-1].block.array

    def _check_count(self, count: int) -> None:
        if count != self._count:
            raise UsageError(
                f"{self._kernel.name!r} has {count} outputs here, but {self._count} were expected "
                f"when it was submitted. Declare them with @ms.kernel(outputs={count})."
            )

    def _returned(self, result: Any) -> list[tuple[Layout, Any]]:
        """The arrays that a kernel with no `infer` has returned."""
        if result is None and self._count and not self._call.written:
            raise DTypeError(
                f"Kernel {self._kernel.name!r} returned None. Return its result, give it infer= "
                "and write into `out`, or declare @ms.kernel(outputs=0)."
            )
        if result is None:
            results = [np.empty(0)] * self._count
        else:
            results = list(result) if isinstance(result, tuple) else [result]
        self._check_count(len(results))
        assert self._binding is not None
        if self._binding.on_host or result is None:
            check_plain(results)
            # With several, storing one might overwrite an operand that the next is a view of.
            results = [np.array(each, copy=len(results) > 1 or None) for each in results]
            layouts = [layout_like(each, as_dtype(each.dtype)) for each in results]
        else:
            layouts = [layout_like(self._context.allocator.adopt(each).layout) for each in results]
        return list(zip(layouts, results, strict=True))

    def _keep(
        self, results: list[tuple[Layout, Any]], outs: Sequence[Placed] | None, site: Site
    ) -> None:
        allocator = self._context.allocator
        for position, (layout, values) in enumerate(results):
            store = allocator.from_host if isinstance(values, np.ndarray) else allocator.copy
            if outs is None:
                store(self.outputs[position].allocate(layout, site), values)
            else:
                check_out(self._kernel, layout, outs[position].layout)
                store(outs[position].array, values)
        for output in self.outputs:
            output.publish()

    def _trim(
        self, result: Any, bounds: Sequence[Layout], outs: Sequence[Placed] | None, site: Site
    ) -> None:
        """Cut each output down to the shape that the run returned for it."""
        assert self._binding is not None
        shapes = result if self._binding.several else [result]
        if result is None or len(shapes) != len(bounds):
            raise UsageError(
                f"Bounded kernel {self._kernel.name!r} must return the shape of each output."
            )
        layouts = [self._within(*pair) for pair in zip(shapes, bounds, strict=True)]
        allocator = self._context.allocator
        for position, layout in enumerate(layouts):
            if outs is None and all(each.contiguous for each in bounds):
                self.outputs[position].publish(layout)
                continue
            block = self._leases[position].block
            values = allocator.array(block.segment, block.offset, layout)
            if outs is None:
                order = memory_order(bounds[position].shape, bounds[position].strides)
                output = self.outputs[position]
                allocator.copy(
                    output.allocate(dense(layout.shape, layout.dtype, order), site), values
                )
                output.publish()
            else:
                check_out(self._kernel, layout, outs[position].layout)
                allocator.copy(outs[position].array, values)

    def _within(self, returned: Any, bound: Layout) -> Layout:
        """A shape, or a number of rows, as a layout."""
        shape = as_integers(returned)
        if not isinstance(returned, tuple | list):
            shape += bound.shape[1:]
        if min(shape, default=0) < 0 or math.prod(shape) > bound.size:
            raise ShapeError(
                f"{self._kernel.name!r} returned shape {shape}, beyond its bound of {bound.shape}."
            )
        return layout_of(shape, bound.dtype)

    def release(self) -> None:
        self.outputs = self.watches = ()
        self._leases.clear()
        self._binding = self._outs = None
        self._operands = []
        vars(self).pop("_call", None)
