"""Pickling a call for a worker process."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from millstream.streams.core import name_of
from millstream.streams.engine.failure import add_note
from millstream.streams.remote import generators
from millstream.streams.remote.arrays import HostArray, Placed
from millstream.streams.remote.channel import Message
from millstream.streams.remote.failures import pickling
from millstream.streams.remote.options import Processes
from millstream.streams.remote.pickles import LARGE, is_importable, is_numpys, plain_request
from millstream.streams.remote.script import Needs, ScriptPickler, name_in_script
from millstream.streams.remote.versions import Script

Errstate: TypeAlias = tuple[Any, Any] | None
"""What `np.geterr` and `np.geterrcall` give, unless that is the default."""


_SCALARS = frozenset({bool, float, int, type(None)})


class Request(NamedTuple):
    function: Callable[..., object]
    args: Sequence[object] = ()
    kwargs: dict[str, object] = {}  # noqa: RUF012
    only_read: Sequence[HostArray] = ()
    errstate: Errstate = None
    through: Callable[..., object] | None = None  # What the worker gives the call to, to be made.


class Packed(NamedTuple):
    message: Message
    needs: Needs
    placed: Sequence[Placed]  # The arrays that it may write.

    def copy_back(self) -> None:
        for each in self.placed:
            if (raw := self.message.written[each.span.buffer]) is not None:
                each.copy_back(raw)


def pack(request: Request, written: Sequence[HostArray] = ()) -> Packed:
    message = Message()
    pickler = ScriptPickler(message, message.is_in_band)
    pickler.lend(written, request.only_read)
    placed = [pickler.placed[id(array)] for array in written if array.nbytes]
    message.written = dict.fromkeys(each.span.buffer for each in placed)
    pickler.dump_request(tuple(request))
    return Packed(message, pickler.needs, placed)


def initialize(options: Processes, number: int, call: Callable[[Packed, str], object]) -> None:
    """Have a new worker run its initializer, if it has one. `call` is also given the name."""
    if (initializer := options.initializer) is None:
        return
    name = name_of(initializer)
    try:
        with pickling(name):
            packed = pack(Request(initializer, options.initargs, through=generators.initialize))
        call(packed, name)
    except Exception as error:
        add_note(error, f"in the initializer of worker process {number}")
        raise


def pack_if_quick(request: Request, script: Script) -> Message | None:
    """On the event loop. None if the worker lacks something that it needs, or if it is large, or
    if pickling it would run the program's code."""
    function, args, kwargs, _, errstate, through = request
    message = _SmallMessage()
    try:
        # The commonest calls need no pickler of ours, which costs more than all the rest.
        is_common = not (kwargs or errstate or through) and all(map(_is_scalar, args))
        if is_common and (reference := script.reference(function)) is not None:
            message.write(plain_request((reference, *request[1:])))
            return message
        pickler = _QuickPickler(message)
        pickler.dump_request(tuple(request))
    except Exception:  # Any other than `_Slow` will come again, and be reported then.
        return None
    return message if script.has(pickler.needs) else None


def _is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) in (str, bytes) and len(value) < LARGE)


class _Slow(Exception):
    pass


class _SmallMessage(Message):
    __slots__ = ()

    def write(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        self.nbytes += len(chunk)
        if self.nbytes >= LARGE:
            raise _Slow


class _QuickPickler(ScriptPickler):
    def reducer_override(self, value: Any) -> Any:
        if is_importable(value):
            self.needs.modules.add(value.__module__)
            return NotImplemented
        if type(value) is np.ndarray:
            is_quick = value.nbytes < LARGE
        else:
            is_known = type(value) is functools.partial or is_numpys(value)
            is_quick = is_known or name_in_script(value) is not None
        if not is_quick:
            raise _Slow
        return super().reducer_override(value)
