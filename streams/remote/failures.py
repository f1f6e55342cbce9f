"""The exception for a task whose call went wrong on its way to another process, there, or back."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

from millstream.base.errors import DeviceError, DTypeError, WorkerDied
from millstream.streams.engine.failure import set_cause
from millstream.streams.remote.replies import RETURNED, Reply

_PROBLEMS: dict[int, str] = {
    Reply.BAD_CALL: "The worker process can't unpickle the call of {name} ({error}). Define what "
    "it uses in a module on sys.path, in the main script, or inside a function.",
    Reply.BAD_RESULT: "The result of {name} can't be pickled to leave its process ({error}). "
    "Return plain data.",
    Reply.BAD_EXCEPTION: "{name} raised an exception that can't be pickled to leave its process "
    "({error}). Catch it there, and raise one that holds plain data.",
    Reply.COROUTINE: "{name} returned a coroutine in another process, where nothing awaits it. "
    "Submit it to a stream or a queue that has no executor.",
}


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in another process."""


def result_of(name: str, how: int, load: Callable[[], Any]) -> Any:
    """What the call of that name has returned. If it has not, this raises."""
    try:
        value = load()
    except DeviceError:
        raise
    except Exception as error:
        raise DTypeError(
            f"What {name!r} sent back from its process can't be unpickled here "
            f"({type(error).__name__}: {error}). Return plain data."
        ) from error
    if how == RETURNED:
        return value
    try:
        raise _exception(name, how, *value)
    finally:
        del value  # The traceback holds this frame.


def _exception(name: str, how: int, value: Any, story: str) -> BaseException:
    error: BaseException = value
    if how != Reply.RAISED:
        error = DTypeError(_PROBLEMS[how].format(name=repr(name), error=value))
    if story:
        set_cause(error, RemoteTraceback(f"in the worker process\n{story}"))
    return error


def unpicklable(name: str, error: Exception) -> DTypeError:
    return DTypeError(
        f"The call of {name!r} can't be pickled to go to another process "
        f"({type(error).__name__}: {error}). Pass plain data, and make the rest over there."
    )


@contextlib.contextmanager
def pickling(name: str) -> Iterator[None]:
    """Around the pickling of the call of that name."""
    try:
        yield
    except Exception as error:
        raise unpicklable(name, error) from error


def death(name: str | None, status: int) -> WorkerDied:
    """Of the process that ran the call of that name, or else of one that was starting."""
    if status >= 0:
        how = f"exited with status {status}"
    else:
        known = {each.value: f"{each.name} (signal {each.value})" for each in signal.Signals}
        how = f"was killed by {known.get(-status, f'signal {-status}')}"
    hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
    if name is None:
        return WorkerDied(f"A worker process {how} as it started.{hint} See its standard error.")
    return WorkerDied(f"The process that ran {name!r} {how}.{hint} A new one takes its place.")
