"""Going through all that a function can reach, to make the guards of a recording.

An attribute counts if any code that is reached has its name, so the names and the objects grow
together until neither does.
"""

import contextvars
import functools
import importlib.util
import logging
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from millstream.kernels.definition import Definition
from millstream.kernels.graphs.guards import libraries, trust, watches
from millstream.kernels.graphs.guards.code import Path, uses_of
from millstream.kernels.graphs.guards.vocabulary import Vocabulary
from millstream.kernels.graphs.guards.watches import MISSING, Guards, Names, Same
from millstream.memory.buffer import Buffer, Writes
from millstream.streams.task import Task

_MOST_VALUES = 1_000_000
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_IMMUTABLE = (frozenset, tuple)
_CONTAINERS = (dict, list, set, *_IMMUTABLE)
_saved_arrays: weakref.WeakValueDictionary[int, watches.Bytes] = weakref.WeakValueDictionary()


class Unwatchable(Exception):
    """The function may read something whose changes can't be seen. The text says what."""


class Wrapper:
    """A callable of the library's own that runs a program's function while it is recorded."""

    def wrapped(self) -> Iterable[object]:
        raise NotImplementedError


@attrs.define(eq=False)
class _Space:
    """A namespace, some of whose names may turn out to be used."""

    path: str
    items: Mapping[str, Any]
    watch: Names
    wanted: Callable[[], set[str] | frozenset[str] | None]  # None for all of them.
    taken: set[str] = attrs.field(factory=set)


class Walk:
    """Tell it where to start, and `finish` it. It keeps what it has reached alive until `close`."""

    def __init__(self, on_loss: Callable[[str], None]) -> None:
        """`on_loss` is called, on any thread, with the path of each watched object that goes."""
        self._guards = Guards()
        self._on_loss = on_loss
        self._seen: dict[int, tuple[object, Any]] = {}  # Each object, and what is expected of it.
        self._queue: deque[tuple[Any, str]] = deque()
        self._spaces: list[_Space] = []
        self._conditions: list[Callable[[], bool]] = []  # Each is called until it returns True.
        self._fixed: dict[tuple[int, str | None], tuple[Names, set[str]]] = {}
        self._opened: set[int] = set()  # The classes and modules that have a space.
        self._refused: set[tuple[type, str]] = set()
        self._arrays: list[Any] = []
        self._vocabulary = Vocabulary()
        self._count = 0
        self._has_estimator = False

    def start(self, value: Any, path: str) -> None:
        """From an object that is known to be the same at each call."""
        self._visit(value, path)
        if type(value) in _METHODS and type(owner := value.__self__) in _CONTAINERS:
            self._guards.add(owner, self._visit(owner, path), path)

    def start_from_class(self, kind: type, path: str) -> None:
        """From the class of an object whose own state is compared in another way."""
        self._vocabulary.add_object(kind)
        if kind in trust.PATHS:
            self._when_named(trust.FILE_ACCESS, _refusal(f"may use the file at {path}"))
        else:
            self._open_class(kind, path)

    def finish(self) -> Guards:
        """Raises `Unwatchable`."""
        while True:
            while self._queue:
                self._inspect(*self._queue.popleft())
            before = self._count
            waiting, self._conditions = self._conditions, []
            waiting = [each for each in waiting if not each()]
            self._conditions += waiting
            for space in self._spaces.copy():
                self._take_names(space)
            if not self._queue and before == self._count:
                break
        for space in self._spaces:
            wanted = space.wanted()
            space.watch.absent = None if wanted is None else frozenset(wanted - space.taken)
        if self._vocabulary.may_read_clock():
            raise Unwatchable("may read the clock")
        return self._guards

    def close(self) -> None:
        """Let go of what it has reached now, rather than when the collector finds its cycles."""
        vars(self).clear()

    def has_reached(self, value: object) -> bool:
        """Any buffer leads to its array API namespace, which some of SciPy's results hold."""
        is_namespace = type(value) is types.ModuleType and trust.is_ours(value.__name__)
        return is_namespace or id(value) in self._seen

    def identities(self) -> frozenset[int]:
        """The ids of the objects that the guards know by their identity."""
        return frozenset(at for at, (e, _) in self._seen.items() if type(e) not in _IMMUTABLE)

    def has_memory_of(self, array: object) -> bool:
        return any(each is array or np.may_share_memory(array, each) for each in self._arrays)

    # What is expected of a value.

    def _visit(self, value: Any, path: str, *, used: bool = True) -> Any:
        """Unless it is `used`, a class is not called, and a module is not passed around."""
        self._count += 1
        if self._count > _MOST_VALUES:
            raise Unwatchable(f"reaches over {_MOST_VALUES:,} values, by way of {path}")
        kind = type(value)
        if kind is str and value.isidentifier():
            self._vocabulary.strings.add(value)
        if value is MISSING or trust.is_constant(value):
            return value
        if issubclass(kind, type | types.ModuleType):
            (self._class if issubclass(kind, type) else self._module)(value, path, used)
            return self._identity(value, path, inspect=False)
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if kind in _METHODS and not _is_function(value):
            return self._method(value, path)
        if kind in _CONTAINERS:
            self._seen[id(value)] = value, value  # For a container that holds itself.
            self._seen[id(value)] = value, (expected := self._container(value, path))
            return expected
        return self._identity(value, path)

    def _identity(self, value: object, path: str, *, inspect: bool = True) -> Any:
        if id(value) not in self._seen:
            expected = value
            if type(value).__weakrefoffset__:
                expected = Same(weakref.ref(value, functools.partial(_lost, self._on_loss, path)))
            self._seen[id(value)] = value, expected
            if inspect:
                self._queue.append((value, path))
        return self._seen[id(value)][1]

    def _container(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is dict:
            found: list[Any] = []
            for key, item in list(value.items()):  # Visiting may import, and so add to it.
                own = path if trust.is_constant(item) else f"{path}[{_label(key)}]"
                found += self._visit(key, path), self._visit(item, own)
            return watches.Entries(found, id(value))
        found = [self._visit(item, f"{path}[{at}]") for at, item in enumerate(value)]
        address = 0 if kind in _IMMUTABLE else id(value)
        return watches.Items(kind, None if kind in (list, tuple) else list, found, address)

    def _method(self, method: Any, path: str) -> Any:
        """Each look-up makes a new one, so it is the same if its parts are."""
        self._vocabulary.names.add(getattr(method, "__name__", ""))
        is_generator = type(method.__self__) in trust.GENERATORS
        if is_generator or type(method) is not types.MethodType:
            whose = f"the random generator of {path}" if is_generator else path
            parts = [self._visit(method.__self__, whose), method.__name__]
            return watches.Items(type(method), _owner_and_name, parts)
        parts = [self._visit(method.__self__, "self" if not path else f"{path}.__self__")]
        parts.append(self._visit(method.__func__, path or method.__name__))
        return watches.Items(type(method), _owner_and_function, parts)

    # What is inside an object.

    def _inspect(self, value: Any, path: str) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._function(value, path or value.__name__)
        elif issubclass(kind, trust.DESCRIPTORS):
            self._descriptor(value, path)
        elif kind in trust.GENERATORS:
            self._when_named(dir(kind), lambda: self._watch_state(value, trust.state_of, path))
        elif kind is contextvars.ContextVar or issubclass(kind, weakref.ref):
            read = _target_of if issubclass(kind, weakref.ref) else _setting_of
            self._watch_items(value, read, path)
        elif kind is np.ufunc:
            if value.ntypes and all(set(each) <= set("O->") for each in value.types):
                raise Unwatchable(f"calls {path}, whose Python function can't be found")
        elif libraries.is_transform(value):
            self._watch_state(value, libraries.fft_backends, f"the backend of {path}")
        elif trust.is_ours(trust.module_of(kind)):
            self._ours(value, path)
        elif _is_function(value):
            self._foreign(value, path)
        elif issubclass(kind, logging.Logger | logging.LoggerAdapter):
            self._when_named(trust.LEVELS, lambda: self._watch_state(value, trust.levels_of, path))
        elif kind in trust.PATHS:
            self.start_from_class(kind, path)
        else:
            self._instance(value, path or "self")

    def _foreign(self, value: object, path: str) -> None:
        """A function or a class whose code is not to be looked into."""
        module, name = trust.module_of(value), getattr(value, "__name__", "")
        if not trust.is_trusted(module) or name in trust.exceptions(module):
            raise Unwatchable(f"uses {path}, whose results can't be watched")
        self._vocabulary.add_trusted(module, name)
        if module in libraries.SCIKIT_LEARN:
            self._estimator(value)
        if (module, name) == ("logging", "getLogger"):
            self._when_named(trust.LEVELS, _refusal("asks for the level of a logger that it finds"))

    def _estimator(self, holder: object) -> None:
        """A class or a function of scikit-learn's."""

        def may_fit() -> bool:
            if fits := not libraries.FITTING.isdisjoint(self._vocabulary.spelled()):
                self._vocabulary.reflects = True
                self._visit(np.random.mtrand._rand, "NumPy's global random generator")
            return fits

        if not self._has_estimator:
            self._has_estimator = True
            self._watch_state(holder, libraries.configuration, "scikit-learn's configuration")
            self._conditions.append(may_fit)

    def _descriptor(self, descriptor: Any, path: str) -> None:
        owner = descriptor.__objclass__
        is_slot = type(descriptor) is types.MemberDescriptorType and "__slots__" in vars(owner)
        if not (is_slot or descriptor.__name__ in trust.HARMLESS or trust.is_transparent(owner)):
            whose = path.removesuffix(f".{descriptor.__name__}")
            raise Unwatchable(f"uses {whose}, a {owner.__name__}, whose state can't be watched")

    def _function(self, function: types.FunctionType, path: str) -> None:
        module, code = trust.module_of(function), function.__code__
        uses = None
        if libraries.is_pure_function(function):
            return
        if trust.is_trusted(module) or trust.is_opaque(module):
            self._foreign(function, path)
            if trust.is_ours(module) or not function.__closure__:  # It decorates nothing.
                return
        else:
            uses = uses_of(code)
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._watch_name(function, None, name, getattr(function, name), path)
            self._open(function, path, self._vocabulary.attributes)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        values = {name: watches.contents_of(cell) for name, cell in cells.items()}
        if cells:
            expected = [self._visit(each, name, used=not uses) for name, each in values.items()]
            self._watch(function, watches.Cells(code.co_freevars, expected), path)
        if uses is None:
            return
        self._vocabulary.add_code(uses)
        for chain, used in uses.paths.items():
            if chain[0] in values:
                self._follow(values[chain[0]], chain, used)
            if chain[0] not in values or chain[0] in code.co_names:
                self._follow(self._global(function, chain[0]), chain, used)
        for name, level in uses.imports:
            self._import(function, "." * level + name)

    def _global(self, function: types.FunctionType, name: str) -> Any:
        for space in ("__globals__", "__builtins__"):
            value = getattr(function, space).get(name, MISSING)
            self._watch_name(function, space, name, value, name)
            if value is not MISSING:
                break
        return value

    def _follow(self, value: object, chain: Path, used: bool) -> None:
        """Of a module, only the attributes that are named on the spot can be read."""
        position = 1
        while isinstance(value, types.ModuleType) and position < len(chain):
            module, name, position = value, chain[position], position + 1
            if (module.__name__, name) in trust.OUTPUT:
                return
            value, space = getattr(module, name, MISSING), vars(module)
            is_computed = "__getattr__" in space and space.get(name, space) is not value
            if is_computed and not trust.is_trusted(module.__name__):
                self._visit(space["__getattr__"], ".".join(chain[:position]))
            self._watch_name(module, None, name, value, ".".join(chain[: position - 1]))
        self._visit(value, ".".join(chain[:position]), used=used and position == len(chain))

    def _import(self, function: types.FunctionType, name: str) -> None:
        try:
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        except ImportError:
            return
        for each in {name, name.partition(".")[0]}:
            self._watch_name(sys, "modules", each, sys.modules.get(each, MISSING), each)
            self._visit(sys.modules.get(each, MISSING), each)

    def _module(self, module: types.ModuleType, path: str, used: bool) -> None:
        if not used or id(module) in self._opened:
            return
        self._opened.add(id(module))
        name = module.__name__
        left = {each for each in dir(module) if not each.startswith("__")}

        def take_named() -> bool:
            for each in left & self._vocabulary.spelled():
                left.remove(each)
                self._follow(module, (path, each), True)
            return False

        if trust.is_trusted(name) or trust.is_opaque(name):
            self._conditions.append(take_named)
        else:
            self._open(module, path, lambda: self._vocabulary.attributes({"__getattr__"}))

    def _class(self, kind: type, path: str, used: bool) -> None:
        module = trust.module_of(kind)
        if used:
            self._vocabulary.add_made(kind)
        if trust.is_trusted(module) or trust.is_opaque(module):
            if used and not issubclass(kind, BaseException):
                self._foreign(kind, path)
            if trust.is_trusted(module):
                self._refuse_exceptions(kind, path)
                return
        self._open_class(kind, path)
        self._open_class(type(kind), path)

    def _open_class(self, kind: type, path: str) -> None:
        if id(kind) in self._opened:
            return
        self._opened.add(id(kind))
        if (module := trust.module_of(kind)) == libraries.RESAMPLING:
            raise Unwatchable(f"uses {path}, which draws random numbers")
        if module in libraries.SCIKIT_LEARN:
            self._estimator(kind)
        if trust.is_transparent(kind):
            self._refuse_exceptions(kind, path)
            return
        self._identity(kind, path, inspect=False)
        self._watch_state(kind, _bases_of, path)
        self._open(kind, path, functools.partial(self._vocabulary.members, kind))
        for base in kind.__mro__[1:]:
            self._open_class(base, path)

    def _instance(self, value: object, path: str) -> None:
        kind: type = type(value)
        self.start_from_class(kind, path)
        if isinstance(value, np.ndarray):
            self._array(value, path)
        elif isinstance(value, np.void):
            self._watch_state(value, np.void.tobytes, path)
            return
        for base in kind.__mro__:
            if base in trust.CONTENTS:
                self._vocabulary.add_trusted(trust.module_of(base), base.__name__)
                self._watch_items(value, trust.CONTENTS[base], path)
        wanted = functools.partial(self._vocabulary.fields, kind)
        if _has_dict(value):
            self._open(value, path, wanted)
        if slots := _slots_of(kind):
            values = {name: getattr(value, name, MISSING) for name in slots}
            self._watch(value, watch := Names(kind, None), path)
            self._spaces.append(_Space(path, values, watch, wanted))

    def _array(self, array: Any, path: str) -> None:
        self._arrays.append(array)
        if array.dtype.hasobject:
            self._watch_items(array, _cells_of, path)
            return
        saved = _saved_arrays.get(id(array))  # Recordings for other shapes share one copy.
        if saved is None or not saved.holds(array):
            saved = _saved_arrays[id(array)] = watches.Bytes(array)
        self._guards.arrays.append(saved)
        self._watch(array, saved, path)

    def _ours(self, value: object, path: str) -> None:
        """A kernel's own function runs in each replay, so what that reads needs no watching."""
        if isinstance(value, Buffer):
            if value.pending is not None:
                self._when_named(
                    ["shape_known"], _refusal(f"asks whether {path} has its shape yet")
                )
            return
        self._refuse_exceptions(type(value), path)
        if isinstance(value, Task | Writes):
            self._visit(value.out if isinstance(value, Task) else value.buffer, path)
        elif isinstance(value, Wrapper):
            for each in value.wrapped():
                self._visit(each, path)
        elif isinstance(value, Definition):
            self._watch_name(value, None, "token", value.token, path)
            planning = [] if value.pure else [value.arguments]
            if not value.caches_plans:
                planning += [value.infer, *[each.plan for each in value.implementations]]
            for each in planning:
                self._visit(each, path)

    # Adding watches.

    def _watch(self, holder: object, expected: watches.Expected, path: str) -> None:
        self._guards.add(self._identity(holder, path, inspect=False), expected, path)

    def _watch_state(self, holder: object, read: Callable[[Any], object], path: str) -> None:
        self._watch(holder, watches.State(read, holder), path)

    def _watch_items(self, holder: object, read: Callable[[Any], list[Any]], path: str) -> None:
        found = [self._visit(item, path) for item in read(holder)]
        self._watch(holder, watches.Items(type(holder), read, found), path)

    def _watch_name(
        self, holder: object, space: str | None, name: str, value: object, path: str
    ) -> None:
        key = id(holder if space is None else getattr(holder, space)), space
        if key not in self._fixed:
            self._fixed[key] = Names(type(holder), space, bare=space is not None), set()
            self._watch(holder, self._fixed[key][0], path)
        watch, taken = self._fixed[key]
        own = path if space else f"{path}.{name}"
        if name not in taken:
            taken.add(name)
            watch.add(name, self._visit(value, own, used=False))

    def _open(self, holder: Any, path: str, wanted: Callable[[], Any]) -> None:
        if not hasattr(holder, "__dict__"):
            raise Unwatchable(f"reaches {path}, which hides its attributes")
        self._watch(holder, watch := Names(type(holder), "__dict__"), path)
        self._spaces.append(_Space(path, holder.__dict__, watch, wanted))

    def _take_names(self, space: _Space) -> None:
        wanted = space.wanted()
        for name, value in list(space.items.items()):
            if name not in space.taken and (wanted is None or name in wanted):
                space.taken.add(name)
                space.watch.add(name, self._visit(value, f"{space.path}.{name}"))

    def _when_named(self, names: Iterable[str], action: Callable[[], None]) -> None:
        """Act once the function may use one of these attributes."""
        public = {name for name in names if not name.startswith("_")}

        def condition() -> bool:
            if named := self._vocabulary.may_use_any(public):
                action()
            return named

        if public:
            self._conditions.append(condition)

    def _refuse_exceptions(self, kind: type, path: str) -> None:
        for name in trust.exceptions(trust.module_of(kind)):
            if hasattr(kind, name) and (kind, name) not in self._refused:
                self._refused.add((kind, name))
                self._conditions.append(functools.partial(self._check_unused, name, path))

    def _check_unused(self, name: str, path: str) -> bool:
        if name in self._vocabulary.spelled():
            raise Unwatchable(f"may use {path}.{name}, whose results can't be watched")
        return False


def _lost(on_loss: Callable[[str], None], path: str, reference: object) -> None:
    on_loss(path)


def _refusal(text: str) -> Callable[[], None]:
    def refuse() -> None:
        raise Unwatchable(text)

    return refuse


def _is_function(value: Any) -> bool:
    """Whether it is a compiled function, and no method of an object."""
    if type(value) in _METHODS:
        return value.__self__ is None or isinstance(value.__self__, types.ModuleType)
    return type(value) is type(np.sum) or type(value).__name__.endswith("cython_function_or_method")


def _has_dict(value: object) -> bool:
    return bool(type(value).__dictoffset__) or isinstance(value, trust.THREAD_LOCAL)


@functools.lru_cache(maxsize=256)
def _slots_of(kind: type) -> list[str]:
    members = [m for each in kind.__mro__ if "__slots__" in vars(each) for m in vars(each).values()]
    return [each.__name__ for each in members if type(each) is types.MemberDescriptorType]


def _label(key: object) -> str:
    return repr(key) if type(key) in (int, str) else "..."


def _owner_and_name(method: Any) -> tuple[object, str]:
    return method.__self__, method.__name__


def _owner_and_function(method: Any) -> tuple[object, object]:
    return method.__self__, method.__func__


def _bases_of(kind: type) -> list[int]:
    return list(map(id, kind.__bases__))


def _cells_of(array: Any) -> list[Any]:
    return [array.shape, *np.asarray(array).ravel().tolist()]


def _target_of(reference: Any) -> list[Any]:
    return [reference()]


def _setting_of(variable: contextvars.ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return []
