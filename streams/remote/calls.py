"""In a worker process: from a request to the call that it asks for, and from a value to a reply."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from millstream.streams.remote import generators, namespace, state
from millstream.streams.remote.channel import Message
from millstream.streams.remote.pickles import open_request
from millstream.streams.remote.replies import Call

_SCALARS = frozenset({bool, float, int, type(None)})


def open_call(loaded: object) -> Call:
    function, args, kwargs, only_read, errstate, through = open_request(loaded)
    if type(function) is str:
        function = namespace.defined(function)
    call = functools.partial(
        through or generators.call, functools.partial(function, *args, **kwargs)
    )
    context = state.current.context.copy()
    if errstate is not None:
        context.run(_set_errstate, *errstate)
    return functools.partial(context.run, call), only_read


def _set_errstate(modes: dict[str, Any], callback: Callable[..., object] | None) -> None:
    import numpy as np

    np.seterr(**modes)
    np.seterrcall(callback)


def pack_reply(value: object, only_read: Sequence[Any]) -> Message:
    message = Message()
    if type(value) in _SCALARS:
        message.write(pickle.dumps(value, 5))
        message.is_plain = True
    else:
        pickler = namespace.ReplyPickler(message, message.is_in_band)
        pickler.dump_reply(value, only_read)
        message.is_plain = pickler.is_plain
    return message
