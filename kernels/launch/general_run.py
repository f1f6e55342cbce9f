"""Running a launch of dynamic shape that is more than one call of a built-in op on one output."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.base.sites import Site
from millstream.kernels.definition import Definition
from millstream.kernels.launch.call import pack
from millstream.kernels.launch.core import Binding
from millstream.kernels.plans.binding import check_out
from millstream.kernels.plans.context import KernelContext
from millstream.memory.allocator import Array
from millstream.memory.core import Aliases, DynamicOutput, Lending, Placed, watch
from millstream.memory.layout import Layout, dense, layout_like, layout_of, memory_order
from millstream.memory.spec import as_dtype, as_integers
from millstream.memory.subclasses import check_plain
from millstream.streams.engine.core import Node
from millstream.tracing.record.records import Label

_CLEAN = Label("atomic_clean", "kernel")


class Call(Protocol):
    """A `DynamicCall`."""

    kernel: Definition
    context: KernelContext
    written: tuple[int, ...]
    writes_out: bool

    def in_order(
        self, operands: Sequence[Any], results: tuple[Layout, ...]
    ) -> tuple[Layout, ...]: ...


class GeneralRun:
    """It provides for scratch, cleans, users' code, and results that are returned or trimmed."""

    def __init__(
        self,
        call: Call,
        binding: Binding,
        outputs: Sequence[DynamicOutput],
        watches: Sequence[Aliases | None],
    ) -> None:
        """A user's kernel has `watches`: its operands', and then its outputs'."""
        self._call, self._kernel, self._context = call, call.kernel, call.context
        self._binding, self._outputs, self._watches = binding, outputs, watches
        self._leases: list[Any] = []  # Scratch, held until the task ends.

    def run(
        self, node: Node, operands: Sequence[Any], outs: Sequence[Placed] | None, is_task: bool
    ) -> None:
        """The operands are places and scalars. Unless `is_task`, it is a step of `node`."""
        # No local holds the binding: a failure's traceback would put off the plan's release.
        layouts, site = self._binding.outputs, node.site
        self._count = len(self._outputs if outs is None else outs)
        arrays = [each.array if type(each) is Placed else each for each in operands]
        if self._binding.check is not None:
            self._binding.check(*arrays)
        if self._kernel.infer is not None:
            self._check_count(len(layouts))

        final = self._call.in_order(operands, layouts)
        if outs is None and final == layouts:
            # Not by `zip`: stopped halfway, CPython's can hide an output from the collector.
            targets = [self._outputs[at].allocate(each, site) for at, each in enumerate(layouts)]
        elif outs is not None and self._call.writes_out:
            targets = [out.array for out in outs]
        else:
            targets = [self._temporary(layout, site) for layout in layouts]
        staged = len(self._leases)
        scratch = [self._temporary(layout, site) for layout in self._binding.scratch]
        if self._binding.cleans:
            unclean = [(*targets, *scratch)[place] for place in self._binding.cleans]
            self._clean(node, unclean, is_task)
        out = pack(targets, self._binding.several)
        result = self._caller(len(operands), len(targets), staged)(*arrays, *scratch, out=out)

        if self._kernel.infer is None:
            self._keep(self._returned(result), outs, site)
        elif self._kernel.bounded:
            self._trim(result, final, outs, site)
        else:
            for output in self._outputs:
                output.publish()

    def _caller(self, count: int, targets: int, staged: int) -> Callable[..., Any]:
        """For `count` operands. The first `staged` temporaries stand for the outputs."""
        if self._kernel.pure:
            return self._binding.call  # type: ignore[no-any-return]
        own = [watch(lease) for lease in self._leases]
        outputs = own[:staged] or self._watches[count : count + targets]
        watches = [*self._watches[:count], *own[staged:], *outputs]
        return Lending(self._binding.call, self._context.allocator, watches, self._call.written)

    def _clean(self, node: Node, arrays: Sequence[Array], is_task: bool) -> None:
        """The outputs don't exist until this task runs, so their clean is a part of it."""
        now = node.engine.now
        start = now()
        for array in arrays:
            self._context.allocator.zero(array)
        if node.timed and is_task:  # In a replay, the step as a whole is a part.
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
                store(self._outputs[position].allocate(layout, site), values)
            else:
                check_out(self._kernel, layout, outs[position].layout)
                store(outs[position].array, values)
        for output in self._outputs:
            output.publish()

    def _trim(
        self, result: Any, bounds: Sequence[Layout], outs: Sequence[Placed] | None, site: Site
    ) -> None:
        """Cut each output down to the shape that the run returned for it."""
        shapes = result if self._binding.several else [result]
        if result is None or len(shapes) != len(bounds):
            raise UsageError(
                f"Bounded kernel {self._kernel.name!r} must return the shape of each output."
            )
        layouts = [self._within(*pair) for pair in zip(shapes, bounds, strict=True)]
        allocator = self._context.allocator
        for position, layout in enumerate(layouts):
            if outs is None and all(each.contiguous for each in bounds):
                self._outputs[position].publish(layout)
                continue
            block = self._leases[position].block
            values = allocator.array(block.segment, block.offset, layout)
            if outs is None:
                order = memory_order(bounds[position].shape, bounds[position].strides)
                output = self._outputs[position]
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
        """A failure's traceback may keep this alive."""
        self._leases.clear()
        vars(self).clear()
