"""A worker process's whole life: take a request, carry it out, and send back what came of it."""

import contextlib
import fcntl
import functools
import importlib
import os
import select
import signal
import socket
import sys
import threading
import time

from millstream.base import host
from millstream.streams.remote import namespace, state
from millstream.streams.remote.arena import current_core
from millstream.streams.remote.calls import open_call, pack_reply
from millstream.streams.remote.channel import Channel, Frame, Message, Tag
from millstream.streams.remote.generators import Unwound
from millstream.streams.remote.relay import Relay
from millstream.streams.remote.replies import Call, Reply, answer
from millstream.streams.remote.settings import Follower

UNWIND = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
SIGNALS = (signal.SIGINT, signal.SIGTERM, UNWIND)
"""A worker starts with these blocked. The first two are its parent's to act on."""

# While calls follow each other within this many seconds, the process looks for the next one instead
# of sleeping, since waking up costs more than a small call.
_BRISK = 300e-6
_TINY = 150e-6  # From one request to the next.


def serve(descriptor: int, lifeline: int) -> None:
    _die_with_parent(lifeline)
    os.set_inheritable(descriptor, False)
    with contextlib.suppress(EOFError, ConnectionError, Unwound):
        _Server(Channel(socket.socket(fileno=descriptor))).serve()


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


class _Server:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._settings = Follower()
        self._relay = Relay(channel)
        self._is_calling = self._is_unwinding = False
        self._poller = select.poll()
        self._poller.register(channel.descriptor, select.POLLIN)
        self._is_brisk = False
        self._received = 0.0  # When the last request came.

    def serve(self) -> None:
        self._relay.install()
        host.cancel_requested = self._cancel_requested
        # A child that a call has forked goes on seeing the arena that its arguments are in.
        os.register_at_fork(after_in_parent=self._channel.give_up_arena, after_in_child=self._leave)
        for number in SIGNALS:  # An ignored signal would be ignored by the programs that it runs.
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        while not self._is_unwinding:
            self._answer()

    def _answer(self) -> None:
        frame = self._receive()
        if frame.tag == Tag.CANCEL:  # Its call had just returned.
            return
        self._is_calling = is_call = frame.tag == Tag.CALL
        load = self._call if is_call else self._preparation
        how, message = answer(functools.partial(load, frame), pack_reply)
        self._is_calling = False
        try:  # The process may be killed at any time.
            sys.stdout.flush()
            sys.stderr.flush()
        except (AttributeError, OSError, ValueError):
            pass
        if not self._is_unwinding:
            self._reply(how, message)

    def _receive(self) -> Frame:
        deadline = time.perf_counter() + _BRISK
        while (frame := self._channel.take()) is None:
            while self._is_brisk and not self._poller.poll(0) and time.perf_counter() < deadline:
                os.sched_yield()
            self._channel.read()
        before, self._received = self._received, time.perf_counter()
        self._is_brisk = self._received < deadline
        # Only while the calls are so small that the loop has as much to do as a worker has.
        if self._received - before < _TINY and 0 <= self._channel.their_core == current_core():
            _leave_core(self._channel.their_core)
        return frame

    def _reply(self, how: int, message: Message) -> None:
        try:
            self._channel.send(how, message)
        except RuntimeError as error:  # A DeviceError: there is no room for it.
            self._channel.send(Reply.RAISED, pack_reply((error, ""), ()))

    def _call(self, frame: Frame) -> Call:
        return open_call(frame.load())

    def _preparation(self, frame: Frame) -> Call:
        if frame.tag == Tag.ASSIGN:
            namespace.assign_all(frame.load_with)
            return bool, ()
        settings, modules = frame.load()
        self._settings.follow(settings)
        with self._relay.importing():
            state.current.context.run(_import_modules, modules)
        if modules:  # One may have set a level as it was imported, which the parent has changed.
            self._settings.set_levels(settings.levels)
        return bool, ()

    def _cancel_requested(self) -> bool:
        """The parent sends nothing else during a call."""
        return self._is_unwinding or (self._is_calling and self._channel.has_news())

    def _on_signal(self, number: int, frame: object) -> None:
        if number == UNWIND and not self._is_unwinding:
            self._is_unwinding = True
            raise Unwound

    def _leave(self) -> None:
        """In a call's own child. Its copy of the socket would hide this process's death."""
        self._channel.close()
        host.cancel_requested = bool
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _import_modules(names: list[str]) -> None:
    """One that fails is left for the call that needs it to report."""
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def _leave_core(core: int) -> None:
    """Workers that poll look busy, so the system would leave this one on the event loop's core."""
    with contextlib.suppress(OSError):
        if others := (allowed := os.sched_getaffinity(0)) - {core}:
            os.sched_setaffinity(0, others)
            os.sched_setaffinity(0, allowed)
