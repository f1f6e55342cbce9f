"""A function as a task in another process.

To the engine it is an ordinary function, on one of the threads that are set apart for its queue.
That thread makes the call and waits for the reply, and cancelling the task kills the process.
"""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

from millstream.base.errors import DTypeError, WorkerDied
from millstream.base.locks import Lock
from millstream.streams import locals as worker_locals
from millstream.streams.arguments import Arguments
from millstream.streams.engine.failure import cancelled, set_cause
from millstream.streams.engine.node import Node
from millstream.streams.engine.work import Placement
from millstream.streams.functions import FunctionWork
from millstream.streams.remote.channel import Message
from millstream.streams.remote.child import Reply
from millstream.streams.remote.process import Process

_PROBLEMS = {
    Reply.BAD_CALL: "The worker process can't unpickle the call of {name} ({error}). Define what "
    "it uses in a module on sys.path, in the main script, or inside a function.",
    Reply.BAD_RESULT: "The result of {name} can't be pickled to leave its process ({error}). "
    "Return plain data.",
    Reply.BAD_EXCEPTION: "{name} raised an exception that can't be pickled to leave its process "
    "({error}). Catch it there, and raise one that holds plain data.",
}


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in another process."""


class Processes:
    """One queue's. They start on demand, and end with the queue's threads."""

    def __init__(self) -> None:
        self._idle: list[Process] = []  # Only appended to and popped, which needs no lock.

    def work(self, function: Callable[..., Any], arguments: Arguments) -> FunctionWork:
        return _ProcessWork(function, arguments, self)

    def take(self, node: Node) -> Process:
        worker_locals.get(node.lane.engine, self._serving)
        for process in self._pop_all():
            if process.is_fit():
                return process
            process.end()
        return Process()

    def give_back(self, process: Process) -> None:
        self._idle.append(process)

    def _pop_all(self) -> Iterator[Process]:
        with contextlib.suppress(IndexError):
            while True:
                yield self._idle.pop()

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        yield
        processes = list(self._pop_all())
        for process in processes:
            process.dismiss()
        for process in processes:
            process.end()


class _ProcessWork(FunctionWork):
    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, processes: Processes
    ) -> None:
        super().__init__(function, arguments, Placement.WORKER)
        self._processes = processes
        self._lock = Lock()  # For the rest, so that a kill never hits the process's next call.
        self._process: Process | None = None
        self._killed = self._over = False

    def run(self, node: Node) -> object:
        try:
            how, value, story = self._exchange(node)
        finally:
            self._lock.call(self._conclude)
            if self._killed:
                raise cancelled(node) from None
        if how == Reply.RETURNED:
            self._arguments.close(None)
            return value
        if how != Reply.RAISED:
            value = DTypeError(_PROBLEMS[how].format(name=repr(self.label.name), error=value))
        if story:
            set_cause(value, RemoteTraceback(f"in the worker process\n{story}"))
        try:
            raise value
        finally:
            del value  # The traceback holds this frame.

    def interrupt(self, node: Node, abandon: bool) -> bool:
        return self._lock.call(self._kill)

    def status(self) -> str:
        return "is running in a process"

    def _exchange(self, node: Node) -> Any:
        args, kwargs = self._arguments.fill()
        written = self._arguments.written()
        try:
            call = Message((self._function, args, kwargs), to_keep=False, shared=written)
        except Exception as error:
            raise unpicklable(self.label.name, error) from error
        process = self._processes.take(node)
        try:
            self._lock.call(self._attach, process)
            process.channel.send(call)
            ids = set(map(id, written))
            data = process.channel.receive([each for each in call.arrays if id(each[0]) in ids])
        except BaseException as error:
            self._lock.call(self._attach, None)
            status = process.end()
            if isinstance(error, EOFError | ConnectionError) or status:
                raise _death(self.label.name, status) from None
            raise
        self._lock.call(self._attach, None)
        if self._killed:
            return process.end()
        try:
            return process.channel.load(data)
        except Exception as error:
            raise DTypeError(
                f"What {self.label.name!r} sent back from its process can't be unpickled here "
                f"({type(error).__name__}: {error}). Return plain data."
            ) from error
        finally:
            self._processes.give_back(process)

    # Under the lock.

    def _attach(self, process: Process | None) -> None:
        self._process = process
        if self._killed and process is not None:
            process.kill()

    def _kill(self) -> bool:
        if not self._over:
            self._killed = True
            self._attach(self._process)
        return self._killed

    def _conclude(self) -> None:
        self._over = True


def unpicklable(name: str, error: Exception) -> DTypeError:
    return DTypeError(
        f"The call of {name!r} can't be pickled to go to another process "
        f"({type(error).__name__}: {error}). Pass plain data, and make the rest over there."
    )


def _death(name: str, status: int) -> WorkerDied:
    if status >= 0:
        how = f"exited with status {status}"
    else:
        known = {each.value: f"{each.name} (signal {each.value})" for each in signal.Signals}
        how = f"was killed by {known.get(-status, f'signal {-status}')}"
    hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
    return WorkerDied(f"The process that ran {name!r} {how}.{hint} A new one takes its place.")
