"""A kernel call of dynamic shape: all of it but its memory and its plan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from millstream.kernels.axis_order import arranged
from millstream.kernels.launch.call import KernelCall
from millstream.kernels.launch.core import BaseDynamicCall, Binding, places_of
from millstream.kernels.launch.general_run import GeneralRun
from millstream.kernels.launch.outlines import outlines
from millstream.kernels.plans.binding import obtain
from millstream.kernels.plans.cache import PlanCache
from millstream.kernels.plans.context import context_of
from millstream.kernels.signature import Form, Signature, attributes_key, keep_attributes, spec_of
from millstream.memory.core import Aliases, DynamicOutput, Pending, Placed
from millstream.memory.layout import Layout, layout_of
from millstream.memory.outline import Outline

_FEW_BYTES = 256  # Of attributes. A call with more is not remembered.


class DynamicCall(BaseDynamicCall):
    """It never changes once `check` has returned it, so any number of launches can share it."""

    def __init__(self, request: KernelCall, plans: PlanCache | None, aliased: bool) -> None:
        kernel = self.kernel = request.kernel
        self.name, self.gates = kernel.name, kernel.gates
        self.context, self.written = context_of(request.stream), request.written
        self.writes_out = kernel.infer is not None and not kernel.bounded
        self._own_plans, self._value_positions = plans, request.value_positions
        self._adds, self._aliased = request.adds, aliased and self.writes_out
        self._attributes = keep_attributes(request.attributes)
        self._key = attributes_key(self._attributes)
        self.plans = self.context.plans if plans is None else plans
        self.options = tuple(self._key.items) or None
        is_odd = self.written or self._adds or self._aliased or self._key.unknown
        self.is_usual = kernel.pure and (kernel.plain or kernel.bounded) and not is_odd
        self.outlines, self.several = (), request.outs is not None and len(request.outs) > 1

    @classmethod
    def check(
        cls, request: KernelCall, plans: PlanCache | None, *, aliased: bool
    ) -> tuple["DynamicCall", Binding | None]:
        """Raise all that can be told at submit. The binding is None if it has to be made later."""
        call, kernel, binding = cls(request, plans, aliased), request.kernel, None
        kernel.check_call(len(request.operands), request.attributes)
        operands = places_of(tuple(request.operands))
        outs = None if request.outs is None else places_of(request.outs)
        unknown = any(type(each) is Pending for each in (*operands, *(outs or ())))
        if not (unknown or any(type(operands[at]) is Placed for at in call._value_positions)):
            binding, call.binds_at_submit = call.bind(operands, outs), True
        if outs is None:
            call.outlines, call.several = call._foresee(request, operands, binding)
        if kernel.pure and kernel.plain and call.outlines and not call.several:
            dtype, ndim, _ = call.outlines[0]
            if ndim == 0 and dtype is not None:
                call.number, call.outlines = layout_of((), dtype), ()
        if call.is_usual and len(outs or ()) <= 1 and call._suits_others(binding):
            call.plans.remember(call, tuple(request.operands), outs is not None)
        return call, binding

    def _suits_others(self, binding: Binding | None) -> bool:
        """Whether it may be kept for later calls whose operands have other lengths."""
        if self._key.identified or self._key.nbytes > _FEW_BYTES:
            return False
        if binding is None or binding.recipe is not None or self.kernel.model is None:
            return True
        # Whether the result is in C order may depend on which of its axes have length 1.
        return all(outline.ndim in (0, 1) for outline in self.outlines)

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
        return obtain(self.kernel, self.context, signature, self._key, self._own_plans)

    def general_run(
        self, binding: Binding, outputs: Sequence[DynamicOutput], watches: Sequence[Aliases | None]
    ) -> GeneralRun:
        return GeneralRun(self, binding, outputs, watches)

    def in_order(self, operands: Sequence[Any], results: tuple[Layout, ...]) -> tuple[Layout, ...]:
        """A bounded op fills its outputs in C order, and they are rearranged afterwards."""
        if not self.kernel.bounded:
            return results
        return arranged(self.kernel, [*map(_form, operands)], self._attributes, results)

    def _foresee(
        self, request: KernelCall, operands: Sequence[Any], binding: Binding | None
    ) -> tuple[tuple[Outline, ...], bool]:
        """The outlines, and whether the outputs are a tuple."""
        kernel = self.kernel
        if binding is None or kernel.infer is None:
            count, several = self._declared(operands)
            if kernel.pure:
                return outlines(kernel, request.operands, self._attributes, count), several
            return (Outline(contiguous=kernel.infer is not None),) * count, several
        # A user's bounded kernel may return a shape with any number of axes.
        ranked = kernel.pure or not kernel.bounded
        return tuple(
            Outline(each.dtype, len(each.shape) if ranked else None, each.contiguous)
            for each in self.in_order(operands, binding.outputs)
        ), binding.several

    def _declared(self, operands: Sequence[Any]) -> tuple[int, bool]:
        declared = self.kernel.outputs
        if callable(declared):
            specs = [None if type(each) is Pending else spec_of(_form(each)) for each in operands]
            declared = declared(*specs, **self._attributes)
        return 1 if declared is None else declared, bool(declared)

    def _value(self, operand: object) -> Any:
        if type(operand) is not Placed:
            return operand
        return np.array(self.context.allocator.to_host(operand.array))[()]


def _form(operand: object) -> Form:
    return operand.layout if type(operand) is Placed else type(operand)
