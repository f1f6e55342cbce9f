"""Sockets, pipes, subprocesses and signals, as an explored asyncio loop has them."""

import asyncio
import functools
from typing import NoReturn

from millstream.base.errors import UsageError
from millstream.base.sites import quote
from millstream.testing.loops.protocol import Director
from millstream.testing.places import calling_line

_SOCKETS = (
    *("add_reader", "add_writer", "connect_accepted_socket", "create_connection"),
    *("create_datagram_endpoint", "create_server", "create_unix_connection", "create_unix_server"),
    *("getaddrinfo", "getnameinfo", "sendfile", "sock_accept", "sock_connect", "sock_recv"),
    *("sock_recv_into", "sock_recvfrom", "sock_recvfrom_into", "sock_sendall", "sock_sendfile"),
    *("sock_sendto", "start_tls"),
)
_NEEDS = {
    **dict.fromkeys(_SOCKETS, "socket"),
    **dict.fromkeys(("connect_read_pipe", "connect_write_pipe"), "pipe"),
    **dict.fromkeys(("subprocess_exec", "subprocess_shell"), "subprocess"),
}


class World(asyncio.AbstractEventLoop):
    """The part of a loop's interface that has to do with the world outside."""

    def __init__(self, director: Director) -> None:
        self._director = director

    def _refuse(self, method: str, /, *args: object, **kwargs: object) -> NoReturn:
        error = UsageError(
            f"loop.{method}() needs a real {_NEEDS[method]}, which no schedule could govern.\n"
            f"  {quote(calling_line())}\n"
            "Put a fake in its place that awaits ms.testing.pause(). Call an ASGI app through an "
            "in-process transport, such as httpx's ASGITransport."
        )
        self._director.refuse(error)
        raise error

    def _is_not_there(self, *args: object, **kwargs: object) -> bool:
        return False

    def _is_running_already(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError("This event loop is run by millstream.testing, and is already running.")


for _name in _NEEDS:
    setattr(World, _name, functools.partialmethod(World._refuse, _name))
for _name in ("remove_reader", "remove_writer", "add_signal_handler", "remove_signal_handler"):
    setattr(World, _name, World._is_not_there)
for _name in ("run_forever", "run_until_complete", "stop", "close"):
    setattr(World, _name, World._is_running_already)
