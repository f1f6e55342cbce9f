"""A function's arguments on their way in, and its result on its way out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.base.sites import Site
from millstream.memory.allocator import Array, HostArray
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.elements import Elements
from millstream.memory.history import Region
from millstream.streams.containers import ATOMS, detach, substitute
from millstream.streams.context import BaseStream
from millstream.streams.engine.node import Outcome
from millstream.streams.operands import Operands
from millstream.streams.task import Task

_ndarray = np.ndarray
_ARRAYS = (np.ndarray, memoryview, bytearray)
# These can't hold a reference to an array.
_LEAVES = ATOMS | {np.dtype(code).type for code in "?bhilqBHILQefdgFDG"}


class _BufferSlot:
    __slots__ = ("array", "pending", "writable")

    def __init__(self, buffer: Elements, writable: bool) -> None:
        self.array = buffer._array
        self.pending = buffer._pending
        self.writable = writable


class Arguments:
    """Holds slots in place of the buffers and tasks among a call's arguments."""

    __slots__ = (
        *("_allocator", "_args", "_is_nested", "_kwargs", "_lent", "_operands", "inputs"),
        *("layouts", "nbytes", "reads", "writes"),
    )

    def __init__(
        self, stream: BaseStream, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> None:
        self.reads: Any = ()
        self.writes: Any = ()
        self.inputs: Any = ()
        self.layouts: Any = ()
        self.nbytes = 0  # Of buffers and arrays, and of arguments that are themselves `bytes`.
        self._allocator = stream._context.allocator
        self._args, self._kwargs = args, kwargs
        self._lent: list[tuple[Array, HostArray, bool]] | None = None
        self._operands: Operands | None = None
        self._is_nested = False  # Whether any slot may be inside a container or a keyword.

        array_bytes, is_plain = 0, True
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is _ndarray:
                array_bytes += value.nbytes
            elif kind is bytes:
                self.nbytes += len(value)
            elif kind not in ATOMS:
                is_plain = False
                if kwargs or isinstance(value, (list, tuple, dict, Task)):
                    self._is_nested = True
        if is_plain:
            self.nbytes += array_bytes
        else:
            self._take_in(Operands(stream, site))

    def call(self, function: Callable[..., Any], first: tuple[Any, ...]) -> Any:
        """Call the function with `first`, and then the arguments as it is to see them."""
        args, kwargs = self._args, self._kwargs
        if self._is_nested and (self.reads or self.inputs):
            args, kwargs = substitute((args, kwargs), self._fill, {})
        elif self.reads:
            args = tuple([self._fill(value) for value in args])
        if first:
            args = first + args
        return function(*args, **kwargs) if kwargs else function(*args)

    def close(self, result: object) -> object:
        """Take the arrays back. Returns the result, with nothing in it that shares their memory."""
        lent = self._lent
        if lent is None:
            return result
        if not self._allocator.on_host:
            for native, array, writable in lent:
                if writable:
                    self._allocator.from_host(native, array)
        return result if type(result) in _LEAVES else detach(result, [each[1] for each in lent])

    def release(self) -> None:
        """Let go of what leads to marks and outcomes, and so to a traceback that holds this."""
        self.reads = self.writes = self.inputs = self._args = ()
        if self._kwargs:
            self._kwargs = {}

    def _take_in(self, operands: Operands) -> None:
        self._operands, self.reads, self.writes, self.layouts = operands, [], [], []
        if self._is_nested:
            self._args, self._kwargs = substitute((self._args, self._kwargs), self._capture, {})
        else:
            self._args = tuple([self._capture(value) for value in self._args])
        self.layouts = tuple(self.layouts)
        self._operands, self.inputs = None, operands.inputs

    def _capture(self, value: Any) -> Any:
        assert self._operands is not None
        writable = isinstance(value, Writes)
        if writable or isinstance(value, Buffer):
            buffer: Elements = self._operands.buffer(value, "ms.writes()")
            region: Region = buffer._region
            self.reads.append(region)
            if writable:
                self.writes.append(region)
            if buffer._layout is not None:
                self.layouts.append(buffer._layout)
                self.nbytes += buffer._layout.nbytes
            return _BufferSlot(buffer, writable)
        if isinstance(value, Task):
            outcome = self._operands.result(value)
            return outcome if value.out is None else substitute(value.out, self._capture, {})
        if isinstance(value, _ARRAYS):
            self.nbytes += len(value) if isinstance(value, bytearray) else value.nbytes
        return value

    def _fill(self, value: Any) -> Any:
        if type(value) is not _BufferSlot:
            return value.result if type(value) is Outcome else value
        slot: _BufferSlot = value
        native = slot.array if slot.pending is None else slot.pending.resolve().array
        array = self._allocator.to_host(native).view()
        array.setflags(slot.writable)  # type: ignore[call-arg]  # A keyword would show.
        if self._lent is None:
            self._lent = []
        self._lent.append((native, array, slot.writable))
        return array
