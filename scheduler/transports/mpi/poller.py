"""Polling MPI, which makes no progress otherwise, and whose own waits spin."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Protocol

LINGER = 400e-6
"""The seconds for which an answer is worth spinning for: a few times what two thread hops take."""

_IDLE_PAUSE = 0.02  # With nothing pending, it only listens for a peer's failure.
_LONGEST_PAUSE = 0.01


class Polled(Protocol):
    @property
    def pending(self) -> bool: ...
    @property
    def moving(self) -> bool:
        """Whether big arrays are under way."""

    def converse(self) -> bool:
        """Send and receive messages, which is quick. Returns whether anything came of it."""

    def labour(self) -> bool:
        """Do what is slow, or rarely due. Returns whether anything came of it."""


class Poller:
    """One thread, which backs off for as long as nothing happens."""

    def __init__(self, polled: Polled, on_error: Callable[[Exception], None]) -> None:
        self._polled = polled
        self._on_error = on_error
        self._turn = threading.Lock()  # Held by whoever is calling MPI.
        self._bell = threading.Lock()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="millstream-mpi", daemon=True)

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

    def lend_a_hand(self, answered: Callable[[], bool] | None) -> None:
        """Poll from this thread, if that is quick: once, or briefly until `answered()`."""
        polled = self._polled
        if not (polled.moving or self._stopping) and self._turn.acquire(blocking=False):
            try:
                polled.converse()
                if answered is not None and not answered():
                    deadline = time.perf_counter() + LINGER
                    while not (answered() or polled.moving) and time.perf_counter() < deadline:
                        polled.converse()
            except Exception as error:
                self._break_down(error)
            finally:
                self._turn.release()
        if polled.pending:
            self.ring()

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
            pause = self._pause(now - active)
            if pause and self._bell.acquire(timeout=pause):
                active = time.perf_counter()

    def _pause(self, quiet: float) -> float:
        """A small share of the time since anything happened, so that it adds little to any wait."""
        if not self._polled.pending:
            return _IDLE_PAUSE
        # A big message shows no progress until it is whole, yet moves only while it is polled.
        spin, share = (5 * LINGER, 64) if self._polled.moving else (LINGER / 2, 16)
        return 0 if quiet < spin else min(quiet / share, _LONGEST_PAUSE)

    def _break_down(self, error: Exception) -> None:
        self._stopping = True
        self._on_error(error)
