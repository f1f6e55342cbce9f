"""`einsum`."""

import string
from collections import Counter
from typing import Any, cast

import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, Viewing
from millstream.kernels.ops.computed import by_numpy
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout, layout_of
from millstream.memory.spec import Shape, Spec
from millstream.memory.views import Moved

__all__ = ["einsum"]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # In the order of NumPy's numbers.
_ELLIPSIS = "..."


def _arguments(
    subscripts: object,
    *operands: object,
    dtype: object = None,
    casting: str = "safe",
    optimize: object = False,
) -> Call:
    if not isinstance(subscripts, str):
        subscripts, operands = _from_lists((subscripts, *operands))
    return operands, {
        "subscripts": subscripts.replace(" ", ""),
        "dtype": rules.optional_dtype(dtype),
        "casting": rules.one_of(casting, "casting", rules.CASTINGS),
        "optimize": optimize,
    }


def _from_lists(given: tuple[object, ...]) -> tuple[str, tuple[Any, ...]]:
    """The usual form of `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    pairs = given[: len(given) // 2 * 2]
    subscripts = ",".join(map(_spell, pairs[1::2]))
    return f"{subscripts}->{_spell(given[-1])}" if len(given) % 2 else subscripts, pairs[::2]


def _spell(labels: object) -> str:
    if not isinstance(labels, list | tuple | range):
        raise DTypeError("einsum() takes subscripts first, or a list of labels after each operand.")
    numbers = [each if each is ... else rules.integer(each, "A label") for each in labels]
    if any(each is not ... and not 0 <= each < len(_LETTERS) for each in numbers):
        raise UsageError(f"einsum's labels run from 0 to {len(_LETTERS) - 1}, unlike {labels}.")
    return "".join(_ELLIPSIS if each is ... else _LETTERS[each] for each in numbers)


def _shape(*operands: Spec, subscripts: str, **options: object) -> Shape:
    """This finds the mistakes that concern shapes, and the trial finds the rest."""
    inputs, arrow, output = subscripts.partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        raise ShapeError(f"{subscripts!r} is for {len(terms)} operands.")
    lengths: dict[str, int] = {}
    batches = []
    for term, operand in zip(terms, operands, strict=True):
        own, batch = _labelled(term, operand)
        batches.append(batch)
        for label, length in own.items():
            if lengths.setdefault(label, length) == 1:
                lengths[label] = length
            elif length not in (1, lengths[label]):
                raise ShapeError(f"Axis {label!r} has lengths {lengths[label]} and {length}.")
    if not arrow:
        counts = Counter(inputs)
        output = _ELLIPSIS + "".join(sorted(label for label in lengths if counts[label] == 1))
    before, _, after = output.partition(_ELLIPSIS)
    if missing := [label for label in before + after if label not in lengths]:
        raise ShapeError(f"The output of {subscripts!r} has {missing[0]!r}, which no operand has.")
    batch = rules.broadcast(*batches) if _ELLIPSIS in output else ()
    return (*(lengths[label] for label in before), *batch, *(lengths[label] for label in after))


def _labelled(term: str, operand: Spec) -> tuple[dict[str, int], Shape]:
    """The length for each label of one operand, and the axes that its ellipsis stands for."""
    before, ellipsis, after = term.partition(_ELLIPSIS)
    start, stop = len(before), operand.ndim - len(after)
    if stop < start or (stop > start and not ellipsis):
        raise ShapeError(f"The subscripts {term!r} don't fit {operand}.")
    axes = list(zip(before + after, operand.shape[:start] + operand.shape[stop:], strict=True))
    lengths = dict(axes)
    if any(lengths[label] != length for label, length in axes):
        raise ShapeError(f"{term!r} takes a diagonal of {operand}, whose lengths differ there.")
    return lengths, operand.shape[start:stop]


def _einsum(*operands: Any, subscripts: str, **options: Any) -> Any:
    return np.einsum(subscripts, *operands, **options)


einsum = cast(Viewing, by_numpy("einsum", _einsum, _arguments, _shape, Viewing, casts_out=True))


@einsum.views
def _rearranged(x: Buffer, *others: object, subscripts: str, **options: object) -> Buffer | None:
    """With one operand and nothing to sum, it only exchanges axes or takes diagonals."""
    term, output = _term_and_output(subscripts)
    labels, kept = term.replace(_ELLIPSIS, ""), output.replace(_ELLIPSIS, "")
    if others or sorted(set(labels)) != sorted(kept) or not all(map(str.isalpha, labels)):
        return None
    dtype, ndim, _ = x.outline()
    if (_ELLIPSIS in term) != (_ELLIPSIS in output) or ndim == 0:
        return None
    if options["optimize"] and options["dtype"] not in (None, dtype):
        return None

    def step(layout: Layout) -> Moved:
        shape = _shape(layout.spec, subscripts=subscripts)
        before, _, after = term.partition(_ELLIPSIS)
        start, stop = len(before), len(layout.shape) - len(after)
        steps = Counter[str]()
        for label, stride in zip(
            labels, layout.strides[:start] + layout.strides[stop:], strict=True
        ):
            steps[label] += stride
        before, _, after = output.partition(_ELLIPSIS)
        strides = *map(steps.__getitem__, before), *layout.strides[start:stop]
        return layout_of(shape, layout.dtype, (*strides, *map(steps.__getitem__, after))), 0

    return x.view_by(step, len(kept) - len(labels))


def _term_and_output(subscripts: str) -> tuple[str, str]:
    term, arrow, output = subscripts.partition("->")
    if not arrow:
        once = sorted(label for label in term if term.count(label) == 1)
        output = _ELLIPSIS * (_ELLIPSIS in term) + "".join(once)
    return term, output
