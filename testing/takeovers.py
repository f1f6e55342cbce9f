"""What the whole process shares, such as its clocks, taken over for the threads of a run."""

import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from millstream.base.contexts import bracket

T = TypeVar("T")

_MISSING = object()
_REPLACED = "_millstream_replaced"


class Takeover(Generic[T]):
    """Keeps a patch in place while any run needs it. Runs on different threads may overlap."""

    def __init__(self, patch: Callable[[], object], restore: Callable[[], object]) -> None:
        self._patch, self._restore = patch, restore
        self._lock = threading.Lock()
        # Newest first. Replaced under the lock, and read without it.
        self._runs: list[tuple[T, int, Callable[[], bool]]] = []
        self._process = 0

    @bracket
    def by(self, owner: T, has_this_thread: Callable[[], bool]) -> Iterator[None]:
        """For the calling thread, and for any other of which `has_this_thread` is true."""
        run = owner, threading.get_ident(), has_this_thread
        with self._lock:
            if not self._runs:
                self._patch()
            self._runs, self._process = [run, *self._runs], os.getpid()
        yield
        with self._lock:
            self._runs = [each for each in self._runs if each is not run]
            if not self._runs:
                self._restore()

    def owner(self) -> T | None:
        """Who has taken over for the calling thread. Nobody has in a child that a run forked."""
        for owner, thread, has_this_thread in self._runs:
            if thread == threading.get_ident() or has_this_thread():
                return owner if os.getpid() == self._process else None
        return None


class Patches:
    """Wraps attributes of modules and classes, and puts them back."""

    def __init__(self) -> None:
        self._originals: list[tuple[object, str, object]] = []

    def wrap(self, owner: object, name: str, wrapper_of: Callable[[Any], Any]) -> None:
        # A test that patches it during a run puts our wrapper back afterwards.
        held = getattr(owner, name)
        if type(left := getattr(held, _REPLACED, None)) is tuple and left[0] is held:
            _put(owner, name, left[1])
        original = vars(owner).get(name, _MISSING)
        wrapper = wrapper_of(getattr(owner, name))
        setattr(wrapper, _REPLACED, (wrapper, original))  # `functools.wraps` may copy this.
        self._originals.append((owner, name, original))
        setattr(owner, name, wrapper)

    def restore(self) -> None:
        while self._originals:
            _put(*self._originals.pop())


def _put(owner: object, name: str, value: object) -> None:
    delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
