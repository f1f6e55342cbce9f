"""Replacing things inside containers, however large, deep, shared or cyclic those are."""

import copy
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None)})
CONTAINERS = (list, tuple, dict)


class Parts(NamedTuple):
    """`fill(make(seeds), contents)` is a copy. Only the contents may lead back to the value."""

    seeds: Sequence[Any]
    contents: Sequence[Any]
    make: Callable[[Sequence[Any]], Any]
    fill: Callable[[Any, Sequence[Any]], object] = lambda made, contents: None


def items_of(value: Any) -> Parts | None:
    """The items of a list or a tuple, or the values of a dict. None for anything else."""
    if isinstance(value, tuple):
        return Parts(value, (), lambda items: _tuple_like(value, items))
    if not isinstance(value, list | dict):
        return None
    keys = list(value) if isinstance(value, dict) else range(len(value))

    def fill(made: Any, items: Sequence[Any]) -> None:
        for key, item in zip(keys, items, strict=True):
            made[key] = item

    contents = list(value.values() if isinstance(value, dict) else value)
    return Parts((), contents, lambda _: copy.copy(value), fill)


def rewrite(
    value: object,
    chosen: Callable[[Any], bool],
    change: Callable[[Any], object],
    parts_of: Callable[[Any], Parts | None] = items_of,
    *,
    copy_all: bool = False,
    copies: list[tuple[Any, Any]] | None = None,
) -> Any:
    """`value`, with `change(part)` in place of each part that is `chosen`, once each, in order.

    A container that leads to such a part is copied. Any other stays itself, unless `copy_all`,
    which spares only tuples. `copies` gets each container that is not a tuple, with its copy.
    """
    new: dict[int, Any] = {}
    opened: dict[int, Parts] = {}
    holders: defaultdict[int, list[int]] = defaultdict(list)
    stale: list[int] = []
    seen: dict[int, Any] = {}  # It keeps them, so that nothing else gets one of their ids.
    stack = [value]
    while stack:
        part = stack.pop()
        if type(part) in ATOMS or id(part) in seen:
            continue
        seen[id(part)] = part
        if chosen(part):
            new[id(part)] = change(part)
            stale.append(id(part))
        elif (parts := parts_of(part)) is not None:
            opened[id(part)] = parts
            inner = [each for each in (*parts.seeds, *parts.contents) if type(each) not in ATOMS]
            for each in inner:
                holders[id(each)].append(id(part))
            stack += reversed(inner)
            if copy_all and type(part) is not tuple:
                stale.append(id(part))

    to_copy = set(stale)
    for each in stale:
        found = set(holders.pop(each, ())) - to_copy
        to_copy |= found
        stale += found

    def copied(container: object) -> Generator[Any, Any, Any]:
        """Yields each of its parts, and is sent what takes that part's place."""
        parts, seeds, contents = opened[id(container)], [], []
        for each in parts.seeds:
            seeds.append((yield each))
        if id(container) not in new:  # A cycle may have led back to it meanwhile.
            made = new[id(container)] = parts.make(seeds)
            if copies is not None and type(container) is not tuple:
                copies.append((container, made))
            for each in parts.contents:
                contents.append((yield each))
            parts.fill(made, contents)
        return new[id(container)]

    unfinished: list[Generator[Any, Any, Any]] = []  # In place of recursion, which has a limit.
    part = value
    while True:
        if id(part) in to_copy and id(part) not in new:
            unfinished.append(copied(part))
            answer = None
        else:
            answer = new.get(id(part), part)
        while unfinished:
            try:
                part = unfinished[-1].send(answer)
                break
            except StopIteration as stop:
                unfinished.pop()
                answer = stop.value
        else:
            return answer


def _tuple_like(model: tuple[object, ...], items: Sequence[object]) -> Any:
    """Not by a subclass's own constructor, which may take anything."""
    kind = type(model)
    if hasattr(kind, "n_sequence_fields"):  # It is written in C, as `os.stat_result` is.
        return kind(items)
    made = tuple.__new__(kind, items)
    if kind.__dictoffset__:
        vars(made).update(vars(model))
    return made
