"""The host's own use of a buffer: reading a copy, and borrowing the memory itself."""

from collections.abc import Coroutine
from typing import Any

from millstream.base.errors import UsageError
from millstream.base.sites import Site
from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Buffer
from millstream.streams.checks.awaits import awaiting, current_body, wait_inside_task
from millstream.streams.checks.happens_before import see
from millstream.streams.checks.races import observe
from millstream.streams.context import DeviceContext
from millstream.streams.engine.node import Node, Outcome, running
from millstream.streams.loop.bridge import uninterrupted
from millstream.streams.task import Task
from millstream.streams.transfers import Borrow, Download


def download(context: DeviceContext, buffer: Buffer, site: Site) -> Task:
    """A copy that is on no stream, and waits only for the buffer's writers."""
    work, outcome = Download(buffer, context.allocator), Outcome()
    work.exempt = True
    return Task(context.submit(work, context.engine.lone_lane(), site, (), outcome), outcome)


def read(context: DeviceContext, buffer: Buffer, site: Site) -> Coroutine[Any, Any, HostArray]:
    """Submit the copy now, and return what awaits it."""
    return _values(download(context, buffer, site), buffer if buffer._pending is not None else None)


async def _values(task: Task, of_unknown_shape: Buffer | None) -> HostArray:
    try:
        values: HostArray = await task
    except BaseException:
        task.cancel()
        del task, of_unknown_shape  # The traceback holds this frame, and both hold the exception.
        raise
    if of_unknown_shape is not None:
        of_unknown_shape._known()
    return values


class Borrowing:
    """The block of `async with buffer.borrow()`, which is a task for as long as it lasts."""

    def __init__(
        self, context: DeviceContext, buffer: Buffer, write: bool, native: bool, site: Site
    ) -> None:
        self._context = context
        self._buffer = buffer
        self._write = write
        self._as_native = native
        self._site = site
        self._outcome: Outcome | None = None

    @uninterrupted
    async def __aenter__(self) -> HostArray:
        if self._outcome is not None:
            raise UsageError("Each borrow() call lends the buffer once. Call it again.")
        self._buffer._check(self._context, self._write)
        self._outcome = Outcome()
        try:
            return await self._enter(self._outcome)
        except BaseException:
            self._end()  # Not by `cancel`, which would spoil bytes that nothing has touched.
            del self  # The traceback holds this frame, and the buffer may hold the exception.
            raise

    async def _enter(self, outcome: Outcome) -> HostArray:
        context, engine = self._context, self._context.engine
        ready = engine.bridge.flag()
        work = Borrow(self._buffer, self._write, context.allocator, ready.set)
        node = context.submit(work, engine.lone_lane(), self._site, (), outcome)
        node.watch(ready.set, True)
        wait = awaiting(node)
        await (ready.wait() if wait is None else wait_inside_task(engine.bridge, ready, wait))
        if outcome.failure is not None:
            try:
                raise outcome.failure.retrieve()
            finally:
                del self, outcome
        self._buffer._known()
        see(node.lane, node.id)
        self._native = self._buffer._array
        self._array = context.allocator.to_host(self._native).view()
        self._array.flags.writeable = self._write
        # Awaiting a later task that conflicts with the loan is now a deadlock that can be seen.
        self._outer = running.get(), current_body.get()
        self._enclosing = awaiting(node)
        if self._enclosing is not None:
            self._enclosing.begin()
        running.set(node)
        current_body.set((node, engine.bridge.body()))
        return self._array

    @uninterrupted
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            running.set(self._outer[0])
            current_body.set(self._outer[1])
            if self._enclosing is not None:
                self._enclosing.end()
            self._array.flags.writeable = False
            if self._write and not self._context.allocator.on_host:
                self._context.allocator.from_host(self._native, self._array)
            self._end()
        except BaseException:
            self._end()
            raise

    def _end(self) -> None:
        node: Node | None = getattr(self._outcome, "node", None)  # The submit may have raised.
        if node is not None:
            self._context.engine.resolve(node)
            observe(node)
