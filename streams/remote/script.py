"""Pickling the main script's functions and classes, which a worker can't import.

A pickle refers by name to what the script defines at its top level, and so tells which globals it
needs. `versions` sends those, and `namespace` keeps them in the worker.
"""

import dis
import functools
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from millstream.streams.remote.namespace import ABSENT, defined, method_of, new_function
from millstream.streams.remote.pickles import (
    CACHED,
    MAINS,
    File,
    Pickler,
    goes_by_value,
    is_importable,
)

ByValue: TypeAlias = Mapping[str, Collection[str]]


class Needs:
    """What a worker must have, before it can load a pickle and use what is in it."""

    __slots__ = ("assigned", "held", "modules", "values")

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}  # Globals, as they now are in the parent.
        self.held: set[str] = set()  # Those that it holds, and does not just look up.
        self.assigned: set[str] = set()  # Those that its functions may assign.
        self.modules: set[str] = set()

    def add(self, name: str, value: object) -> None:
        if self.values.setdefault(name, value) is not value:
            raise pickle.PicklingError(f"Two scripts in one call both have a global {name!r}.")


class ScriptPickler(Pickler):
    """Pickles the script's definitions by name, but for those that are to go `by_value`.

    With each of those comes, if it is a class, the attributes that the worker has already.
    """

    def __init__(
        self,
        file: File,
        is_in_band: Callable[[pickle.PickleBuffer], bool] | None = None,
        by_value: ByValue | None = None,
    ) -> None:
        super().__init__(file, is_in_band)
        self.needs = Needs()
        self._by_value = by_value or {}

    def reducer_override(self, value: Any) -> Any:
        if (name := name_in_script(value)) is not None and name not in self._by_value:
            self.needs.add(name, value)
            self.needs.held.add(name)
            return defined, (name,)
        # A global's method is that of the worker's own, which an initializer may have set up.
        if type(value) is MethodType and not self._by_value:
            owner = _global_that_is(value.__self__)
            if owner is not None and getattr(value.__self__, value.__name__, None) == value:
                self.needs.add(owner, value.__self__)
                return method_of, (owner, value.__name__)
        reduced = super().reducer_override(value)
        if type(value) is FunctionType and reduced is not NotImplemented and is_scripts(value):
            return self._in_shared_namespace(value, reduced)
        if name is not None and isinstance(value, type):
            for attribute in self._by_value[name]:
                reduced[2][0].pop(attribute, None)
        elif is_imported_module(value):
            self.needs.modules.add(value.__name__)
        elif is_importable(value):
            self.needs.modules.add(value.__module__)
        return reduced

    def _in_shared_namespace(self, function: FunctionType, reduced: Any) -> Any:
        """cloudpickle would give it a copy of the globals that it uses."""
        _, (code, _, *rest), (attributes, slots), *setter = reduced
        used, assigned = _globals_of(code)
        for name in used:
            self.needs.add(name, function.__globals__.get(name, ABSENT))
        self.needs.assigned |= assigned
        self.needs.modules.update(each.__name__ for each in slots["_cloudpickle_submodules"])
        slots = {**slots, "__globals__": {}, "_cloudpickle_submodules": []}
        return new_function, (code, *rest), (attributes, slots), *setter


def name_in_script(value: Any) -> str | None:
    """The name that a worker knows it by, if it is one of the script's definitions."""
    kind = type(value)
    if kind is object:  # A sentinel, whose identity is all that there is to it.
        return _global_that_is(value)
    if kind is FunctionType and is_scripts(value):
        if value.__globals__.get(value.__name__) is value:
            return str(value.__name__)
        if is_plain(value) and not (value.__defaults__ or value.__kwdefaults__):
            return f"<{id(value.__code__)}>"  # Such as a lambda. Its code is all that it is.
    if (kind in (FunctionType, CACHED) or issubclass(kind, type)) and value.__module__ in MAINS:
        name = getattr(value, "__name__", "")
        if getattr(sys.modules.get(value.__module__), name, None) is value:
            return name
    return None


def _global_that_is(value: object) -> str | None:
    namespace = vars(sys.modules["__main__"]).copy()
    return next((name for name, each in namespace.items() if each is value), None)


def is_scripts(function: FunctionType) -> bool:
    namespace = function.__globals__
    if namespace is sys.modules["__main__"].__dict__:
        return True
    if namespace.get("__name__") not in MAINS:
        return False
    # Under a profiler or in a spawned process, its globals are not those of `__main__`. But nor
    # are those of the methods that attrs writes, which are a copy with more in it.
    outermost = function.__code__.co_qualname.partition(".")[0]
    return outermost in namespace or outermost.startswith("<")


def is_plain(function: FunctionType) -> bool:
    return not (function.__closure__ or function.__dict__)


@functools.lru_cache(maxsize=4096)
def _globals_of(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that it names, and those of them that it assigns."""
    steps = list(_steps(code))
    used = {step.argval: None for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    return tuple(used), frozenset(step.argval for step in steps if step.opname == "STORE_GLOBAL")


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _steps(constant)


def is_imported_module(value: object) -> bool:
    if not isinstance(value, ModuleType) or value.__name__ in MAINS:
        return False
    return sys.modules.get(value.__name__) is value and not goes_by_value(value.__name__)
