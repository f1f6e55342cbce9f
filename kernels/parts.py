"""Taking apart a value that compares by value, and making another like it.

A class written in Python is its built-in base's contents, plus its `__dict__` and slots. Those are
read and set directly, since a class's own constructor and pickling hooks may refuse or drop them.
A class written in C is asked how it is pickled.
"""

import collections
import copyreg
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.streams.calls.containers import Parts


def parts_of(value: object) -> Parts | None:
    """None if the value doesn't show what it holds."""
    kind: type = type(value)
    base, slots = _structure(kind)
    if base not in _BASES:
        return _pickled(value)
    inner = _BASES[base](base, value)
    fields = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    filled = [slot for slot in slots if _is_set(slot, value)]
    if not (fields or filled):
        return inner
    own = [*_flat(fields.items()), *[slot.__get__(value) for slot in filled]]

    def fill(made: object, contents: Sequence[object]) -> None:
        inner.fill(made, contents[len(own) :])
        if fields:
            object.__getattribute__(made, "__dict__").update(_paired(contents[: 2 * len(fields)]))
        for slot, item in zip(filled, contents[2 * len(fields) :], strict=False):
            slot.__set__(made, item)

    seeds = [*inner.seeds, len(fields), *[slot.__name__ for slot in filled]]
    count = len(inner.seeds)
    return Parts(seeds, [*own, *inner.contents], lambda seeds: inner.make(seeds[:count]), fill)


def refill(target: Any, model: Any, change: Callable[[Any], Any]) -> None:
    """Have `target` hold what `model`, of the same class, does, with `change` applied to each."""
    kind: type = type(target)
    parts, (base, slots) = parts_of(model), _structure(kind)
    assert parts is not None
    if issubclass(base, dict):
        base.clear(target)
    if kind.__dictoffset__:
        object.__getattribute__(target, "__dict__").clear()
    for slot in slots:
        if _is_set(slot, target):
            slot.__delete__(target)
    parts.fill(target, [change(each) for each in parts.contents])


@functools.lru_cache(maxsize=256)
def _structure(kind: type) -> tuple[type, list[Any]]:
    """The nearest base that is written in C, and the slots that have been added to it."""
    base = next(
        each
        for each in kind.__mro__
        if each in _BASES or type(vars(each).get("__new__")) is types.BuiltinFunctionType
    )
    members = [m for each in kind.__mro__ if "__slots__" in vars(each) for m in vars(each).values()]
    return base, [each for each in members if type(each) is types.MemberDescriptorType]


def _is_set(slot: Any, value: Any) -> bool:
    try:
        slot.__get__(value)
    except AttributeError:
        return False
    return True


def _flat(pairs: Any) -> list[Any]:
    return [each for pair in pairs for each in pair]


def _paired(items: Sequence[object]) -> Any:
    return zip(items[::2], items[1::2], strict=True)


def _record(base: object, value: object) -> Parts:
    return Parts((), (), lambda _: base.__new__(type(value)))


def _scalar(base: Any, value: Any) -> Parts:
    return Parts(base.__getnewargs__(value), (), lambda seeds: base.__new__(type(value), *seeds))


def _frozen(base: Any, value: Any) -> Parts:
    return Parts(list(base.__iter__(value)), (), lambda seeds: base.__new__(type(value), seeds))


def _growing(base: Any, value: Any) -> Parts:
    bound = (value.maxlen,) if base is collections.deque else ()
    return Parts(
        bound,
        list(base.__iter__(value)),
        lambda _: base.__new__(type(value)),
        lambda made, contents: base.__init__(made, contents, *bound),
    )


def _mapping(base: Any, value: Any) -> Parts:
    def make(seeds: Sequence[Any]) -> Any:
        made = base.__new__(type(value))
        base.__init__(made, *seeds)
        return made

    def fill(made: Any, contents: Sequence[Any]) -> None:
        for key, item in _paired(contents):
            base.__setitem__(made, key, item)

    seeds = (value.default_factory,) if base is collections.defaultdict else ()
    return Parts(seeds, _flat(base.items(value)), make, fill)


def _array(base: Any, value: Any) -> Parts:
    """Of a subclass, or of objects. Any other array has nothing in it to take apart."""
    plain = np.ndarray.view(value, np.ndarray)
    if not plain.dtype.hasobject:
        return Parts([plain], (), lambda seeds: seeds[0].view(type(value)))

    def fill(made: Any, contents: Sequence[Any]) -> None:
        cells = np.ndarray.view(made, np.ndarray).reshape(-1)
        for position, item in enumerate(contents):
            cells[position] = item

    seeds = plain.shape, plain.dtype
    return Parts(seeds, plain.ravel().tolist(), lambda _: np.empty(*seeds).view(type(value)), fill)


def _proxy(base: Any, value: Any) -> Parts:
    return Parts([dict(value)], (), lambda seeds: base(*seeds))


def _memory(base: Any, value: Any) -> Parts:
    return Parts([np.asarray(value)], (), lambda seeds: base(*seeds))


def _dict_view(base: Any, value: Any) -> Parts:
    method = base.__name__.removeprefix("dict_")
    held = dict.fromkeys(value) if method == "keys" else dict(value)
    return Parts([held], (), lambda seeds: getattr(seeds[0], method)())


_BASES: dict[type, Callable[[Any, Any], Parts]] = {
    **dict.fromkeys([object, types.SimpleNamespace], _record),
    **dict.fromkeys([bytes, complex, float, int, str], _scalar),
    **dict.fromkeys([frozenset, tuple], _frozen),
    **dict.fromkeys([collections.deque, list, set], _growing),
    **dict.fromkeys([collections.OrderedDict, collections.defaultdict, dict], _mapping),
    **dict.fromkeys([type({}.items()), type({}.keys())], _dict_view),
    np.ndarray: _array,
    types.MappingProxyType: _proxy,
    memoryview: _memory,
}


def _pickled(value: object) -> Parts | None:
    reducer: Any = copyreg.dispatch_table.get(type(value))
    try:
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(recipe, str) or any(each is not None for each in recipe[3:]):
        return None
    build, arguments, state = recipe[0], recipe[1], recipe[2] if len(recipe) > 2 else None
    if state is None:
        return Parts(arguments, (), lambda seeds: build(*seeds))

    def fill(made: object, contents: Sequence[object]) -> None:
        if hasattr(made, "__setstate__"):
            made.__setstate__(*contents)
        else:
            vars(made).update(*contents)

    return Parts(arguments, [state], lambda seeds: build(*seeds), fill)
