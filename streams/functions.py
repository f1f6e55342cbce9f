"""A plain function as a task."""

import functools
import inspect
from collections.abc import Callable
from inspect import CO_COROUTINE
from types import BuiltinFunctionType, CoroutineType, FunctionType, MethodType
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError
from millstream.memory.spec import Layout
from millstream.streams.arguments import Arguments
from millstream.streams.engine.node import Node, running
from millstream.streams.engine.work import Kind, Placement, Work
from millstream.tracing.records import Label

_NATIVE = frozenset({BuiltinFunctionType, np.ufunc, type})
_FUNCTION = Kind.FUNCTION
_set_running = running.set


def is_async(function: Any) -> bool:
    # The common kinds first, since `inspect` takes as long as all the rest of a submit.
    if type(function) in _NATIVE:
        return False
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is FunctionType and not function.__dict__:
        return bool(function.__code__.co_flags & CO_COROUTINE)
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    return inspect.iscoroutinefunction(function)


def _name(function: Any) -> str:
    if type(function) is FunctionType:
        return function.__name__
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return type(function).__name__ if name is None else str(name)


@functools.lru_cache(maxsize=1024)
def _label(name: str, layouts: tuple[Layout, ...], nbytes: int) -> Label:
    return Label(name, "function", layouts, nbytes)


def _nothing(*args: object) -> None:
    """Takes the place of a function, whose closure may hold buffers, once it has run."""


class FunctionWork(Work):
    """Runs on a worker."""

    __slots__ = ("_arguments", "_function")

    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, placement: Placement
    ) -> None:
        label = _label(_name(function), arguments.layouts, arguments.nbytes)
        self.declare(label, _FUNCTION, placement, arguments.reads, arguments.writes)
        self.inputs = arguments.inputs
        self._function = function
        self._arguments = arguments

    def run(self, node: Node) -> object:
        _set_running(node)
        result = self._arguments.call(self._function, ())
        if type(result) is CoroutineType:
            result.close()
            raise DTypeError(
                f"{self.label.name!r} is a plain function, but returned a coroutine. Submit the "
                "async function itself, with its arguments or through functools.partial."
            )
        return self._arguments.close(result)

    def release(self) -> None:
        self._function = _nothing
        self._arguments.release()
