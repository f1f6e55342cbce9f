"""Why a graph recorded again."""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from millstream.kernels.graphs import ambient
from millstream.kernels.graphs.call import Call, form_of, is_operand
from millstream.kernels.values import Key, has_identity
from millstream.memory.buffer import Buffer

_brief = reprlib.Repr()
_brief.maxother = 100
_OVERLAP = "the overlap of its buffers"


class Facet(NamedTuple):
    """One thing that a recording depends on. It keeps no value alive."""

    code: int | None  # The hash of its key. None if it is never the same twice.
    text: str
    has_identity: bool = False


Facets = dict[str, Facet]


def named_arguments(function: Callable[..., object], call: Call) -> list[tuple[str | int, Any]]:
    """Each with its parameter's name, or else with its number."""
    args, kwargs = call.given
    names = _positional_names(function)[len(call.instance) :]
    named = [(names[at] if at < len(names) else at + 1, arg) for at, arg in enumerate(args)]
    return [*named, *kwargs.items()]


def facets_of(function: Callable[..., object], call: Call) -> Facets:
    buffers = iter(call.buffers)
    facets: Facets = {}
    for instance in call.instance:
        facets["self"] = Facet(id(instance), _describe(instance), True)
    for name, value in named_arguments(function, call):
        key = Key(is_operand)
        key.add(value)
        own = [next(buffers) for _ in key.apart]
        if key.unknown:
            kind = type(key.unknown[0]).__name__
            facet = Facet(None, f"holds a {kind}, which can't be compared with an earlier one")
        else:
            shapes = ", ".join(map(_describe_buffer, own))
            text = shapes if is_operand(value) else _describe(value) + f" with {shapes}" * bool(own)
            facet = Facet(hash((*key.items, *map(form_of, own))), text, bool(key.identified))
        facets[f"argument {name!r}"] = facet
    ambient.add_errstate(errstate := Key())
    facets["np.errstate"] = Facet(hash(tuple(errstate.items)), str(np.geterr()))
    pairs = ", ".join(f"{first + 1} with {second + 1}" for first, second, _ in call.overlaps)
    facets[_OVERLAP] = Facet(hash(call.overlaps), pairs or "none")
    return facets


def outlived(facets: Facets) -> Facets:
    """For when the objects may have gone, and others taken their ids."""
    return {
        name: each._replace(code=0) if each.has_identity else each for name, each in facets.items()
    }


def difference(now: Facets, earlier: Iterable[Facets]) -> str:
    """From the most similar of the earlier calls, the first of them on a tie. Empty if none."""
    fewest = min([_changes(now, each) for each in earlier], key=len)
    return "; ".join(fewest)


def _changes(now: Facets, before: Facets) -> list[str]:
    changes = [f"{name} is left out" for name in before if name not in now]
    for name, facet in now.items():
        old = before.get(name)
        if facet.code is None:
            changes.append(f"{name} {facet.text}")
        elif old is None:
            changes.append(f"{name} is new")
        elif old.code != facet.code and old.text != facet.text:
            changes.append(f"{name} was {old.text}, and is {facet.text}")
        elif old.code != facet.code:
            changes.append(f"{name} {'is another object' if facet.has_identity else 'has changed'}")
    return changes


def _positional_names(function: Callable[..., object]) -> Sequence[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _describe(value: object) -> str:
    if has_identity(value) and value is not None:
        return f"a {type(value).__name__}"
    return " ".join(_brief.repr(value).split())


def _describe_buffer(buffer: Buffer) -> str:
    layout = buffer.layout
    if layout is None:
        return "of dynamic shape"
    strides = "" if layout.contiguous else f" with strides {layout.strides}"
    kinds = " (a scalar)" * buffer.scalar + " (read-only)" * bool(buffer.read_only)
    return f"{layout}{strides}{kinds}"
