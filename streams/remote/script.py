"""The main script's functions, classes and globals, which a worker can't import.

A worker keeps them in its own `__main__`. The parent remembers a digest of each global that it has
sent, and sends one again only when that has changed. A pickle refers by name to what the script
defines at its top level, and so tells which globals it needs.
"""

import contextlib
import dis
import functools
import hashlib
import importlib
import pickle
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from logging import Logger
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import cloudpickle

from millstream.streams.remote.pickles import (
    CACHED,
    MAINS,
    File,
    Pickler,
    goes_by_value,
    is_importable,
)

_ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None), type(...), re.Pattern})
_ABSENT = NotImplemented  # The value of a global that the script lacks.


ByValue: TypeAlias = Mapping[str, Collection[str]]


class Needs:
    """What a worker must have, before it can load a pickle and use what is in it."""

    __slots__ = ("assigned", "modules", "values")

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}  # Globals, as they now are in the parent.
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
            return defined, (name,)
        # A global's method is that of the worker's own, which an initializer may have set up.
        if type(value) is MethodType and not self._by_value:
            owner = _global_that_is(value.__self__)
            if owner is not None and getattr(value.__self__, value.__name__, None) == value:
                self.needs.add(owner, value.__self__)
                return _method_of, (owner, value.__name__)
        reduced = super().reducer_override(value)
        if type(value) is FunctionType and reduced is not NotImplemented and _is_scripts(value):
            return self._in_shared_namespace(value, reduced)
        if name is not None and isinstance(value, type):
            for attribute in self._by_value[name]:
                reduced[2][0].pop(attribute, None)
        elif _is_imported_module(value):
            self.needs.modules.add(value.__name__)
        elif is_importable(value):
            self.needs.modules.add(value.__module__)
        return reduced

    def _in_shared_namespace(self, function: FunctionType, reduced: Any) -> Any:
        """cloudpickle would give it a copy of the globals that it uses."""
        _, (code, _, *rest), (attributes, slots), *setter = reduced
        used, assigned = _globals_of(code)
        for name in used:
            self.needs.add(name, function.__globals__.get(name, _ABSENT))
        self.needs.assigned |= assigned
        self.needs.modules.update(each.__name__ for each in slots["_cloudpickle_submodules"])
        slots = {**slots, "__globals__": {}, "_cloudpickle_submodules": []}
        return _new_function, (code, *rest), (attributes, slots), *setter


def name_in_script(value: Any) -> str | None:
    """The name that a worker knows it by, if it is one of the script's definitions."""
    kind = type(value)
    if kind is object:  # A sentinel, whose identity is all that there is to it.
        return _global_that_is(value)
    if kind is FunctionType and _is_scripts(value):
        if value.__globals__.get(value.__name__) is value:
            return str(value.__name__)
        if _is_plain(value) and not (value.__defaults__ or value.__kwdefaults__):
            return f"<{id(value.__code__)}>"  # Such as a lambda. Its code is all that it is.
    if (kind in (FunctionType, CACHED) or issubclass(kind, type)) and value.__module__ in MAINS:
        name = getattr(value, "__name__", "")
        if getattr(sys.modules.get(value.__module__), name, None) is value:
            return name
    return None


def _global_that_is(value: object) -> str | None:
    namespace = vars(sys.modules["__main__"]).copy()
    return next((name for name, each in namespace.items() if each is value), None)


def _is_scripts(function: FunctionType) -> bool:
    namespace = function.__globals__
    if namespace is sys.modules["__main__"].__dict__:
        return True
    if namespace.get("__name__") not in MAINS:
        return False
    # Under a profiler or in a spawned process, its globals are not those of `__main__`. But nor
    # are those of the methods that attrs writes, which are a copy with more in it.
    outermost = function.__code__.co_qualname.partition(".")[0]
    return outermost in namespace or outermost.startswith("<")


def _is_plain(function: FunctionType) -> bool:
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


class _Digest:
    """A file for a pickle that is only to be compared."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.write = self.hash.update

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        self.write(buffer.raw())
        return False


class _Version(NamedTuple):
    """One global, as it was when it was sent."""

    digest: bytes
    names: tuple[str, ...]  # The other globals that it needs.
    mark: object  # See `_mark`.
    value: object  # If it is a class or has a mark, so that no other object can take its id.
    attributes: dict[str, bytes]  # A class's digests, one for each.


def _mark(value: Any) -> object:
    """What stays equal while the value is unchanged, or None if only a digest can tell."""
    kind = type(value)
    if kind is FunctionType and _is_scripts(value):
        defaults: tuple[object, ...] = ()
        if value.__defaults__ or value.__kwdefaults__:
            defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        if not (_is_plain(value) and _ATOMS.issuperset(map(type, defaults))):
            return None
        # Which submodules it needs depends on which have been imported.
        return id(value.__code__), defaults and repr(defaults), len(sys.modules)
    if kind in _ATOMS or value is _ABSENT or isinstance(value, Logger):
        return id(value)
    if kind is tuple or kind is frozenset:
        return id(value) if _ATOMS.issuperset(map(type, value)) else None
    return id(value) if _is_imported_module(value) or is_importable(value) else None


def _is_imported_module(value: object) -> bool:
    if not isinstance(value, ModuleType) or value.__name__ in MAINS:
        return False
    return sys.modules.get(value.__name__) is value and not goes_by_value(value.__name__)


class Update(NamedTuple):
    """What a worker lacks."""

    values: dict[str, Any]
    versions: dict[str, _Version]
    modules: set[str]
    by_value: dict[str, list[str]]  # For the `ScriptPickler` that is to pickle the values.


class Script:
    """What one worker has of the script, and which modules it has imported."""

    def __init__(self) -> None:
        self._versions: dict[str, _Version] = {}
        self._assigned: set[str] = set()
        self._modules = {"builtins"}
        if getattr(main := sys.modules.get("__mp_main__"), "__name__", "") == "__mp_main__":
            cloudpickle.register_pickle_by_value(main)

    def has(self, needs: Needs) -> bool:
        """Whether the worker is known to have all that. It pickles nothing, and so is quick."""
        return needs.modules <= self._modules and self._has_values(needs.values.copy())

    def reference(self, function: Any) -> object:
        """If the worker has the function: its name in the script, or else itself, to import."""
        if (name := name_in_script(function)) is not None:
            return name if self._has_values({name: function}) else None
        return (
            function if is_importable(function) and function.__module__ in self._modules else None
        )

    def _has_values(self, values: dict[str, Any]) -> bool:
        """It adds to them the globals that they need in turn."""
        names = list(values)
        for name in names:
            value, version = values[name], self._versions.get(name)
            if version is None or version.mark is None:
                return False
            if version.mark != id(value) and version.mark != _mark(value):
                return False
            for other in version.names:
                if other not in values:
                    values[other] = value.__globals__.get(other, _ABSENT)
                    names.append(other)
        return True

    def lacks(self, needs: Needs) -> Update:
        """It adds to `needs` all that those need in turn."""
        update = Update({}, {}, set(), {})
        refused: dict[str, Exception] = {}
        names = list(needs.values)
        for name in names:
            value, old = needs.values[name], self._versions.get(name)
            try:
                version, inner = _survey(name, value, old)
            except Exception as error:
                refused[name] = error
                continue
            names += [other for other in inner.values if other not in needs.values]
            for other in inner.values.items():
                needs.add(*other)
            needs.assigned |= inner.assigned
            needs.modules |= inner.modules
            update.versions[name] = version
            if version.digest != old.digest if old is not None else value is not _ABSENT:
                update.values[name] = value
                # What the worker has stored in a class's other attributes is to stay.
                had = old.attributes if old is not None and old.value is value else {}
                update.by_value[name] = [
                    a for a, each in version.attributes.items() if had.get(a) == each
                ]
        self._assigned |= needs.assigned
        for name, cause in refused.items():
            if name not in self._assigned:  # Otherwise the worker makes its own.
                raise pickle.PicklingError(f"the script's global {name!r}: {cause}") from cause
        update.modules.update(needs.modules - self._modules)
        return update

    def assignments(self, update: Update, *, as_copies: bool) -> list[object]:
        """Loading these sets the globals. Objects come last, as loading one may run their code."""
        ranked = sorted(
            update.values.items(),
            key=lambda item: (update.versions[item[0]].mark is None, not callable(item[1])),
        )
        return [
            _Assignment(name, _steady(value) if as_copies else value, name in self._versions)
            for name, value in ranked
        ]

    def note(self, update: Update) -> None:
        """The worker has it."""
        self._versions |= update.versions
        self._modules |= update.modules


def _survey(name: str, value: Any, old: _Version | None) -> tuple[_Version, Needs]:
    mark = _mark(value)
    if old is not None and mark is not None and mark == old.mark:
        needs = Needs()
        for other in old.names:
            needs.add(other, value.__globals__.get(other, _ABSENT))
        return old, needs
    digest, needs = _digest(_steady(value), {name: ()})
    # What a function's annotations name may have been defined again since.
    if type(value) is not FunctionType or any(
        value.__globals__.get(other, _ABSENT) is not each for other, each in needs.values.items()
    ):
        mark = None if needs.values else mark
    attributes = {} if old is None else old.attributes
    is_class = isinstance(value, type) and value.__module__ in MAINS
    if is_class and (old is None or old.digest != digest):
        _, _, (members, _), *_ = Pickler(_Digest()).reducer_override(value)
        attributes = {each: _digest(member, {"": ()})[0] for each, member in members.items()}
    kept = value if is_class or mark is not None else None
    return _Version(digest, tuple(needs.values), mark, kept, attributes), needs


def _digest(value: object, by_value: ByValue) -> tuple[bytes, Needs]:
    digest = _Digest()
    pickler = ScriptPickler(digest, digest.is_in_band, by_value)
    pickler.dump(value)
    return digest.hash.digest(), pickler.needs


def _steady(value: object) -> object:
    """The loop may add to a dict or a set while another thread pickles it, but not to a copy."""
    return value.copy() if type(value) is dict or type(value) is set else value


class _Assignment(NamedTuple):
    name: str
    value: object
    has_changed: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _assign, (self.name, self.value, self.has_changed)


# The rest runs in the worker.

_definitions: dict[str, object] = {}  # As they were sent, whatever a call has assigned since.


def defined(name: str) -> Any:
    return _definitions[name]


def _method_of(name: str, method: str) -> object:
    return getattr(_global(name), method)


class ReplyPickler(Pickler):
    """A sentinel of the script's goes back as the parent's own."""

    def reducer_override(self, value: Any) -> Any:
        for name, each in _definitions.items() if type(value) is object else ():
            if each is value:
                return _global, (name,)
        return super().reducer_override(value)


def _global(name: str) -> object:
    return vars(sys.modules["__main__"])[name]


def _assign(name: str, value: object, has_changed: bool) -> None:
    namespace = vars(sys.modules["__main__"])
    if callable(value) or type(value) is object:
        _definitions[name] = value
    if value is _ABSENT:
        namespace.pop(name, None)
    elif name.isidentifier() and (has_changed or name not in namespace):
        namespace[name] = value


def _new_function(code: CodeType, *rest: Any) -> FunctionType:
    return FunctionType(code, vars(sys.modules["__main__"]), *rest)


def import_modules(names: list[str]) -> None:
    """One that fails is left for the call that needs it to report."""
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
