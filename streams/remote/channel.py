"""Pickles between two processes, with their large arrays in shared memory.

Each side writes arrays into an arena of its own, which it reuses, since fresh pages cost more than
the copy. An arena has no name and is passed as a descriptor, so none can outlive its processes.

A worker process imports this as it starts, so it imports as little as it can.
"""

import io
import itertools
import mmap
import os
import pickle
import socket
import struct
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

from millstream.streams.remote.pickles import Pickler

_LARGE = 64 << 10  # Bytes. A smaller array is quicker inside the pickle.
_ALIGNMENT = 64
_MOST_KEPT = 256 << 20  # A larger arena serves one message.
_SCALARS = frozenset({bool, bytes, float, int, str, type(None)})
_ARENA = pickle.PickleBuffer(bytearray())  # In a pickle, it stands for the real one.

# The pickle's size, a tag, and news of the sender's arena and of the receiver's. A new arena's
# descriptor goes before it, with a byte of its own.
_HEADER = struct.Struct("<QBB")
_LAST_USE, _STILL_IN_USE = 1, 2
_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)  # A program may let SIGPIPE end it.
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)


class Spot(NamedTuple):
    """Where an array is in an arena."""

    offset: int
    shape: tuple[int, ...]
    dtype: Any
    order: Literal["C", "F"]
    writable: bool

    def view(self, arena: Any) -> Any:
        import numpy as np

        raw = np.frombuffer(arena, np.uint8)
        return np.ndarray(self.shape, self.dtype, raw, self.offset, order=self.order)


def _arrive(arena: memoryview, spot: Spot, copy: bool) -> Any:
    array = spot.view(arena)
    if copy:
        # As raw bytes, or the padding of a structured dtype would hold old bytes of the heap.
        array = array.view(f"V{array.itemsize}").copy("K").view(array.dtype)
    array.flags.writeable = spot.writable
    return array


class Message:
    """A pickle, with its large arrays set aside for the arena."""

    __slots__ = ("arrays", "data", "nbytes", "written")

    def __init__(self) -> None:
        self.data = b""
        self.arrays: list[tuple[Any, Spot]] = []
        self.written: list[tuple[Any, Spot]] = []
        self.nbytes = 0

    @classmethod
    def of_call(cls, function: object, args: object, kwargs: object, written: list[Any]) -> Self:
        """The function gets views of the arena, and there are all the arrays to be `written`."""
        message, file = cls(), io.BytesIO()
        pickler = _Pickler(file, 5, _is_in_band)
        pickler.message, pickler.to_keep, pickler.written = message, False, written
        pickler.dump_call(function, args, kwargs)
        message.data = file.getvalue()
        return message

    @classmethod
    def of_reply(cls, value: object) -> Self:
        """The caller gets copies, to keep."""
        message = cls()
        if type(value) in _SCALARS:
            message.data = pickle.dumps(value, 5)
        else:
            pickler = _Pickler(file := io.BytesIO(), 5, _is_in_band)
            pickler.message, pickler.to_keep, pickler.written = message, True, ()
            pickler.dump(value)
            message.data = file.getvalue()
        return message


def _is_in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _ARENA


class _Pickler(Pickler):
    message: Message
    to_keep: bool
    written: Sequence[Any]

    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy is None or type(value) is not numpy.ndarray:
            return super().reducer_override(value)
        is_written = any(value is each for each in self.written)
        if value.dtype.hasobject or (value.nbytes < _LARGE and not is_written):
            return NotImplemented
        order: Literal["C", "F"] = "F" if value.flags.f_contiguous else "C"
        spot = Spot(self.message.nbytes, value.shape, value.dtype, order, value.flags.writeable)
        self.message.arrays.append((value, spot))
        if is_written:
            self.message.written.append((value, spot))
        self.message.nbytes += value.nbytes + _ALIGNMENT - value.nbytes % _ALIGNMENT
        return _arrive, (_ARENA, spot, self.to_keep)


class Channel:
    """One end of a socket pair. The ends take turns to send, so a read never runs into the next
    message. EOFError or OSError says that the other has gone.

    multiprocessing's `Connection` would serve, but its framing is a third of a small call's time.
    """

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        self._ours: mmap.mmap | None = None
        self._theirs: mmap.mmap | None = None
        self._alone = 0  # The references to `_theirs` when no array is over it.
        self._news = 0  # Of the message that was received last.

    def send(self, message: Message, tag: int = 0) -> None:
        news = 0
        # If an array over the other end's arena has been kept, that end must take a new one.
        if self._theirs is not None and sys.getrefcount(self._theirs) > self._alone:
            self._theirs, news = None, _STILL_IN_USE
        if message.arrays:
            news |= self._lay_out(message)
        self._socket.sendall(_HEADER.pack(len(message.data), tag, news) + message.data, _QUIETLY)

    def receive(self, written: Sequence[tuple[Any, Spot]] = ()) -> tuple[int, bytes]:
        """A tag, and data for `load`. Arrays of the last message that are `written` come back."""
        data, control, _, _ = self._socket.recvmsg(_LARGE, _ONE_DESCRIPTOR)
        if control:
            self._map_theirs(int.from_bytes(control[0][2], sys.byteorder))
            data = data[1:]
        if len(data) < _HEADER.size:
            data += self._read(_HEADER.size - len(data))
        size, tag, self._news = _HEADER.unpack_from(data)
        data = data[_HEADER.size :]
        if len(data) < size:
            data += self._read(size - len(data))
        if self._ours is not None:
            for array, spot in written:
                array[...] = spot.view(self._ours)
            if self._news & _STILL_IN_USE or len(self._ours) > _MOST_KEPT:
                self._ours = None
        return tag, data

    def load(self, data: bytes) -> Any:
        if self._theirs is None:
            return pickle.loads(data)
        arena = memoryview(self._theirs)
        if self._news & _LAST_USE:
            self._theirs = None
        return pickle.loads(data, buffers=itertools.repeat(arena))

    def close(self) -> None:
        self._socket.close()
        self._ours = self._theirs = None

    def _lay_out(self, message: Message) -> int:
        if self._ours is None or len(self._ours) < message.nbytes:
            descriptor = _anonymous_file(message.nbytes)
            try:
                self._ours = mmap.mmap(descriptor, 0)
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor)
                self._socket.sendmsg([b"\0"], [rights], _QUIETLY)
            finally:
                os.close(descriptor)
        for array, spot in message.arrays:
            if array.dtype.names is not None:  # Assignment would skip the fields' padding.
                self._ours[spot.offset : spot.offset + array.nbytes] = bytes(array.nbytes)
            spot.view(self._ours)[...] = array
        return _LAST_USE if len(self._ours) > _MOST_KEPT else 0

    def _map_theirs(self, descriptor: int) -> None:
        try:
            self._theirs = mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)
        self._alone = sys.getrefcount(self._theirs)

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._socket.recv(size, socket.MSG_WAITALL)):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)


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
