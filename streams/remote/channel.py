"""Pickles between two processes, the large ones in shared memory.

The parent sends a request and the worker its reply, in turn. Each end writes what is large into an
arena of its own, which it reuses, since fresh pages cost more than the copy. An arena has no name
and is passed as a descriptor, so none can outlive its processes. Either end may also send an aside,
such as a log record, at any time. That never uses an arena.
"""

import contextlib
import enum
import io
import os
import pickle
import socket
import struct
import sys
import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NamedTuple

from millstream.streams.remote.arena import Arena, copy, current_core
from millstream.streams.remote.pickles import LARGE

_ALIGNMENT = 64
_MOST_KEPT = 256 << 20  # A larger arena serves one message.

# The size of what follows, the time, the sender's core, a tag, and flags:
_HEADER = struct.Struct("<QqiBB")
_IN_ARENA = 1  # What follows only says where the message is.
_MAY_REUSE = 2  # The sender has the receiver's arena, and no longer looks at what is in it.
_IS_PLAIN = 4

_QUIETLY = int(getattr(socket, "MSG_NOSIGNAL", 0))  # A program may let SIGPIPE end it.
_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_TRUNCATED = int(socket.MSG_CTRUNC)
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)


class Tag(enum.IntEnum):
    """Those of replies, which are lower, are in `replies`."""

    PREPARE = 16  # Take settings and modules from the parent.
    ASSIGN = enum.auto()  # Take globals.
    CALL = enum.auto()
    CANCEL = enum.auto()  # From here on they are asides.
    LOG = enum.auto()
    WARNING = enum.auto()


FIRST_ASIDE = int(Tag.CANCEL)


class Message:
    """What a `Pickler` writes to. It copies nothing large, but keeps what it is given."""

    __slots__ = ("buffers", "chunks", "is_plain", "nbytes", "written")

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self.nbytes = 0
        self.is_plain = False  # Whether it is quick to load, if it is small.
        # Buffers that the receiver may write. Once it is sent, each has its place in the arena.
        self.written: dict[pickle.PickleBuffer, memoryview | None] = {}

    def write(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        self.nbytes += len(chunk)

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < LARGE and buffer not in self.written:
            return True
        self.buffers.append(buffer)
        return False

    def is_small(self) -> bool:
        return self.nbytes < LARGE and not self.buffers


class Frame(NamedTuple):
    """A message that has arrived, and is yet to be loaded."""

    tag: int
    flags: int
    data: bytes
    arena: Arena | None
    sent: int  # By `perf_counter_ns`, which all of a machine's processes share.

    def is_quick(self) -> bool:
        return self.flags & (_IS_PLAIN | _IN_ARENA) == _IS_PLAIN

    def load(self, own: Callable[[memoryview], Any] = memoryview) -> Any:
        """Its arrays lie in the arena, unless `own` makes copies of their bytes."""
        if not self.flags & _IN_ARENA:
            return pickle.loads(self.data)
        return self.load_with(pickle.Unpickler, own)

    def load_with(
        self, unpickler: type[pickle.Unpickler], own: Callable[[memoryview], Any] = memoryview
    ) -> Any:
        if not self.flags & _IN_ARENA:
            return unpickler(io.BytesIO(self.data)).load()
        if self.arena is None:
            raise _shortage(
                "A large value could not be received, for lack of a file descriptor or of memory "
                "to map. Raise the system's limit on open files."
            )
        whole = memoryview(self.arena)
        data, *buffers = [whole[start:stop] for start, stop in pickle.loads(self.data)]
        return unpickler(_Reader(data), buffers=map(own, buffers)).load()


class _Reader:
    """`pickle.loads` would hold the GIL while it copies large `bytes`. It reads them into place."""

    def __init__(self, data: memoryview) -> None:
        self._rest = data

    def read(self, size: int) -> bytes:
        return bytes(self._take(size))

    def readinto(self, target: memoryview) -> int:
        return copy(target, self._take(len(target)))

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("Protocol 5 has no lines.")

    def _take(self, size: int) -> memoryview:
        part, self._rest = self._rest[:size], self._rest[size:]
        return part


class Channel:
    """One end of a socket pair, which one thread at a time reads.

    EOFError or ConnectionError says that the other end has gone.
    """

    def __init__(self, end: socket.socket) -> None:
        self.descriptor = end.fileno()
        self.their_core = -1  # That from which the last frame was sent.
        self._socket = end
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * LARGE)  # A small send never waits.
        self._sending = threading.RLock()
        self._unread = bytearray()
        self._ours: Arena | None = None
        self._theirs: Arena | None = None

    def send(self, tag: int, message: Message) -> None:
        """A request or a reply. It lets go of the message's buffers."""
        if message.is_small():
            self._send(tag, self._flags(message), b"".join(message.chunks))
        else:
            self._send_in_arena(tag, message)

    def send_aside(self, tag: int, data: bytes = b"") -> None:
        """From any thread."""
        self._send(tag, 0, data)

    def read(self, flags: int = 0) -> None:
        """Take in what has come, for `take`."""
        data, control, outcome, _ = self._socket.recvmsg(
            2 * LARGE, _ONE_DESCRIPTOR, flags | _CLOSE_ON_EXEC
        )
        if not data:
            raise EOFError
        self._unread += data
        if control or outcome & _TRUNCATED:
            self._theirs = None
            for _, _, rights in control:
                if rights:
                    self._map_theirs(int.from_bytes(rights, sys.byteorder))

    def take(self) -> Frame | None:
        """The next frame, if all of it has been read."""
        unread = self._unread
        if len(unread) < _HEADER.size:
            return None
        size, sent, self.their_core, tag, flags = _HEADER.unpack_from(unread)
        if len(unread) < (end := _HEADER.size + size):
            return None
        arena = self._theirs if flags & _IN_ARENA else None
        frame = Frame(tag, flags, bytes(unread[_HEADER.size : end]), arena, sent)
        del unread[:end]
        if arena is not None and arena.size > _MOST_KEPT:
            self._theirs = None
        if tag < FIRST_ASIDE and not flags & _MAY_REUSE:
            self._ours = None
        return frame

    def has_unread(self) -> bool:
        return bool(self._unread)

    def has_news(self) -> bool:
        """From any thread: whether the other end has sent anything more, or has gone."""
        try:
            return bool(self._unread or self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False

    def give_up_arena(self) -> None:
        """Have the other end leave its present arena as it is."""
        self._theirs = None

    def hang_up(self) -> None:
        """Send no more. The other end then reads EOF."""
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()
        self._ours = self._theirs = None

    def __del__(self) -> None:
        self._socket.close()  # Its loop may have ended before it could do that.

    def _flags(self, message: Message) -> int:
        # If an array over the other end's arena has been kept, that end must take a new one.
        if self._theirs is not None and self._theirs.views:
            self._theirs = None
        return _MAY_REUSE * (self._theirs is not None) | _IS_PLAIN * message.is_plain

    def _send(self, tag: int, flags: int, data: bytes) -> None:
        with self._sending:
            self._socket.sendall(_framed(tag, flags, data), _QUIETLY)

    def _send_in_arena(self, tag: int, message: Message) -> None:
        extents = _extents(message)
        size, arena, descriptors = extents[-1][1], self._ours, []
        try:
            if arena is None or arena.size < size:
                self._ours = None
                descriptors.append(_anonymous_file(size))
                arena = Arena(descriptors[0], size)
            _lay_out(message, memoryview(arena), extents)
            frame = _framed(tag, self._flags(message) | _IN_ARENA, pickle.dumps(extents))
            rights = [
                (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", each))
                for each in descriptors
            ]
            with self._sending:
                sent = self._socket.sendmsg([frame], rights, _QUIETLY)
                if sent < len(frame):
                    self._socket.sendall(frame[sent:], _QUIETLY)
        except ConnectionError:
            raise
        except OSError as error:
            raise _shortage(
                f"{size:,} bytes could not be shared with another process ({error}). Raise the "
                "system's limit on open files or on memory."
            ) from error
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._ours = arena if size <= _MOST_KEPT else None

    def _map_theirs(self, descriptor: int) -> None:
        try:
            with contextlib.suppress(OSError):  # Loading the frame will say so.
                self._theirs = Arena(descriptor, os.fstat(descriptor).st_size)
        finally:
            os.close(descriptor)


def _framed(tag: int, flags: int, data: bytes) -> bytes:
    return _HEADER.pack(len(data), perf_counter_ns(), current_core(), tag, flags) + data


def _shortage(text: str) -> Exception:
    from millstream.base.errors import DeviceError  # Which imports asyncio, so not at the start.

    return DeviceError(text)


def _extents(message: Message) -> list[tuple[int, int]]:
    """Where its pickle and each of its buffers start and stop, in an arena."""
    extents = [(0, message.nbytes)]
    for buffer in message.buffers:
        start = -(-extents[-1][1] // _ALIGNMENT) * _ALIGNMENT
        extents.append((start, start + buffer.raw().nbytes))
    return extents


def _lay_out(message: Message, arena: memoryview, extents: list[tuple[int, int]]) -> None:
    position = 0
    for chunk in message.chunks:
        position += copy(arena[position:], chunk)
    for buffer, (start, stop) in zip(message.buffers, extents[1:], strict=True):
        copy(arena[start:stop], buffer.raw())
        if buffer in message.written:
            message.written[buffer] = arena[start:stop]
    message.buffers.clear()


def _anonymous_file(nbytes: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("millstream")
    else:
        import tempfile

        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, nbytes)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
