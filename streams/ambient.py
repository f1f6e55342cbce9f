"""What surrounds a submit: the stream, scope and span, all in one context variable."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import attrs

from millstream.base.errors import UsageError

if TYPE_CHECKING:
    from millstream.streams.node import Node
    from millstream.streams.scope import Scope
    from millstream.streams.stream import Stream


@attrs.define(eq=False)
class Ambient:
    """Never changed once it is set, since child tasks share it."""

    stream: "Stream | None" = None
    outer_streams: "tuple[Stream | None, ...]" = ()
    scope: "Scope | None" = None
    span: str | None = None
    device: Any = None  # For kernels that have no buffer to tell them.
    running: "Node | None" = None  # The task whose user code this is.


_ambient = ContextVar("millstream", default=Ambient())  # noqa: B039
current = _ambient.get


open_devices: list[Any] = []
"""Every device in the process that is open, oldest first."""


def device() -> Any:
    """The device of this context. Failing that, as between a notebook's cells, the newest."""
    for candidate in (current().device, *reversed(open_devices)):
        if candidate is not None and candidate._core.thread == threading.get_ident():
            return candidate
    raise UsageError(
        "No device is open on this thread. Use `async with ms.open_device():`, or pass stream=."
    )


def clear() -> None:
    """Forget, in this context, whatever surrounded the code that made it."""
    _ambient.set(Ambient())


def update(**changes: Any) -> None:
    _ambient.set(attrs.evolve(current(), **changes))


def enter_stream(stream: "Stream") -> None:
    now = current()
    outer = (*now.outer_streams, now.stream)
    _ambient.set(Ambient(stream, outer, now.scope, now.span, now.device, now.running))


def leave_stream() -> None:
    now = current()
    stream, outer = now.outer_streams[-1], now.outer_streams[:-1]
    _ambient.set(Ambient(stream, outer, now.scope, now.span, now.device, now.running))


def enter_task(node: "Node") -> None:
    """Called in the task's own copy of its submitter's context, which ends with the task."""
    now = current()
    _ambient.set(Ambient(now.stream, (), now.scope, now.span, now.device, node))


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    """Label the tasks submitted inside, for traces. Nested spans join as `outer/inner`."""
    outer = current().span
    update(span=str(name) if outer is None else f"{outer}/{name}")
    try:
        yield
    finally:
        update(span=outer)


def cancel_requested() -> bool:
    """Whether the task that is running this code has been asked to stop. False outside one."""
    running = current().running
    return running is not None and running.cancel_requested
