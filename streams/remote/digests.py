"""Telling whether one of the main script's globals has changed."""

import hashlib
import pickle
import re
import sys
from logging import Logger
from types import FunctionType
from typing import Any

from millstream.streams.remote.namespace import ABSENT
from millstream.streams.remote.pickles import Pickler, is_importable
from millstream.streams.remote.script import (
    ScriptPickler,
    is_imported_module,
    is_plain,
    is_scripts,
    name_in_script,
)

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
        self.needs = self._pickle(file := _Hashing()).needs
        self.hash = file.hash.digest()

    def attributes(self) -> dict[str, "Digest"]:
        """A class's, each of which is sent or kept by itself. Any other global is one whole."""
        if not (isinstance(self.value, type) and name_in_script(self.value) == self.name):
            return {"": self}
        _, _, (members, _), *_ = Pickler(_Hashing()).reducer_override(self.value)
        return {attribute: Digest(member, "") for attribute, member in members.items()}

    def pickled_ids(self) -> set[int]:
        return set(self._pickle(_Hashing()).memo.copy())

    def _pickle(self, file: _Hashing) -> ScriptPickler:
        pickler = ScriptPickler(file, file.is_in_band, {self.name: ()})
        pickler.dump(steady(self.value))
        return pickler


def steady(value: object) -> object:
    """The loop may add to a dict or a set while another thread pickles it, but not to a copy."""
    return value.copy() if type(value) is dict or type(value) is set else value
