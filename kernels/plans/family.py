"""A built-in op's plan, as it serves the launches that differ only in lengths and strides."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from millstream.base.errors import MillstreamError
from millstream.kernels.axis_order import arranged
from millstream.kernels.definition import Definition
from millstream.kernels.signature import Form, Signature, spec_of
from millstream.memory.layout import Layout, dense, layout_of, memory_order
from millstream.memory.spec import DType, Shape, Spec
from millstream.memory.views import broadcasts

_MOST_ORDERS = 256
_MOST_BYTES = 2**48


class Family:
    """Finds the output's layout for operands of the dtypes and numbers of axes that it has met."""

    def __init__(
        self, kernel: Definition, signature: Signature, dtype: DType, *, contiguous: bool
    ) -> None:
        """With `contiguous`, the plan takes no other arrays."""
        assert kernel.shape is not None
        self._kernel, self._dtype, self._contiguous = kernel, dtype, contiguous
        self._rule: Callable[..., Any] = kernel.shape
        self._attributes: Mapping[str, Any] = signature.attributes
        self._scalars = {e: spec_of(e) for e in signature.operands if not isinstance(e, Layout)}
        self._orders: dict[Hashable, Shape] = {}

    def output(self, forms: tuple[Form, ...], out: Layout | None) -> Layout | None:
        """None if the launch has to be planned, as one must that the op would refuse."""
        specs: list[Spec | None] = []
        for form in forms:
            if type(form) is not Layout:
                specs.append(self._scalars[form])
            elif form.size and (form.contiguous or not self._contiguous):
                specs.append(form.spec)
            else:
                return None
        try:
            shape = self._rule(*specs, **self._attributes)
        except MillstreamError:
            return None
        if type(shape) is Spec:
            shape = shape.shape
        if shape is None or 0 in shape:
            return None
        if out is not None:
            if self._kernel.elementwise:
                return out if out.size and broadcasts(shape, out.shape) else None
            return out if out.contiguous and shape == out.shape else None
        result = layout_of(shape, self._dtype)
        if result.nbytes > _MOST_BYTES:
            return None
        is_a_line = result.size in shape or not shape
        if is_a_line or self._kernel.model is None or self._kernel.bounded:
            return result
        return self._in_order(forms, result)

    def _in_order(self, forms: tuple[Form, ...], result: Layout) -> Layout:
        key = result.arrangement, *[each.arrangement for each in forms if type(each) is Layout]
        if (order := self._orders.get(key)) is None:
            if len(self._orders) >= _MOST_ORDERS:
                self._orders.clear()
            (like,) = arranged(self._kernel, forms, self._attributes, (result,))
            order = self._orders[key] = memory_order(like.shape, like.strides)
        return dense(result.shape, result.dtype, order)
