"""Calling a graph's function with a buffer for each of its operands."""

import dis
import inspect
from collections.abc import Callable
from typing import Any

from millstream.base.errors import UsageError
from millstream.base.sites import Site
from millstream.kernels.graphs.call import Call, is_operand
from millstream.kernels.graphs.record.placeholders import refusal
from millstream.kernels.parts import parts_of, refill
from millstream.kernels.values import is_array, value_parts
from millstream.memory.buffer import Buffer
from millstream.streams import ambient
from millstream.streams.calls.containers import Parts, rewrite


class Invocation:
    """A container that holds an array or a task has to be copied, to hold a buffer in its place.
    What the function changes in such a copy is then changed in the caller's own."""

    def __init__(self, name: str, function: Callable[..., object], call: Call) -> None:
        self.name = name
        self.function = function
        self.call = call
        self.originals: dict[int, Any] = {}  # By the ids of the copies.

    def run(self, is_captured: Callable[[object], bool] = lambda value: False) -> Any:
        """`is_captured` tells whether the function has another way to a part of its arguments."""
        call = self.call
        buffers = dict(zip(map(id, call.key.apart), call.buffers, strict=True))
        pairs: list[tuple[Any, Any]] = []
        args, kwargs = rewrite(
            call.given,
            _is_no_buffer,
            lambda each: buffers[id(each)],
            _outside_operands,
            copies=pairs,
        )
        self.originals = {id(copy): original for original, copy in pairs}
        before = [(_contents(original), _contents(copy)) for original, copy in pairs]
        ambient.enter_stream(call.stream)
        try:
            result = self.function(*call.instance, *args, **kwargs)
        finally:
            ambient.leave_stream()
            given = self.originals | dict(zip(map(id, call.buffers), call.key.apart, strict=True))
            for (original, copy), (own, copied) in zip(pairs, before, strict=True):
                is_changed = _has_changed(copy, copied)
                if _has_changed(original, own) or (is_changed and is_captured(original)):
                    raise self._split(original)
                if is_changed:
                    refill(original, copy, lambda each: given.get(id(each), each))
        self._check(result)
        return result

    def _split(self, container: object) -> UsageError:
        doing = (
            f"changes a {type(container).__name__} that holds an array or a task, and that it has "
            "both as an argument and by another way"
        )
        return refusal(self.name, doing, self.call.intake.site, "Keep only buffers in it.")

    def _check(self, result: object) -> None:
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise UsageError(f"Graph {self.name!r} is a generator. Return its buffers in a list.")
        if inspect.iscoroutine(result):
            site = _first_await(result.cr_code)
            result.close()
            raise refusal(self.name, "awaits", site, "Make it a plain function, and await outside.")


def _is_no_buffer(value: object) -> bool:
    return is_operand(value) and not isinstance(value, Buffer)


def _outside_operands(value: object) -> Parts | None:
    return None if is_array(value) else value_parts(value)


def _contents(container: object) -> list[Any]:
    parts = parts_of(container)
    return [] if parts is None else list(parts.contents)


def _has_changed(container: object, contents: list[Any]) -> bool:
    return list(map(id, _contents(container))) != list(map(id, contents))


def _first_await(code: Any) -> Site:
    awaits = (each for each in dis.get_instructions(code) if each.opname == "GET_AWAITABLE")
    return code, next((each.offset for each in awaits), 0)
