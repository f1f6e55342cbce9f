"""What a device asks of worker processes that serve one of its queues."""

from typing import Protocol


class Crew(Protocol):
    """Its methods may be called from any thread."""

    def gauges(self) -> tuple[int, int, int, int]:
        """The fields of a `WorkerStatistics`."""

    def retire(self, seconds: float = ...) -> None:
        """Have the processes exit, and kill those that are left after that long."""

    def has_ended(self) -> bool: ...
    def join(self) -> None: ...
