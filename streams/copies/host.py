"""The host's own use of a buffer: reading a copy, and borrowing the memory itself."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np

from millstream.base.errors import UsageError
from millstream.base.sites import Site
from millstream.memory.allocator import Allocator, HostArray, Wait
from millstream.memory.buffer import Buffer
from millstream.memory.core import Lent, watch
from millstream.streams.checks.awaits import TaskBody, awaiting
from millstream.streams.context import DeviceContext
from millstream.streams.copies.transfers import Borrow, Download
from millstream.streams.core import new_task
from millstream.streams.engine.core import Node, Outcome, current_body, running
from millstream.streams.engine.helpers import Helper
from millstream.streams.engine.work import Placement
from millstream.streams.loop.interrupts import uninterrupted
from millstream.streams.observers import see
from millstream.streams.task import Task


def download(context: DeviceContext, buffer: Buffer, site: Site) -> Task:
    """A copy that is on no stream, and waits only for the buffer's writers."""
    work, task = Download(buffer, context.allocator), new_task()
    work.exempt = True
    context.submit(work, context.engine.host_lane, site, (), task)
    return task


def read(context: DeviceContext, buffer: Buffer, site: Site) -> Coroutine[Any, Any, HostArray]:
    """Submit the copy now, and return what awaits it."""
    return _values(download(context, buffer, site), buffer if buffer.pending is not None else None)


async def _values(task: Task, of_unknown_shape: Buffer | None) -> HostArray:
    try:
        values: HostArray = await task
    except BaseException:
        task.cancel()
        del task, of_unknown_shape  # The traceback holds this frame, and both hold the exception.
        raise
    if of_unknown_shape is not None:
        of_unknown_shape.known_layout()
    return values


class _BorrowCopy(Borrow):
    """For memory that is not the host's. A worker fetches the values, since that may take long."""

    def __init__(
        self, buffer: Buffer, write: bool, allocator: Allocator, on_ready: Callable[[], None]
    ) -> None:
        super().__init__(buffer, write, allocator, on_ready)
        self.placement = Placement.WORKER

    def run(self, node: Node) -> object:
        self.values = self._allocator.to_host(self._places[0].resolve().array)
        return super().run(node)


def _return_after(wait: Wait, borrow: Node) -> None:
    """On a worker: end a borrow once the device has all that was done in its block."""
    try:
        wait()
    except Exception as error:
        borrow.engine.resolve(borrow, error=error)
    else:
        borrow.engine.resolve(borrow)


class Borrowing:
    """The block of `async with buffer.borrow()`, which is a task for as long as it lasts."""

    def __init__(
        self, context: DeviceContext, buffer: Buffer, write: bool, native: bool, site: Site
    ) -> None:
        self._context = context
        self._buffer = buffer
        self._write = write
        self._native = native
        self._site = site
        self._outcome: Outcome | None = None

    @uninterrupted
    async def __aenter__(self) -> Any:
        if self._outcome is not None:
            raise UsageError("Each borrow() call lends the buffer once. Call it again.")
        self._buffer.check_use(self._context, self._write)
        self._outcome = Outcome()
        try:
            return await self._enter(self._outcome)
        except BaseException:
            self._end()  # Not by `cancel`, which would spoil bytes that nothing has touched.
            del self  # The traceback holds this frame, and the buffer may hold the exception.
            raise

    async def _enter(self, outcome: Outcome) -> Any:
        context, engine = self._context, self._context.engine
        ready = engine.bridge.flag()
        allocator = context.allocator
        in_place = self._native or allocator.shares_memory
        work = (Borrow if in_place else _BorrowCopy)(
            self._buffer, self._write, allocator, ready.set
        )
        node = context.submit(work, engine.host_lane, self._site, (), outcome)
        node.watch(ready.set, True)
        wait = awaiting(node)
        await (ready.wait() if wait is None else wait.wait(ready))
        if outcome.failure is not None:
            try:
                raise outcome.failure.retrieve()
            finally:
                del self, outcome, work
        self._buffer.known_layout()
        see(node.strand, node.id)
        array = self._buffer.array
        self._write_back: Wait | None = None
        if isinstance(work, _BorrowCopy):
            self._array = work.values
            if self._write:
                self._write_back = functools.partial(allocator.from_host, array, work.values)
        else:
            self._array = self._alias(array)
        if not self._write:
            self._forbid_writes()
        # Awaiting a later task that conflicts with the loan is now a deadlock that can be seen.
        self._outer = running.get(), current_body.get()
        self._enclosing = awaiting(node)
        if self._enclosing is not None:
            self._enclosing.begin()
        running.set(node)
        current_body.set(TaskBody(node))
        return self._array

    @uninterrupted
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            running.set(self._outer[0])
            current_body.set(self._outer[1])
            if self._enclosing is not None:
                self._enclosing.end()
            self._forbid_writes()
            context = self._context
            wait = context.allocator.queued() if self._native else self._write_back
            if wait is None:
                self._end()
            else:
                assert self._outcome is not None
                node = self._outcome.node
                context.engine.assist(node, Helper(functools.partial(_return_after, wait, node)))
        except BaseException:
            self._end()
            raise

    def _alias(self, array: object) -> Any:
        """The program may keep it, or a view of it, beyond the block."""
        allocator = self._context.allocator
        (own,) = Lent(allocator, [array], [watch(self._buffer.lease)]).take()
        return allocator.native(own) if self._native else allocator.to_host(own).view()

    def _forbid_writes(self) -> None:
        if isinstance(self._array, np.ndarray):  # A tensor has no such flag.
            self._array.flags.writeable = False

    def _end(self) -> None:
        node = None if self._outcome is None else self._outcome.node  # The submit may have raised.
        if node is not None:
            self._context.engine.resolve(node)
            node.engine.see(node)
