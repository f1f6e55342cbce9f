"""The names for kernels, graphs and ranks."""

from millstream.kernels.collectives.communicator import Communicator
from millstream.kernels.decorator import kernel
from millstream.kernels.graphs.graph import Graph, graph
from millstream.kernels.kernel import Kernel
from millstream.kernels.launch.prepared import Prepared
from millstream.kernels.loops.machine import AVAILABLE as compiled
from millstream.kernels.plans.cache import Plan
from millstream.kernels.registry import find_kernel
from millstream.scheduler.backends.pytorch.wait import wait_for
from millstream.scheduler.ranks import run_ranks

__all__ = [
    "Communicator",
    "Graph",
    "Kernel",
    "Plan",
    "Prepared",
    "compiled",
    "find_kernel",
    "graph",
    "kernel",
    "run_ranks",
    "wait_for",
]
