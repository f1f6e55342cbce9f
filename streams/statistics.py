"""How a stream or a queue is doing."""

import attrs


@attrs.frozen
class StreamStatistics:
    """What `stream.statistics()` returns. All but the first two only ever rise."""

    waiting: int  # Submitted, and neither started nor cancelled.
    running: int
    succeeded: int
    failed: int  # A task that was skipped counts as the one that it needed does.
    cancelled: int
    wait_seconds: float  # From submit to start, summed over the tasks that have ended.
    run_seconds: float
    restarts: int  # Worker processes that have been replaced.

    def as_dict(self) -> dict[str, float]:
        """Ready for JSON."""
        return attrs.asdict(self)
