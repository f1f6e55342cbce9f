"""cloudpickle, with care for what a script or a notebook defines, which travels by value.

Such a class comes back by name. By value, it would overwrite the methods of the original.

Such a function is slow to pickle. So its pickle is reused while nothing in it can have changed: it
has no closure, and its defaults and the globals that it names are the same modules and scalars.
"""

import operator
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_FIXED = frozenset({ModuleType, CodeType, bool, bytes, float, int, str, type(None)})

_pickles = weakref.WeakKeyDictionary[FunctionType, tuple[list[str], list[Any], int, bytes]]()
_sent = weakref.WeakValueDictionary[bytes, type]()  # Classes, by the names that they went under.
_names = weakref.WeakKeyDictionary[type, bytes]()
_received = weakref.WeakKeyDictionary[type, bytes]()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    _called: object = None
    _classes: list[tuple[type, bytes]] | None = None  # Those of a call that go by value.

    def dump_call(self, function: object, args: object, kwargs: object) -> None:
        """For `take_call`. The list of classes fills as the parts before it are pickled."""
        self._called, self._classes = function, []
        self.dump((args, kwargs, function, self._classes))

    def reducer_override(self, value: object) -> Any:
        if value is self._called and type(value) is FunctionType:
            # With another function of the script among its arguments, they must share globals.
            if not self.globals_ref and (data := _reusable_pickle(value)) is not None:
                return pickle.loads, (data,)
        elif isinstance(value, type):
            if self._classes is None and value in _received:
                return _sent_class, (_received[value],)
            reduced = super().reducer_override(value)
            if self._classes is not None and reduced is not NotImplemented:
                name = _names.setdefault(value, os.urandom(16))
                _sent[name] = value
                self._classes.append((value, name))
            return reduced
        return super().reducer_override(value)


def take_call(loaded: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    args, kwargs, function, classes = loaded
    if classes:
        _received.update(classes)
    return function, args, kwargs


def _sent_class(name: bytes) -> type:
    return _sent[name]


def _reusable_pickle(function: FunctionType) -> bytes | None:
    if function.__module__ != "__main__" or function.__closure__ or function.__dict__:
        return None
    names, old, modules, data = _pickles.get(function) or (_named(function.__code__), [], 0, b"")
    parts = [function.__code__, function.__kwdefaults__, *(function.__defaults__ or ())]
    parts += map(function.__globals__.get, names)
    # The pickle also names the submodules that had been imported.
    if (modules, len(parts)) == (len(sys.modules), len(old)) and all(map(operator.is_, parts, old)):
        return data
    if not _FIXED.issuperset(map(type, parts)) or (old and old[0] is not parts[0]):
        return None
    data = bytes(cloudpickle.dumps(function))
    _pickles[function] = names, parts, len(sys.modules), data
    return data


def _named(code: CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *[name for each in inner for name in _named(each)]]
