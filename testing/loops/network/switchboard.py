"""One run's sockets: which has which address, and who waits for each."""

import asyncio
import errno
import itertools
import os
import socket
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from millstream.base.errors import UsageError
from millstream.base.sites import quote
from millstream.testing.loops.network import addresses
from millstream.testing.loops.network.addresses import ANY, Address
from millstream.testing.loops.network.links import LATENCY, Link
from millstream.testing.loops.network.readiness import Selector
from millstream.testing.loops.protocol import Delay, Director
from millstream.testing.places import calling_line

_EPHEMERAL = range(49152, 65536)


def refuse(director: Director, problem: str, remedy: str) -> NoReturn:
    """No schedule can run the program, even if it catches this error."""
    error = UsageError(f"{problem}\n  {quote(calling_line())}\n{remedy}")
    director.refuse(error)
    raise error


class Switchboard:
    """Knows sockets by their descriptors, so that one which the program drops is closed."""

    def __init__(
        self,
        director: Director,
        home: int,
        next_number: Callable[[], int],
        arrive: Callable[[asyncio.Handle], object],
    ) -> None:
        self.director = director
        self.home = home  # The loop's thread.
        self.selector = Selector(self._events, arrive)
        self.is_open = True
        self._next_number = next_number
        self._sockets = weakref.WeakValueDictionary[int, Any]()
        self._bound: dict[int, Address] = {}
        self._paths: set[str] = set()  # Those that would be files, which outlast their sockets.
        self._ports = itertools.cycle(_EPHEMERAL)
        self._serials = itertools.count()
        self._connections = itertools.count(1)

    def close(self) -> None:
        self.is_open = False
        self.selector.close()
        for each in list(self._sockets.values()):
            each.close()

    # Sockets.

    def add(self, sock: socket.socket, descriptor: int) -> int:
        """Returns a number that is the same in every run, as the descriptor isn't."""
        self._sockets[descriptor] = sock
        return next(self._serials)

    def remove(self, descriptor: int) -> None:
        self._sockets.pop(descriptor, None)
        self._bound.pop(descriptor, None)

    def stir(self, descriptor: int) -> None:
        if self.is_open and (sock := self._sockets.get(descriptor)) is not None:
            sock.stir()
            self.selector.check(descriptor)

    def has(self, descriptor: int) -> bool:
        return descriptor in self._sockets

    def _events(self, descriptor: int) -> int:
        sock = self._sockets.get(descriptor)
        return 0 if sock is None else int(sock.events())

    # Addresses.

    def free_port(self) -> int:
        taken = {name[1] for name in self._bound.values() if isinstance(name, tuple)}
        return next(port for port in self._ports if port not in taken)

    def bind(self, descriptor: int, name: Address) -> Address:
        if isinstance(name, tuple) and not name[1]:
            name = addresses.address(name[0], self.free_port())
        self.check_free(descriptor, name)
        if isinstance(name, str):
            self.take_path(name)
        self._bound[descriptor] = name
        return name

    def take_path(self, path: Any) -> None:
        """Take it from any socket that has it. A real file there is out of reach from now on."""
        if not (name := os.fsdecode(path)).startswith("\0"):
            self.unlink(name)
            self._paths.add(name)

    def has_path(self, path: Any) -> bool:
        return os.fsdecode(path) in self._paths

    def unlink(self, path: Any) -> bool:
        """Remove a Unix socket's path. Returns whether there was one."""
        if (name := os.fsdecode(path)) not in self._paths:
            return False
        self._paths.remove(name)
        self._bound = {each: bound for each, bound in self._bound.items() if bound != name}
        return True

    def check_free(self, descriptor: int, name: Address) -> None:
        sock = self._sockets[descriptor]
        for other, its_name in self._others(descriptor):
            if _takes(other, its_name, name) or _takes(sock, name, its_name):
                may_share = _both_have(sock, other, "SO_REUSEPORT") or (
                    _both_have(sock, other, "SO_REUSEADDR") and not _listens(other)
                )
                if not may_share:
                    raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))

    def listener_at(self, name: Address) -> Any:
        """Of several that share a port, the schedule picks one, as the kernel would."""
        found = [each for each, bound in self._others() if _takes(each, bound, name)]
        if not (listeners := list(filter(_listens, found))):
            return None
        describe = f"connect to the listener at position {{}} of those at {_shown(name)}".format
        return listeners[self.director.choose(len(listeners), describe)]

    def _others(self, descriptor: int = -1) -> Iterator[tuple[socket.socket, Address]]:
        for each, name in list(self._bound.items()):
            if each != descriptor:
                yield self._sockets[each], name

    # Connections.

    def entitle(self, name: Address) -> str:
        """What reports are to call a new connection to that address."""
        return f"connection {next(self._connections)}{f' to {_shown(name)}' if name else ''}"

    def dial(self, title: str, hear_back: Callable[[], object]) -> None:
        number, what = self._next_number(), f"the opening of {title}"
        delay = Delay("network", number, hear_back, what, calling_line(), at_most=LATENCY)
        self.director.add_delay(delay)

    def link(self, title: str) -> tuple[Link, Link]:
        """What the client reads, and what the server does."""
        client, server = (
            Link(self.director, self._next_number(), title, each) for each in ("client", "server")
        )
        client.back, server.back = server, client
        return client, server


def _takes(sock: socket.socket, bound: Address, name: Address) -> bool:
    """Whether a socket that is bound to one address gets what is sent to the other."""
    if sock.family not in ANY or isinstance(name, str):
        return bool(bound == name)
    dual_stack = not sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
    return bound[1] == name[1] and addresses.covers(bound[0], name[0], dual_stack=dual_stack)


def _listens(sock: socket.socket) -> bool:
    return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def _both_have(one: socket.socket, other: socket.socket, option: str) -> bool:
    number = getattr(socket, option, 0)
    return all(each.getsockopt(socket.SOL_SOCKET, number) for each in (one, other))


def _shown(name: Address) -> str:
    return repr(name) if isinstance(name, str) else f"port {name[1]}"
