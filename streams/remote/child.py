"""A worker process's whole life: take a call, make it, and send back what came of it."""

import contextlib
import enum
import fcntl
import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
from typing import Any

import cloudpickle

from millstream.streams.remote.channel import Channel, Message

RETURNED = 0

# While calls follow each other within this many seconds, the process looks for the next one instead
# of sleeping, since waking up costs more than a small call.
_BRISK = 300e-6


class Reply(enum.IntEnum):
    """A tag other than `RETURNED`. It comes with an exception, and its traceback's text."""

    RAISED = enum.auto()
    BAD_CALL = enum.auto()  # It could not be unpickled here. The exception comes as text.
    BAD_RESULT = enum.auto()
    BAD_EXCEPTION = enum.auto()


def serve(descriptor: int, lifeline: int) -> None:
    _die_with_parent(lifeline)
    os.set_inheritable(descriptor, False)
    channel = Channel(descriptor)
    # A copy of this end in a function's own child would hide this process's death.
    os.register_at_fork(after_in_child=channel.close)
    poller, is_brisk = select.poll(), False
    poller.register(descriptor, select.POLLIN)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            deadline = time.perf_counter() + _BRISK
            while is_brisk and not poller.poll(0) and time.perf_counter() < deadline:
                os.sched_yield()
            data = channel.receive()[1]
            is_brisk = time.perf_counter() < deadline
            _answer(channel, data)
            del data


def _die_with_parent(lifeline: int) -> None:
    """Only the parent has the pipe's other end, which closes however the parent ends."""
    os.set_inheritable(lifeline, False)
    if hasattr(fcntl, "F_SETSIG"):  # The kernel then does it, even if a call never frees the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    # Elsewhere, and for a parent that has gone already.
    threading.Thread(target=watch, name="millstream-lifeline", daemon=True).start()


def _answer(channel: Channel, data: bytes) -> None:
    how, value = _call(channel, data)
    try:
        message = Message(value, True)
    except BaseException as error:
        how, message = Reply.BAD_RESULT, Message((_summary(error), ""), True)
    del value
    try:  # The process may be killed at any time.
        sys.stdout.flush()
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):
        pass
    channel.send(message, how)


def _call(channel: Channel, data: bytes) -> tuple[int, Any]:
    try:
        function, args, kwargs = channel.load(data)
    except BaseException as error:
        return Reply.BAD_CALL, (_summary(error), _story(error))
    try:
        return RETURNED, function(*args, **kwargs)
    except BaseException as error:
        sent = _portable(error)
        if sent is None:
            return Reply.BAD_EXCEPTION, (_summary(error), _story(error))
        return Reply.RAISED, (sent, _story(error))


def _portable(error: BaseException) -> object | None:
    """What unpickles as the exception. Of two forms, one that keeps its message comes first."""
    found = None
    for form in (error, _Rebuilt(error)):
        with contextlib.suppress(Exception):
            copy = pickle.loads(cloudpickle.dumps(form))
            if type(copy) is type(error):
                found = form if found is None else found
                if str(copy) == str(error):
                    return form
    return found


class _Rebuilt:
    """Pickles an exception whose `__init__` doesn't take its `args`, as pickle assumes it does."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        slots = [name for kind in type(error).__mro__ for name in vars(kind).get("__slots__", ())]
        fields = {name: getattr(error, name) for name in slots if not name.startswith("__")}
        return _rebuild, (type(error), error.args, {**fields, **vars(error)})


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    for name, value in {"args": args, **fields}.items():
        object.__setattr__(error, name, value)
    return error


def _summary(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


def _story(error: BaseException) -> str:
    below_call = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, below_call)).rstrip()
