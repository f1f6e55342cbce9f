"""A kernel call of dynamic shape: all of it but its memory, so that a graph can launch it again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from millstream.kernels.axis_order import arranged
from millstream.kernels.launch.call import KernelCall
from millstream.kernels.launch.core import Binding
from millstream.kernels.launch.outlines import outlines
from millstream.kernels.plans.binding import obtain
from millstream.kernels.plans.cache import PlanCache
from millstream.kernels.plans.context import context_of
from millstream.kernels.signature import Form, Signature, attributes_key, keep_attributes, spec_of
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout, layout_of
from millstream.memory.pending import Outline, Pending, Placed
from millstream.tracing.record.records import Label


class DynamicCall:
    """Making it raises all that can be told at submit. It never changes afterwards.

    If the result is sure to be one number, it gives the call an `out=` for that. So what is
    computed from a reduction of a dynamic shape has a known shape again.
    """

    outlines: Sequence[Outline] = ()
    """What is certain of each output that a launch allocates. With `out=`, there are none."""

    _in_order: tuple[Layout, ...] | None = None  # The outputs of a binding that is made at submit.

    def __init__(self, call: KernelCall, plans: PlanCache | None, *, aliased: bool) -> None:
        kernel = self.kernel = call.kernel
        known = [buffer.layout for buffer in call.buffers if buffer.layout is not None]
        self.label = Label(kernel.name, "kernel", known, sum(layout.nbytes for layout in known))
        self.context, self.written = context_of(call.stream), call.written
        self.writes_out = kernel.infer is not None and not kernel.bounded
        self._plans, self._value_positions = plans, call.value_positions
        self._adds, self._aliased = call.adds, aliased and self.writes_out
        self._attributes = keep_attributes(call.attributes)
        self._options = attributes_key(self._attributes)
        kernel.check_call(len(call.operands), call.attributes)

        self.binding: Binding | None = None  # If it depends on no shape or value that is to come.
        operands = places_of(call.operands)
        outs = None if call.outs is None else places_of(call.outs)
        unknown = any(type(each) is Pending for each in (*operands, *(outs or ())))
        if not (unknown or any(type(operands[at]) is Placed for at in self._value_positions)):
            self.binding = self.bind(operands, outs)
            self._in_order = self.in_order(operands, self.binding.outputs)
        if call.outs is None:
            self.outlines, self.several = self._foresee(call, operands)
        else:
            self.several = len(call.outs) > 1
        if kernel.pure and kernel.plain and self.outlines and not self.several:
            dtype, ndim, _ = self.outlines[0]
            if ndim == 0 and dtype is not None:
                strand = call.stream.reuse_strand
                out = self.context.allocate(layout_of((), dtype), strand, call.site)
                call.outs, self.outlines = (self.result(out),), ()

    def bind(self, operands: Sequence[Any], outs: Sequence[Placed] | None) -> Binding:
        """The operands are scalars, and the places of known shapes."""
        signature = Signature(
            tuple(map(_form, operands)),
            self._attributes,
            tuple(out.layout for out in outs) if outs and self.writes_out else None,
            self.written,
            self._adds,
            self._aliased,
            {at: self._value(operands[at]) for at in self._value_positions},
        )
        return obtain(self.kernel, self.context, signature, self._options, self._plans)

    def in_order(self, operands: Sequence[Any], results: tuple[Layout, ...]) -> tuple[Layout, ...]:
        """A bounded op fills its outputs in C order, and they are rearranged afterwards."""
        if self._in_order is not None:
            return self._in_order
        if not self.kernel.bounded:
            return results
        return arranged(self.kernel, [*map(_form, operands)], self._attributes, results)

    def _foresee(self, call: KernelCall, operands: list[Any]) -> tuple[list[Outline], bool]:
        """The outlines, and whether the outputs are a tuple."""
        kernel, binding = self.kernel, self.binding
        if binding is None or kernel.infer is None:
            count, several = self._declared(operands)
            if kernel.pure:
                found = outlines(kernel, call.operands, self._attributes, self._options, count)
                return found, several
            return [Outline(contiguous=kernel.infer is not None)] * count, several
        # A user's bounded kernel may return a shape with any number of axes.
        ranked = kernel.pure or not kernel.bounded
        return [
            Outline(each.dtype, len(each.shape) if ranked else None, each.contiguous)
            for each in self.in_order(operands, binding.outputs)
        ], binding.several

    def _declared(self, operands: list[Any]) -> tuple[int, bool]:
        declared = self.kernel.outputs
        if callable(declared):
            specs = [None if type(each) is Pending else spec_of(_form(each)) for each in operands]
            declared = declared(*specs, **self._attributes)
        return 1 if declared is None else declared, bool(declared)

    def _value(self, operand: object) -> Any:
        if type(operand) is not Placed:
            return operand
        return np.array(self.context.allocator.to_host(operand.array))[()]

    def result(self, out: Buffer) -> Buffer:
        """Mark a new output as a scalar, if it is one or may turn out to be."""
        out.scalar = self.kernel.scalars and not out.outline().ndim
        return out


def places_of(operands: Sequence[object]) -> list[Any]:
    return [each.place() if isinstance(each, Buffer) else each for each in operands]


def _form(operand: object) -> Form:
    return operand.layout if type(operand) is Placed else type(operand)
