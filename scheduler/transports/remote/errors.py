"""An exception on its way to another rank: as plain data, from which nothing is imported or run."""

import contextlib
import sys
import traceback
from typing import Any, Literal, TypeAlias

import msgspec

from millstream.base.errors import CollectiveError
from millstream.streams.engine.failure import add_note, set_cause, summary
from millstream.streams.remote.failures import RemoteTraceback

_DEEPEST = 16  # Of containers in an argument, and of groups in a group.
_SEQUENCES = {"list": list, "tuple": tuple}


class Boxed(msgspec.Struct, array_like=True):
    """A plain value whose type MessagePack alone would lose."""

    kind: Literal["bytes", "dict", "list", "tuple"]
    items: "list[Plain]" = []
    data: bytes = b""


Plain: TypeAlias = bool | int | float | str | Boxed | None


class Described(msgspec.Struct, array_like=True):
    module: str
    name: str
    summary: str
    arguments: list[Plain]  # One that isn't plain comes as its text.
    attributes: dict[str, Plain]
    notes: list[str]
    traceback: str
    members: "list[Described]"  # Of a group.


def encodable(text: str) -> str:
    """A file's name may hold surrogates, which UTF-8 can't."""
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException, depth: int = 0) -> Described:
    kind, members, arguments = type(error), [], error.args
    if isinstance(error, BaseExceptionGroup):
        members = [describe(each, depth + 1) for each in error.exceptions if depth < _DEEPEST]
        arguments = (error.message,)
    elif isinstance(error, OSError):
        arguments = tuple(OSError.__reduce__(error)[1])  # Which adds its files' names.
    notes = getattr(error, "__notes__", None)
    return Described(
        encodable(str(kind.__module__)),
        kind.__qualname__,
        encodable(summary(error)),
        [_plain(each) for each in arguments],
        {name: _plain(each) for name, each in vars(error).items() if _is_ordinary(name)},
        [encodable(each) for each in notes if type(each) is str] if type(notes) is list else [],
        encodable("".join(traceback.format_tb(error.__traceback__))),
        members,
    )


def rebuild(described: Described, rank: int) -> BaseException:
    """Of its own class if this process has imported that, and otherwise a `CollectiveError`."""
    error = _of_its_class(described, rank)
    if error is None:
        error = CollectiveError(f"Rank {rank} raised {described.summary}")
    for note in described.notes:
        add_note(error, note)
    if described.traceback:
        set_cause(error, RemoteTraceback(f"on rank {rank}\n{described.traceback.rstrip()}"))
    return error


def _of_its_class(described: Described, rank: int) -> BaseException | None:
    kind: Any = sys.modules.get(described.module)
    for name in described.name.split("."):  # Not by `getattr`, with which a module may import.
        kind = getattr(kind, "__dict__", {}).get(name)
    if not (isinstance(kind, type) and issubclass(kind, BaseException)):
        return None
    with contextlib.suppress(Exception):  # The arguments may not suit it.
        arguments = [_unboxed(each) for each in described.arguments]
        if described.members:
            arguments.append([rebuild(each, rank) for each in described.members])
        # The class's own constructor is not run. It may do anything, and take other arguments.
        base: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
        error: BaseException = base.__new__(kind, *arguments)
        base.__init__(error, *arguments)
        attributes = described.attributes.items()
        vars(error).update(
            {name: _unboxed(each) for name, each in attributes if _is_ordinary(name)}
        )
        str(error)  # It raises if the class needs something that hasn't come.
        return error
    return None


def _is_ordinary(name: object) -> bool:
    return type(name) is str and name.isidentifier() and not name.startswith("__")


def _plain(value: Any, depth: int = 0) -> Plain:
    kind: Any = type(value)
    if value is None or kind in (bool, float) or (kind is int and value.bit_length() < 64):
        return value  # type: ignore[no-any-return]
    if kind is bytes:
        return Boxed("bytes", data=value)
    if kind in (dict, list, tuple) and depth < _DEEPEST:
        items = value.items() if kind is dict else value
        return Boxed(kind.__name__, [_plain(each, depth + 1) for each in items])
    try:
        return encodable(value if kind is str else repr(value))
    except Exception:
        return f"<{kind.__name__}>"


def _unboxed(value: Plain) -> Any:
    if not isinstance(value, Boxed):
        return value
    if value.kind == "bytes":
        return value.data
    return _SEQUENCES.get(value.kind, dict)(map(_unboxed, value.items))
