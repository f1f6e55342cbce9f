"""A function as a task in another process.

To the engine it is an ordinary function, on one of the threads that are set apart for its queue.
That thread makes the call and waits for the reply, and cancelling the task kills the process.
"""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

from millstream.base.errors import WorkerDied
from millstream.base.native import Lock
from millstream.streams import locals as worker_locals
from millstream.streams.calls.functions import FunctionWork
from millstream.streams.core import Arguments
from millstream.streams.engine.core import Node
from millstream.streams.engine.failure import cancelled
from millstream.streams.engine.work import Placement
from millstream.streams.remote.channel import Message
from millstream.streams.remote.failures import replied, unloadable, unpicklable
from millstream.streams.remote.process import Process, place
from millstream.streams.remote.replies import RETURNED


class Processes:
    """One queue's. They start on demand, and end with the queue's threads."""

    def __init__(self) -> None:
        self._idle: list[Process] = []  # Only appended to and popped, which needs no lock.
        self.lock = Lock()  # For which call has which, so that a kill never hits the next call.

    def take(self) -> Process | None:
        """An idle one that finds files and modules where this process now does."""
        while (process := self._pop()) is not None and process.place != place():
            process.end()
        return process

    def start(self, node: Node) -> Process:
        worker_locals.get(node.engine, self._serving)
        return Process()

    def give_back(self, process: Process) -> None:
        self._idle.append(process)

    def _pop(self) -> Process | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        yield
        processes = list(iter(self._pop, None))
        for process in processes:
            process.dismiss()
        for process in processes:
            process.end()


class ProcessWork(FunctionWork):
    _process: Process | None = None  # While it has this call.
    _killed = _over = False

    def __init__(
        self, processes: Processes, function: Callable[..., object], arguments: Arguments
    ) -> None:
        super().__init__(function, arguments, Placement.WORKER)
        self._processes = processes

    def run(self, node: Node) -> object:
        try:
            how, value = self._exchange(node)
        except BaseException:
            if self._processes.lock.call(self._detach, True):
                raise cancelled(node) from None
            raise
        if how == RETURNED:
            self._arguments.close(None)
            return value
        try:
            raise replied(self.label.name, how, value)
        finally:
            del value  # The traceback holds this frame.

    def interrupt(self, node: Node, abandon: bool) -> bool:
        return self._processes.lock.call(self._kill)

    def status(self) -> str:
        return "is running in a process"

    def _exchange(self, node: Node) -> tuple[int, Any]:
        args, kwargs = self._arguments.fill()
        try:
            call = Message.of_call(self._function, tuple(args), kwargs, self._arguments.written)
        except Exception as error:
            raise unpicklable(self.label.name, error) from error
        process = self._send(node, call)
        try:
            how, data = process.channel.receive(call.written)
            if self._processes.lock.call(self._detach, True):
                raise EOFError
        except BaseException as error:
            raise self._lose(process, error) from None
        try:
            return how, process.channel.load(data)
        except Exception as error:
            raise unloadable(self.label.name, error) from error
        finally:
            self._processes.give_back(process)

    def _send(self, node: Node, call: Message) -> Process:
        while True:
            idle = self._processes.take()
            process = idle or self._processes.start(node)
            try:
                self._processes.lock.call(self._attach, process)
                process.channel.send(call)
            except BaseException as error:
                problem = self._lose(process, error)
                # One that died while it was idle is no fault of this call's.
                if idle is None or self._killed or not isinstance(error, ConnectionError):
                    raise problem from None
            else:
                return process

    def _lose(self, process: Process, error: BaseException) -> BaseException:
        self._processes.lock.call(self._detach, False)
        status = process.end()
        has_died = status or isinstance(error, EOFError | ConnectionError)
        return _death(self.label.name, status) if has_died else error

    # Under the lock.

    def _attach(self, process: Process | None) -> None:
        self._process = process
        if self._killed and process is not None:
            process.kill()

    def _detach(self, for_good: bool) -> bool:
        """Returns whether it has been cancelled."""
        self._process, self._over = None, self._over or for_good
        return self._killed

    def _kill(self) -> bool:
        if not self._over:
            self._killed = True
            self._attach(self._process)
        return self._killed


def _death(name: str, status: int) -> WorkerDied:
    if status >= 0:
        how = f"exited with status {status}"
    else:
        known = {each.value: f"{each.name} (signal {each.value})" for each in signal.Signals}
        how = f"was killed by {known.get(-status, f'signal {-status}')}"
    hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
    return WorkerDied(f"The process that ran {name!r} {how}.{hint} A new one takes its place.")
