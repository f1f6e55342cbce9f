"""Where a buffer's elements are, in a form that a task can hold without keeping them allocated."""

from typing import Any, NamedTuple

import attrs

from millstream.memory.allocator import Allocator, Array
from millstream.memory.layout import Layout
from millstream.memory.spec import DType
from millstream.memory.views import Step


class Placed(NamedTuple):
    """The place of a buffer of known shape."""

    layout: Layout
    offset: int  # From the start of its storage.
    array: Array

    def resolve(self) -> "Placed":
        return self


class Outline(NamedTuple):
    """What is certain of a dynamic shape, whatever its lengths turn out to be."""

    dtype: DType | None = None
    ndim: int | None = None
    contiguous: bool = True  # False if it may not be.


@attrs.define(eq=False)
class DynamicShape:
    """An output of unknown shape. Its producer publishes it, on a worker, just before it ends."""

    allocator: Allocator
    segment: Any = None
    base: int = 0
    layout: Layout | None = None  # Set last.

    def publish(self, segment: object, base: int, layout: Layout) -> None:
        self.segment, self.base = segment, base
        self.layout = layout


@attrs.define(eq=False, repr=False)
class Pending:
    """The place of an output of unknown shape, or of a view of one."""

    source: DynamicShape
    outline: Outline
    _parent: "Pending | None" = None
    _step: Step | None = None
    _found: tuple[Layout, int] | None = None

    def view(self, step: Step, outline: Outline) -> "Pending":
        return Pending(self.source, outline, self, step)

    def steps(self) -> list[tuple[Step, Outline]]:
        """The views that lead here from the output, in order."""
        found, link = [], self
        while link._step is not None and link._parent is not None:
            found.append((link._step, link.outline))
            link = link._parent
        return found[::-1]

    def resolve(self) -> Placed:
        """Apply the views to the published shape. Raises ShapeError if one doesn't fit it."""
        source = self.source
        assert source.layout is not None
        chain = []
        link = self
        while link._found is None and link._parent is not None:
            chain.append(link)
            link = link._parent
        layout, offset = link._found or (source.layout, 0)
        for link in reversed(chain):
            assert link._step is not None
            layout, moved = link._step(layout)
            offset += moved
            link._found = layout, offset
        array = source.allocator.array(source.segment, source.base + offset, layout)
        return Placed(layout, offset, array)
