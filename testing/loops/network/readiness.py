"""How a loop, and a program that polls, learn that a socket in memory is ready."""

import asyncio
import os
import selectors
import struct
from collections.abc import Callable
from typing import Any

_TOKEN = struct.pack("Q", 1)


class Descriptor:
    """A real file descriptor, of no socket, that is readable when it is told to be.

    Httpcore polls a socket's, to learn whether the server has closed an idle connection.
    """

    def __init__(self) -> None:
        self.number, self._writer = (os.eventfd(0),) * 2 if hasattr(os, "eventfd") else os.pipe()
        self._is_readable = False

    def show(self, readable: bool) -> None:
        if readable and not self._is_readable:
            os.write(self._writer, _TOKEN)
        elif self._is_readable and not readable:
            os.read(self.number, len(_TOKEN))
        self._is_readable = readable

    def close(self) -> None:
        for each in {self.number, self._writer}:
            os.close(each)


class Selector(selectors.SelectSelector):
    """Keeps a loop's readers and writers, and has each run in every round that it is ready for.

    Nobody calls `select`. The loop's keys hold its two handles, as on asyncio's own.
    """

    def __init__(
        self, events: Callable[[int], int], arrive: Callable[[asyncio.Handle], object]
    ) -> None:
        super().__init__()
        self._events, self._arrive = events, arrive
        self._due: set[asyncio.Handle] = set()

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        key = super().register(fileobj, events, data)
        self.check(key.fd)
        return key

    def modify(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        self.unregister(fileobj)
        return self.register(fileobj, events, data)

    def check(self, descriptor: int) -> None:
        """The socket may have become ready."""
        if (key := self.get_map().get(descriptor)) is None:
            return
        ready = key.events & self._events(descriptor)
        for event, handle in enumerate(key.data, selectors.EVENT_READ):
            if ready & event and not (handle in self._due or handle.cancelled()):
                self._due.add(handle)
                self._arrive(_Ready(handle, self, descriptor))

    def has_run(self, handle: asyncio.Handle, descriptor: int) -> None:
        self._due.remove(handle)
        self.check(descriptor)


class _Ready(asyncio.Handle):
    """One run of a reader or a writer, whose own handle serves for as long as it is registered."""

    def __init__(self, handle: Any, selector: Selector, descriptor: int) -> None:
        super().__init__(handle._callback, handle._args, handle._loop)
        self._handle, self._selector, self._descriptor = handle, selector, descriptor

    def cancelled(self) -> bool:
        return bool(self._handle.cancelled())

    def _run(self) -> None:
        self._handle._run()
        self._selector.has_run(self._handle, self._descriptor)
