"""What is known about code that isn't the program's own, so that it needn't be looked into.

Code is *trusted* if its result depends only on what it is given. It may call any of that, and read
any attribute of its own classes' objects. Output counts as trusted, since it bears on no result.
"""

import _thread
import array
import collections
import datetime
import decimal
import functools
import gc
import logging
import operator
import pathlib
import random
import re
import struct
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.kernels.graphs.guards.libraries import SCIKIT_LEARN

_OURS = "millstream"
_TRUSTED = (
    *("_abc", "_bisect", "_collections", "_collections_abc", "_functools", "_heapq", "_operator"),
    *("_struct", "_warnings", "abc", "argparse", "attr", "attrs", "bisect", "builtins", "cmath"),
    *("collections", "contextlib", "copy", "dataclasses", "datetime", "enum", "fractions"),
    *("functools", "heapq", "itertools", "json", "logging", "math", "ml_dtypes", "numbers"),
    *("numpy", "operator", "pprint", "re", "reprlib", "scipy.constants", "scipy.fft"),
    *("scipy.linalg", "scipy.signal", "scipy.special", "statistics", "string", "struct"),
    *("textwrap", "types", "typing", "typing_extensions", "warnings", "weakref", _OURS),
    *("array_api_compat", "array_api_extra", *SCIKIT_LEARN),
)
_OUTWARD = ("numpy.lib.npyio", "numpy.matlib", "numpy.random")  # They read files, or draw numbers.
_NOT_TRUSTED = (*_OUTWARD, "array_api_extra.testing", "millstream.demo")
_EXCEPTIONS = {  # The names, in trusted packages, of what looks or reaches beyond its arguments.
    "builtins": {
        *("__import__", "__subclasses__", "breakpoint", "eval", "exec", "globals", "id", "input"),
        "open",
    },
    "datetime": {"now", "today", "utcnow"},
    "numpy": {
        *("fromfile", "fromregex", "genfromtxt", "get_printoptions", "load", "loadtxt", "memmap"),
        *("open_memmap", "save", "savetxt", "savez", "savez_compressed", "tofile"),
    },
    "sklearn": {"quantile_transform"},
    "statistics": {"kde_random", "samples"},
    _OURS: {
        *("cancel", "cancel_requested", "cancelled", "describe", "done", "elapsed_time"),
        *("exception", "load_trace", "recordings", "result", "statistics", "summary", "tasks"),
    },
}
_REFLECTING = {
    "attrgetter",
    "delattr",
    "dir",
    "getattr",
    "hasattr",
    "methodcaller",
    "setattr",
    "vars",
}
_REFLECTING_PACKAGES = ("attr", "attrs", "copy", "dataclasses")

OUTPUT = {("sys", "stdout"), ("sys", "stderr")}

_PYTHONS_OWN = {name for kind in (dict, int, list, np.ndarray, property) for name in vars(kind)}
MAKING = frozenset({"__attrs_post_init__", "__init__", "__new__", "__post_init__"})
SHOWING = frozenset({"__format__", "__repr__", "__str__"})
COMPARING = frozenset({"__eq__", "__ge__", "__gt__", "__hash__", "__le__", "__lt__", "__ne__"})
OPERATORS = frozenset(
    {name for name in _PYTHONS_OWN if name.startswith("__")}
    | {"__call__", "__enter__", "__exit__", "__getattr__", "__missing__", "__next__", "keys"}
) - {
    *MAKING,
    *SHOWING,
    *("__delattr__", "__doc__", "__getnewargs__", "__getstate__", "__isabstractmethod__"),
    *("__name__", "__reduce__", "__reduce_ex__", "__setattr__", "__setstate__", "__sizeof__"),
}
"""The methods that Python or NumPy may call though no code names them."""

HARMLESS = frozenset({"__dict__", "__getattribute__", "__weakref__", *COMPARING, *SHOWING, *MAKING})
HARMLESS |= {"__delattr__", "__setattr__"}
"""Those that every object has, and that tell nothing of an extension's object."""

_CONSTANTS = (
    *(bool, bytes, complex, float, int, range, str, type(None), type(...), type(NotImplemented)),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, decimal.Decimal),
    *(re.Pattern, struct.Struct, types.CodeType, types.GenericAlias, types.UnionType),
    *map(type, (sys.float_info, sys.int_info, sys.version_info)),
)
_CONSTANT_TYPES = frozenset(_CONSTANTS)
DESCRIPTORS = (
    *(types.ClassMethodDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)
THREAD_LOCAL = _thread._local
PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.WindowsPath)
FILE_ACCESS = set(dir(pathlib.Path)) - set(dir(pathlib.PurePath))
LEVELS = ("disabled", "getEffectiveLevel", "isEnabledFor", "level")
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def _pairs(mapping: Any) -> list[Any]:
    base = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    factory = mapping.default_factory if isinstance(mapping, collections.defaultdict) else None
    return [factory, *[each for pair in base.items(mapping) for each in pair]]


def _members(base: Any) -> Callable[[Any], list[Any]]:
    return lambda container: list(base.__iter__(container))


CONTENTS: dict[type, Callable[[Any], list[Any]]] = {
    dict: _pairs,
    **{each: _members(each) for each in (collections.deque, frozenset, list, set, tuple)},
    **dict.fromkeys([array.array, bytearray, memoryview], lambda memory: [bytes(memory)]),
    **dict.fromkeys(
        [
            *(classmethod, functools.partial, property, slice, staticmethod, types.CellType),
            *(operator.attrgetter, operator.itemgetter, operator.methodcaller),
            *(types.MappingProxyType, type({}.items()), type({}.keys()), type({}.values())),
            type(functools.cache(len)),
        ],
        gc.get_referents,
    ),
}
"""Built-in classes whose objects hold others, and how to list those."""

_TRANSPARENT = frozenset(
    {
        *(*_CONSTANTS, *CONTENTS, collections.OrderedDict, collections.defaultdict, np.ndarray),
        *(object, type, types.SimpleNamespace, typing.Generic, typing.TypeVar),
        *(_thread._local, _thread.LockType, _thread.RLock),
        type(vars(collections.namedtuple("Pair", "first"))["first"]),
    }
)
_IMMUTABLE_TYPE = 1 << 8  # Among a class's flags. No class that is written in Python has it.


def is_constant(value: object) -> bool:
    if isinstance(value, np.generic):
        return not isinstance(value, np.void)  # That may be a view of an array's row.
    return type(value) in _CONSTANT_TYPES or isinstance(value, np.dtype)


def module_of(value: object) -> str:
    """Where a function or a class was written, whatever it says itself. Empty if unknown."""
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    module = str(getattr(value, "__module__", None) or "")
    if not isinstance(value, type) or value.__flags__ & _IMMUTABLE_TYPE:
        return module
    # A class that a program has made with `make_dataclass`, say, bears the name of `types`.
    is_there = getattr(sys.modules.get(module), "__dict__", {}).get(value.__name__) is value
    return module if is_there or module.partition(".")[0] == _OURS else ""


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(tuple(f"{each}." for each in packages))


@functools.lru_cache(maxsize=1024)
def is_trusted(module: str) -> bool:
    return _is_within(module, _TRUSTED) and not _is_within(module, _NOT_TRUSTED)


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == _OURS and is_trusted(module)


def is_opaque(module: str) -> bool:
    """Whether its code would only lead to a call of the system, or to a source of entropy."""
    standard = module.partition(".")[0] in sys.stdlib_module_names
    return (standard or _is_within(module, _OUTWARD)) and not is_trusted(module)


def exceptions(module: str) -> set[str]:
    """The names in a trusted module that are not to be trusted."""
    return _EXCEPTIONS.get(module.partition(".")[0], set())


def reflects(module: str, name: str) -> bool:
    """Whether a trusted function may use any attribute of what it is given."""
    return name in _REFLECTING or _is_within(module, _REFLECTING_PACKAGES)


def is_transparent(kind: type) -> bool:
    """Whether a class is trusted, and all the state that it gives its objects can be seen."""
    if kind in _TRANSPARENT or (issubclass(kind, BaseException) and kind.__module__ == "builtins"):
        return True
    return is_trusted(module_of(kind)) and not kind.__flags__ & _IMMUTABLE_TYPE


def levels_of(log: Any) -> object:
    """What decides which records a logger, or an adapter of one, lets through."""
    while isinstance(log, logging.LoggerAdapter):
        log = log.logger
    return log.level, log.getEffectiveLevel(), log.disabled, log.manager.disable


def state_of(generator: Any) -> object:
    """Of a random generator, in a form that `==` compares."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _comparable(generator.get_state(legacy=False))
    bits = generator.bit_generator
    return _comparable(bits.state), getattr(bits.seed_seq, "n_children_spawned", None)


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return [_comparable(each) for each in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
