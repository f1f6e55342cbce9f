"""The objects in one of the main script's globals that another global may hold too."""

import functools
import gc
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from millstream.streams.remote.digests import ATOMS, Digest, mark_of
from millstream.streams.remote.namespace import Parts
from millstream.streams.remote.pickles import CACHED, MAINS, is_importable
from millstream.streams.remote.script import name_in_script

_PLAIN_MODULES = (*MAINS, "builtins", "collections", "functools", "types")


def parts_of(digest: Digest) -> Parts:
    """The value itself, and what is in it and is held by something else as well.

    The worker has to keep these, so it must not be asked to keep all.
    """
    inner = Counter[int]()
    # The last is held by this list alone, and so shows what counting adds to a count.
    objects = [*_walk(digest, inner), object()]
    *outer, alone = [sys.getrefcount(each) - inner[id(each)] for each in objects]
    parts = {
        id(each): each
        for each, count in zip(objects, outer, strict=False)
        if count > alone and _may_change(each)
    }
    if parts.keys() - {id(digest.value)}:  # A `__getstate__` may leave some out.
        pickled = {id(digest.value), *digest.pickled_ids()}
        return {key: each for key, each in parts.items() if key in pickled}
    return parts


def still_in(digest: Digest, ids: Collection[int]) -> set[int]:
    """Those that are still the ids of objects in the value."""
    found: set[int] = set()
    for key in map(id, _walk(digest, Counter())) if ids else ():
        if key in ids:
            found.add(key)
            if len(found) == len(ids):
                break
    return found


def _walk(digest: Digest, references: Counter[int]) -> Iterator[object]:
    """It counts the references that they have to each other."""
    root = digest.value
    is_sent = name_in_script(root) in (None, digest.name) and mark_of(root) is None
    objects = [root] if is_sent else []
    for value in objects:
        yield value
        for each in _inside(value):
            if type(each) not in ATOMS and each is not root and _goes_by_value(each):
                references[key := id(each)] += 1
                if references[key] == 1:
                    objects.append(each)


def _may_change(value: object) -> bool:
    is_fixed = isinstance(value, tuple | frozenset) or mark_of(value) is not None
    return not is_fixed and _goes_by_value(value)


def _goes_by_value(value: object) -> bool:
    if type(value) is dict or type(value) is list:
        return True
    if type(value) in ATOMS or isinstance(value, type | ModuleType | CodeType):
        return False
    return name_in_script(value) is None and not is_importable(value)


def _inside(value: Any) -> Iterable[object]:
    if type(value) is FunctionType:
        return value.__defaults__, value.__kwdefaults__, value.__closure__, value.__dict__
    if isinstance(value, type):
        return vars(value).values()
    if type(value) is CACHED:
        return (value.__wrapped__,)
    return gc.get_referents(value) if _is_open(type(value)) else ()  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_open(kind: type) -> bool:
    """A library that has its own way to pickle may share what it means to copy, as pandas does."""
    has_usual_reduce = all(
        getattr(kind, name) is getattr(object, name) for name in ("__reduce__", "__reduce_ex__")
    )
    is_usual = has_usual_reduce and not hasattr(kind, "__setstate__")
    return is_usual or kind.__module__ in _PLAIN_MODULES
