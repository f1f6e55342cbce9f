"""A function as a task on a `concurrent.futures.Executor` that is the caller's."""

import contextvars
import functools
import pickle
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import cloudpickle

from millstream.memory.allocator import HostArray
from millstream.streams.arguments import Arguments
from millstream.streams.engine.failure import cancelled
from millstream.streams.engine.node import Node
from millstream.streams.engine.work import PENDING, Placement
from millstream.streams.functions import FunctionWork, mark_running
from millstream.streams.remote.processes import unpicklable


class _Call:
    """All that the executor is given, so that it takes no argument for an option of its own.

    In this process it runs in its task's context. It goes to another by cloudpickle.
    """

    def __init__(self, name: str, call: Callable[[], object], written: list[HostArray]) -> None:
        self.__name__ = name
        self.refusal: Exception | None = None  # Executors each report this in a way of their own.
        self._parts = [(call, written)]
        self._context = contextvars.copy_context()
        self._token = uuid.uuid4().hex  # Dask would make one call of two that are equal.

    def __call__(self) -> tuple[object, list[HostArray]]:
        call, written = self._parts.pop()
        return self._context.run(call), written

    def __dask_tokenize__(self) -> str:
        return self._token

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return functools.partial, (_call_pickled, cloudpickle.dumps(self._parts[0]))
        except Exception as error:
            self.refusal = unpicklable(self.__name__, error)
            raise


def _call_pickled(data: bytes) -> tuple[object, list[HostArray]]:
    call, written = pickle.loads(data)
    return call(), written


class ExecutorWork(FunctionWork):
    """A worker hands it over, since that may take a while. It then holds no thread."""

    _future: Future[Any] | None = None

    def __init__(
        self, executor: Executor, function: Callable[..., Any], arguments: Arguments
    ) -> None:
        super().__init__(function, arguments, Placement.WORKER)
        self._executor = executor

    def run(self, node: Node) -> object:
        mark_running(node)
        args, kwargs = self._arguments.fill()
        function = functools.partial(self._function, *args, **kwargs)
        call = _Call(self.label.name, function, self._arguments.written())
        try:
            future = self._future = self._executor.submit(call)
        except Exception as error:
            if call.refusal is None:
                raise
            raise call.refusal from error
        future.add_done_callback(functools.partial(self._on_done, node, [call]))
        if node.cancel_requested:
            future.cancel()
        return PENDING

    def interrupt(self, node: Node, abandon: bool) -> bool:
        future = self._future
        return (future is not None and future.cancel()) or super().interrupt(node, abandon)

    def blocks(self) -> bool:
        return self._future is not None

    def status(self) -> str | None:
        return f"is with its {type(self._executor).__name__}" if self.blocks() else None

    def _on_done(self, node: Node, held: list[_Call], future: Future[Any]) -> None:
        call, self._future = held.pop(), None  # A future keeps its callbacks.
        engine = node.lane.engine
        error = cancelled(node) if future.cancelled() else call.refusal or future.exception()
        if error is not None:
            engine.resolve(node, None, error)
            return
        try:
            result, arrays = future.result()
            for ours, theirs in zip(self._arguments.written(), arrays, strict=True):
                if theirs is not ours:
                    ours[...] = theirs
            result = call._context.run(self.conclude, node, result)
        except BaseException as failure:
            engine.resolve(node, None, failure)
        else:
            if result is not PENDING:
                engine.resolve(node, result)
