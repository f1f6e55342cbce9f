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
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import cloudpickle

_LARGE = 64 << 10  # Bytes. A smaller array is quicker inside the pickle.
_ALIGNMENT = 64
_MOST_KEPT = 256 << 20  # A larger arena serves one message.

# A message's first byte tells of the sender's arena, and of the receiver's.
_NEW_ARENA, _LAST_USE, _STILL_IN_USE = 1, 2, 4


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
        array = array.copy("K")
    array.flags.writeable = spot.writable
    return array


class Message(cloudpickle.Pickler):  # type: ignore[misc]
    """A value, pickled. Its large arrays, and those in `shared`, are set aside for the arena.

    The receiver gets copies of them if `to_keep`, and otherwise views of the arena.
    """

    def __init__(self, value: object, *, to_keep: bool, shared: Sequence[Any] = ()) -> None:
        self.data = io.BytesIO(b"\0")
        self.data.seek(1)
        self.arrays: list[tuple[Any, Spot]] = []
        self.nbytes = 0
        self._to_keep = to_keep
        self._shared = set(map(id, shared))
        self._arena = arena = pickle.PickleBuffer(bytearray())  # Stands for the real one.
        super().__init__(self.data, 5, lambda buffer: buffer is not arena)
        self.dump(value)
        self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy is None or type(value) is not numpy.ndarray:
            return super().reducer_override(value)
        if value.dtype.hasobject or (value.nbytes < _LARGE and id(value) not in self._shared):
            return NotImplemented
        order: Literal["C", "F"] = "F" if value.flags.f_contiguous else "C"
        spot = Spot(self.nbytes, value.shape, value.dtype, order, value.flags.writeable)
        self.arrays.append((value, spot))
        self.nbytes += value.nbytes + _ALIGNMENT - value.nbytes % _ALIGNMENT
        return _arrive, (self._arena, spot, self._to_keep)


class Channel:
    """One end. The two ends take turns to send. EOFError or OSError says that one has gone."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._ours: mmap.mmap | None = None
        self._theirs: mmap.mmap | None = None
        self._alone = 0  # The references to `_theirs` when no array is over it.

    def send(self, message: Message) -> None:
        news, descriptor = self._release_theirs(), None
        try:
            if message.nbytes > len(self._ours or b""):
                descriptor = _anonymous_file(message.nbytes)
                self._ours = mmap.mmap(descriptor, 0)
                news |= _NEW_ARENA | (_LAST_USE if message.nbytes > _MOST_KEPT else 0)
            for array, spot in message.arrays:
                spot.view(self._ours)[...] = array
            data = message.data.getbuffer()
            data[0] = news
            self._connection.send_bytes(data)
            if descriptor is not None:
                with self._socket() as carrier:
                    socket.send_fds(carrier, [b"\0"], [descriptor])
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def receive(self, written: Sequence[tuple[Any, Spot]] = ()) -> bytes:
        """The next message, for `load`. Arrays of the last that are `written` are read back."""
        data = self._connection.recv_bytes()
        if data[0] & _NEW_ARENA:
            with self._socket() as carrier:
                descriptors = socket.recv_fds(carrier, 1, 1)[1]
            if not descriptors:
                raise EOFError
            try:
                self._theirs = mmap.mmap(descriptors[0], 0)
            finally:
                os.close(descriptors[0])
            self._alone = sys.getrefcount(self._theirs)
        for array, spot in written:
            array[...] = spot.view(self._ours)
        if data[0] & _STILL_IN_USE or len(self._ours or b"") > _MOST_KEPT:
            self._ours = None
        return data

    def load(self, data: bytes) -> Any:
        arena = memoryview(self._theirs or b"")
        if data[0] & _LAST_USE:
            self._theirs = None
        return pickle.loads(memoryview(data)[1:], buffers=itertools.repeat(arena))

    def close(self) -> None:
        self._connection.close()
        self._ours = self._theirs = None

    def _release_theirs(self) -> int:
        """If an array over the other end's arena has been kept, that end must take a new one."""
        if self._theirs is None or sys.getrefcount(self._theirs) <= self._alone:
            return 0
        self._theirs = None
        return _STILL_IN_USE

    def _socket(self) -> socket.socket:
        carrier = socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        carrier.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        return carrier


def _anonymous_file(nbytes: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("millstream")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, nbytes)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
