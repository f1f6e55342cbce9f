"""A plain function as a task."""

import functools
import inspect
from collections.abc import Callable
from inspect import CO_COROUTINE
from types import BuiltinFunctionType, CoroutineType, FunctionType, MethodType
from typing import Any

import numpy as np
import sniffio

from millstream.base import native
from millstream.memory.spec import Layout
from millstream.streams.arguments import Arguments
from millstream.streams.continuation import Continuation
from millstream.streams.engine.node import Node, running
from millstream.streams.engine.work import PENDING, Kind, Placement, Work
from millstream.tracing.records import Label

_NATIVE = frozenset({BuiltinFunctionType, np.ufunc, type})
_FUNCTION = Kind.FUNCTION
_set_running = running.set
_library = sniffio.current_async_library_cvar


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


def mark_running(node: Node) -> None:
    """In a task's own context, before a thread that has no event loop runs the program's code."""
    _set_running(node)
    if native.value_of(_library) is not None:  # anyio's word for the submitter's loop.
        _library.set(None)


def _nothing(*args: object) -> None:
    """Takes the place of a function, whose closure may hold buffers, once it has run."""


def _awaiting(node: Node, coroutine: Any, arguments: Any) -> Continuation:
    return Continuation(node, lambda: coroutine, arguments.close, coroutine.close)


class FunctionWork(Work):
    """Runs on a worker."""

    __slots__ = ("_arguments", "_continuation", "_function")

    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, placement: Placement
    ) -> None:
        label = _label(_name(function), arguments.layouts, arguments.nbytes)
        self.declare(label, _FUNCTION, placement, arguments.reads, arguments.writes)
        self.inputs = arguments.inputs
        self._function = function
        self._arguments = arguments
        self._continuation: Continuation | None = None

    def run(self, node: Node) -> object:
        mark_running(node)
        return self.conclude(node, self._arguments.call(self._function, ()))

    def conclude(self, node: Node, result: Any) -> object:
        """What `run` is to return, now that the function has."""
        if type(result) is not CoroutineType:
            return self._arguments.close(result)
        # It is a plain wrapper around an async function.
        return self.go_on(_awaiting(node, result, self._arguments))

    def go_on(self, continuation: Continuation) -> object:
        self._continuation = continuation
        continuation.begin()
        return PENDING

    def interrupt(self, node: Node, abandon: bool) -> bool:
        if self._continuation is None:
            return False
        self._continuation.cancel()
        return True

    def release(self) -> None:
        self._function, self._continuation = _nothing, None
        self._arguments.release()
