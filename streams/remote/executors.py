"""A function as a task on a `concurrent.futures.Executor` that is the caller's."""

import concurrent.futures
import contextvars
import functools
import io
import pickle
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from millstream.memory.allocator import HostArray
from millstream.streams.calls.functions import FunctionWork
from millstream.streams.core import Arguments, conclude, mark_running
from millstream.streams.engine.core import Node
from millstream.streams.engine.failure import cancelled
from millstream.streams.engine.work import PENDING, Placement
from millstream.streams.remote.failures import result_of, unpicklable
from millstream.streams.remote.pickles import Pickler
from millstream.streams.remote.replies import Pickled, answer_pickled, with_written


class _Call:
    """All that the executor is given, so that it takes no argument for an option of its own.

    In this process it runs in its task's context. It goes to another by cloudpickle.
    """

    def __init__(self, name: str, call: Callable[[], object], arguments: Arguments) -> None:
        self.__name__ = name
        self.refusal: Exception | None = None  # Executors each report this in a way of their own.
        self.thread = 0  # That of this process which is running it.
        self._parts = [(call, arguments.written.copy())]
        self._only_read = arguments.only_read  # It is emptied as the task ends.
        self.context = contextvars.copy_context()
        self._token = uuid.uuid4().hex  # Dask would make one call of two that are equal.

    def __call__(self) -> tuple[object, list[HostArray]]:
        self.thread = threading.get_ident()
        return self.context.run(with_written, *self._parts.pop())

    def __dask_tokenize__(self) -> str:
        return self._token

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            call, written = self._parts[0]
            pickler = Pickler(file := io.BytesIO())
            pickler.lend(written, self._only_read)
            pickler.dump_request((functools.partial(with_written, call, written), self._only_read))
            return functools.partial, (answer_pickled, file.getvalue())
        except Exception as error:
            self.refusal = unpicklable(self.__name__, error)
            raise


def _unpack(name: str, reply: Any) -> Any:
    if not isinstance(reply, Pickled):
        return reply
    return result_of(name, reply.how, functools.partial(pickle.loads, reply.data))


class ExecutorWork(FunctionWork):
    """A worker hands it over, since that may take a while. It then holds no thread."""

    _future: Future[Any] | None = None
    _call: _Call | None = None

    def __init__(
        self, executor: Executor, function: Callable[..., object], arguments: Arguments
    ) -> None:
        super().__init__(function, arguments, Placement.WORKER)
        self._executor = executor

    def run(self, node: Node) -> object:
        call = self._call = self._begin(node)
        try:
            future = self._future = self._executor.submit(call)
        except Exception as error:
            if call.refusal is None:
                raise
            raise call.refusal from error
        future.add_done_callback(functools.partial(self._on_done, node))
        if node.cancel_requested:
            future.cancel()
        return PENDING

    def interrupt(self, node: Node, abandon: bool) -> bool:
        future = self._future
        return future is not None and future.cancel()

    def blocks(self) -> bool:
        return self._future is not None

    def guest(self) -> tuple[object, int]:
        call = self._call
        return self._executor, 0 if call is None else call.thread

    def release(self) -> None:
        super().release()
        self._call = None

    def status(self) -> str | None:
        return f"is with its {type(self._executor).__name__}" if self.blocks() else None

    def _on_done(self, node: Node, future: Future[Any]) -> None:
        call, self._call, self._future = self._call, None, None
        assert call is not None
        engine = node.engine
        error = cancelled(node) if future.cancelled() else call.refusal or future.exception()
        if error is not None:
            engine.resolve(node, None, error)
            return
        try:
            result = self._conclude(node, call, future.result())
        except BaseException as failure:
            engine.resolve(node, None, failure)
        else:
            if result is not PENDING:
                engine.resolve(node, result)

    def _begin(self, node: Node) -> _Call:
        mark_running(node)
        args, kwargs = self._arguments.fill()
        function = functools.partial(self._function, *args, **kwargs)
        return _Call(self.label.name, function, self._arguments)

    def _conclude(self, node: Node, call: _Call, reply: object) -> object:
        result, arrays = _unpack(self.label.name, reply)
        for ours, theirs in zip(self._arguments.written, arrays, strict=True):
            if theirs is not ours:
                ours[...] = theirs
        return call.context.run(conclude, node, result, self._arguments)


class _SimulatedWork(ExecutorWork):
    """It is pickled as for the executor's processes, and then runs here."""

    def run(self, node: Node) -> object:
        from millstream.streams.remote.simulated import Interpreter

        call = self._begin(node)
        try:
            data = pickle.dumps(call)
        except Exception as error:
            raise (call.refusal or error) from error
        with Interpreter({}).entered():
            reply = contextvars.Context().run(pickle.loads(data))
        return self._conclude(node, call, reply)


def work_for(
    executor: Executor, *, is_simulated: bool
) -> Callable[[Callable[..., object], Arguments], ExecutorWork] | None:
    """What makes a function's work. None if it is to be an ordinary one of the simulator's."""
    if not is_simulated:
        return functools.partial(ExecutorWork, executor)
    if isinstance(executor, concurrent.futures.ProcessPoolExecutor):
        return functools.partial(_SimulatedWork, executor)
    return None
