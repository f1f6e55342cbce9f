"""Sockets, pipes, subprocesses and signals, as an explored asyncio loop has them."""

import asyncio
import contextlib
import functools
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from millstream.base.contexts import bracket
from millstream.testing.loops.asyncio.signals import Signals
from millstream.testing.loops.network import addresses, patches
from millstream.testing.loops.network.readiness import Selector
from millstream.testing.loops.network.sockets import MemorySocket
from millstream.testing.loops.network.switchboard import Switchboard, refuse
from millstream.testing.loops.protocol import Director

_NEEDS = {
    "create_datagram_endpoint": "datagram socket",
    **dict.fromkeys(("connect_read_pipe", "connect_write_pipe"), "pipe"),
    **dict.fromkeys(("subprocess_exec", "subprocess_shell"), "subprocess"),
}
_TAKE_SOCKETS = (
    *("connect_accepted_socket", "create_connection", "create_server", "create_unix_connection"),
    *("sock_accept", "sock_connect", "sock_recv", "sock_recv_into"),
    *("sock_recvfrom", "sock_recvfrom_into", "sock_sendall", "sock_sendfile", "sock_sendto"),
)
_FAKE_IT = "Put a fake in its place that awaits ms.testing.pause()."

if TYPE_CHECKING:
    _Asyncios = asyncio.AbstractEventLoop  # Its subclasses' private methods have no stubs.
else:
    _Asyncios = asyncio.SelectorEventLoop


class World(_Asyncios):
    """The part of a loop's interface that has to do with the world outside.

    Servers, transports and TLS are asyncio's own, inherited, so they act as this Python's do. Only
    the sockets and the selector beneath them are ours. The rest of the loop overrides all that
    would need the base class's `__init__`.
    """

    slow_callback_duration = 0.1

    def __init__(
        self,
        director: Director,
        next_number: Callable[[], int],
        arrive: Callable[[Any], object],
    ) -> None:
        self._director = director
        self._arrive = arrive
        self._number_connection = next_number
        self._network: Switchboard | None = None
        self._undo = contextlib.ExitStack()

    @bracket
    def in_memory(self, has_this_thread: Callable[[], bool]) -> Iterator[None]:
        """Within this, the sockets that the run's threads make are in memory."""
        self._thread, self._has_this_thread = threading.get_ident(), has_this_thread
        with patches.sockets.by(self._board, has_this_thread), self._undo:
            yield

    # The network.

    def _board(self) -> Switchboard:
        if self._network is None:
            self._network = self._open_network(self._number_connection)
        return self._network

    def _open_network(self, next_number: Callable[[], int]) -> Switchboard:
        if self.is_closed():
            raise RuntimeError("Event loop is closed")
        board = Switchboard(self._director, self._thread, next_number, self._arrive)
        self._undo.enter_context(patches.paths.by(self._board, self._is_here))
        self._undo.callback(board.close)
        self._undo.callback(self._hush_transports)
        return board

    def _is_here(self) -> bool:
        return threading.get_ident() == self._thread or self._has_this_thread()

    def _hush_transports(self) -> None:
        """Or each that the schedule left open would warn, whenever it was collected."""
        for transport in list(self._transports.values()):
            transport._sock, transport._closing = None, True
            if secure := getattr(transport.get_protocol(), "_app_transport", None):
                secure._closed = True

    @property
    def _selector(self) -> Selector:
        return self._board().selector

    @functools.cached_property
    def _transports(self) -> weakref.WeakValueDictionary[int, Any]:
        return weakref.WeakValueDictionary()

    @functools.cached_property
    def _unix_server_sockets(self) -> dict[socket.socket, int]:
        return {}

    async def getaddrinfo(self, host: Any, port: Any, **options: int) -> Any:
        resolve = functools.partial(addresses.getaddrinfo, host, port, **options)
        return await self.run_in_executor(None, resolve)

    async def getnameinfo(self, sockaddr: Any, flags: int = 0) -> tuple[str, str]:
        return await self.run_in_executor(None, lambda: (sockaddr[0], str(sockaddr[1])))

    async def _create_server_getaddrinfo(self, *args: object, **kwargs: object) -> object:
        infos = await super()._create_server_getaddrinfo(*args, **kwargs)  # type: ignore[misc]
        return [addresses.Info(*info) for info in infos]

    async def create_unix_server(
        self, protocol_factory: Any, path: Any = None, **options: Any
    ) -> Any:
        if path is not None:
            self._board().take_path(path)
        return await self._with_sockets("create_unix_server", protocol_factory, path, **options)

    async def _sock_sendfile_native(self, *args: object) -> NoReturn:
        raise asyncio.SendfileNotAvailableError("A socket in memory takes only bytes.")

    def _with_sockets(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        for each in (*args, *kwargs.values()):
            if isinstance(each, socket.socket) and not isinstance(each, MemorySocket):
                refuse(
                    self._director,
                    f"loop.{method}() got a real socket, which no schedule could govern.",
                    "Make a TCP or Unix stream socket inside the program, where it is in memory.",
                )
        return getattr(super(), method)(*args, **kwargs)

    def _with_descriptor(self, method: str, /, file: Any, *args: object) -> None:
        if not self._board().has(file if isinstance(file, int) else file.fileno()):
            self._refuse(method, "file descriptor")
        getattr(super(), method)(file, *args)

    # Signals.

    @functools.cached_property
    def _signals(self) -> Signals:
        signals = Signals(self, self._director, self._arrive)
        self._undo.callback(signals.restore)
        return signals

    def add_signal_handler(self, sig: int, callback: Callable[..., object], *args: object) -> None:
        self._signals.add(sig, callback, *args)

    def remove_signal_handler(self, sig: int) -> bool:
        return self._signals.remove(sig)

    # What it hasn't.

    def _refuse(self, method: str, needs: str, /, *args: object, **kwargs: object) -> NoReturn:
        problem = f"loop.{method}() needs a real {needs}, which no schedule could govern."
        refuse(self._director, problem, _FAKE_IT)

    def _is_running_already(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError("This event loop is run by millstream.testing, and is already running.")

    def __del__(self) -> None:
        """Unlike asyncio's own, it holds nothing that needs closing."""


for _name, _needs in _NEEDS.items():
    setattr(World, _name, functools.partialmethod(World._refuse, _name, _needs))
for _name in _TAKE_SOCKETS:
    setattr(World, _name, functools.partialmethod(World._with_sockets, _name))
for _name in ("add_reader", "add_writer"):
    setattr(World, _name, functools.partialmethod(World._with_descriptor, _name))
for _name in ("run_forever", "run_until_complete", "stop", "close"):
    setattr(World, _name, World._is_running_already)
