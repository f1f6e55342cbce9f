"""A kernel call in its general form, checked and put in order."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import attrs
import numpy as np

from millstream.base.errors import DTypeError, UsageError
from millstream.base.sites import Site
from millstream.kernels.definition import Definition
from millstream.kernels.signature import SCALARS, Signature
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.core import Region
from millstream.memory.history.byteset import overlap
from millstream.memory.layout import Layout
from millstream.streams import ambient
from millstream.streams.calls.operands import Operands
from millstream.streams.context import DeviceContext
from millstream.streams.copies.transfers import CleanRequest
from millstream.streams.core import BaseStream
from millstream.streams.engine.core import Node
from millstream.streams.task import Task


def stream_for(stream: object, *values: object) -> BaseStream:
    """`stream` if given, else the current stream of the device that the first buffer is on."""
    if isinstance(stream, BaseStream):
        return stream
    if stream is not None:
        raise DTypeError(f"stream= takes a stream from device.stream(), not {stream!r}.")
    return ambient.stream(_device_of(values))


def _device_of(values: Sequence[object]) -> DeviceContext | None:
    for value in values:
        if isinstance(value, Writes):
            value = value.buffer
        elif isinstance(value, Task):
            value = value.out
        if isinstance(value, Buffer):
            return cast(DeviceContext, value.owner())
        if type(value) is tuple and (device := _device_of(value)) is not None:
            return device
    return None


def may_overlap(first: Buffer, second: Buffer) -> bool:
    if first.lease is not second.lease:
        return False
    if not (isinstance(first.layout, Layout) and isinstance(second.layout, Layout)):
        return True
    return overlap(first.layout, second.layout, second.offset - first.offset)


@attrs.define
class KernelCall:
    kernel: Definition
    intake: Operands
    attributes: dict[str, Any]
    outs: tuple[Buffer, ...] | None
    adds: bool
    operands: list[Any] = attrs.field(factory=list)  # Buffers, scalars and None.
    written: tuple[int, ...] = ()

    @classmethod
    def of(
        cls,
        kernel: Definition,
        stream: BaseStream,
        args: Sequence[object],
        out: object,
        attributes: dict[str, Any],
        site: Site,
    ) -> "KernelCall":
        stream.context.engine.check_open()
        attributes = dict(attributes)
        add_to = attributes.pop("add_to", None)
        if add_to is not None and not kernel.accumulates:
            raise UsageError(f"{kernel.name!r} doesn't accumulate, so it takes out=, not add_to=.")
        if add_to is not None and out is not None:
            raise UsageError("Pass out= to replace what a buffer holds, or add_to=, but not both.")
        outs = _outs(stream, out if add_to is None else add_to)
        call = cls(kernel, Operands(stream, site), attributes, outs, add_to is not None)
        for arg in args:
            call.operands.append(call._operand(arg))
        return call

    def _operand(self, arg: object) -> Any:
        if type(arg) in SCALARS:
            return arg
        if isinstance(arg, Writes):
            self.written += (len(self.operands),)
        take = self.intake.buffer if self.kernel.pure else self.intake.lent
        return take(arg, f"An operand of {self.kernel.name!r}")

    @property
    def stream(self) -> BaseStream:
        return self.intake.stream

    @property
    def site(self) -> Site:
        return self.intake.site

    @property
    def buffers(self) -> list[Buffer]:
        return [operand for operand in self.operands if isinstance(operand, Buffer)]

    @property
    def is_dynamic(self) -> bool:
        """Whether it can't be planned until its operands have been computed."""
        kernel = self.kernel
        return (
            kernel.infer is None
            or kernel.bounded
            or any(buffer.layout is None for buffer in (*self.buffers, *(self.outs or ())))
            or any(isinstance(self.operands[place], Buffer) for place in self.value_positions)
        )

    @property
    def value_positions(self) -> list[int]:
        return [place for place in self.kernel.value_operands if place < len(self.operands)]

    def is_aliased(self, overlaps: Callable[[Buffer, Buffer], bool] = may_overlap) -> bool:
        """Whether the kernel might overwrite an operand that it has yet to read."""
        if self.outs is None or self.kernel.may_alias:
            return False
        return any(overlaps(out, each) for out in self.outs for each in self.buffers)

    def signature(self, aliased: bool) -> Signature:
        """Of a launch whose shapes are known."""
        return Signature(
            tuple(map(_form, self.operands)),
            self.attributes,
            None if self.outs is None else tuple(map(_form, self.outs)),
            self.written,
            self.adds,
            aliased,
            {place: self.operands[place] for place in self.value_positions},
        )

    def accesses(self, outs: Sequence[Buffer]) -> tuple[list[Region], list[Region]]:
        """What the launch reads and writes, given the buffers that it puts its results in."""
        reads = [buffer.region for buffer in self.buffers]
        # A view of unknown shape stands for its whole buffer, which writing it must not heal.
        reads += [out.region for out in self.outs or () if self.adds or out.layout is None]
        changed = [self.operands[place] for place in self.written]
        return reads, [buffer.region for buffer in (*changed, *outs)]

    def submit_prerequisites(self, launch: Node, unclean: Sequence[Buffer]) -> None:
        """Submit the launch's uploads and its clean, unless the launch would then be refused."""
        self.intake.commit(launch, 1 if unclean else 0)
        if unclean:
            # The kernel takes the clean's outcome, so that it never adds to what was not zeroed.
            after = [source.node for source in self.intake.inputs]
            self.intake.result(CleanRequest(self.stream, unclean, self.site, after).submit())


def _form(operand: object) -> Any:
    return operand.layout if isinstance(operand, Buffer) else type(operand)


def _outs(stream: BaseStream, out: object) -> tuple[Buffer, ...] | None:
    if out is None:
        return None
    outs = tuple(out) if isinstance(out, tuple | list) else (out,)
    for position, each in enumerate(outs):
        if isinstance(each, np.ndarray):
            raise DTypeError("out= needs a Buffer. Wrap the array with device.wrap(array).")
        stream.context.require(each, "out=", True)
        known = [other for other in outs[:position] if other.layout and each.layout]
        if any(may_overlap(each, other) for other in known):
            raise UsageError("A kernel's outputs must not share memory. Give each its own buffer.")
    return outs


def pack(outputs: Sequence[object], several: bool) -> Any:
    """Outputs as a kernel's caller and its `run` see them: a tuple, the only one, or None."""
    return tuple(outputs) if several else outputs[0] if outputs else None
