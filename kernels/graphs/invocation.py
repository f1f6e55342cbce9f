"""Calling a graph's function with other buffers in place of its operands."""

import dis
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from millstream.base.errors import UsageError
from millstream.base.sites import Site
from millstream.kernels.graphs.call import Call, is_operand
from millstream.kernels.graphs.placeholders import refusal
from millstream.kernels.parts import parts_of, refill
from millstream.kernels.values import Key, has_identity, transform
from millstream.memory.buffer import Buffer
from millstream.streams import ambient


class Invocation:
    """A container that holds an operand has to be copied. What the function changes in such a copy
    is then changed in the caller's own."""

    def __init__(self, name: str, function: Callable[..., Any], call: Call) -> None:
        self.name = name
        self.function = function
        self.call = call

    def run(self, buffers: Sequence[Buffer]) -> Any:
        copies: list[tuple[Any, Any]] = []
        remaining = iter(buffers)

        def change(value: Any) -> Any:
            return next(remaining) if is_operand(value) else value

        args, kwargs = transform(self.call.given, _is_passed_whole, change, copies=copies)
        before = [_contents(copy) for _, copy in copies]
        ambient.enter_stream(self.call.stream)
        try:
            result = self.function(*self.call.instance, *args, **kwargs)
        finally:
            ambient.leave_stream()
            originals = {id(copy): original for original, copy in copies}
            originals.update(zip(map(id, buffers), self.call.key.apart, strict=True))
            for (original, copy), old in zip(copies, before, strict=True):
                if list(map(id, _contents(copy))) != list(map(id, old)):
                    refill(original, copy, lambda each: originals.get(id(each), each))
        self._check(result)
        return result

    def _check(self, result: Any) -> None:
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise UsageError(f"Graph {self.name!r} is a generator. Return its buffers in a list.")
        if inspect.iscoroutine(result):
            site = _first_await(result.cr_code)
            result.close()
            raise refusal(self.name, "awaits", site, "Make it a plain function, and await outside.")


def _is_passed_whole(value: Any) -> bool:
    if is_operand(value) or has_identity(value):
        return True
    key = Key(is_operand)
    key.add(value)
    return not key.apart


def _contents(container: Any) -> Sequence[Any]:
    parts = parts_of(container)
    return () if parts is None else parts.contents


def _first_await(code: Any) -> Site:
    awaits = (each for each in dis.get_instructions(code) if each.opname == "GET_AWAITABLE")
    return code, next((each.offset for each in awaits), 0)
