"""What the whole process shares, such as its clocks, taken over for the threads of a run."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")

_MISSING: Any = object()
_REPLACED = "_millstream_replaced"


class Change(Protocol):
    def apply(self) -> None: ...

    def restore(self) -> None: ...


class Patch:
    """Puts a wrapper in the place of an attribute of a module or a class.

    `wrapper_of` gets the attribute, if there is one. Its wrapper serves run after run, until
    somebody replaces what it wraps.
    """

    def __init__(self, owner: object, name: str, wrapper_of: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._wrapper_of = owner, name, wrapper_of
        self._wrapped = self._wrapper = object()
        self._original = _MISSING  # The owner's own, where `_wrapped` may be inherited.

    def apply(self) -> None:
        owner, name = self._owner, self._name
        if (held := getattr(owner, name, _MISSING)) is not self._wrapped:
            # A test that patches it during a run puts our wrapper back afterwards.
            if type(left := getattr(held, _REPLACED, None)) is tuple and left[0] is held:
                self._original = left[1]
                self._put_back()
            self._wrapped = getattr(owner, name, _MISSING)
            self._original = vars(owner).get(name, _MISSING)
            self._wrapper = wrapper = self._wrapper_of(self._wrapped)
            setattr(wrapper, _REPLACED, (wrapper, self._original))  # `functools.wraps` may copy it.
        setattr(owner, name, self._wrapper)

    def restore(self) -> None:
        # A test may have undone a patch of its own that was beneath ours, and so ours too.
        if vars(self._owner).get(self._name) is self._wrapper:
            self._put_back()

    def _put_back(self) -> None:
        if self._original is _MISSING:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)


class Takeover(Generic[T]):
    """Keeps some changes in place while any run needs them. Runs on two threads may overlap."""

    def __init__(self, *changes: Change) -> None:
        self.changes = changes
        self.lock = threading.Lock()
        self.claims: tuple[_Claim[T], ...] = ()  # Newest first. Replaced under the lock.

    def by(self, owner: T, has_this_thread: Callable[[], bool] = bool) -> "_Claim[T]":
        """For the calling thread, and for any other of which `has_this_thread` is true."""
        return _Claim(self, owner, has_this_thread)

    def owner(self) -> T | None:
        """Who has taken over for the calling thread. Nobody has in a child that a run forked."""
        for claim in self.claims:
            if claim.thread == threading.get_ident() or claim.has_this_thread():
                return claim.owner if os.getpid() == claim.process else None
        return None


class _Claim(Generic[T]):
    def __init__(self, takeover: Takeover[T], owner: T, has_thread: Callable[[], bool]) -> None:
        self._takeover, self.owner, self.has_this_thread = takeover, owner, has_thread
        self.thread, self.process = threading.get_ident(), os.getpid()

    def __enter__(self) -> None:
        takeover = self._takeover
        with takeover.lock:
            if not takeover.claims:
                for change in takeover.changes:
                    change.apply()
            takeover.claims = self, *takeover.claims

    def __exit__(self, *exc_info: object) -> None:
        takeover = self._takeover
        with takeover.lock:
            place = takeover.claims.index(self)
            takeover.claims = takeover.claims[:place] + takeover.claims[place + 1 :]
            if not takeover.claims:
                for change in takeover.changes:
                    change.restore()


class Diversion:
    """Has a native module divert some builtin functions from within, to a function of ours."""

    def __init__(self, module: Any, to: Callable[..., object]) -> None:
        self._module, self._to = module, to

    def apply(self) -> None:
        self._module.divert(self._to)

    def restore(self) -> None:
        self._module.restore()
