"""What one worker has of the main script, and what it is to be sent.

The parent remembers a digest of each global that it has sent, and sends one again only when that
has changed. An object that is also in a global which the worker has goes as its address there, so
that the two go on sharing it.
"""

import contextlib
import pickle
import sys
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from millstream.streams.remote.channel import Message
from millstream.streams.remote.digests import Digest, mark_of, steady
from millstream.streams.remote.namespace import ABSENT, Address, Assignment, Parts
from millstream.streams.remote.pickles import is_importable
from millstream.streams.remote.script import ByValue, Needs, name_in_script
from millstream.streams.remote.sharing import GlobalsPickler


class _Attribute(NamedTuple):
    """One of a class's, or the whole of any other global."""

    hash: bytes
    parts: frozenset[int]

    def is_still(self, digest: Digest) -> bool:
        return self.hash == digest.hash and digest.still_has(self.parts) == self.parts


class _Version(NamedTuple):
    """One global, as it was when it was sent."""

    value: Callable[[], object]  # A weak reference, if there can be one.
    hash: bytes = b""  # Empty if it is to be sent again in any case.
    mark: object = None
    names: tuple[str, ...] = ()  # The other globals that it needs.
    held: frozenset[str] = frozenset()  # The definitions among them that it holds.
    attributes: Mapping[str, _Attribute] = {}


class Update:
    """What a worker lacks."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.assignments: dict[str, Assignment] = {}
        self.versions: dict[str, _Version] = {}
        self.addresses: dict[int, Address] = {}  # Of the parts that it has, by their ids.

    def pack(self) -> Message:
        try:
            return self._pack(list(self.assignments.values()))
        except RuntimeError:  # The loop has changed the size of one meanwhile.
            return self._pack([self._copy(each) for each in self.assignments.values()])

    def _pack(self, assignments: list[Assignment]) -> Message:
        # Objects come last, as loading one may run the script's code.
        assignments.sort(
            key=lambda each: (self.versions[each.name].mark is None, not callable(each.value))
        )
        kept = {
            each.name: [attribute for attribute, parts in each.parts.items() if parts is None]
            for each in assignments
        }
        message = Message()
        if self.addresses:
            _SharingPickler(message, kept, self.addresses).dump_request(assignments)
        else:
            GlobalsPickler(message, message.is_in_band, kept).dump_request(assignments)
        return message

    def _copy(self, assignment: Assignment) -> Assignment:
        name, value, has_changed, parts = assignment
        if id(value) in self.addresses or (copy := steady(value)) is value:
            return assignment
        return Assignment(name, copy, has_changed, {"": {**(parts[""] or {}), id(value): copy}})


class _SharingPickler(GlobalsPickler):
    def __init__(self, message: Message, kept: ByValue, addresses: Mapping[int, Address]) -> None:
        super().__init__(message, message.is_in_band, kept)
        self._addresses = addresses

    def persistent_id(self, value: object) -> Address | None:
        return self._addresses.get(id(value))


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
            if version.mark != id(value) and version.mark != mark_of(value):
                return False
            for other in version.names:
                if other not in values:
                    values[other] = value.__globals__.get(other, ABSENT)
                    names.append(other)
        return True

    def lacks(self, needs: Needs) -> Update:
        """It adds to `needs` all that those need in turn."""
        update = self._survey_all(needs)
        while self._outdate_holders(update):
            update = self._survey_all(needs)
        update.modules = needs.modules - self._modules
        self._find_addresses(update)
        return update

    def note(self, update: Update) -> None:
        """The worker has it."""
        self._versions |= update.versions
        self._modules |= update.modules

    def _survey_all(self, needs: Needs) -> Update:
        update = Update()
        refused: dict[str, Exception] = {}
        names = list(needs.values)
        for name in names:
            try:
                inner = self._survey(name, needs.values[name], update)
            except Exception as error:
                refused[name] = error
                continue
            names += [other for other in inner.values if other not in needs.values]
            for other in inner.values.items():
                needs.add(*other)
            needs.assigned |= inner.assigned
            needs.modules |= inner.modules
        self._assigned |= needs.assigned
        for name, cause in refused.items():
            if name not in self._assigned:  # Otherwise the worker makes its own.
                raise pickle.PicklingError(f"the script's global {name!r}: {cause}") from cause
        return update

    def _survey(self, name: str, value: Any, update: Update) -> Needs:
        """Add the global to the update, if it has changed. Returns what it needs."""
        old, mark = self._versions.get(name), mark_of(value)
        if old is not None and mark is not None and mark == old.mark:
            needs = Needs()
            for other in old.names:
                needs.add(other, value.__globals__.get(other, ABSENT))
            return needs
        digest = Digest(value, name)
        needs = digest.needs
        # Another mutable object is a change, even if it is equal: the worker's may no longer be.
        had = {} if old is None or (mark is None and old.value() is not value) else old.attributes
        is_same = old is not None and old.hash == digest.hash and had is old.attributes
        attributes, parts = _compare(digest, had, is_same)
        is_same = is_same and all(each is None for each in parts.values())
        if not (is_same or (old is None and value is ABSENT)):
            update.assignments[name] = Assignment(name, value, old is not None, parts)
        # What a function's annotations name may have been defined again since.
        if type(value) is not FunctionType or any(
            value.__globals__.get(other, ABSENT) is not each for other, each in needs.values.items()
        ):
            mark = None if needs.values else mark
        update.versions[name] = _Version(
            _reference(value, is_strong=mark is not None),
            *(digest.hash, mark, tuple(needs.values), frozenset(needs.held), attributes),
        )
        return needs

    def _outdate_holders(self, update: Update) -> bool:
        """Those of a definition that is to be replaced. A class is changed in place instead."""
        replaced = {
            name
            for name, value, has_changed, _ in update.assignments.values()
            if has_changed
            and not (isinstance(value, type) and self._versions[name].value() is value)
        }
        holders = [name for name, each in self._versions.items() if each.held & replaced]
        for name in holders:
            self._versions[name] = _Version(self._versions[name].value)
        return bool(holders)

    def _find_addresses(self, update: Update) -> None:
        wanted = {
            key
            for each in update.assignments.values()
            for parts in each.parts.values()
            for key in parts or ()
        }
        for name, version in self._versions.items():
            sent = update.assignments[name].parts if name in update.assignments else None
            lenders = {
                attribute: each
                for attribute, each in version.attributes.items()
                if each.parts & wanted and (sent is None or sent.get(attribute, {}) is None)
            }
            if not lenders:
                continue
            with contextlib.suppress(Exception):  # It has changed, if it no longer pickles.
                now = Digest(version.value(), name).attributes()
                for attribute, each in lenders.items():
                    if attribute in now and now[attribute].hash == each.hash:
                        for key in now[attribute].still_has(each.parts & wanted):
                            update.addresses[key] = name, attribute, key


def _compare(
    digest: Digest, had: Mapping[str, _Attribute], has_same_hash: bool
) -> tuple[Mapping[str, _Attribute], dict[str, Parts | None]]:
    """A global's attributes, and the parts of each, or None for one that the worker has."""
    if has_same_hash and "" not in had:  # It is a class, and this is quicker than each by itself.
        return had, {}
    attributes: dict[str, _Attribute] = {}
    parts: dict[str, Parts | None] = {}
    for attribute, each in digest.attributes().items():
        if attribute in had and had[attribute].is_still(each):
            attributes[attribute], parts[attribute] = had[attribute], None
        else:
            parts[attribute] = found = each.parts()
            attributes[attribute] = _Attribute(each.hash, frozenset(found))
    return attributes, parts


def _reference(value: object, *, is_strong: bool) -> Callable[[], object]:
    """A mark has ids in it, which no other object may take."""
    if not is_strong:
        with contextlib.suppress(TypeError):
            return weakref.ref(value)
    return lambda: value
