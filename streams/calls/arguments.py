"""A function's arguments on their way in, and its result on its way out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.base.sites import Site
from millstream.memory.aliases import Aliases, Lent, watch
from millstream.memory.allocator import Array, HostArray
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.core import Region
from millstream.memory.layout import Layout
from millstream.memory.pending import Pending
from millstream.streams.calls.containers import CONTAINERS, rewrite
from millstream.streams.calls.opaque import Opaque
from millstream.streams.calls.operands import Operands
from millstream.streams.calls.results import detach
from millstream.streams.core import BaseStream, weigh
from millstream.streams.engine.core import Outcome
from millstream.streams.task import Task

_REPLACED = (Buffer, Writes, Task, Opaque)
"""What a function gets something else for."""


class _Slot:
    """Stands for a buffer, of which it holds no lease, or else for a task's result."""

    __slots__ = ("position", "source")

    def __init__(self, position: int, source: Outcome | None = None) -> None:
        self.position = position  # Among the call's buffers.
        self.source = source


class Arguments:
    """Holds slots in place of the buffers and tasks among a call's arguments."""

    def __init__(
        self, stream: BaseStream, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> None:
        self.reads: list[Region] = []
        self.writes: list[Region] = []
        self.layouts: list[Layout] = []
        self.nbytes = 0  # Of buffers and arrays, and of arguments that are themselves `bytes`.
        self.written: list[HostArray] = []  # After `fill`, the arrays that it gave for `ms.writes`.
        self._allocator = stream.context.allocator
        self._names = kwargs and list(kwargs)
        self._values = values = [*args, *kwargs.values()]
        self._direct: list[int] = []  # The positions of the values that are slots.
        self._nested: list[int] = []  # And of those with slots inside. No other is searched again.
        self._arrays: list[Array] = []  # Each buffer's, or its `Pending` place.
        self._watches: list[Aliases | None] = []
        self._writable: list[int] = []
        self._has_pending = False
        self._lent: Lent | None = None
        self._copies: list[HostArray] = []  # On a GPU, each buffer's values on the host.

        operands = Operands(stream, site)
        self.inputs: Sequence[Outcome] = operands.inputs
        for position, value in enumerate(values):
            if (nbytes := weigh(value)) >= 0:
                self.nbytes += nbytes
            elif isinstance(value, CONTAINERS) or (
                isinstance(value, Task) and value.out is not None
            ):
                self._nested.append(position)
            else:
                self._direct.append(position)
                values[position] = self._capture(value, operands)
        if self._nested:
            self._rewrite_nested(self._is_replaced, lambda each: self._capture(each, operands))

    def call(self, function: Callable[..., Any], *first: object) -> Any:
        """Call the function with `first`, and then the arguments as it is to see them."""
        args, kwargs = self.fill()
        return function(*first, *args, **kwargs)

    def fill(self) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments as the function is to see them. Once only."""
        arrays = self._lend() if self._arrays else []
        for position in self._direct:
            self._values[position] = _filled(self._values[position], arrays)
        if self._nested:
            self._rewrite_nested(_is_slot, lambda each: _filled(each, arrays))
        values, self._values = self._values, []
        if not self._names:
            return values, {}
        count = len(values) - len(self._names)
        return values[:count], dict(zip(self._names, values[count:], strict=True))

    def close(self, result: object) -> object:
        """Take the arrays back. Returns the result, with copies of those that are found in it."""
        if (lent := self._lent) is None:
            return result
        self.written = []
        for position in self._writable:
            if self._copies:
                self._allocator.from_host(self._arrays[position], self._copies[position])
            else:
                lent.write_back(position)
        if result is None:
            return None
        kept = [
            self._copies[position] if self._copies else self._allocator.to_host(array)
            for position, array in enumerate(self._arrays)
            if lent.is_shared(position)
        ]
        return detach(result, kept) if kept else result

    def release(self) -> None:
        """Let go of what leads to marks and outcomes, and so to a traceback that holds this."""
        self.reads, self.writes, self.written = [], [], []
        self._values, self._arrays, self._copies = [], [], []
        self.inputs, self._lent = (), None

    def _rewrite_nested(self, chosen: Callable[[Any], bool], change: Callable[[Any], Any]) -> None:
        """All in one go, so that what they share stays shared."""
        nested = rewrite(tuple(self._values[each] for each in self._nested), chosen, change)
        for position, value in zip(self._nested, nested, strict=True):
            self._values[position] = value

    def _is_replaced(self, value: object) -> bool:
        if isinstance(value, np.ndarray | memoryview | bytearray):
            self.nbytes += weigh(value)
        return isinstance(value, _REPLACED)

    def _capture(self, value: Any, operands: Operands) -> Any:
        if isinstance(value, Opaque):
            return value
        if isinstance(value, Task):
            outcome = operands.result(value)
            if value.out is None:
                return _Slot(-1, outcome)
            return rewrite(value.out, self._is_replaced, lambda each: self._capture(each, operands))
        buffer, position = operands.lent(value, "ms.writes()"), len(self._arrays)
        self.reads.append(region := buffer.region)
        if value is not buffer:
            self.writes.append(region)
            self._writable.append(position)
        if (layout := buffer.layout) is None:
            self._arrays.append(buffer.pending)
            self._has_pending = True
        else:
            self._arrays.append(buffer.array)
            self.layouts.append(layout)
            self.nbytes += layout.nbytes
        self._watches.append(watch(buffer.lease) if self._allocator.shares_memory else None)
        return _Slot(position)

    def _lend(self) -> list[HostArray]:
        allocator = self._allocator
        if self._has_pending:
            self._arrays = [
                each.resolve().array if isinstance(each, Pending) else each for each in self._arrays
            ]
        self._lent = Lent(allocator, self._arrays, self._watches)
        arrays = self._lent.take()
        if not allocator.on_host:
            arrays = [allocator.to_host(each) for each in arrays]
        if None in self._watches:  # The function must not change the flags of what is kept here.
            self._copies = [] if allocator.shares_memory else arrays
            arrays = [each.view() for each in arrays]
        for position, array in enumerate(arrays):
            if position in self._writable:
                self.written.append(array)
            else:
                array.setflags(False)  # Passed by position, since a keyword is measurably slower.
        return arrays


def _is_slot(value: object) -> bool:
    return isinstance(value, _Slot | Opaque)


def _filled(slot: _Slot | Opaque, arrays: list[HostArray]) -> Any:
    if isinstance(slot, Opaque):
        return slot.unwrap()
    return arrays[slot.position] if slot.source is None else slot.source.value


def as_of_now(value: Any) -> Any:
    """From any thread: the arguments, with a copy of each container that a submit copies."""
    if weigh(value) >= 0:
        return value
    return rewrite(value, lambda each: isinstance(each, _REPLACED), lambda each: each)
