"""`stream.batched`: calls that each bring one item, and a function that takes many.

A batch's task is submitted as soon as it is due, and so has its place in the stream's order. But it
takes its items only as it starts. That is how items gather while the stream is full, and how one
that is cancelled is left out.
"""

import contextvars
import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Set, Sized
from typing import Any, Generic, NamedTuple, TypeVar, cast

from millstream.base.errors import (
    DTypeError,
    QueueFullError,
    ShapeError,
    TaskCancelled,
    UsageError,
)
from millstream.base.native import Lock
from millstream.base.sites import Site
from millstream.streams.calls.opaque import Opaque
from millstream.streams.checks.awaits import awaiting
from millstream.streams.core import BaseStream, new_call, new_task, submit_at, weigh
from millstream.streams.engine.core import current_body, current_owner, running
from millstream.streams.engine.failure import Failure, summary
from millstream.streams.flow.abandon import abandon, disown
from millstream.streams.loop.bridge import Flag
from millstream.streams.task import Task
from millstream.tracing.record import records, spans
from millstream.tracing.record.spans import current_span

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Call:
    """One item, and who waits for it."""

    __slots__ = ("batch", "failure", "item", "record", "result", "sleep")

    def __init__(self, item: object, sleep: Flag) -> None:
        self.item = item
        self.sleep: Flag | None = sleep  # None once it has been cancelled.
        self.batch: _Batch | None = None
        self.result: Any = None
        self.failure: Failure | None = None
        self.record: spans.Item | None = None  # For traces.


class _Batch(Opaque):
    """As the function's argument, it becomes the list of items."""

    __slots__ = ("_take", "calls", "record", "task", "wanted")

    task: Task

    def __init__(self, take: Callable[["_Batch"], None]) -> None:
        self._take = take
        self.calls: list[_Call] = []
        self.record: spans.Batch | None = None  # For traces.
        self.wanted = 0  # By how many of its calls, once any has been cancelled.

    def unwrap(self) -> list[Any]:
        self._take(self)
        if not self.calls:
            raise TaskCancelled("All the items of this batch were cancelled as it started.")
        return [call.item for call in self.calls]


class _Timer(NamedTuple):
    """The wait for a batch to fill."""

    stop: Callable[[], object]
    over: Flag
    batches: dict[_Batch, None]  # Those that were promised when it ended.
    records: list[spans.Item]  # Of the traced items that wait for it.


class Batcher(Generic[Item, Result]):
    """`await batcher(item)` gives the item's result. Made by `stream.batched()`."""

    def __init__(
        self,
        stream: BaseStream,
        function: Callable[..., object],
        max_size: int,
        max_wait: float,
        max_pending: float,
        site: Site,
    ) -> None:
        self._stream = stream
        self._engine = stream.context.engine
        self._bridge = self._engine.bridge
        self._check_cancelled = self._bridge.check_cancelled
        self._function = function
        self._max_size = max_size
        self._max_wait = max_wait
        self._max_pending = max_pending
        self._site = site
        # A batch serves many callers, so it is in none of their scopes and contexts.
        self._context = contextvars.copy_context()
        for variable in (current_owner, current_body, current_span, running):
            self._context.run(variable.set, None)
        self._timer: _Timer | None = None
        self._lock = Lock()  # For these two, which a batch changes from its thread as it starts.
        self._waiting: OrderedDict[_Call, None] = OrderedDict()
        self._promised: dict[_Batch, None] = {}  # Submitted, and never more than are needed.

    async def __call__(self, item: Item) -> Result:
        self._engine.check_open()
        if self._check_cancelled is not None:
            await self._check_cancelled()
        if weigh(item) < 0:
            item = await self._resolved(item)
        if len(self._waiting) >= self._max_pending:
            raise QueueFullError(
                f"{len(self._waiting):,} items are waiting for a batch, which is max_pending. "
                "Try again later, or raise that."
            )
        sleep = self._bridge.flag_if_current()
        if sleep is None:
            raise UsageError("A batcher can be awaited only in the event loop of its device.")
        call = _Call(item, sleep)
        del item
        awaited_since = self._begin_record(call) if self._engine.traced else None
        try:
            self._lock.call(self._waiting.__setitem__, call, None)
            # A batch that is starting can only make this true in error, which does no harm.
            if len(self._waiting) > len(self._promised) * self._max_size:
                self._plan()
                if call.record is not None and self._timer is not None:
                    call.record.due = None
                    self._timer.records.append(call.record)
            if current_body.get() is not None:
                await self._refuse_deadlock(call)
            await sleep.wait()
        except BaseException:
            self._withdraw(call)
            raise
        if awaited_since is not None:
            self._engine.await_ends(awaited_since)
        if call.failure is None:
            result: Result = call.result
            return result
        try:
            raise call.failure.retrieve()
        finally:
            del call  # The traceback holds this frame.

    def _begin_record(self, call: _Call) -> int:
        now = self._engine.now()
        call.record = spans.Item(current_span.get(), self._engine.origin.rank, now, due=now)
        for log in records.active:
            log.items.append(call.record)
        return self._engine.await_begins()

    async def _refuse_deadlock(self, call: _Call) -> None:
        """Inside a task: raise if a batch that may take the call comes after that task."""
        batches = self._promised.copy()
        if (timer := self._timer) is not None:  # The call's batch is yet to be submitted.
            await timer.over.wait()
            batches = timer.batches
        for batch in batches:
            if batch in self._promised and call in self._waiting:
                awaiting(batch.task.node)

    async def _resolved(self, item: object) -> Any:
        """An item with tasks or buffers in it, as a function would get it now."""
        if isinstance(item, Opaque):
            return item.unwrap()
        context, task = self._stream.context, new_task()
        call = new_call(self._stream, batch_item, (item,), {})
        if call.writes:
            raise DTypeError("An item of a batch can't be ms.writes(). Return the new values.")
        call.exempt = True
        context.submit(call, context.engine.host_lane, self._site, (), task)
        try:
            return await task
        finally:
            task.cancel()

    def _plan(self) -> None:
        """Some items have no batch yet."""
        if not self._max_wait or self._uncovered() >= self._max_size:
            self._flush()
        elif self._timer is None:
            self._stream.context.before_close[self._flush] = None
            stop = self._bridge.spawn(self._time, self._context.copy(), _ignore)
            self._timer = _Timer(stop, self._bridge.flag(), {}, [])

    async def _time(self) -> None:
        await self._bridge.sleep(self._max_wait)
        self._flush()

    def _cancel_timer(self) -> None:
        if (timer := self._timer) is not None:
            timer.stop()
            timer.over.set()
            for record in timer.records:
                record.due = self._engine.now()
            self._timer = None
            self._stream.context.before_close.pop(self._flush, None)

    def _flush(self) -> None:
        """Submit batches enough for all that wait."""
        timer = self._timer
        self._cancel_timer()
        while (batch := self._lock.call(self._promise)) is not None:
            try:
                # As a callback, which a device that is closing still takes tasks from.
                self._bridge.call_as_posted(self._context.copy().run, self._submit, batch)
            except Exception as error:
                self._take(batch)
                self._answer(batch, None, Failure(error))
            except BaseException:
                self._lock.call(self._promised.pop, batch, None)
                raise
        if timer is not None:
            timer.batches.update(self._promised.copy())

    def _submit(self, batch: _Batch) -> None:
        if self._engine.traced:
            batch.record = spans.Batch()
            current_span.set(batch.record)
        batch.task = submit_at(self._stream, self._function, (batch,), {}, self._site)
        if batch.record is not None:
            batch.record.task = batch.task.node.id
        batch.task.add_done_callback(lambda _: self._on_done(batch))

    def _withdraw(self, call: _Call) -> None:
        surplus = self._lock.call(self._remove, call)
        call.sleep = None
        if (record := call.record) is not None and record.ended is None:
            record.ended, record.is_cancelled = self._engine.now(), True
        if surplus is not None and hasattr(surplus, "task"):
            surplus.task.cancel()
        if self._uncovered() <= 0:
            self._cancel_timer()
        if (batch := call.batch) is not None and hasattr(batch, "task"):
            batch.wanted = (batch.wanted or len(batch.calls)) - 1
            if not batch.wanted:
                abandon(batch.task)

    def _on_done(self, batch: _Batch) -> None:
        self._take(batch)  # If it never started, as many items fail as it would have had.
        task, outcome = batch.task, batch.task.outcome
        del batch.task
        if not batch.calls and outcome.failure is not None:
            outcome.failure.retrieve()
        self._answer(batch, outcome.value, outcome.failure)
        if outcome.failure is not None:
            disown(task)

    def _answer(self, batch: _Batch, results: Any, failure: Failure | None) -> None:
        calls, batch.calls = batch.calls, []
        if failure is None:
            try:
                results = self._listed(results, len(calls))
            except Exception as refusal:
                failure = Failure(refusal)
        for call, result in zip(calls, calls if failure is not None else results, strict=True):
            call.batch = None
            if (record := call.record) is not None:
                error = result if failure is None else failure.error
                record.error = summary(error) if isinstance(error, BaseException) else ""
                record.ended = self._engine.now()
            if call.sleep is None or call.sleep.abandoned:
                continue
            if failure is not None:
                failure.retrieve()  # It is this caller's now, and no scope's.
                call.failure = failure
            elif isinstance(result, BaseException):
                call.failure = Failure(result)
            else:
                call.result = result
            call.sleep.set()

    def _listed(self, results: object, count: int) -> list[Any]:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        # A mapping or a data frame would give its keys, and a generator would run on the loop.
        is_keyed = isinstance(results, Mapping | Set | str) or hasattr(results, "columns")
        if is_keyed or not isinstance(results, Sized) or getattr(results, "ndim", 1) == 0:
            raise DTypeError(
                f"{name!r} returned a {type(results).__name__} for a batch. Return a list, a tuple "
                "or an array, with a result for each item."
            )
        listed = list(cast("Any", results))
        if len(listed) != count:
            raise ShapeError(
                f"{name!r} returned {len(listed)} results for a batch of {count} items. Return one "
                "for each, in order, with an exception for an item that has failed."
            )
        return listed

    def _take(self, batch: _Batch) -> None:
        """From any thread."""
        self._lock.call(self._fill, batch)

    def _uncovered(self) -> int:
        return len(self._waiting) - len(self._promised) * self._max_size

    # Under the lock.

    def _promise(self) -> _Batch | None:
        if self._uncovered() <= 0:
            return None
        batch = _Batch(self._take)
        self._promised[batch] = None
        return batch

    def _remove(self, call: _Call) -> _Batch | None:
        """Returns a batch that is no longer needed."""
        self._waiting.pop(call, None)
        return self._promised.popitem()[0] if self._uncovered() <= -self._max_size else None

    def _fill(self, batch: _Batch) -> None:
        if batch in self._promised:
            del self._promised[batch]
            batch.calls = list(itertools.islice(self._waiting, self._max_size))
            for call in batch.calls:
                call.batch = batch
                del self._waiting[call]
            if batch.record is not None or self._engine.traced:
                self._record_items(batch)

    def _record_items(self, batch: _Batch) -> None:
        now = self._engine.now()
        for call in batch.calls:
            # An item from before the trace began still counts towards the size.
            call.record = call.record or spans.Item(None, self._engine.origin.rank, now)
            call.record.taken, call.record.batch = now, batch.record
            if batch.record is not None:
                batch.record.items.append(call.record)


def batch_item(item: object) -> object:
    """Its name shows in traces."""
    return item


def _ignore(*outcome: object) -> None:
    pass
