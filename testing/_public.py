"""Every name that `millstream.testing` exports."""

from millstream.scheduler.simulator.costs import CostInfo, CostModel
from millstream.testing.errors import InjectedFault, LeakError, ReplayDiverged, ScheduleFailure
from millstream.testing.exploring import Exploration, explore, replay
from millstream.testing.pausing import pause
from millstream.testing.policies import Policy
from millstream.testing.simulating import Simulation, simulate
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
    "explore",
    "pause",
    "replay",
    "simulate",
]
