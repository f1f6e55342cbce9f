"""What one worker has of the main script, and what it is to be sent.

The parent remembers a digest of each global that it has sent, and sends one again only when that
has changed. An object that is also in a global which the worker has goes as its address there, so
that the two go on sharing it.
"""

import contextlib
import pickle
import sys
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from millstream.streams.remote.channel import Message
from millstream.streams.remote.digests import Digest, mark_of, steady
from millstream.streams.remote.namespace import ABSENT, Address, Assignment, Parts
from millstream.streams.remote.pickles import is_importable
from millstream.streams.remote.script import Needs, ScriptPickler, name_in_script


class _Attribute(NamedTuple):
    """One of a class's, or the whole of any other global."""

    hash: bytes
    places: Mapping[int, int]  # Those of its parts, by the ids that they had.


class _Version(NamedTuple):
    """One global, as it was when it was sent."""

    hash: bytes
    names: tuple[str, ...]  # The other globals that it needs.
    mark: object
    id: int
    value: object  # If it is a class or has a mark, so that no other object can take its id.
    attributes: Mapping[str, _Attribute]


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
        _AssignmentPickler(message := Message(), self).dump_request(assignments)
        return message

    def _copy(self, assignment: Assignment) -> Assignment:
        name, value, has_changed, parts = assignment
        if id(value) in self.addresses or (copy := steady(value)) is value:
            return assignment
        inner = {at: copy if each is value else each for at, each in (parts[""] or {}).items()}
        return Assignment(name, copy, has_changed, {"": inner})


class _AssignmentPickler(ScriptPickler):
    def __init__(self, message: Message, update: Update) -> None:
        kept = {
            name: [attribute for attribute, parts in each.parts.items() if parts is None]
            for name, each in update.assignments.items()
        }
        super().__init__(message, message.is_in_band, kept)
        self._addresses = update.addresses

    def persistent_id(self, value: object) -> Address | None:
        return self._addresses.get(id(value))


class Script:
    """What one worker has of the script, and which modules it has imported."""

    def __init__(self) -> None:
        self._versions: dict[str, _Version] = {}
        self._namespace: dict[str, Any] = vars(sys.modules["__main__"])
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
            needs.namespace = needs.namespace or inner.namespace
        self._assigned |= needs.assigned
        self._namespace = needs.namespace or self._namespace
        for name, cause in refused.items():
            if name not in self._assigned:  # Otherwise the worker makes its own.
                raise pickle.PicklingError(f"the script's global {name!r}: {cause}") from cause
        update.modules = needs.modules - self._modules
        self._find_addresses(update)
        return update

    def note(self, update: Update) -> None:
        """The worker has it."""
        self._versions |= update.versions
        self._modules |= update.modules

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
        # What a function's annotations name may have been defined again since.
        if type(value) is not FunctionType or any(
            value.__globals__.get(other, ABSENT) is not each for other, each in needs.values.items()
        ):
            mark = None if needs.values else mark
        attributes = {} if old is None else old.attributes
        if digest.hash != old.hash if old is not None else value is not ABSENT:
            # What the worker has stored in a class's other attributes is to stay.
            had = attributes if old is not None and old.value is value else {}
            attributes, parts = _compare(digest, had)
            update.assignments[name] = Assignment(name, value, old is not None, parts)
        kept = value if isinstance(value, type) or mark is not None else None
        names = tuple(needs.values)
        update.versions[name] = _Version(digest.hash, names, mark, id(value), kept, attributes)
        return needs

    def _find_addresses(self, update: Update) -> None:
        wanted = {
            id(part)
            for each in update.assignments.values()
            for parts in each.parts.values()
            for part in (parts or {}).values()
        }
        for name, version in self._versions.items() if wanted else ():
            value = self._namespace.get(name, ABSENT)
            sent = update.assignments[name].parts if name in update.assignments else None
            lenders = {
                attribute: each
                for attribute, each in version.attributes.items()
                if each.places
                and (sent is None or sent.get(attribute, {}) is None)
                and (id(value) != version.id or not wanted.isdisjoint(each.places))
            }
            if lenders:
                with contextlib.suppress(Exception):  # It has changed, if it no longer pickles.
                    update.addresses |= _addresses(Digest(value, name), lenders, wanted)


def _compare(
    digest: Digest, had: Mapping[str, _Attribute]
) -> tuple[dict[str, _Attribute], dict[str, Parts | None]]:
    """A global's attributes, and the parts of those that the worker lacks."""
    attributes: dict[str, _Attribute] = {}
    parts: dict[str, Parts | None] = {}
    for attribute, each in digest.attributes().items():
        if attribute and attribute in had and had[attribute].hash == each.hash:
            attributes[attribute], parts[attribute] = had[attribute], None
        else:
            parts[attribute] = found = each.parts()
            places = {id(part): place for place, part in found.items()}
            attributes[attribute] = _Attribute(each.hash, places)
    return attributes, parts


def _addresses(
    digest: Digest, lenders: Mapping[str, _Attribute], wanted: set[int]
) -> dict[int, Address]:
    """Of those wanted objects that are in attributes which are still as they were sent."""
    found = {}
    for attribute, each in digest.attributes().items():
        if attribute in lenders and lenders[attribute].hash == each.hash:
            places = set(lenders[attribute].places.values())
            for key, (place, _) in each.objects().items():
                if key in wanted and place in places:
                    found[key] = digest.name, attribute, place
    return found
