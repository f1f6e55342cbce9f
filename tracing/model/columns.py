"""Tables of integer columns, and the searches that every analysis does on them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, Self, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

Column: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]

NO_TIME = -(2**62)
"""A time that is unknown or has not come. It is earlier than all others, so `max` ignores it."""

NEVER = 2**62
"""A time that is later than all others."""

NO_INDEX = -1

Key = TypeVar("Key", bound=Hashable)


@attrs.frozen(eq=False)
class Table:
    """Columns of one length."""

    def __len__(self) -> int:
        return len(getattr(self, attrs.fields(type(self))[0].name))

    @classmethod
    def of(cls, length: int, **given: ArrayLike) -> Self:
        """A table of the given columns, and of blanks for the rest."""
        columns = {}
        for field in attrs.fields(cls):
            dtype, blank = field.metadata["dtype"], field.metadata["blank"]
            if field.name in given:
                columns[field.name] = np.asarray(given[field.name], dtype)
            else:
                columns[field.name] = np.full(length, blank, dtype)
        return cls(**columns)

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> Self:
        names = list(attrs.fields_dict(cls))
        columns = np.array(rows, np.int64).reshape(len(rows), len(names)).T.copy()
        return cls.of(len(rows), **dict(zip(names, columns, strict=True)))

    @classmethod
    def joined_from(cls, tables: Sequence[Self]) -> Self:
        if not tables:
            return cls.of(0)
        names = attrs.fields_dict(cls)
        return cls(**{name: np.concatenate([getattr(t, name) for t in tables]) for name in names})

    def lists(self) -> list[list[int]]:
        """The columns in order, for a loop in Python."""
        return [column.tolist() for column in attrs.astuple(self, recurse=False)]

    def __getitem__(self, rows: Column | Mask | slice) -> Self:
        names = attrs.fields_dict(type(self))
        return type(self)(**{name: getattr(self, name)[rows] for name in names})


def holding(dtype: type, blank: int = 0) -> dict[str, object]:
    """The metadata of a table's column."""
    return {"dtype": dtype, "blank": blank}


class Numbering(dict[Key, int], Generic[Key]):
    """Gives each distinct key the next number."""

    def __missing__(self, key: Key) -> int:
        number = self[key] = len(self)
        return number

    def column(self, keys: Iterable[Key]) -> Column:
        return np.fromiter(map(self.__getitem__, keys), np.int32)


def lookup(values: Column, indices: Column, missing: int = NO_INDEX) -> Column:
    """`values[indices]`, with `missing` wherever the index is NO_INDEX or just past the end."""
    return np.append(values, [missing])[indices]


def largest(groups: int, group: Column, values: Column, empty: int = NO_TIME) -> Column:
    """The largest value in each group."""
    result = np.full(groups, empty, np.int64)
    np.maximum.at(result, group, values.astype(np.int64, copy=False))
    return result


def smallest(groups: int, group: Column, values: Column, empty: int = NEVER) -> Column:
    """The smallest value in each group."""
    return -largest(groups, group, -values, -empty)


def total(groups: int, group: Column, values: Column) -> Column:
    """The sum of the values in each group."""
    result = np.zeros(groups, np.int64)
    np.add.at(result, group, values.astype(np.int64, copy=False))
    return result


def pairs(first: Column, stop: Column) -> tuple[Column, Column]:
    """Each index `n`, with each of the numbers in `range(first[n], stop[n])`."""
    lengths = np.maximum(stop - first, 0)
    index = np.repeat(np.arange(len(first)), lengths)
    return index, np.arange(len(index)) + (first + lengths - np.cumsum(lengths))[index]


def _by_group(group: Column) -> Column:
    """A stable order. NumPy finds it in linear time for integers of 16 bits."""
    is_small = np.abs(group).max(initial=0) < 2**15
    return np.argsort(group.astype(np.int16) if is_small else group, kind="stable")


def previous(group: Column, time: Column) -> Column:
    """For each item, the one before it in time within its group, or NO_INDEX."""
    order = np.argsort(time, kind="stable")  # It is quick on times that are nearly in order.
    order = order[_by_group(group[order])]
    follows = group[order[1:]] == group[order[:-1]]
    result = np.full(len(order), NO_INDEX)
    result[order[1:][follows]] = order[:-1][follows]
    return result


class Chronology:
    """Items that each have a group and a time, ready to be searched by both."""

    def __init__(self, items: Column, group: Column, time: Column) -> None:
        # A time is replaced by its place among all times, so that one integer holds both keys.
        by_time = np.argsort(time, kind="stable")
        self._times = time[by_time]
        places = _by_group(group[by_time])
        order = by_time[places]
        self._items, self._groups = items[order], group[order]
        self._keys = self._groups.astype(np.int64) * len(items) + places

    def count(self, group: Column, time: Column) -> Column:
        """For each question, how many items of that group there are up to that time."""
        first = np.searchsorted(self._groups, group)
        return np.searchsorted(self._keys, self._key(group, time)) - first

    def latest(self, group: Column, time: Column, skip: int = 0) -> Column:
        """For each question, the group's last item up to that time, or NO_INDEX.

        With `skip`, it is the item that many before the last.
        """
        found = np.maximum(np.searchsorted(self._keys, self._key(group, time)) - 1 - skip, NO_INDEX)
        return np.where(lookup(self._groups, found) == group, lookup(self._items, found), NO_INDEX)

    def _key(self, group: Column, time: Column) -> Column:
        place = np.searchsorted(self._times, time, "right")
        return group.astype(np.int64) * len(self._items) + place


def outermost(group: Column, start: Column, end: Column) -> Column:
    """The indices of the intervals that lie in no other of their group, by group and time."""
    order = np.lexsort((-end, start, group))
    kept = []
    for own in np.split(order, np.flatnonzero(np.diff(group[order])) + 1):
        reach = np.maximum.accumulate(np.r_[NO_TIME, end[own]])
        kept.append(own[end[own] > reach[:-1]])
    return np.concatenate(kept)


def distinct(*columns: Column) -> tuple[Column, Column]:
    """One row for each distinct combination of these indices, and each row's combination."""
    number: Column = np.zeros(len(columns[0]), np.int64)
    count = 1
    for column in columns:
        width = int(column.max(initial=0)) + 2  # NO_INDEX is a value too.
        if count * width >= NEVER:
            values, number = np.unique(number, return_inverse=True)
            count = len(values)
        number, count = number * width + column + 1, count * width
    values, number = np.unique(number, return_inverse=True)
    example = np.empty(len(values), np.int64)
    example[number] = np.arange(len(number))
    return example, number
