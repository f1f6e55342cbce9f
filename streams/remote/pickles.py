"""cloudpickle, mended where a value would not arrive as it left."""

import contextlib
import functools
import importlib
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import cloudpickle

if TYPE_CHECKING:
    from millstream.streams.remote.arrays import HostArray, Placed

LARGE = 64 << 10
"""Bytes. Anything smaller is quicker inside a pickle than beside it."""

MAINS = ("__main__", "__mp_main__")  # It is the second in a process that multiprocessing spawned.

CACHED = type(functools.cache(int))

# A class that went by value comes back by name. By value, it would overwrite the original.
_sent = weakref.WeakValueDictionary[bytes, type]()
_names = weakref.WeakKeyDictionary[type, bytes]()
_received = weakref.WeakKeyDictionary[type, bytes]()


class File(Protocol):
    def write(self, data: bytes, /) -> object: ...


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For one message. The lists are of the arrays that stand for a call's buffers."""

    is_plain = True
    """Whether it has met only built-in values and NumPy's, which load with no import of note."""

    has_met_frame = False

    def __init__(
        self, file: File, is_in_band: Callable[[pickle.PickleBuffer], bool] | None = None
    ) -> None:
        super().__init__(file, 5, is_in_band)
        self.placed: dict[int, Placed] = {}  # By their arrays' ids.
        self._only_read: Sequence[HostArray] = ()
        self._classes: list[tuple[type, bytes]] | None = None  # Those of a request, by value.

    def lend(self, written: Sequence["HostArray"], only_read: Sequence["HostArray"]) -> None:
        """The request that follows has these among its arguments."""
        if written:
            from millstream.streams.remote import arrays

            self.placed = {
                id(each.array): each for each in arrays.place_written(written, only_read)
            }

    def dump_request(self, request: object) -> None:
        """For `open_request`. The list of classes fills as the part before it is pickled."""
        self._classes = []
        self.dump((request, self._classes))

    def dump_reply(self, reply: object, only_read: Sequence["HostArray"] = ()) -> None:
        """As from a thread, a view of a buffer that was only read arrives as a writable copy."""
        self._only_read = only_read
        self.dump(reply)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        numpy = sys.modules.get("numpy")
        if kind is getattr(numpy, "ndarray", None):
            return self.reduce_array(value)
        self.is_plain = self.is_plain and numpy is not None and is_numpys(value)
        if issubclass(kind, BaseException):
            return _reduce_exception(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if kind.__module__ == "dataclasses":  # It tells its markers, such as MISSING, by identity.
            module = sys.modules["dataclasses"]
            for name, each in vars(module).items():
                if each is value:
                    return getattr, (module, name)
        if kind is CodeType:  # cloudpickle may leave out the file, which tracebacks need.
            return _code, (*self.dispatch_table[kind](value), value.co_filename)
        if kind is functools.cached_property:  # Before Python 3.12 it has a lock.
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is CACHED and not is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if issubclass(kind, ModuleType) and kind is not ModuleType:  # cloudpickle knows none.
            return importlib.import_module, (value.__name__,)
        if kind is CellType:
            return _reduce_cell(value)
        if kind.__name__ in ("DataFrame", "Series") and kind.__module__.startswith("pandas"):
            # Two may share a column until one writes to it, which their pickles would not know.
            if self.has_met_frame:
                return value.copy().__reduce_ex__(5)
            self.has_met_frame = True
        reduced = super().reducer_override(value)
        if kind is FunctionType and value.__closure__ and reduced is not NotImplemented:
            # cloudpickle would give each function cells of its own.
            make, (*args, _), (attributes, slots), *setter = reduced
            state = attributes, {**slots, "__closure__": None}
            return make, (*args, value.__closure__), state, *setter
        return reduced

    def reduce_array(self, array: "HostArray") -> Any:
        if (placed := self.placed.get(id(array))) is not None:
            return placed.reduce()
        if self._only_read and not array.flags.writeable:
            import numpy as np

            if any(np.may_share_memory(array, each) for each in self._only_read):
                return _same, (array.copy("K"),)
        # NumPy's own way would lose the order of axes, and for some dtypes that of bytes too.
        flags, dtype = array.flags, array.dtype
        is_simple = flags.c_contiguous and flags.writeable and dtype.kind in "biufc"
        if (is_simple and array.nbytes < LARGE) or dtype.hasobject or not dtype.itemsize:
            return NotImplemented
        from millstream.streams.remote import arrays

        return arrays.place(array).reduce()

    def _reduce_class(self, kind: type) -> Any:
        if self._classes is None and kind in _received:
            return _sent_class, (_received[kind],)
        reduced = super().reducer_override(kind)
        if reduced is not NotImplemented and len(reduced) > 2:
            # pickle notes this on a class as it meets an instance, which is no change of the class.
            reduced[2][0].pop("__slotnames__", None)
        if self._classes is not None and reduced is not NotImplemented:
            name = _names.setdefault(kind, os.urandom(16))
            _sent[name] = kind
            self._classes.append((kind, name))
        return reduced


def plain_request(request: object) -> bytes:
    """`dump_request`, for one that has only built-in values and what can be imported."""
    return pickle.dumps((request, ()), 5)


def open_request(loaded: Any) -> Any:
    request, classes = loaded
    if classes:
        _received.update(classes)
    return request


def is_numpys(value: object) -> bool:
    """Whether it is a dtype or a scalar, or what NumPy pickles one of those or an array with."""
    module = getattr(value if callable(value) else type(value), "__module__", None)
    is_inner = isinstance(module, str) and module.startswith(("numpy._core", "numpy.dtypes"))
    return is_inner or module == "numpy"


def is_importable(value: Any) -> bool:
    """Whether it is a function, a class or the like, which pickle can find by its name."""
    if not callable(value):
        return False
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or module in MAINS:
        return False
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is value and not goes_by_value(module)


def goes_by_value(module: str) -> bool:
    """Whether the program has asked cloudpickle for that."""
    asked = cloudpickle.list_registry_pickle_by_value()
    return bool(asked) and any(f"{module}.".startswith(f"{each}.") for each in asked)


def _same(value: object) -> object:
    return value


def _sent_class(name: bytes) -> type:
    return _sent[name]


def _code(build: Callable[..., CodeType], args: tuple[object, ...], file: str) -> CodeType:
    return build(*args).replace(co_filename=file)


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_cell(cell: CellType) -> Any:
    """It is filled once it is made, since what it holds may lead back to it."""
    try:
        return _new_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _new_cell, ()


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


def _reduce_exception(error: Any) -> Any:
    """pickle would call its class with its `args`, which few classes' `__init__` takes."""
    kind = type(error)
    base: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    if (kind.__reduce__, kind.__reduce_ex__) != (base.__reduce__, base.__reduce_ex__):
        return NotImplemented
    _, args, *state = base.__reduce__(error)
    if isinstance(error, BaseExceptionGroup):
        args = error.message, error.exceptions
    slots = [name for each in kind.__mro__ for name in vars(each).get("__slots__", ())]
    fields = {name: getattr(error, name) for name in slots if hasattr(error, name)}
    fields = {name: value for name, value in fields.items() if not name.startswith("__")}
    fields |= {**(state[0] if state else {}), "args": error.args}
    return _new_exception, (kind, base, args), fields, None, None, _fill_exception


def _new_exception(kind: type[Any], base: type[Any], args: tuple[object, ...]) -> Any:
    error = base.__new__(kind, *args)
    # A subclass may have kept other `args` than its base takes, and then has none of its fields.
    with contextlib.suppress(TypeError):
        base.__init__(error, *args)
    return error


def _fill_exception(error: BaseException, fields: dict[str, object]) -> None:
    for name, value in fields.items():
        object.__setattr__(error, name, value)
