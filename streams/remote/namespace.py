"""The main script's globals, as a worker keeps them in its own `__main__`."""

import pickle
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from millstream.streams.remote import state
from millstream.streams.remote.pickles import Pickler, open_request

ABSENT = NotImplemented
"""The value of a global that the script lacks."""

Parts: TypeAlias = Mapping[int, object]
"""The objects in a value that other globals may share, by their ids in the parent."""

Address: TypeAlias = tuple[str, str, int]
"""A part's global, its attribute if that global is a class, and its id."""


class Assignment(NamedTuple):
    """Loading its pickle sets a global."""

    name: str
    value: object
    has_changed: bool
    parts: Mapping[str, Parts | None]  # None for an attribute that the worker is to keep.

    def __reduce__(self) -> tuple[Any, ...]:
        return _assign, tuple(self)


def _assign(name: str, value: object, has_changed: bool, parts: dict[str, Parts | None]) -> None:
    namespace, had = vars(state.current.main), state.current.parts
    had[name] = {
        attribute: had[name][attribute] if each is None else each
        for attribute, each in parts.items()
    }
    if callable(value) or type(value) is object:
        state.current.definitions[name] = value
    if value is ABSENT:
        namespace.pop(name, None)
    elif name.isidentifier() and (has_changed or name not in namespace):
        namespace[name] = value


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, address: Address) -> object:
        name, attribute, key = address
        return state.current.parts[name][attribute][key]


def assign_all(load: Callable[[type[pickle.Unpickler]], object]) -> None:
    """If one of the assignments fails to load, those before it are undone."""
    worker = state.current
    tables: list[dict[str, Any]] = [vars(worker.main), worker.definitions, worker.parts]
    copies = [table.copy() for table in tables]
    try:
        open_request(load(_Unpickler))
    except BaseException:
        for table, copy in zip(tables, copies, strict=True):
            for name in table.keys() - copy.keys():
                del table[name]
            table.update(copy)
        raise


class ReplyPickler(Pickler):
    """A sentinel of the script's goes back as the parent's own."""

    def reducer_override(self, value: Any) -> Any:
        for name, each in state.current.definitions.items() if type(value) is object else ():
            if each is value:
                return _global, (name,)
        return super().reducer_override(value)


def explain(error: BaseException) -> None:
    """Add a note to what a call has raised, if `apart` may be the cause."""
    is_apart = state.current.has_arrays_apart
    if is_apart and isinstance(error, ValueError) and "read-only" in str(error):
        error.add_note(
            "A global of the script's is a small slice of a huge array. A worker gets the slice "
            "without the rest, so both are read-only there. Make that slice a `.copy()`."
        )


# What the parent's pickles refer to.


def defined(name: str) -> Any:
    return state.current.definitions[name]


def method_of(name: str, method: str) -> object:
    return getattr(_global(name), method)


def new_function(code: CodeType, *rest: Any) -> FunctionType:
    return FunctionType(code, vars(state.current.main), *rest)


def adopt(instance: object, attributes: dict[str, Any]) -> None:
    object.__setattr__(instance, "__dict__", attributes)


def apart(make: Callable[..., Any], args: tuple[object, ...], contents: object = None) -> object:
    """An array that shares its memory in the parent, and here does not."""
    state.current.has_arrays_apart = True
    array = make(*args)
    if contents is not None:
        array.__setstate__(contents)
    array.flags.writeable = False
    return array


def _global(name: str) -> object:
    return vars(sys.modules["__main__"])[name]
