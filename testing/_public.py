"""Every name that `millstream.testing` exports."""

from millstream.scheduler.backends.simulator.costs import CostInfo, CostModel
from millstream.testing.cancellation import cancellable
from millstream.testing.errors import InjectedFault, LeakError, ReplayDiverged, ScheduleFailure
from millstream.testing.explorer import Exploration, explore, replay
from millstream.testing.pauses import pause
from millstream.testing.search.policies import Policy
from millstream.testing.simulation import Simulation, simulate
from millstream.testing.steps import Step

__all__ = [
    "CostInfo",
    "CostModel",
    "Exploration",
    "InjectedFault",
    "LeakError",
    "Policy",
    "ReplayDiverged",
    "ScheduleFailure",
    "Simulation",
    "Step",
    "cancellable",
    "explore",
    "pause",
    "replay",
    "simulate",
]
