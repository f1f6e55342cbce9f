"""Has the standard library serve a run's threads from the network in memory."""

import functools
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from millstream.testing.loops.network import addresses
from millstream.testing.loops.network.sockets import MemorySocket
from millstream.testing.loops.network.switchboard import Switchboard
from millstream.testing.places import package
from millstream.testing.takeovers import Patch, Takeover

_UNIX = getattr(socket, "AF_UNIX", socket.AF_INET)
_FAMILIES = (socket.AF_INET, socket.AF_INET6, _UNIX)
_KIND = 0xF  # The bits of a socket's type that aren't flags.
# These make pairs to wake a real loop, or to talk to a process.
_KEEP_REAL_PAIRS = sys.stdlib_module_names | {"millstream", "trio"}

_Board = Callable[[], Switchboard]  # Most runs never need theirs.


def _takeover(*patches: tuple[Any, str, Callable[..., Any]]) -> Takeover[_Board]:
    """Each patch is a module or class, a name in it, and a stand-in.

    That gets the run's switchboard and the call's arguments, and may return `NotImplemented`.
    """

    def wrapper_of(stand_in: Callable[..., Any], real: Any) -> Callable[..., Any]:
        return functools.partial(call, stand_in, real)

    def call(stand_in: Callable[..., Any], real: Any, /, *args: object, **kwargs: object) -> Any:
        board = takeover.owner()
        # A test's own fake of a function is left to answer.
        is_fake = getattr(real, "__module__", None) != "socket" and type(real) is not type(len)
        result = NotImplemented if board is None or is_fake else stand_in(board, *args, **kwargs)
        return real(*args, **kwargs) if result is NotImplemented else result

    takeover = Takeover[_Board](
        *(Patch(owner, name, functools.partial(wrapper_of, each)) for owner, name, each in patches)
    )
    return takeover


def _socket(board: _Board, cls: type, /, *args: Any, **kwargs: Any) -> object:
    given = dict(zip(("family", "type", "proto", "fileno"), args, strict=False), **kwargs)
    given = {name: value for name, value in given.items() if value not in (-1, None)}
    family, kind = given.get("family", socket.AF_INET), given.get("type", socket.SOCK_STREAM)
    is_stream = family in _FAMILIES and kind & _KIND == socket.SOCK_STREAM
    if cls is not socket.socket or "fileno" in given or not is_stream:
        return NotImplemented
    if package(sys._getframe(2)) == "multiprocessing":  # Its peer is another process.
        return NotImplemented
    return MemorySocket(board(), family, given.get("proto", 0))


def _pair(
    board: _Board, /, family: int | None = None, type: int = socket.SOCK_STREAM, proto: int = 0
) -> object:
    if type & _KIND != socket.SOCK_STREAM or package(sys._getframe(2)) in _KEEP_REAL_PAIRS:
        return NotImplemented
    one, other = (MemorySocket(board(), family or _UNIX, proto) for _ in range(2))
    one.join(other)
    return one, other


def _resolve(board: _Board, /, *args: Any, **kwargs: Any) -> object:
    return addresses.getaddrinfo(*args, **kwargs)


def _chmod(board: _Board, /, path: Any, *args: object, **kwargs: object) -> object:
    return None if not isinstance(path, int) and board().has_path(path) else NotImplemented


def _unlink(board: _Board, /, path: Any, **kwargs: object) -> object:
    return None if board().unlink(path) else NotImplemented


sockets = _takeover(
    (socket.socket, "__new__", _socket),
    (socket, "socketpair", _pair),
    (socket, "getaddrinfo", _resolve),
)
paths = _takeover((os, "chmod", _chmod), (os, "remove", _unlink), (os, "unlink", _unlink))
"""A Unix socket in memory has no file, which servers expect to open to others and to remove."""
