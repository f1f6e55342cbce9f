"""The exception for a task whose call went wrong on its way to another process, there, or back."""

from typing import Any

from millstream.base.errors import DTypeError
from millstream.streams.engine.failure import set_cause
from millstream.streams.remote.replies import Reply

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


def replied(name: str, how: int, reply: Any) -> BaseException:
    value, story = reply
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


def unloadable(name: str, error: Exception) -> DTypeError:
    return DTypeError(
        f"What {name!r} sent back from its process can't be unpickled here "
        f"({type(error).__name__}: {error}). Return plain data."
    )
