"""What surrounds a call: the device, stream, scope, span and task of its context."""

from collections.abc import Iterator
from contextvars import ContextVar
from threading import get_ident

from millstream.base import host
from millstream.base.contexts import bracket
from millstream.base.errors import UsageError
from millstream.streams.context import DeviceContext
from millstream.streams.core import BaseStream, entered
from millstream.streams.engine.core import current_body, current_owner, running
from millstream.streams.loop.current import current_bridge
from millstream.tracing.record import records
from millstream.tracing.record.spans import Span, current_span, still_open

current_device: ContextVar[DeviceContext | None] = ContextVar("millstream device", default=None)
"""For kernels that have no buffer to tell them."""

open_devices: list[DeviceContext] = []
"""Every device in the process that is open, oldest first."""


def make_last_resort(context: DeviceContext) -> None:
    """Have a kernel that names no device prefer any other to this one."""
    open_devices.remove(context)
    open_devices.insert(0, context)


def neighbours() -> list[DeviceContext]:
    """The open devices of this thread."""
    return [each for each in open_devices.copy() if each.engine.is_open and each.engine.is_home()]


def stream(context: DeviceContext | None = None) -> BaseStream:
    """The ambient stream if it is on that device, else the device's default stream."""
    if context is not None:
        return context.current_stream()
    innermost = entered.get()
    # On a worker that has opened a device of its own, it may be the submitter's stream.
    if innermost is not None and (innermost[0].context.engine.is_home() or not neighbours()):
        return innermost[0]
    context = current_device.get()
    if context is None or not (context.engine.is_open and context.engine.is_home()):
        context = _newest_device()  # As between a notebook's cells.
    return context.default_stream


def _newest_device() -> DeviceContext:
    if contexts := neighbours():
        return contexts[-1]
    raise UsageError(
        "No device is open on this thread. Use `async with ms.open_device():`, or pass stream=."
    )


def enter_stream(inner: BaseStream) -> None:
    entered.set((inner, entered.get()))


def leave_stream() -> None:
    innermost = entered.get()
    entered.set(None if innermost is None else innermost[1])


def clear() -> None:
    """Forget, in this context, whatever surrounded the code that made it."""
    for variable in (current_device, entered, current_owner, current_span, running, current_body):
        variable.set(None)


@bracket
def span(name: str) -> Iterator[None]:
    """Label the tasks submitted inside, for traces. Nested spans join as `outer/inner`."""
    outer, context = current_span.get(), current_device.get()
    # A task is still the work of its span, even if it runs after that has closed.
    task = running.get()
    within = outer if task is not None and not task.done else still_open(outer)
    if context is None:
        inner = Span(str(name), within)
    else:
        inner = Span(str(name), within, context.engine.origin.rank, context.engine.executor.clock)
    if records.active:
        inner.mark_caller()
        watch_this_loop()
        for log in records.active:
            log.open_spans[inner] = None
    current_span.set(inner)
    yield
    inner.close()
    for log in records.active:
        log.spans.append(inner)
        log.open_spans.pop(inner, None)
    current_span.set(outer)


def watch_this_loop() -> None:
    """Have the traces record the stalls of the event loop that is running this code, if any is."""
    try:
        bridge = current_bridge()
    except UsageError:
        return
    bridge.watch_for_stalls(get_ident())


def cancel_requested() -> bool:
    """Whether the task that is running this code has been asked to stop. False outside one."""
    node = running.get()
    return host.cancel_requested() if node is None else node.cancel_requested
