"""A worker process's whole life: take a call, make it, and send back what came of it."""

import contextlib
import fcntl
import os
import select
import signal
import sys
import threading
import time

from millstream.streams.remote.channel import Channel, Message
from millstream.streams.remote.replies import answer

# While calls follow each other within this many seconds, the process looks for the next one instead
# of sleeping, since waking up costs more than a small call.
_BRISK = 300e-6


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
    how, message = answer(channel.load, data, Message.of_reply)
    try:  # The process may be killed at any time.
        sys.stdout.flush()
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):
        pass
    channel.send(message, how)
