"""A launch that has to be checked and planned first, or that a graph is to record."""

from millstream.kernels.launch.call import KernelCall, pack
from millstream.kernels.launch.core import start
from millstream.kernels.launch.dynamic import launch_dynamic
from millstream.kernels.plans.binding import obtain
from millstream.kernels.plans.cache import PlanCache
from millstream.kernels.plans.context import context_of
from millstream.kernels.signature import attributes_key
from millstream.streams.engine.core import Outcome
from millstream.streams.task import Task


class LaunchRequest:
    """Any call of a kernel. `plans` is a prepared launch's own cache."""

    def __init__(self, call: KernelCall, plans: PlanCache | None) -> None:
        self.call = call
        self.plans = plans

    def submit(self) -> Task:
        call, outcome = self.call, Outcome()
        if call.is_dynamic:
            return launch_dynamic(call, self.plans)
        signature = call.signature(call.is_aliased())
        options = attributes_key(call.attributes)
        binding = obtain(call.kernel, context_of(call.stream), signature, options, self.plans)
        operands = tuple(call.operands)
        given = pack(call.outs, binding.several) if call.outs else None
        out = start(call.kernel, binding, call.stream, operands, given, call.site, outcome, call)
        return Task.giving(outcome, out)
