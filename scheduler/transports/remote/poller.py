"""Driving a link: from a thread of its own, and from any that happens to be waiting for it."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Protocol

from millstream.kernels.collectives.transport import Part
from millstream.scheduler.transports.remote.link import Link

LINGER = 400e-6
"""The seconds for which an answer is worth spinning for: a few times what two thread hops take."""

_LONGEST_HELP = 5 * LINGER  # However many answers keep coming.
_IDLE_PAUSE = 0.02  # With nothing to poll for, it only looks out for failures and timeouts.
_LONGEST_PAUSE = 0.01


class Polled(Protocol):
    def pending(self) -> bool: ...

    def moving(self) -> bool:
        """Whether arrays are under way."""

    def labouring(self) -> bool:
        """Whether some of those are so big that they are left to `labour`."""

    def converse(self) -> bool:
        """Send, receive and move all that is quick. Returns whether anything came of it."""

    def labour(self) -> bool:
        """Do what is slow, or rarely due. Returns whether anything came of it."""


class Poller:
    """One thread, which backs off for as long as nothing happens."""

    def __init__(self, polled: Polled, link: Link, on_error: Callable[[Exception], None]) -> None:
        self._polled = polled
        self._spins = link.polled
        self._on_error = on_error
        self._turn = threading.Lock()  # Held by whoever is calling the link.
        self._bell = threading.Lock()
        self._stopping = False
        name = f"millstream-{link.name}"
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        link.on_news = self.lend_a_hand

    def start(self) -> None:
        self._thread.start()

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
        polled = self._polled
        if self._stopping or polled.labouring() or not self._turn.acquire(False):
            self.ring()
            return
        try:
            progressed = polled.converse()
            if not self._spins:  # No news will come of what could go on at once.
                while progressed:
                    progressed = polled.converse()
            elif part is not None and not part.over:
                self._spin(part)
        except Exception as error:
            self._break_down(error)
        finally:
            self._turn.release()
        if polled.pending() if self._spins else polled.labouring():
            self.ring()

    def _spin(self, part: Part) -> None:
        polled = self._polled
        now = start = active = time.perf_counter()
        while now - active < LINGER and now - start < _LONGEST_HELP:
            progressed = polled.converse()
            if part.over or (progressed and polled.labouring()):
                return
            now = time.perf_counter()
            if progressed:
                active = now

    def _serve(self) -> None:
        polled, active = self._polled, time.perf_counter()
        while not self._stopping:
            try:
                with self._turn:
                    progressed = polled.converse() | polled.labour()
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
        if not (self._spins and self._polled.pending()):
            return _IDLE_PAUSE
        # A big message shows no progress until it is whole, yet moves only while it is polled.
        spin, share = (5 * LINGER, 64) if self._polled.moving() else (LINGER / 2, 16)
        return 0 if quiet < spin else min(quiet / share, _LONGEST_PAUSE)

    def _break_down(self, error: Exception) -> None:
        self._stopping = True
        self._on_error(error)
