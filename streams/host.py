"""The host's own use of a buffer: reading a copy, and borrowing the memory itself."""

from collections.abc import Coroutine
from typing import Any

from millstream.base.errors import UsageError
from millstream.base.sites import Site
from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Buffer
from millstream.streams import ambient, deadlock
from millstream.streams.bridge import uninterrupted
from millstream.streams.node import Node
from millstream.streams.precedence import see
from millstream.streams.stream import Host
from millstream.streams.task import Task
from millstream.streams.transfers import Borrow, Download
from millstream.streams.waiting import observe, watch


@uninterrupted
def read(device: Host, buffer: Buffer, site: Site) -> Coroutine[Any, Any, HostArray]:
    """Submit the copy now, on no stream, and return what awaits it."""
    work = Download(buffer, device._allocator)
    work.exempt = True
    task = Task(device._core.submit(work, device._core.lone_lane(), site), work)
    return _values(task, buffer if buffer._pending is not None else None)


async def _values(task: Task, of_unknown_shape: Buffer | None) -> HostArray:
    try:
        values: HostArray = await task
    except BaseException:
        task.cancel()
        raise
    if of_unknown_shape is not None:
        of_unknown_shape._known()
    return values


class Borrowing:
    """The block of `async with buffer.borrow()`, which is a task for as long as it lasts."""

    def __init__(self, device: Host, buffer: Buffer, write: bool, site: Site) -> None:
        self._device = device
        self._buffer = buffer
        self._write = write
        self._site = site
        self._node: Node | None = None
        self._inside_task = False

    @uninterrupted
    async def __aenter__(self) -> HostArray:
        core, allocator, buffer = self._device._core, self._device._allocator, self._buffer
        if self._node is not None:
            raise UsageError("Each borrow() call lends the buffer once. Call it again.")
        buffer._check(self._device, write=self._write)
        ready = core.bridge.flag()
        work = Borrow(buffer, self._write, allocator, ready.set)
        node = self._node = core.submit(work, core.lone_lane(), self._site)
        watch(node, ready.set, or_dropped=True)
        self._outer = ambient.current().running
        try:
            if self._outer is not None:
                deadlock.begin_wait(self._outer, node)
                self._inside_task = True
            await ready.wait()
            if work.failure is not None:
                raise work.failure.retrieve()
            buffer._known()
        except BaseException:
            self._end_wait()
            core.resolve(node)  # Not `cancel`, which would spoil bytes that nothing has touched.
            raise
        see(node.lane, node.id)
        self._native = buffer._array
        self._array = allocator.to_host(self._native).view()
        self._array.flags.writeable = self._write
        # Awaiting a later task that conflicts with the loan is now a deadlock that can be seen.
        ambient.update(running=node)
        return self._array

    @uninterrupted
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        node, allocator = self._node, self._device._allocator
        assert node is not None
        ambient.update(running=self._outer)
        self._end_wait()
        self._array.flags.writeable = False
        try:
            if self._write and not allocator.on_host:
                allocator.from_host(self._native, self._array)
        finally:
            node.lane.core.resolve(node)
            observe(node)

    def _end_wait(self) -> None:
        if self._inside_task and self._outer is not None and self._node is not None:
            deadlock.end_wait(self._outer, self._node)
