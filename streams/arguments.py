"""A function's arguments on their way in, and its result on its way out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.base.sites import Site
from millstream.memory.aliases import Aliases, Lent
from millstream.memory.allocator import Array, HostArray
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.elements import Elements
from millstream.memory.history import Region
from millstream.streams.containers import ARRAYS, ATOMS, CONTAINERS, size_of, substitute, weigh
from millstream.streams.context import BaseStream
from millstream.streams.detaching import detach
from millstream.streams.engine.node import Outcome
from millstream.streams.opaque import Opaque
from millstream.streams.operands import Operands
from millstream.streams.task import Task

REPLACED = (Buffer, Writes, Task, Opaque)
"""What a function gets something else for."""

_ndarray = np.ndarray


class _BufferSlot:
    __slots__ = ("aliases", "array", "given", "host", "pending", "writable")

    host: Any  # From the call on, the values on the host. On a GPU, a copy to be written back.
    given: Any  # What the function is to get, until it has.

    def __init__(self, buffer: Elements, writable: bool, aliases: Aliases | None) -> None:
        self.array: Array = buffer._array
        self.pending = buffer._pending
        self.writable = writable
        self.aliases = aliases
        self.host = self.given = None


class _Nest:
    """An argument that has slots inside it. The others aren't searched again."""

    __slots__ = ("container",)

    def __init__(self, container: object) -> None:
        self.container = container


class Arguments:
    """Holds slots in place of the buffers and tasks among a call's arguments."""

    __slots__ = (
        *("_allocator", "_args", "_kwargs", "_operands", "_seen", "_slots", "_written", "inputs"),
        *("_lent", "layouts", "nbytes", "reads", "writes"),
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
        self._slots: list[_BufferSlot] | None = None  # None if the arguments are all as given.
        self._written: list[HostArray] | None = None
        self._lent: Lent | None = None
        self._operands: Operands | None = None
        self._seen: dict[int, Any] | None = None

        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is _ndarray:
                self.nbytes += value.nbytes
            elif kind is bytes:
                self.nbytes += len(value)
            elif kind not in ATOMS:
                self._take_in(Operands(stream, site))
                break

    def call(self, function: Callable[..., Any], first: tuple[Any, ...]) -> Any:
        """Call the function with `first`, and then the arguments as it is to see them."""
        args, kwargs = self._args, self._kwargs
        if self._slots is not None:
            args, kwargs = self.fill()
        if first:
            args = first + args
        return function(*args, **kwargs) if kwargs else function(*args)

    def fill(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments as the function is to see them. Once only."""
        if self._slots:
            self._lend(self._slots)
        args, kwargs = tuple([self._fill(value) for value in self._args]), self._kwargs
        if kwargs:
            kwargs = {name: self._fill(value) for name, value in kwargs.items()}
        self._seen = None
        return args, kwargs

    def written(self) -> list[HostArray]:
        """After `fill`, the arrays that it gave for `ms.writes`."""
        return self._written or []

    def close(self, result: object) -> object:
        """Take the arrays back. Returns the result, with copies of those that are found in it."""
        if not self._slots or self._lent is None:
            return result
        lent, kept, self._written = self._lent, [], None
        for position, slot in enumerate(self._slots):
            if slot.writable and self._allocator.shares_memory:
                lent.write_back(position)
            elif slot.writable:
                self._allocator.from_host(slot.array, slot.host)
            if lent.is_shared(position):
                kept.append(self._allocator.to_host(slot.array) if slot.host is None else slot.host)
        return detach(result, kept) if kept else result

    def release(self) -> None:
        """Let go of what leads to marks and outcomes, and so to a traceback that holds this."""
        self.reads = self.writes = self.inputs = self._args = ()
        self._slots = self._written = self._lent = None
        if self._kwargs:
            self._kwargs = {}

    def _take_in(self, operands: Operands) -> None:
        self._operands, self._slots, self.nbytes = operands, [], 0
        self.reads, self.writes, self.layouts = [], [], []
        self._args = tuple([self._take(value) for value in self._args])
        if self._kwargs:
            self._kwargs = {name: self._take(value) for name, value in self._kwargs.items()}
        self.layouts = tuple(self.layouts)
        self._operands, self._seen, self.inputs = None, None, operands.inputs

    def _take(self, value: Any) -> Any:
        kind = type(value)  # The commonest go first, since an `isinstance` that fails is slow.
        if kind is Buffer:
            return self._capture(value)
        if kind is _ndarray:
            self.nbytes += value.nbytes
        elif kind is bytes:
            self.nbytes += len(value)
        elif kind in ATOMS:
            pass
        elif not isinstance(value, CONTAINERS):
            value = self._capture(value)
            return _Nest(value) if type(value) is tuple else value
        elif (nbytes := weigh(value, REPLACED)) >= 0:
            self.nbytes += nbytes
        else:
            return _Nest(self._substitute(value, self._capture))
        return value

    def _capture(self, value: Any) -> Any:
        assert self._operands is not None and self._slots is not None
        writable = type(value) is Writes
        if writable or isinstance(value, Buffer):
            buffer: Elements = self._operands.lent(value, "ms.writes()")
            region: Region = buffer._region
            self.reads.append(region)
            if writable:
                self.writes.append(region)
            if buffer._layout is not None:
                self.layouts.append(buffer._layout)
                self.nbytes += buffer._layout.nbytes
            aliases = buffer._lease.watch() if self._allocator.shares_memory else None
            slot = _BufferSlot(buffer, writable, aliases)
            self._slots.append(slot)
            return slot
        if isinstance(value, Task):
            outcome = self._operands.result(value)
            return outcome if value.out is None else substitute(value.out, self._capture, {})
        if isinstance(value, ARRAYS):
            self.nbytes += size_of(value)
        return value

    def _fill(self, value: Any) -> Any:
        if type(value) is _BufferSlot:
            slot: _BufferSlot = value
            array, slot.given = slot.given, None
            return array
        if type(value) is Outcome:
            return value.result
        if type(value) is _Nest:
            return self._substitute(value.container, self._fill)
        return value.unwrap() if issubclass(type(value), Opaque) else value

    def _substitute(self, container: object, replace: Callable[[Any], Any]) -> Any:
        if self._seen is None:  # One for all arguments, so that what they share stays shared.
            self._seen = {}
        return substitute(container, replace, self._seen)

    def _lend(self, slots: list[_BufferSlot]) -> None:
        allocator, arrays, watches = self._allocator, [], []
        for slot in slots:
            if slot.pending is not None:
                slot.array = slot.pending.resolve().array
            arrays.append(slot.array)
            watches.append(slot.aliases)
        self._lent = Lent(allocator, arrays, watches)
        arrays = self._lent.take()
        for position, slot in enumerate(slots):
            slot.given = allocator.to_host(arrays[position])
            if slot.aliases is None:
                slot.host, slot.given = slot.given, slot.given.view()
            if slot.writable:
                self._written = [*self.written(), slot.given]
            else:
                slot.given.setflags(False)  # By position, since a keyword is slower.


def as_of_now(value: Any) -> Any:
    """From any thread: a function's arguments, with a copy of each container that a submit copies.

    Such a container is one in which something is replaced. Here that is done and then undone.
    """
    return (
        value
        if weigh(value, REPLACED) >= 0
        else substitute(substitute(value, _box, {}), _unbox, {})
    )


def _box(value: object) -> object:
    return _Nest(value) if isinstance(value, REPLACED) else value


def _unbox(value: object) -> object:
    return value.container if isinstance(value, _Nest) else value
