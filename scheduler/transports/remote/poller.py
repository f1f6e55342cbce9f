"""Driving a link: from a thread of its own, and from any that happens to be waiting for it."""

import contextlib
import threading
import time
from collections.abc import Callable

from millstream.base import threads
from millstream.kernels.collectives.core import Part
from millstream.scheduler.transports.remote.core import LINGER
from millstream.scheduler.transports.remote.crossings import Fabric
from millstream.scheduler.transports.remote.link import Link
from millstream.scheduler.transports.remote.transport import RemoteTransport

_IDLE_PAUSE = 0.02  # With nothing pending, it only listens for a peer's failure.
_UNPOLLED_PAUSE = 0.1  # A link that brings its own news leaves it only the timeouts to look for.
_LONGEST_PAUSE = 0.01


class Poller:
    """One thread, which backs off for as long as nothing happens.

    `labour` does what is slow or rarely due, and returns whether anything came of it.
    """

    def __init__(
        self,
        link: Link,
        fabric: Fabric | None,
        labour: Callable[[], bool],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.transport = RemoteTransport(link, fabric, self.lend_a_hand)
        self.ending = False  # Whether the run is waiting for the other ranks to end.
        self._crossings = self.transport.crossings
        self._spins = link.polled
        self._labour = labour
        self._on_error = on_error
        self._turn = threading.Lock()  # Held by whoever is calling the link.
        self._bell = threading.Lock()
        self._stopping = False
        name = f"millstream-{link.name}"
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        link.on_news = self.lend_a_hand

    def start(self) -> None:
        threads.start(self._thread)

    def stop(self) -> None:
        self._stopping = True
        self.ring()
        self._thread.join()

    def ring(self) -> None:
        if self._bell.locked():
            with contextlib.suppress(RuntimeError):  # Another thread has just rung.
                self._bell.release()

    def lend_a_hand(self, part: Part | None = None) -> None:
        """Poll from this thread, if that is quick: once, or briefly until `part` is over."""
        transport = self.transport
        if self._stopping or self._crossings.long or not self._turn.acquire(False):
            self.ring()
            return
        try:
            if not self._spins:
                while transport.converse():  # No news will come of what can go on at once.
                    pass
            elif part is None:
                transport.converse()
            else:
                transport.help_along(part)
        except Exception as error:
            self._break_down(error)
        finally:
            self._turn.release()
        if transport.pending() if self._spins else self._crossings.long or self.ending:
            self.ring()

    def _serve(self) -> None:
        active = time.perf_counter()
        while not self._stopping:
            try:
                with self._turn:
                    progressed = self.transport.converse() | self._labour()
            except Exception as error:
                self._break_down(error)
                return
            now = time.perf_counter()
            if progressed:
                active = now
            pause = 0 if progressed else self._pause(now - active)
            if pause and self._bell.acquire(timeout=pause):
                active = time.perf_counter()

    def _pause(self, quiet: float) -> float:
        """A small share of the time since anything happened, so that it adds little to any wait."""
        if not self._spins:
            return _UNPOLLED_PAUSE
        if not (self.ending or self.transport.pending()):
            return _IDLE_PAUSE
        # A big message shows no progress until it is whole, yet moves only while it is polled.
        spin, share = (5 * LINGER, 64) if self._crossings.flowing else (LINGER / 2, 16)
        return 0 if quiet < spin else min(quiet / share, _LONGEST_PAUSE)

    def _break_down(self, error: Exception) -> None:
        self._stopping = True
        self._on_error(error)
