"""`ms.trace`, which knows of event loops, as the layer that records does not."""

from collections.abc import Iterator

from millstream.base.contexts import bracket
from millstream.streams.ambient import watch_this_loop
from millstream.tracing.trace import Trace, recording


@bracket
def trace(*, last: int | None = None) -> Iterator[Trace]:
    """Records the tasks, spans and stalls inside the block, on every device in the process.

    With `last`, only that many of the latest tasks are kept, so that a server can record for ever.
    """
    with recording(last) as recorded:
        watch_this_loop()
        yield recorded
