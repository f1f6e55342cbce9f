"""The state of the parent's interpreter that a worker follows."""

import builtins
import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# Any change of a level empties every logger's cache. Looking at one is much quicker than at all.
_probe: Any = logging.getLogger("millstream.levels")
# From Python 3.14, the filters may be a context's own.
_filters = getattr(warnings, "_get_filters", lambda: warnings.filters)


class Settings(NamedTuple):
    directory: str | None  # None if it has been removed.
    path: list[str]
    filters: list[Any]
    filters_id: int  # A new list of filters has a warning that was shown once be shown again.
    recursion_limit: int
    levels: dict[str, int]
    disabled_level: int
    argv: list[str]
    package: str | None  # The main script's, for its relative imports.

    def __reduce__(self) -> tuple[Any, ...]:
        """A category goes by its name, so that a worker imports no module for a filter's sake."""
        filters = [
            (action, text, (kind.__module__, kind.__qualname__), *rest)
            for action, text, kinds, *rest in self.filters
            for kind in (kinds if isinstance(kinds, tuple) else (kinds,))
        ]
        return Settings, tuple(self._replace(filters=filters))


_NOTHING = Settings(None, [], [], 0, 0, {}, 0, [], None)
_latest = _NOTHING
_latest_filters: object = None  # So that no later list has its id.


def current() -> Settings:
    """The same object, for as long as nothing has changed."""
    global _latest, _latest_filters
    try:
        directory = os.getcwd()
    except OSError:
        directory = None
    latest, filters, limit = _latest, _filters(), sys.getrecursionlimit()
    if not _probe._cache or latest[:5] != (directory, sys.path, filters, id(filters), limit):
        _probe.isEnabledFor(logging.INFO)
        levels = {each.name: each.level for each in all_loggers() if each.level}
        levels["root"] = logging.root.level
        package, _latest_filters = getattr(sys.modules["__main__"], "__package__", None), filters
        latest = Settings(
            *(directory, [*sys.path], [*filters], id(filters), limit),
            *(levels, logging.root.manager.disable, [*sys.argv], package),
        )
        latest = _latest = _latest if latest == _latest else latest
    return latest


def all_loggers() -> list[logging.Logger]:
    named = logging.root.manager.loggerDict.copy().values()
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


class Follower:
    """In a worker. What its initializer or a call has added to a list stays in front."""

    def __init__(self) -> None:
        self._last = _NOTHING._replace(path=[*sys.path], filters=[*warnings.filters])

    def follow(self, new: Settings) -> None:
        filters = [
            (action, text, _category(*name), *rest) for action, text, name, *rest in new.filters
        ]
        last, new = self._last, new._replace(filters=filters)
        self._last = new
        if new.directory is not None and new.directory != last.directory:
            with contextlib.suppress(OSError):
                os.chdir(new.directory)
        if new.path != last.path:
            sys.path[:] = _merged(sys.path, last.path, new.path)
        if new.argv != last.argv:
            sys.argv[:] = new.argv
        sys.modules["__main__"].__package__ = new.package
        if (new.filters, new.filters_id) != (last.filters, last.filters_id):
            merged = _merged(warnings.filters, last.filters, new.filters)
            warnings.resetwarnings()
            warnings.filters.extend(merged)  # type: ignore[attr-defined]
        if new.recursion_limit != last.recursion_limit:
            sys.setrecursionlimit(new.recursion_limit)
        if new.disabled_level != last.disabled_level:
            logging.disable(new.disabled_level)
        for name in last.levels.keys() - new.levels.keys():
            logging.getLogger(name).setLevel(logging.NOTSET)
        self.set_levels(
            {name: level for name, level in new.levels.items() if last.levels.get(name) != level}
        )

    def set_levels(self, levels: dict[str, int]) -> None:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)


def _merged(ours: Sequence[T], last: list[T], new: list[T]) -> list[T]:
    return [*(each for each in ours if each not in last and each not in new), *new]


class _ByName(type):
    def __subclasscheck__(cls, other: type) -> bool:
        name = cls.__module__, cls.__qualname__
        return any((each.__module__, each.__qualname__) == name for each in other.__mro__)


@functools.cache
def _category(module: str, name: str) -> type:
    if module == "builtins":
        found: type = getattr(builtins, name)
        return found
    return _ByName(name, (Warning,), {"__module__": module, "__qualname__": name})
