"""Telling whether one of the main script's globals has changed."""

import hashlib
import pickle
import re
import sys
from logging import Logger
from types import CodeType, FunctionType, ModuleType
from typing import Any

from millstream.streams.remote.namespace import ABSENT, Parts
from millstream.streams.remote.pickles import Pickler, is_importable
from millstream.streams.remote.script import (
    Needs,
    is_imported_module,
    is_plain,
    is_scripts,
    name_in_script,
)
from millstream.streams.remote.sharing import GlobalsPickler

ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None), type(...), re.Pattern})


def mark_of(value: Any) -> object:
    """What stays equal while the value is unchanged, or None if only a digest can tell."""
    kind = type(value)
    if kind is FunctionType and is_scripts(value):
        defaults: tuple[object, ...] = ()
        if value.__defaults__ or value.__kwdefaults__:
            defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        if not (is_plain(value) and ATOMS.issuperset(map(type, defaults))):
            return None
        # Which submodules it needs depends on which have been imported.
        return id(value.__code__), defaults and repr(defaults), len(sys.modules)
    if kind in ATOMS or value is ABSENT or isinstance(value, Logger):
        return id(value)
    if kind is tuple or kind is frozenset:
        return id(value) if ATOMS.issuperset(map(type, value)) else None
    return id(value) if is_imported_module(value) or is_importable(value) else None


class _Hashing:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.write = self.hash.update

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        self.write(buffer.raw())
        return False


class Digest:
    """A value's pickle, made only to be compared. `name` is that of the global, or else empty."""

    def __init__(self, value: object, name: str) -> None:
        self.value, self.name = value, name
        self.needs, self._objects = self._pickle(file := _Hashing())
        self.hash = file.hash.digest()

    def attributes(self) -> dict[str, "Digest"]:
        """A class's, each of which is sent or kept by itself. Any other global is one whole."""
        if not (isinstance(self.value, type) and name_in_script(self.value) == self.name):
            return {"": self}
        _, _, (members, _), *_ = Pickler(_Hashing()).reducer_override(self.value)
        return {attribute: Digest(member, "") for attribute, member in members.items()}

    def parts(self) -> Parts:
        """A second pickle tells them from what is made only in order to be pickled."""
        again = {id(each) for each in self._pickle(_Hashing())[1] if type(each) not in ATOMS}
        return {id(each): each for each in self._objects if id(each) in again and _may_change(each)}

    def still_has(self, ids: frozenset[int]) -> frozenset[int]:
        """Those that are the ids of objects in the value."""
        return ids - ids.difference(map(id, self._objects))

    def _pickle(self, file: _Hashing) -> tuple[Needs, list[object]]:
        pickler, objects = GlobalsPickler(file, file.is_in_band, {self.name: ()}), [self.value]
        pickler.persistent_id = objects.append  # It is asked about each object, and has no answer.
        pickler.dump(steady(self.value))
        return pickler.needs, objects


def _may_change(value: object) -> bool:
    kind = type(value)
    if kind is dict or kind is list:
        return True
    if kind in ATOMS or isinstance(value, tuple | frozenset | type | ModuleType | CodeType):
        return False
    is_dtype = kind.__module__ == "numpy.dtypes"
    return not is_dtype and mark_of(value) is None and name_in_script(value) is None


def steady(value: object) -> object:
    """The loop may add to a dict or a set while another thread pickles it, but not to a copy."""
    return value.copy() if type(value) is dict or type(value) is set else value
