"""Launches that are planned ahead, and hold their plan."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from millstream.base.errors import ShapeError, UsageError
from millstream.base.sites import Site, caller
from millstream.kernels.definition import Definition
from millstream.kernels.launch.call import stream_for
from millstream.kernels.launch.core import Binding
from millstream.kernels.plans.binding import obtain
from millstream.kernels.plans.cache import PlanCache
from millstream.kernels.plans.context import context_of
from millstream.kernels.signature import SCALARS, Form, Signature, attributes_key, keep_attributes
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.layout import Layout, layout_of
from millstream.memory.spec import Spec, as_dtype
from millstream.streams.core import BaseStream, Launchable
from millstream.streams.task import Task


class _OwnPlans(PlanCache):
    """A prepared launch's own plans: the first, and any for other kinds of `out=`."""

    def __init__(self, name: str, operands: tuple[Form, ...]) -> None:
        super().__init__(capacity=8, most_bytes=math.inf)
        self._name = name
        self._operands = operands

    def find(self, key: Hashable) -> Binding | None:
        if isinstance(key, tuple) and key[3:] != self._operands:
            raise ShapeError(
                f"{self._name!r} was prepared for {_describe(self._operands)}, but given "
                f"{_describe(key[3:])}. Prepare it for these too, or call the kernel itself."
            )
        return super().find(key)


class Prepared(Launchable):
    """From `kernel.prepare()`. Call or submit it with operands like those it was prepared for."""

    def __init__(
        self,
        kernel: Definition,
        stream: object,
        args: Sequence[object],
        out: object,
        attributes: dict[str, Any],
    ) -> None:
        self._kernel = kernel
        add_to = attributes.pop("add_to", None)
        self._attributes = keep_attributes(attributes)
        if kernel.arguments is not None:
            args, out, attributes = kernel.normalize(args, out, attributes)
        out = out if add_to is None else add_to
        self._context = context_of(stream_for(stream, *args, out))
        self._context.engine.check_open()
        forms = tuple(self._form(arg) for arg in args)
        if any(
            isinstance(forms[place], Layout) for place in kernel.value_operands if place < len(args)
        ):
            raise UsageError(f"{kernel.name!r} can't be prepared: its shape depends on a buffer.")
        outs: Any = out if out is None or isinstance(out, tuple | list) else (out,)
        signature = Signature(
            forms,
            attributes,
            outs and tuple(map(self._form, outs)),
            tuple(place for place, arg in enumerate(args) if isinstance(arg, Writes)),
            adds=add_to is not None,
            values={place: args[place] for place in kernel.value_operands if place < len(args)},
        )
        self._plans = _OwnPlans(kernel.name, forms)
        obtain(kernel, self._context, signature, attributes_key(attributes), self._plans)

    def __call__(
        self, /, *args: object, out: object = None, stream: object = None, add_to: object = None
    ) -> Any:
        options = {"out": out} if add_to is None else {"out": out, "add_to": add_to}
        return self.submit_to(stream_for(stream, *args, out), args, options, caller()).out

    def submit_to(
        self, stream: BaseStream, args: tuple[object, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        if stream.context is not self._context:
            raise UsageError(f"{self._kernel.name!r} was prepared for {self._context!r} alone.")
        options = {**self._attributes, **kwargs}
        return self._kernel.submit_to(stream, args, options, site, self._plans)

    def _form(self, arg: object) -> Form:
        if type(arg) in SCALARS:
            return type(arg)
        if isinstance(arg, Writes):
            arg = arg.buffer
        if not isinstance(arg, Buffer):
            spec = arg if isinstance(arg, Spec) else np.asarray(arg)
            return layout_of(spec.shape, as_dtype(spec.dtype))
        arg.check_use(self._context)
        layout = arg.known_layout()
        if layout is None:
            raise UsageError("A launch can't be prepared for a shape that is not known yet.")
        return layout


def _describe(forms: Sequence[Any]) -> str:
    described = (
        f"{form}{'' if form.contiguous else ' (strided)'}"
        if isinstance(form, Layout)
        else form.__name__
        for form in forms
    )
    return f"({', '.join(described)})"
