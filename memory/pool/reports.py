"""What a pool tells of itself: its figures, and why it has no room."""

from collections.abc import Sequence

import attrs

from millstream.base.sites import quote
from millstream.base.units import size_text
from millstream.memory.layout import Layout
from millstream.memory.pool.blocks import Block

_ADVICE = "Drop or free() the buffers that you no longer need, or raise memory_limit."
_ADVICE_IF_REFUSED = (
    "Something outside the pool, such as a model's weights or another process, has the rest, so a "
    "higher limit won't help. Free some of that, or the buffers that you no longer need."
)


@attrs.frozen
class MemoryStatistics:
    """Sizes in bytes."""

    in_use: int  # By live buffers, each rounded up to 512.
    reserved: int  # That, and the cache.
    peak: int  # The most that was ever in use.
    limit: int
    buffers: int  # Live allocations.


def no_room(
    layout: Layout,
    figures: MemoryStatistics,
    biggest: Sequence[Block],
    *,
    largest_free: int,
    was_refused: bool,
    could_wait: bool,
) -> str:
    """The message of an `OutOfMemoryError`. `was_refused` says that the system had no more."""
    where = "in the device's memory, though it is within" if was_refused else "under"
    lines = [
        f"No room for {layout} ({size_text(layout.nbytes)}) {where} the memory limit of "
        f"{size_text(figures.limit)}: {size_text(figures.in_use)} live, "
        f"{size_text(figures.reserved - figures.in_use)} cached, "
        f"largest free block {size_text(largest_free)}."
    ]
    if biggest:
        lines.append(f"The biggest of {figures.buffers} live buffers:")
    for block in biggest:
        made = quote(block.site) if block.site else ""
        lines.append(f"  {size_text(block.size):>10}  {block.layout or 'part'}  {made}")
    lines.append(_ADVICE_IF_REFUSED if was_refused else _ADVICE)
    if not could_wait:
        lines.append(
            "An output of unknown shape can't wait for memory that queued tasks still use: "
            "stream.throttle() keeps fewer of them queued."
        )
    return "\n".join(lines)
