"""A function as a task in a worker process. It holds none of the device's threads."""

import contextvars
import functools
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from millstream.base.errors import WorkerDied
from millstream.base.native import Lock
from millstream.streams.calls.functions import FunctionWork
from millstream.streams.core import Arguments, BaseStream
from millstream.streams.engine.core import Node, next_id
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.work import NOT_YET, PENDING, Placement
from millstream.streams.remote import generators, settings
from millstream.streams.remote.channel import Message
from millstream.streams.remote.failures import pickling, result_of
from millstream.streams.remote.requests import Errstate, Packed, Request, pack, pack_if_quick
from millstream.streams.remote.versions import Script
from millstream.tracing.record.records import Label

_DEFAULT_ERRSTATE = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}

# The seconds that a cancelled step gets on top of `grace`. Leaving an `iterate` block early nearly
# always cancels one, and should not cost a worker.
_STEP_GRACE = 1.0


class Dispatcher(Protocol):
    """A job's pool."""

    lock: Lock
    placement: Placement

    def submit(self, job: "Job") -> None: ...
    def withdraw(self, job: "Job") -> None: ...


class Assignee(Protocol):
    """A job's worker."""

    number: int
    job: "Job | None"
    iterators: set[int]


class Job(FunctionWork):
    """Cancelling it ends its task at once, unless a thread is using the task's buffers."""

    node: Node
    context: contextvars.Context
    settings: settings.Settings

    worker: "Assignee | None" = None  # The one that has it, or that it must have.
    extra_grace = 0.0
    counts = True  # Towards `max_tasks`.
    is_sent = was_retried = False
    is_cancelled = False  # This and the next two change under the pool's lock.
    _is_held = _is_over = False
    _is_submitted = False
    _request: Request | None = None
    _refusal: Exception | None = None  # What filling in its arguments raised on the loop.
    _packed: Packed | None = None
    _errstate: Errstate = None
    _through: Callable[..., object] | None = None

    def __init__(
        self, pool: Dispatcher, function: Callable[..., object], arguments: Arguments
    ) -> None:
        super().__init__(function, arguments, pool.placement)
        self._pool = pool

    def run(self, node: Node) -> object:
        if not self._is_submitted:
            node.started = NOT_YET  # Waiting for a worker to start is no part of its time.
            self.node, self.context = node, contextvars.copy_context()
            self.settings = settings.current()
            if (modes := np.geterr()) != _DEFAULT_ERRSTATE:
                self._errstate = modes, np.geterrcall()
        self._pool.submit(self)
        self._is_submitted = True
        return PENDING

    def interrupt(self, node: Node, abandon: bool) -> bool:
        if self._pool.lock.call(self._cancel):
            node.engine.resolve(node, None, Failure.cancellation(node))
        if self.is_cancelled:
            node.engine.bridge.post(self._pool.withdraw, self)
        return self.is_cancelled

    def status(self) -> str:
        has_begun = self._is_submitted and self.node.started != NOT_YET
        return "is running in a process" if has_begun else "waits for a process"

    def release(self) -> None:
        super().release()
        self._request = self._packed = self._refusal = None

    # For its worker.

    def pack_if_quick(self, script: Script) -> Message | None:
        """On the loop."""
        if self.reads:
            return None
        try:
            return pack_if_quick(self._filled(), script)
        except Exception as error:
            self._refusal = error
            return None

    def pack(self) -> Packed:
        """While it is held."""
        if self._refusal is not None:
            raise self._refusal
        request = self._filled()
        with pickling(self.label.name):
            self._packed = pack(request, self._arguments.written)
        return self._packed

    def begin(self) -> None:
        self.node.started = self.node.engine.now()

    def note_reply(self, sent: int) -> None:
        if self.node.timed:
            self.node.tell().returned = sent

    def result_of(self, how: int, load: Callable[[], object]) -> object:
        return result_of(self.label.name, how, load)

    def hold(self) -> bool:
        """Keep its task from ending until `let_go`. False if it has been cancelled."""
        return self._pool.lock.call(self._hold, True)

    def let_go(self) -> None:
        if not self._pool.lock.call(self._hold, False):
            self.finish(None, None)

    def write_back(self) -> None:
        """What it has written, which counts even if it then raised."""
        packed = self._packed
        if packed is not None and packed.placed and self.hold():
            try:
                packed.copy_back()
                self._arguments.close(None)
            finally:
                self.let_go()

    def finish(self, result: object, error: BaseException | Failure | None) -> None:
        if not self._pool.lock.call(self._end):
            result, error = None, Failure.cancellation(self.node)
        self.node.engine.resolve(self.node, result, error, True)

    def finish_without_worker(self) -> None:
        """The one that it had to have has gone."""
        raise NotImplementedError

    def _filled(self) -> Request:
        if self._request is None:
            args, kwargs = self._arguments.fill()
            only_read = self._arguments.only_read
            self._request = Request(
                self._function, args, kwargs, only_read, self._errstate, self._through
            )
        return self._request

    # Under the pool's lock.

    def _cancel(self) -> bool:
        """Returns whether the task can end now."""
        self.is_cancelled = self.is_cancelled or not self._is_over
        return self.is_cancelled and not self._is_held

    def _hold(self, is_held: bool) -> bool:
        self._is_held = is_held and not self.is_cancelled
        return not self.is_cancelled

    def _end(self) -> bool:
        self._is_over = True
        return not self.is_cancelled


class RemoteSteps:
    """An iteration in a worker process. See `flow.iterate.Steps`."""

    def __init__(
        self,
        pool: Dispatcher,
        stream: BaseStream,
        function: Callable[..., Any],
        args: tuple[Any, ...],
    ) -> None:
        self.pool = pool
        self.key = next_id()
        self.has_ended, self.is_remote = False, True
        self.worker: Assignee | None = None  # While it may have an iterator open there.
        self._stream = stream
        self._function = function
        self._args = args
        self._label: Label | None = None

    def open(self) -> None:
        pass

    def step(self) -> Job:
        if self._label is not None:
            return self._later(generators.step)
        first = _First(self, self._function, Arguments(self._stream, self._args, {}))
        self._label, self._args = first.label, ()
        return first

    def closing(self) -> Job:
        return self._later(generators.close)

    def is_suspended(self) -> bool:
        return self.worker is not None

    def retire(self) -> None:
        if self.worker is not None:
            self.worker.iterators.discard(self.key)
            self.worker = None

    def _later(self, function: Callable[[int], object]) -> Job:
        job = _Later(self, function, Arguments(self._stream, (self.key,), {}))
        job.label = self._label or job.label
        return job


class _Step(Job):
    extra_grace = _STEP_GRACE

    def __init__(
        self, steps: RemoteSteps, function: Callable[..., object], arguments: Arguments
    ) -> None:
        super().__init__(steps.pool, function, arguments)
        self._steps = steps

    def result_of(self, how: int, load: Callable[[], object]) -> object:
        taken = super().result_of(how, load)
        if not taken:
            self._steps.retire()
        return taken

    def finish(self, result: object, error: BaseException | Failure | None) -> None:
        self._steps.has_ended = self._steps.has_ended or not result
        super().finish(result, error)


class _First(_Step):
    def __init__(
        self, steps: RemoteSteps, function: Callable[..., object], arguments: Arguments
    ) -> None:
        super().__init__(steps, function, arguments)
        self._through = functools.partial(generators.start, steps.key)

    def begin(self) -> None:
        assert self.worker is not None
        self._steps.retire()  # It may have been on its way to a worker that has died.
        self._steps.worker = self.worker
        self.worker.iterators.add(self._steps.key)
        super().begin()


class _Later(_Step):
    counts = False
    was_retried = True  # No other worker could take it.

    def run(self, node: Node) -> object:
        self.worker, self._through = self._steps.worker, operator.call
        if self.worker is None or (self._steps.has_ended and self._function is generators.step):
            return ()
        return super().run(node)

    def finish_without_worker(self) -> None:
        self._steps.retire()
        text = f"The process that ran {self.label.name!r} ended between two of its steps."
        self.finish((), WorkerDied(text) if self._function is generators.step else None)
