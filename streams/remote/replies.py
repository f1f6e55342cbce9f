"""In another process: making a call, and pickling whatever comes of it."""

import contextlib
import enum
import pickle
import traceback
from collections.abc import Callable
from types import CoroutineType
from typing import Any, TypeVar

import cloudpickle

from millstream.streams.remote.pickles import take_call

Packed = TypeVar("Packed")

RETURNED = 0


class Reply(enum.IntEnum):
    """A tag other than `RETURNED`. It comes with an exception, and its traceback's text."""

    RAISED = enum.auto()
    BAD_CALL = enum.auto()  # It could not be unpickled. From here on, the exception is a text.
    BAD_RESULT = enum.auto()
    BAD_EXCEPTION = enum.auto()
    COROUTINE = enum.auto()


def answer(
    load: Callable[[bytes], object], data: bytes, pack: Callable[[object], Packed]
) -> tuple[int, Packed]:
    how, value = _call(load, data)
    try:
        return how, pack(value)
    except BaseException as error:
        return Reply.BAD_RESULT.value, pack((_summary(error), ""))


def _call(load: Callable[[bytes], object], data: bytes) -> tuple[int, Any]:
    try:
        function, args, kwargs = take_call(load(data))
    except BaseException as error:
        return Reply.BAD_CALL.value, (_summary(error), _story(error))
    try:
        result = function(*args, **kwargs)
    except BaseException as error:
        sent = _portable(error)
        if sent is None:
            return Reply.BAD_EXCEPTION.value, (_summary(error), _story(error))
        return Reply.RAISED.value, (sent, _story(error))
    if type(result) is CoroutineType:
        result.close()
        return Reply.COROUTINE.value, ("", "")
    return RETURNED, result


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


def _rebuild(kind: type[BaseException], args: tuple[object, ...], fields: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    for name, value in {"args": args, **fields}.items():
        object.__setattr__(error, name, value)
    return error


def _summary(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


def _story(error: BaseException) -> str:
    below_call = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, below_call)).rstrip()
