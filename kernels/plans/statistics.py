"""What `device.plans.statistics()` returns."""

import attrs


@attrs.frozen
class PlanStatistics:
    hits: int
    misses: int
    size: int
    capacity: int
