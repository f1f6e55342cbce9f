"""The device's own times, on the host's clock."""

from time import perf_counter_ns

from millstream.scheduler.backends.pytorch.drivers import Accelerator, NativeEvent

# An elapsed time is a float32 of milliseconds, which resolves a microsecond only up to 8 seconds.
_ANCHOR_LIFE_NS = 1_000_000_000


class Clock:
    """Dates each event from an earlier one, the anchor, whose time it knows."""

    def __init__(self, driver: Accelerator) -> None:
        self._driver = driver
        # One tuple, since several threads read and replace it.
        self._anchor: tuple[NativeEvent, int] | None = None

    def calibrate(self, stream: object) -> None:
        """Before tasks are issued on a stream. The first call waits for what that holds."""
        if self._anchor is None:
            self._driver.record(stream).synchronize()
            now = perf_counter_ns()  # The stream is idle now, so it reaches the next event at once.
            event = self._driver.record(stream)
            event.synchronize()
            self._anchor = self._anchor or (event, now)

    def time_of(self, event: NativeEvent, recorded: int) -> int:
        """When a completed event took place, given a time from just before it was recorded."""
        if self._anchor is None:
            return perf_counter_ns()
        anchor, anchor_time = self._anchor
        measured = anchor_time + round(anchor.elapsed_time(event) * 1e6)
        # The two clocks drift apart, which shows as a time that can't be true.
        time = max(recorded, min(measured, perf_counter_ns()))
        if time != measured or time - anchor_time > _ANCHOR_LIFE_NS:
            self._anchor = event, time
        return time
