"""Why a buffer can't be written. A buffer's views have the same reason as it has."""

from typing import Any

import attrs


@attrs.define(eq=False)
class ReadOnly:
    reason: str  # Completes a sentence that begins with the buffer, and says what to write instead.


@attrs.define(eq=False)
class Mirror(ReadOnly):
    """The buffer is a copy where NumPy has a view, so it is copied again when its source changes.

    A row that is chosen by another buffer is one: nobody knows at submit which bytes it is.
    """

    op: str  # Called as `op(source, *arguments, out=copy)`.
    source: Any
    arguments: tuple[Any, ...]
    copy: Any  # A buffer over all of the copy, which may be written.


ELEMENT = ReadOnly(
    "is an element, which is a value of its own, as in NumPy. For a view of one element that can "
    "be written, add an ellipsis to the index, as in `x[0, ...]`."
)
WRAPPED = ReadOnly("wraps a read-only array. Write to a copy() of it.")
AS_IN_NUMPY = ReadOnly("is a read-only view, as it is in NumPy. Write to a copy() of it.")
ARRAY_ARGUMENT = ReadOnly(
    "is a graph's copy of an array that was passed to it, so a write wouldn't reach that array. "
    "Pass a buffer instead, from stream.upload(array) or device.wrap(array), or write to a copy()."
)
CHOSEN_BY_BUFFER = (
    "is read-only: it was chosen by a buffer, so it is a copy where NumPy would give a view. "
    "Write through its source, as in `x[k] = row` or `x[k, 1] = 0`, or write to a copy() of it."
)
OF_DYNAMIC_SHAPE = (
    "is read-only: its source's shape was not known yet, so it is a copy where NumPy may give a "
    "view. Write to a copy() of it, or await the source's numpy() first."
)
