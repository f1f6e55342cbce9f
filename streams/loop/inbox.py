"""Calls that any thread leaves for an event loop to make."""

from collections import deque
from collections.abc import Callable

from millstream.base.log import logger

_append, _popleft = deque.append, deque.popleft


class Inbox:
    def __init__(self) -> None:
        self.inbox: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self.draining = False  # Whether the code that is running was called by `drain`.
        self._woken = False  # Whether a drain is on its way. Two at once would be harmless.

    def post(self, function: Callable[..., object], *args: object) -> None:
        """Call `function` on the loop, in order. Only Ctrl-C can make that happen twice."""
        self.add(function, args)
        self.ring()

    def add(self, function: Callable[..., object], args: tuple[object, ...]) -> None:
        """The half of `post` that may be done under a lock. `ring` must follow."""
        _append(self.inbox, (function, args))

    def ring(self) -> None:
        """Wake the loop, once for each batch."""
        if self._woken:
            return
        try:
            self._woken = True
            self._call_soon(self._awake)
        except (RuntimeError, ReferenceError):  # With the loop gone, nobody is left to tell.
            pass
        except BaseException:
            self._call_soon(self._awake)
            raise

    def _awake(self) -> None:
        try:
            self._woken = False
            self.drain()
        except BaseException:
            self._call_soon(self._awake)
            raise

    def drain(self) -> None:
        """Make the calls posted so far. Those that they post wait, so the loop gets its turn."""
        raise NotImplementedError  # It is `_make_calls`, with Ctrl-C put off.

    def _make_calls(self) -> None:
        inbox = self.inbox
        if not inbox or self.draining:
            return
        try:
            self.draining = True
            for _ in range(len(inbox)):
                function, args = inbox[0]  # It stays until it has been made.
                try:
                    function(*args)
                except Exception:  # One that escaped would end trio's whole run.
                    logger.exception("Internal error in %r", function)
                _popleft(inbox)
            self.draining = False
        except BaseException:
            self.draining = False
            self.ring()
            raise

    def call_as_posted(self, function: Callable[..., object], *args: object) -> None:
        """Call `function` now, ahead of its turn."""
        was_draining, self.draining = self.draining, True
        try:
            function(*args)
        finally:
            self.draining = was_draining

    def _call_soon(self, function: Callable[[], None]) -> None:
        raise NotImplementedError
