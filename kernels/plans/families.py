"""Launches that one plan can serve, though their shapes differ.

An elementwise op's `run` takes any matching pieces of its arrays. So a plan for one shape does for
another of about its size, which spares a program whose lengths keep changing most of the planning.
"""

from collections.abc import Hashable
from typing import Any

from millstream.memory.layout import Layout


def family_of(key: tuple[Any, ...]) -> tuple[Hashable, Any, list[Layout]] | None:
    """For a plan's key: its family, the layout that the others broadcast to, and the operands'."""
    out = widest = key[1]
    if not (out is None or type(out) is Layout):
        return None
    layouts = []
    for form in key[3:]:
        if type(form) is Layout:
            if out is None and not form.row_major:  # The output would not be in C order.
                return None
            layouts.append(form)
            if out is None and (widest is None or form.size > widest.size):
                widest = form
    if widest is None or widest.size < 2:
        return None
    shape = widest.shape
    family = [key[0], key[2], (widest.size - 1).bit_length()]
    for form in (out, *key[3:]):
        if type(form) is not Layout:
            family.append(form)
        elif form.shape == shape or broadcasts(form.shape, shape):
            family.append((form.dtype, form.contiguous, form.shape == shape, form.size == 1))
        else:
            return None
    return tuple(family), widest, layouts


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    if len(shape) > len(target):
        return False
    for axis in range(-len(shape), 0):
        if shape[axis] != 1 and shape[axis] != target[axis]:
            return False
    return True
