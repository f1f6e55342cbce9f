"""The pickles of a script's own functions, which travel by value and are slow to make.

One is reused while nothing that is in it can have changed: the function has no closure, and its
defaults and the globals that it names are the same modules, numbers and strings as before.
"""

import operator
import sys
import weakref
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_FIXED = frozenset({ModuleType, CodeType, bool, bytes, float, int, str, type(None)})

_known: weakref.WeakKeyDictionary[FunctionType, tuple[list[str], list[Any], int, bytes]] = (
    weakref.WeakKeyDictionary()
)


def pickle_of(function: FunctionType) -> bytes | None:
    """None if it is no such function."""
    if function.__module__ != "__main__" or function.__closure__ or function.__dict__:
        return None
    names, old, modules, data = _known.get(function) or (_names(function.__code__), [], 0, b"")
    parts = [function.__code__, function.__kwdefaults__, *(function.__defaults__ or ())]
    parts += map(function.__globals__.get, names)
    # The pickle also names the submodules that had been imported.
    if (
        modules == len(sys.modules)
        and len(parts) == len(old)
        and all(map(operator.is_, parts, old))
    ):
        return data
    if not _FIXED.issuperset(map(type, parts)) or (old and old[0] is not parts[0]):
        return None
    data = bytes(cloudpickle.dumps(function))
    _known[function] = names, parts, len(sys.modules), data
    return data


def _names(code: CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *[name for each in inner for name in _names(each)]]
