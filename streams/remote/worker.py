"""One worker process's life, as its parent leads it.

The event loop itself sends a small call and reads a small reply, which spares two wake-ups of a
thread. All that may take longer is a turn for the worker's own thread: starting and ending the
process, large or unusual values, log records and cancellations. Only one of the two has the channel
at a time.
"""

import contextlib
import contextvars
import functools
import math
import pickle
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import numpy as np

from millstream.base.log import log_error, logger
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.work import NOT_YET
from millstream.streams.remote import relay, settings
from millstream.streams.remote.channel import FIRST_ASIDE, Frame, Message, Tag
from millstream.streams.remote.failures import death, pickling, result_of
from millstream.streams.remote.jobs import Job
from millstream.streams.remote.options import Processes
from millstream.streams.remote.process import Process
from millstream.streams.remote.replies import RETURNED
from millstream.streams.remote.requests import Packed, initialize
from millstream.streams.remote.script import Needs
from millstream.streams.remote.settings import Settings
from millstream.streams.remote.versions import Script

UNWINDING = 1.0
"""The seconds that a cancelled call's `finally` blocks get."""

EXITING = 5.0
"""The seconds that an idle process gets, for its exit handlers and its other threads."""

_WITHOUT_WAITING = int(socket.MSG_DONTWAIT)


class Supervisor(Protocol):
    """A worker's pool."""

    engine: Engine
    name: str
    options: Processes
    deadline: float
    modules: set[str]

    def environment(self, number: int) -> Mapping[str, str]: ...
    def submit(self, job: Job) -> None: ...
    def note_idle(self, worker: "Worker") -> None: ...
    def note_busy(self, worker: "Worker") -> None: ...
    def on_back(self, worker: "Worker") -> None: ...
    def on_ended(self, worker: "Worker", problem: BaseException | None) -> None: ...


class _Leave(BaseException):
    """The process is to end. If it is busy, it is unwound."""


class _Gone(BaseException):
    """The process has ended by itself."""

    def __init__(self, cause: BaseException) -> None:
        self.had_read_all = isinstance(cause, EOFError)


class Worker:
    def __init__(self, pool: Supervisor, number: int, delay: float) -> None:
        self.number = number
        self.job: Job | None = None  # Whoever has the channel changes this.
        self.is_up = False  # From the end of its start-up, until it begins to leave.
        self.is_new = True  # Until its pool has heard that it is up.
        self.came_up: float | None = None
        self.calls = 0
        self.iterators: set[int] = set()  # The keys of those that are open in it.
        self._pool = pool
        self._options = pool.options
        self._bridge = pool.engine.bridge
        self._process: Process | None = None
        self._script = Script()
        self._settings: Settings | None = None
        self._frame: Frame | None = None  # One that the loop has left for the thread.
        self._gone: _Gone | None = None  # The same, for the end of the channel.
        self._is_busy = False  # Whether the process has a request that it has yet to answer.
        self._is_suspect = False
        self._turns = queue.SimpleQueue[None]()
        self._unwatch: Callable[[], object] | None = None  # Set while the loop has the channel.
        self.thread = threading.Thread(
            target=contextvars.Context().run,
            args=(self._live, delay, settings.current()),
            name=f"millstream-process-{number}",
            daemon=True,
        )

    def nudge(self) -> None:
        """From any thread: its job has been cancelled, or its pool is closing."""
        if self._pool.deadline < math.inf:
            self._turns.put(None)
        if (process := self._process) is not None:
            process.ring()

    # On the loop.

    def watch(self) -> None:
        """Its thread has handed it back."""
        if self._unwatch is None and self._process is not None:
            self._unwatch = self._bridge.watch(self._process.channel.descriptor, self._on_readable)

    def take(self, job: Job) -> None:
        assert self._process is not None
        try:
            self._pool.note_busy(self)
            self.job, job.worker = job, self
            message = job.pack_if_quick(self._script) if job.settings is self._settings else None
            if message is not None:
                job.begin()
                try:
                    self._process.channel.send(Tag.CALL, message)
                except OSError:  # Its thread will find out why.
                    message = None
            if message is None:
                self.hand_over()
            else:
                self._note_sent(job)
        except BaseException:
            self.discard()
            raise

    def hand_over(self) -> None:
        """Give its thread a turn, unless that has the channel already."""
        if self._unwatch is not None:
            try:
                self._stop_watching()
                self._turns.put(None)
            except BaseException:
                self.discard()
                raise

    def discard(self) -> None:
        """Ctrl-C has cut the loop short, so that nobody knows what the process has been sent."""
        self._is_suspect = True
        self._pool.note_busy(self)
        self._stop_watching()
        self._turns.put(None)

    def close(self) -> None:
        """It has ended."""
        self._stop_watching()
        if self._process is not None:
            self._process.channel.close()

    def _stop_watching(self) -> None:
        if self._unwatch is not None:
            self._unwatch()
            self._unwatch = None

    def _on_readable(self) -> None:
        job = self.job
        try:
            if job is None or (frame := self._quick_reply()) is None:
                self._pool.note_busy(self)
                self.hand_over()
                return
            outcome = self._outcome(job, frame)
            self.job, self._is_busy = None, False
            if self._is_spent():
                self.hand_over()
            else:
                self._pool.note_idle(self)
            job.finish(*outcome)
        except BaseException:
            if self.job is job or self.job is None:
                self.discard()
            if job is not None:
                job.finish(None, Failure.cancellation(job.node))
            raise

    def _quick_reply(self) -> Frame | None:
        """Whatever else has come is left for the thread."""
        assert self._process is not None
        channel = self._process.channel
        if self._pool.deadline < math.inf:
            return None
        try:
            channel.read(_WITHOUT_WAITING)
        except BlockingIOError:
            return None
        except (EOFError, OSError) as error:
            self._gone = _Gone(error)
        frame = channel.take()
        if frame and frame.tag == RETURNED and frame.is_quick() and not channel.has_unread():
            return frame
        self._frame = frame
        return None

    # Whoever has the channel.

    def _note_sent(self, job: Job) -> None:
        job.is_sent = self._is_busy = True
        self.calls += job.counts

    def _outcome(self, job: Job, frame: Frame) -> tuple[object, BaseException | None]:
        try:
            job.note_reply(frame.sent)
            job.write_back()
            if job.is_cancelled:
                return None, None
            return job.result_of(frame.tag, functools.partial(frame.load, _own)), None
        except BaseException as error:
            if threading.current_thread() is not self.thread and not isinstance(error, Exception):
                raise  # It is Ctrl-C. Only the worker's thread gets what a function has raised.
            return None, error

    def _is_spent(self) -> bool:
        assert self._process is not None
        most_calls, most_bytes = self._options.max_tasks, self._options.max_memory
        if self.iterators or not self.calls:
            return False
        return (most_calls is not None and self.calls >= most_calls) or (
            most_bytes is not None and self._process.memory() >= most_bytes
        )

    # On its own thread.

    def _live(self, delay: float, settings: Settings) -> None:
        problem: BaseException | None = None
        gone = None
        try:
            self._start_up(delay, settings)
            self._serve()
        except _Leave:
            pass
        except _Gone as error:
            gone = error
        except BaseException as error:
            problem = error
        self.is_up = False
        status = 0 if self._process is None else self._end(self._process, gone is not None)
        job, self.job = self.job, None
        if gone is not None and self.came_up is None:
            problem = death(None, status)
        if gone is not None and job is not None and not (job.was_retried or gone.had_read_all):
            job.was_retried, job.is_sent, job.worker = True, False, None  # It died idle.
            self._bridge.post(self._pool.submit, job)
            job = None
        self._bridge.post(self._pool.on_ended, self, problem if self.came_up is None else None)
        if job is not None and gone is not None:
            job.finish(None, death(job.label.name, status))
        elif job is not None:
            job.finish(None, problem or Failure.cancellation(job.node))

    def _start_up(self, delay: float, settings: Settings) -> None:
        with contextlib.suppress(queue.Empty):
            self._turns.get(timeout=delay)
        self._check_wanted()
        self._process = Process(self._pool.environment(self.number))
        self._prepare(settings, Needs(), "")
        initialize(self._options, self.number, functools.partial(self._call, settings))
        # So that it is as warm as the one that it replaces.
        (needs := Needs()).modules |= self._pool.modules
        self._prepare(settings, needs, "")
        self.came_up, self.is_up = time.monotonic(), True

    def _call(self, settings: Settings, packed: Packed, name: str) -> None:
        self._prepare(settings, packed.needs, name)
        self._exchange(Tag.CALL, packed.message, name)

    def _serve(self) -> None:
        self._hand_back()
        while self.is_up:
            self._turns.get()
            job = self.job
            if job is None or not job.is_sent or self._is_suspect:
                self._check_wanted()
            if job is None:
                self._listen(0)
                self._hand_back()
            else:
                outcome = self._see_through(job)
                self.job = None
                self._hand_back()  # First, so that the caller's next call finds it idle.
                job.finish(*outcome)
                del job, outcome

    def _hand_back(self) -> None:
        self._next_reply()  # There may be asides behind the last reply.
        self.is_up = self._pool.deadline == math.inf and not self._is_spent()
        if self.is_up:
            self._bridge.post(self._pool.on_back, self)

    def _see_through(self, job: Job) -> tuple[object, BaseException | None]:
        try:
            if not (job.is_sent or self._send(job)):
                return None, None
        except Exception as error:
            return None, error
        return self._outcome(job, self._receive(job))

    def _send(self, job: Job) -> bool:
        """False if it has been cancelled. The start-up that it needed is complete all the same."""
        with _holding(job) as is_wanted:
            if not is_wanted:
                return False
            job.begin()
            packed = job.pack()
            if job.settings is self._settings and self._script.has(packed.needs):
                return self._send_packed(job, packed)
            job.node.started = NOT_YET
        self._prepare(job.settings, packed.needs, job.label.name)
        with _holding(job) as is_wanted:
            if is_wanted:
                job.begin()
            return is_wanted and self._send_packed(job, packed)

    def _send_packed(self, job: Job, packed: Packed) -> bool:
        self._transmit(Tag.CALL, packed.message)
        self._note_sent(job)
        return True

    def _prepare(self, settings: Settings, needs: Needs, name: str) -> None:
        """Bring the process up to date for a call. No cancellation cuts this short."""
        with pickling(name):
            update = self._script.lacks(needs)
            assignments = update.pack() if update.assignments else None
        if settings is not self._settings or update.modules:
            (message := Message()).write(pickle.dumps((settings, sorted(update.modules))))
            self._exchange(Tag.PREPARE, message, name)
            self._settings = settings
            self._pool.modules |= update.modules
        if assignments is not None:
            self._exchange(Tag.ASSIGN, assignments, name)
        self._script.note(update)

    def _exchange(self, tag: Tag, message: Message, name: str) -> None:
        self._transmit(tag, message)
        frame = self._receive(None)
        result_of(name, frame.tag, frame.load)

    def _transmit(self, tag: Tag, message: Message) -> None:
        assert self._process is not None
        try:
            self._process.channel.send(tag, message)
        except ConnectionError as error:
            raise _Gone(error) from None
        self._is_busy = True

    def _receive(self, job: Job | None) -> Frame:
        """The reply. If the job is cancelled, the process is told, and then has its grace."""
        assert self._process is not None
        deadline, is_late = math.inf, False
        while (frame := self._next_reply()) is None:
            if job is None:
                self._check_wanted()
            if is_late:
                raise _Leave
            if job is not None and job.is_cancelled and deadline == math.inf:
                with contextlib.suppress(ConnectionError):
                    self._process.channel.send_aside(Tag.CANCEL)
                deadline = time.monotonic() + min(self._options.grace + job.extra_grace, 1e9)
            limit = min(deadline, self._pool.deadline - UNWINDING)
            is_late = time.monotonic() >= limit
            self._listen(limit)
        self._is_busy = False
        return frame

    def _listen(self, deadline: float) -> None:
        assert self._process is not None
        if self._gone is not None:
            raise self._gone
        if self._process.wait_for_news(deadline - time.monotonic()):
            try:
                self._process.channel.read()
            except (EOFError, OSError) as error:
                raise _Gone(error) from None

    def _next_reply(self) -> Frame | None:
        """Of the frames that have been read. It issues the asides before that."""
        assert self._process is not None
        frame, self._frame = self._frame or self._process.channel.take(), None
        while frame is not None and frame.tag >= FIRST_ASIDE:
            context = contextvars.Context() if self.job is None else self.job.context
            try:
                context.run(relay.issue, frame)
            except Exception as error:
                log_error("A record from a worker process could not be issued.", error=error)
            frame = self._process.channel.take()
        return frame

    def _check_wanted(self) -> None:
        if self._pool.deadline < math.inf or self._is_suspect:
            raise _Leave

    def _end(self, process: Process, has_died: bool) -> int:
        is_clean = not (has_died or self._is_busy)
        process.find_family()
        if self._is_busy and not has_died:
            process.unwind()
        limit = time.monotonic() + (EXITING if is_clean else UNWINDING)
        with contextlib.suppress(_Gone, OSError):
            process.channel.hang_up()
            while time.monotonic() < (limit := min(limit, self._pool.deadline)):
                self._listen(limit)
                self._next_reply()
        if not process.exits_within(limit - time.monotonic()) and is_clean:
            logger.warning(
                "A worker process of queue %r was killed, as it took too long to exit. It has a "
                "slow exit handler, or a thread that is not a daemon.",
                self._pool.name,
            )
        return process.end()


def _own(shared: memoryview) -> memoryview:
    """NumPy asks for huge pages, which makes this twice as quick as a `bytearray` would be."""
    return np.frombuffer(shared, np.uint8).copy().data


@contextlib.contextmanager
def _holding(job: Job) -> Iterator[bool]:
    try:
        yield job.hold()
    finally:
        job.let_go()
