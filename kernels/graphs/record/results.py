"""What a recorded function returned or kept, in a form from which each replay makes its own."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from millstream.kernels.graphs.core import View
from millstream.kernels.graphs.guards.walk import Walk
from millstream.kernels.graphs.record.recorder import Recorder
from millstream.kernels.values import Key, transform, value_parts
from millstream.memory.buffer import Buffer
from millstream.memory.read_only import Mirror, ReadOnly
from millstream.streams.calls.containers import rewrite
from millstream.streams.task import Task


class _Result:
    """Stands for a buffer over the program's result at this position."""

    def __init__(self, position: int, scalar: bool, read_only: ReadOnly | None) -> None:
        self.position = position
        self.scalar = scalar
        self.read_only = read_only  # A mirror's own buffers are results too.


class _Made:
    """Stands for an array that the function made, of which each call gets a new copy."""

    def __init__(self, array: object) -> None:
        self.array = array


class _Given:
    """Stands for the container at this position among those of a call's arguments."""

    def __init__(self, position: int) -> None:
        self.position = position


class Kept(NamedTuple):
    """A placeholder that has outlived its recording, and is to become this result."""

    buffer: Buffer
    position: int


class Returned:
    def __init__(self) -> None:
        self.views: dict[View, int] = {}  # The program's results, with their positions.
        self.kept: list[Kept] = []
        self._value: Any = None
        self._is_verbatim = False
        self._given: Mapping[int, int] = {}
        self._results: dict[int, tuple[Buffer, _Result]] = {}  # While the value is being taken.

    def take_verbatim(self, value: Any, originals: Mapping[int, Any]) -> None:
        """For one call alone, whose placeholders are all to be kept. `originals` is by id."""

        def is_replaced(part: object) -> bool:
            return isinstance(part, Task) or id(part) in originals

        def change(part: Any) -> Any:
            is_task = isinstance(part, Task)
            return replaced(part.out) if is_task else originals[id(part)]

        def replaced(part: object) -> Any:
            return rewrite(part, is_replaced, change, value_parts)

        self._value, self._is_verbatim = replaced(value), True

    def take(self, value: object, recorder: Recorder, given: Mapping[int, int]) -> None:
        """Afterwards, this refers to none of the value's placeholders.

        `given` has the positions of the arguments' containers, by their ids.
        """
        self._given = given
        try:
            self._value = self._taken(value, recorder)
        finally:
            self._results.clear()

    def keep(self, buffers: Sequence[Buffer], recorder: Recorder) -> None:
        self.kept = [Kept(each, self._position(each, recorder)) for each in buffers]

    def make_reusable(self, walk: Walk) -> str:
        """Have each call get its own arrays. Returns why that can't be done, if it can't."""
        key = Key(_is_array_or_result)
        key.add(self._value)
        for each in (*key.identified, *key.unknown):
            if not walk.has_reached(each):
                return f"it returns a new {type(each).__name__}, which a replay can't make"
        arrays = {id(each): each for each in key.apart if isinstance(each, np.ndarray)}
        made = [each for each in arrays.values() if not walk.has_memory_of(each)]
        for position, array in enumerate(made):
            if array.dtype.hasobject or any(np.may_share_memory(array, e) for e in made[:position]):
                return "it returns arrays that share memory or hold objects"
        if made:
            copies = {id(each): _Made(each) for each in made}
            self._value = transform(
                self._value, _is_array_or_result, lambda each: copies.get(id(each), each)
            )
        return ""

    def build(self, buffers: Sequence[Buffer], given: Sequence[object]) -> tuple[Any, list[Mirror]]:
        """What one call returns, given its buffer for each result, and the mirrors among those."""
        value = self._value
        if value is None or self._is_verbatim:
            return value, []
        if type(value) is _Result and value.read_only is None:  # The commonest, and much quicker.
            return _marked(buffers[value.position], value.scalar, None), []
        builder = _Builder(buffers, given)
        return builder.build(value), builder.mirrors

    def settle(self, buffers: Sequence[Buffer]) -> list[Mirror]:
        """The replay has been submitted. Returns the mirrors among the buffers that were kept."""
        for buffer, position in self.kept:
            buffer.move_to(buffers[position])
            buffer.read_only = buffer.read_only or buffers[position].read_only
        reasons = dict.fromkeys(buffer.read_only for buffer, _ in self.kept)
        return [each for each in reasons if isinstance(each, Mirror)]

    def _taken(self, value: Any, recorder: Recorder) -> Any:
        def result(leaf: Any) -> Any:
            if isinstance(leaf, Task):
                return self._taken(leaf.out, recorder)
            if id(leaf) in self._given:
                return _Given(self._given[id(leaf)])
            return leaf if isinstance(leaf, np.ndarray) else self._result(leaf, recorder)

        def is_leaf(part: object) -> bool:
            return isinstance(part, Buffer | Task | np.ndarray) or id(part) in self._given

        return transform(value, is_leaf, result)

    def _result(self, buffer: Buffer, recorder: Recorder) -> _Result:
        if id(buffer) not in self._results:
            reason = buffer.read_only
            if isinstance(reason, Mirror):
                parts = self._taken((reason.source, reason.arguments, reason.copy), recorder)
                reason = Mirror(reason.reason, reason.op, *parts)
            result = _Result(self._position(buffer, recorder), buffer.scalar, reason)
            self._results[id(buffer)] = buffer, result
        return self._results[id(buffer)][1]

    def _position(self, buffer: Buffer, recorder: Recorder) -> int:
        return self.views.setdefault(recorder.view(buffer), len(self.views))


class _Builder:
    def __init__(self, buffers: Sequence[Buffer], given: Sequence[object]) -> None:
        self.mirrors: list[Mirror] = []
        self._given = given
        self._buffers = buffers
        self._built: dict[int, Any] = {}

    def build(self, value: object) -> Any:
        return transform(value, _is_array_or_result, self._leaf)

    def _leaf(self, leaf: object) -> Any:
        if type(leaf) is _Given:
            return self._given[leaf.position]
        if id(leaf) not in self._built:
            if type(leaf) is _Result:
                self._built[id(leaf)] = self._buffer(leaf)
            else:
                self._built[id(leaf)] = copy.deepcopy(leaf.array) if type(leaf) is _Made else leaf
        return self._built[id(leaf)]

    def _buffer(self, result: _Result) -> Buffer:
        reason = result.read_only
        if isinstance(reason, Mirror):
            parts = self.build((reason.source, reason.arguments, reason.copy))
            self.mirrors.append(reason := Mirror(reason.reason, reason.op, *parts))
        return _marked(self._buffers[result.position], result.scalar, reason)


def _marked(buffer: Buffer, scalar: bool, read_only: ReadOnly | None) -> Buffer:
    """The buffer may be an argument, or another result too, so it is not itself changed."""
    if buffer.scalar == scalar and (read_only is None or buffer.read_only is not None):
        return buffer
    twin = buffer.twin()
    twin.scalar, twin.read_only = scalar, twin.read_only or read_only
    return twin


def _is_array_or_result(value: object) -> bool:
    return isinstance(value, _Result | _Made | _Given | np.ndarray)
