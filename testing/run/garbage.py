"""The garbage collector during a run, when only the schedule may set it off."""

import gc
import time
from collections.abc import Iterator

from millstream.base.contexts import bracket

_LEAST_INTERVAL = 0.5  # Seconds.
_RARITY = 30  # Runs get this many times as long as the sweeps between them.


class _Sweeper:
    """Collects what earlier runs have left: their own collections came while it was still in use.

    Python would not get to it during a search, since each freeze resets the collector's counts.
    """

    def __init__(self) -> None:
        self._owed = -_LEAST_INTERVAL  # The runs' time since the last sweep, less its interval.

    def charge(self, seconds: float) -> None:
        self._owed += seconds

    def sweep_if_due(self) -> None:
        if self._owed > 0:
            began = time.perf_counter()
            gc.collect()
            self._owed = -max(_LEAST_INTERVAL, _RARITY * (time.perf_counter() - began))


_sweeper = _Sweeper()


@bracket
def collecting_only_on_demand() -> Iterator[None]:
    """Within this, a collection happens only when asked for, and sees only the run's objects."""
    was_enabled = gc.isenabled()
    if was_enabled:  # It is not inside another run.
        _sweeper.sweep_if_due()
    began = time.perf_counter()
    gc.disable()
    gc.freeze()
    yield
    gc.collect()
    gc.unfreeze()
    if was_enabled:
        gc.enable()
    _sweeper.charge(time.perf_counter() - began)
