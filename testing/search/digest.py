"""Telling a program that has been mended from one that only goes another way.

A replay can take the steps that failed and yet pass, since the program may depend on addresses, the
hash seed or what an earlier run left. So a failure's schedule holds a digest of the program's code.

It covers what can be reached by name from the program's function, outside installed packages: other
functions, classes, flags, and the numbers of a `partial`. It leaves out whatever a run might
change. A change that it misses costs only a `ReplayDiverged`, whereas one that it imagined would
let a replay pass.
"""

import contextlib
import dis
import functools
import inspect
import sys
import zlib
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from millstream.testing.places import is_installed
from millstream.testing.run.stage import Surrounded

_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_Named: TypeAlias = Iterator[tuple[str, Any]]


def digest(program: object) -> int:
    """A number above 0, which is the same in every process."""
    codes = [each for _, each in _reach(program, set()) if type(each) is CodeType]
    steps = (step for code in codes for step in dis.get_instructions(code))
    variables = {step.argval for step in steps if step.opname in _STORES}
    facts = {fact for named in _reach(program, variables) if (fact := _fact(*named))}
    return zlib.crc32(ascii(sorted(facts)).encode()) % (2**21 - 1) + 1


def _reach(program: object, variables: set[str]) -> _Named:
    """All that the program refers to, each with its name, but not by way of these."""
    roots = program.functions() if isinstance(program, Surrounded) else [program]
    pending: list[tuple[str, object]] = [("", root) for root in roots]
    seen = set()
    while pending:
        name, value = pending.pop()
        if name not in variables:
            yield name, value
            if id(value) not in seen:
                seen.add(id(value))
                pending += _parts(value)


def _parts(value: Any) -> _Named:
    kind = type(value)  # A proxy may run code to answer `isinstance`.
    if kind is CodeType:
        yield from (("", each) for each in value.co_consts if type(each) is CodeType)
    elif kind is FunctionType:
        yield from _used_by(value)
    elif kind is functools.partial:
        yield from ((str(at), each) for at, each in enumerate((value.func, *value.args)))
        yield from value.keywords.items()
    elif kind in (MethodType, staticmethod, classmethod):
        yield from (("", value.__func__), ("", getattr(value, "__self__", None)))
    elif kind is property:
        yield from (("", value.fget), ("", value.fset))
    elif not issubclass(kind, type):
        yield from (("", kind), ("", inspect.getattr_static(value, "__wrapped__", None)))
    elif _is_own(sys.modules.get(value.__module__)):
        yield from (("", base) for base in value.__bases__)
        yield from ((name, each) for name, each in vars(value).items() if not _is_plain(each))


def _used_by(function: FunctionType) -> _Named:
    code, named = function.__code__, dict(vars(function))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            named[name] = cell.cell_contents
    if _is_foreign(function.__globals__):  # It may be a decorator's wrapper.
        yield from ((name, each) for name, each in named.items() if type(each) is FunctionType)
        return
    yield "", code
    named |= {str(at): each for at, each in enumerate(function.__defaults__ or ())}
    named |= function.__kwdefaults__ or {}
    yield from ((name, each) for name, each in named.items() if not _is_number(each))
    names = set(_names(code))
    spaces = [function.__globals__]
    for space in spaces:
        for name in names & space.keys():
            each = space[name]
            if not _is_number(each):
                yield name, each
            if type(each) is ModuleType and _is_own(each):
                spaces += [] if any(vars(each) is other for other in spaces) else [vars(each)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names(constant)


def _is_own(module: ModuleType | None) -> bool:
    return module is not None and not _is_foreign(vars(module))


def _is_foreign(space: dict[str, Any]) -> bool:
    package = str(space.get("__name__")).partition(".")[0]
    is_known = package == "millstream" or package in sys.stdlib_module_names
    return is_known or is_installed(str(space.get("__file__")))


def _is_plain(value: object) -> bool:
    """A string may be a path, or have come out of a set, and so differ between processes."""
    return type(value) in (bool, int, float)


def _is_number(value: object) -> bool:
    """One that a function finds around it may have been computed, from an address say."""
    return type(value) in (int, float)


def _fact(name: str, value: object) -> str | None:
    if type(value) is not CodeType:
        return f"{name} = {value!r}" if _is_plain(value) else None
    # A frozenset's order depends on the hash seed, and a code object shows its address.
    constants = [
        sorted(map(repr, each)) if type(each) is frozenset else each
        for each in value.co_consts
        if type(each) is not CodeType
    ]
    return repr((value.co_code, value.co_names, constants))
