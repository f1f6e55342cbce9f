"""A kernel call in its general form, checked and put in order."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from millstream.base.errors import DTypeError, UsageError
from millstream.base.sites import Site
from millstream.kernels.signature import SCALARS, Signature
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.byteset import overlap
from millstream.memory.history import Region
from millstream.memory.spec import Layout
from millstream.streams.dynamic_output import upload_result
from millstream.streams.node import Node
from millstream.streams.stream import Stream, current_stream
from millstream.streams.task import Task
from millstream.streams.work import Work

if TYPE_CHECKING:
    from millstream.kernels.kernel import Kernel


def stream_for(stream: object, *values: object) -> Stream:
    """`stream` if given, else the current stream of the device that the first buffer is on."""
    if isinstance(stream, Stream):
        return stream
    if stream is not None:
        raise DTypeError(f"stream= takes a stream from device.stream(), not {stream!r}.")
    return current_stream(_device_of(values))


def _device_of(values: Sequence[object]) -> object:
    for value in values:
        if isinstance(value, Writes):
            value = value.buffer
        elif isinstance(value, Task):
            value = value.out
        if isinstance(value, Buffer):
            return value._owner()
        if type(value) is tuple and (device := _device_of(value)) is not None:
            return device
    return None


@attrs.define
class LaunchRequest:
    kernel: "Kernel"
    stream: Stream
    site: Site
    attributes: dict[str, Any]
    outs: tuple[Buffer, ...] | None
    adds: bool
    operands: list[Any] = attrs.field(factory=list)  # Buffers, scalars and None.
    written: tuple[int, ...] = ()
    after: list[Node] = attrs.field(factory=list)
    inputs: list[Work] = attrs.field(factory=list)

    @classmethod
    def of(
        cls,
        kernel: "Kernel",
        stream: Stream,
        args: Sequence[Any],
        out: Any,
        attributes: dict[str, Any],
        site: Site,
    ) -> "LaunchRequest":
        stream._core.check_open()
        attributes = dict(attributes)
        add_to = attributes.pop("add_to", None)
        if add_to is not None and not kernel._accumulates:
            raise UsageError(f"{kernel.name!r} doesn't accumulate, so it takes out=, not add_to=.")
        if add_to is not None and out is not None:
            raise UsageError("Pass out= to replace what a buffer holds, or add_to=, but not both.")
        outs = _outs(stream, out if add_to is None else add_to)
        request = cls(kernel, stream, site, attributes, outs, add_to is not None)
        for arg in args:
            request.operands.append(request._operand(arg))
        return request

    def _operand(self, arg: Any) -> Any:
        if type(arg) in SCALARS:
            return arg
        stream = self.stream
        if isinstance(arg, Writes):
            arg.buffer._check(stream._device, write=True)
            self.written += (len(self.operands),)
            return arg.buffer
        if not isinstance(arg, Buffer):
            task = producer(stream, arg, self.site)
            self.after.append(task._node)
            self.inputs.append(task._work)
            arg = task.out
        stream._require(arg, f"An operand of {self.kernel.name!r}")
        return arg

    @property
    def buffers(self) -> list[Buffer]:
        return [operand for operand in self.operands if isinstance(operand, Buffer)]

    @property
    def is_late(self) -> bool:
        """Whether it can't be planned until its operands have been computed."""
        kernel = self.kernel
        return (
            kernel._infer is None
            or kernel._bounded
            or any(buffer._layout is None for buffer in (*self.buffers, *(self.outs or ())))
            or any(isinstance(self.operands[place], Buffer) for place in self.value_positions)
        )

    @property
    def value_positions(self) -> list[int]:
        return [place for place in self.kernel._values if place < len(self.operands)]

    @property
    def aliased(self) -> bool:
        """Whether the kernel might overwrite an operand that it has yet to read."""
        if self.outs is None or (self.kernel._elementwise and not self.kernel._accumulates):
            return False
        return any(may_overlap(out, each) for out in self.outs for each in self.buffers)

    def signature(self) -> Signature:
        """Of a launch whose shapes are known."""
        return Signature(
            tuple(map(_form, self.operands)),
            self.attributes,
            None if self.outs is None else tuple(map(_form, self.outs)),
            self.written,
            self.adds,
            self.aliased,
            {place: self.operands[place] for place in self.value_positions},
        )

    def accesses(self, outs: Sequence[Buffer]) -> tuple[list[Region], list[Region]]:
        """What the launch reads and writes, given the buffers that it puts its results in."""
        reads = [buffer._region for buffer in self.buffers]
        # A view of unknown shape stands for its whole buffer, which writing it must not heal.
        reads += [out._region for out in self.outs or () if self.adds or out._layout is None]
        changed = [self.operands[place] for place in self.written]
        return reads, [buffer._region for buffer in (*changed, *outs)]


def _form(operand: Any) -> Any:
    return operand._layout if isinstance(operand, Buffer) else type(operand)


def producer(stream: Stream, operand: object, site: Site) -> Task:
    """The task whose output stands for an operand that is an array, or a task itself."""
    if not isinstance(operand, Task):
        return stream._upload(operand, None, site)
    return upload_result(stream, operand, site) if operand.out is None else operand


def _outs(stream: Stream, out: Any) -> tuple[Buffer, ...] | None:
    if out is None:
        return None
    outs = tuple(out) if isinstance(out, tuple | list) else (out,)
    for position, each in enumerate(outs):
        if isinstance(each, np.ndarray):
            raise DTypeError("out= needs a Buffer. Wrap the array with device.wrap(array).")
        stream._require(each, "out=", write=True)
        known = [other for other in outs[:position] if other._layout and each._layout]
        if any(may_overlap(each, other) for other in known):
            raise UsageError("A kernel's outputs must not share memory. Give each its own buffer.")
    return outs


def may_overlap(first: Buffer, second: Buffer) -> bool:
    if first._lease is not second._lease:
        return False
    if not (isinstance(first._layout, Layout) and isinstance(second._layout, Layout)):
        return True
    return overlap(first._layout, second._layout, second._offset - first._offset)


def pack(outputs: Sequence[Any], several: bool) -> Any:
    """Outputs as a kernel's caller and its `run` see them: a tuple, the only one, or None."""
    return tuple(outputs) if several else outputs[0] if outputs else None
