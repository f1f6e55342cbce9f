"""A stream socket that acts as one of Linux's does, and exists only in memory."""

import errno
import functools
import os
import socket
import struct
import sys
import threading
from collections import deque
from collections.abc import Iterable
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any, NoReturn

from millstream.testing.loops.network import addresses
from millstream.testing.loops.network.addresses import ANY, LOOPBACK, Address
from millstream.testing.loops.network.links import Link
from millstream.testing.loops.network.readiness import Descriptor
from millstream.testing.loops.network.switchboard import Switchboard, refuse
from millstream.testing.places import package

_BUFFER = 256 << 10  # For sending, and as much again for receiving.
_AT_ONCE = struct.pack("ii", 1, 0)  # As `SO_LINGER`, it has a close reset the connection.


class _NoSuchSocket(FileNotFoundError, ConnectionRefusedError):
    """A real path gives one or the other, by whether a server has ever left its file there."""


class MemorySocket(socket.socket):
    """The base class is never given a descriptor, so what isn't overridden here fails."""

    family: socket.AddressFamily = socket.AF_INET  # Plain attributes, in place of the base's.
    type: socket.SocketKind = socket.SOCK_STREAM
    proto: int = 0
    timeout: float | None = None
    _number = -1  # The descriptor's, while it is open.

    def __new__(cls, board: Switchboard, family: int, proto: int = 0) -> "MemorySocket":
        self: MemorySocket = super(socket.socket, cls).__new__(cls)
        self._set_up(board, family, proto)
        return self

    def __init__(self, *args: object, **kwargs: object) -> None:
        """All is done in `__new__`, since this may get the arguments of `socket.socket`."""

    def _set_up(self, board: Switchboard, family: int, proto: int) -> None:
        self.family, self.proto = socket.AddressFamily(family), proto
        self.timeout = socket.getdefaulttimeout()
        self._io_refs, self._closed = 0, False
        self._board = board
        self._options: dict[tuple[int, int], Any] = {
            (socket.SOL_SOCKET, socket.SO_TYPE): socket.SOCK_STREAM,
            (socket.SOL_SOCKET, socket.SO_SNDBUF): _BUFFER,
            (socket.SOL_SOCKET, socket.SO_RCVBUF): _BUFFER,
        }
        self._name: Address = None
        self._peer: Address = None
        self._title = ""  # Of its connection, in reports.
        self._incoming: Link | None = None  # Once it is connected.
        self._backlog: deque[MemorySocket] | None = None  # Once it listens.
        self._is_calling = self._is_refused = False
        self._changed = threading.Event()
        self._descriptor = Descriptor()
        self._number = self._descriptor.number
        self._serial = board.add(self, self._number)

    def __hash__(self) -> int:
        return self._serial

    def __del__(self) -> None:
        self._real_close()

    # Readiness.

    def events(self) -> int:
        """What `select` would say of it."""
        if (incoming := self._incoming) is None:
            if self._backlog is not None:
                return EVENT_READ * bool(self._backlog)
            return 0 if self._is_calling else EVENT_READ | EVENT_WRITE
        can_write = incoming.broken or incoming.back.ending == "close" or self._room(incoming) > 0
        return EVENT_READ * bool(incoming.unread or incoming.ended) | EVENT_WRITE * bool(can_write)

    def fileno(self) -> int:
        if threading.get_ident() != self._board.home and _is_for_a_selector():
            problem = "A thread can't wait in a selector for a socket in memory."
            refuse(self._board.director, problem, "Serve on the loop, as start_server does.")
        if self._number >= 0:
            self._descriptor.show(bool(self.events() & EVENT_READ))
        return self._number

    def stir(self) -> None:
        self._changed.set()

    def _wait_for(self, event: int, flags: int = 0) -> None:
        self._check_open()
        while not self.events() & event:
            if self.timeout == 0 or flags & getattr(socket, "MSG_DONTWAIT", 0):
                raise _error(errno.EAGAIN)
            self._changed.clear()
            # No step of the network's is taken while the loop's thread waits.
            if threading.get_ident() == self._board.home and self._incoming is not None:
                self._incoming.hurry()
            if not self._changed.wait(self.timeout):
                raise TimeoutError("timed out")
            self._check_open()

    def _check_open(self) -> None:
        if self._number < 0:
            raise _error(errno.EBADF)

    # Options.

    def settimeout(self, value: float | None) -> None:
        self.timeout = value

    def gettimeout(self) -> float | None:
        return self.timeout

    def setblocking(self, flag: bool) -> None:
        self.timeout = None if flag else 0.0

    def getblocking(self) -> bool:
        return self.timeout != 0

    def setsockopt(self, level: int, option: int, value: Any, size: object = None) -> None:
        self._check_open()
        self._options[level, option] = value

    def getsockopt(self, level: int, option: int, size: int = 0) -> Any:
        if (level, option) == (socket.SOL_SOCKET, socket.SO_ERROR):
            was_refused, self._is_refused = self._is_refused, False
            return errno.ECONNREFUSED * was_refused
        return self._options.get((level, option), bytes(size) if size else 0)

    def _has(self, option: int) -> Any:
        return self._options.get((socket.SOL_SOCKET, option))

    # Addresses.

    def getsockname(self) -> Address:
        self._check_open()
        if self._name is None:
            return addresses.address(ANY[self.family], 0) if self.family in ANY else ""
        return self._name

    def getpeername(self) -> Address:
        self._connected()
        return self._peer

    def _resolve(self, address: Address) -> Address:
        self._check_open()
        if self.family not in ANY:
            return os.fsdecode(address)
        host, port = address[:2]
        if not 0 <= port <= 65535:
            raise OverflowError("port must be 0-65535.")
        return addresses.getaddrinfo(host or ANY[self.family], port, self.family)[0].address

    def bind(self, address: Address) -> None:
        name = self._resolve(address)
        if self._name is not None:
            raise _error(errno.EINVAL)
        self._name = self._board.bind(self._number, name)

    def listen(self, backlog: int = 0) -> None:
        if self._name is None:
            self.bind(("", 0))
        if self._backlog is None:
            self._board.check_free(self._number, self._name)
            self._backlog = deque()
            self.setsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN, 1)

    # Connecting.

    def connect(self, address: Address) -> None:
        name = self._resolve(address)
        if self._is_calling or self._incoming is not None:
            raise _error(errno.EALREADY if self._is_calling else errno.EISCONN)
        self._title = self._board.entitle(name)
        if self.family not in ANY:
            if not self._call(name):
                raise _NoSuchSocket(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED), name)
            return
        if name[0] in ANY.values():
            name = addresses.address(LOOPBACK[self.family], name[1])
        port = self._board.free_port() if self._name is None else self._name[1]
        if self._name is None or self._name[0] in ANY.values():
            self._name = addresses.address(LOOPBACK[self.family], port)
        if self.timeout == 0:
            self._is_calling = True
            self._board.dial(self._title, functools.partial(self._hear_back, name))
            raise _error(errno.EINPROGRESS)
        if not self._call(name):
            error = _error(errno.ECONNREFUSED)
            error.add_note("Under the explorer, only the program's own servers can be reached.")
            raise error

    def connect_ex(self, address: Address) -> int:
        try:
            self.connect(address)
        except OSError as error:
            return error.errno or 0
        return 0

    def _hear_back(self, name: Address) -> None:
        self._is_calling = False
        if self._number >= 0:
            self._is_refused = not self._call(name)
            self._board.stir(self._number)

    def _call(self, name: Address) -> bool:
        listener = self._board.listener_at(name)
        if listener is None:
            return False
        accepted, caller = MemorySocket(self._board, listener.family), self.getsockname()
        accepted._name, accepted._peer, self._peer = name, caller, name
        if listener.family != self.family:
            accepted._name, accepted._peer = (
                addresses.address(f"::ffff:{host}", port) for host, port in (name, caller)
            )
        accepted._options |= listener._options | {(socket.SOL_SOCKET, socket.SO_ACCEPTCONN): 0}
        self.join(accepted)
        listener._backlog.append(accepted)
        self._board.stir(listener._number)
        return True

    def join(self, server: "MemorySocket") -> None:
        links = self._board.link(self._title or self._board.entitle(None))
        for end, link in zip((self, server), links, strict=True):
            end._incoming, end._peer = link, end._peer or ""
            link.stir = functools.partial(self._board.stir, end._number)
        link.perhaps_strike()

    def accept(self) -> tuple["MemorySocket", Address]:
        self._wait_for(EVENT_READ)
        if not self._backlog:
            raise _error(errno.EINVAL)
        accepted = self._backlog.popleft()
        return accepted, accepted._peer

    def _connected(self) -> Link:
        self._check_open()
        if self._incoming is None:
            raise _error(errno.ENOTCONN)
        return self._incoming

    # Data.

    def _room(self, incoming: Link) -> int:
        return int(self._has(socket.SO_SNDBUF)) + _BUFFER - len(incoming.back)

    def send(self, data: Any, flags: int = 0) -> int:
        self._wait_for(EVENT_WRITE, flags)
        incoming = self._connected()
        if incoming.broken or incoming.back.ending == "close":
            number = incoming.error or errno.EPIPE
            if not incoming.is_struck:  # Or the next read would take the fault for a plain close.
                incoming.error = 0
            raise _error(number)
        part = bytes(memoryview(data).cast("B")[: self._room(incoming)])
        if part and not incoming.back.ending:
            incoming.back.send(part)
        return len(part)

    def sendall(self, data: Any, flags: int = 0) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            rest = rest[self.send(rest, flags) :]

    def sendmsg(self, buffers: Iterable[Any], ancillary: Any = (), flags: int = 0) -> int:  # type: ignore[override]
        if ancillary:
            self._refuse()
        return self.send(b"".join(buffers), flags)

    def recv(self, size: int, flags: int = 0) -> bytes:
        self._wait_for(EVENT_READ, flags)
        incoming = self._connected()
        if not incoming.unread and incoming.error == errno.ECONNRESET:
            incoming.error = 0
            raise _error(errno.ECONNRESET)
        data = bytes(incoming.unread[:size])
        if not flags & socket.MSG_PEEK:
            del incoming.unread[:size]
            incoming.back.stir()  # The writer has more room.
        return data

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        view = memoryview(buffer).cast("B")
        data = self.recv(nbytes or len(view), flags)
        view[: len(data)] = data
        return len(data)

    def _refuse(self, *args: object) -> NoReturn:
        problem = "A socket in memory can't copy, give up or carry a file descriptor."
        refuse(self._board.director, problem, "Pass the socket object itself.")

    detach = dup = recvmsg = _refuse

    # Ending.

    def shutdown(self, how: int) -> None:
        incoming = self._connected()
        if incoming.broken:
            error = _error(errno.ENOTCONN)
            if incoming.is_struck:
                self._board.director.dealt(error)  # It is no `ConnectionError`, as the others are.
            raise error
        if how != socket.SHUT_RD:
            incoming.back.end("close")
        incoming.ended |= how != socket.SHUT_WR
        incoming.stir()

    def _real_close(self) -> None:
        """The base class calls this once the socket, and each file made of it, is closed."""
        if self._number < 0:
            return
        number, self._number = self._number, -1  # First, so that Ctrl-C can't have it closed twice.
        self._board.remove(number)
        self._descriptor.close()
        self.stir()
        for waiting in self._backlog or ():
            waiting.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _AT_ONCE)
            waiting.close()
        if (incoming := self._incoming) is not None and self._board.is_open:
            incoming.deserted, incoming.stir = True, bool
            if not (incoming.broken or incoming.back.deserted):
                abruptly = incoming.unread or self._has(socket.SO_LINGER) == _AT_ONCE
                incoming.back.end("reset" if abruptly else "close")


def _is_for_a_selector() -> bool:
    """Whether one has asked for the descriptor, of the socket or of a server that has it."""
    caller = sys._getframe(2)
    return "selectors" in (package(caller), caller.f_back and package(caller.f_back))


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
