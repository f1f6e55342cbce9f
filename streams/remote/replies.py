"""In another process: making a call, and pickling whatever comes of it."""

import enum
import io
import pickle
import traceback
from collections.abc import Callable, Sequence
from types import CoroutineType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from millstream.streams.remote.namespace import explain
from millstream.streams.remote.pickles import Pickler, open_request

Packed = TypeVar("Packed")

Call: TypeAlias = tuple[Callable[[], object], Sequence[Any]]
"""What is to be called, and the arrays of the buffers that it only reads."""

RETURNED = 0


class Reply(enum.IntEnum):
    """A tag other than `RETURNED`. It comes with an exception, and its traceback's text."""

    RAISED = enum.auto()
    BAD_CALL = enum.auto()  # It could not be unpickled. From here on, the exception is a text.
    BAD_RESULT = enum.auto()
    BAD_EXCEPTION = enum.auto()
    COROUTINE = enum.auto()


def answer(
    load: Callable[[], Call], pack: Callable[[object, Sequence[Any]], Packed]
) -> tuple[int, Packed]:
    try:
        call, only_read = load()
    except BaseException as error:
        return Reply.BAD_CALL, pack((_summary(error), _story(error)), ())
    try:
        result = call()
    except BaseException as error:
        explain(error)
        try:
            return Reply.RAISED, pack((error, _story(error)), only_read)
        except Exception:
            return Reply.BAD_EXCEPTION, pack((_summary(error), _story(error)), ())
    if type(result) is CoroutineType:
        result.close()
        return Reply.COROUTINE, pack(("", ""), ())
    try:
        return RETURNED, pack(result, only_read)
    except Exception as error:
        return Reply.BAD_RESULT, pack((_summary(error), ""), ())


def _summary(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


def _story(error: BaseException) -> str:
    """Its traceback, from where our own frames end."""
    link = error.__traceback__
    while link is not None and link.tb_frame.f_globals.get("__package__") == __package__:
        link = link.tb_next
    return "".join(traceback.format_exception(type(error), error, link)).rstrip()


# The rest is for a caller's executor, which has its own way to carry a call and its result.


class Pickled(NamedTuple):
    how: int
    data: bytes


def answer_pickled(data: bytes) -> Pickled:
    how, reply = answer(lambda: open_request(pickle.loads(data)), _pack)
    return Pickled(int(how), reply)


def with_written(call: Callable[[], object], written: list[Any]) -> tuple[object, list[Any]]:
    return call(), written


def _pack(value: object, only_read: Sequence[Any]) -> bytes:
    Pickler(file := io.BytesIO()).dump_reply(value, only_read)
    return file.getvalue()
