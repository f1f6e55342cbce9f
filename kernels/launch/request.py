"""A launch that has to be checked and planned first, or that a graph is to record."""

from millstream.kernels.launch.call import KernelCall, pack
from millstream.kernels.launch.core import start, start_dynamic
from millstream.kernels.launch.dynamic_call import DynamicCall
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
        operands, stream, site = tuple(call.operands), call.stream, call.site
        if call.is_dynamic:
            dynamic, known = DynamicCall.check(call, self.plans, aliased=call.is_aliased())
            out = start_dynamic(dynamic, known, stream, operands, call.outs, site, outcome, call)
            return Task.giving(outcome, out)
        signature = call.signature(call.is_aliased())
        options = attributes_key(call.attributes)
        binding = obtain(call.kernel, context_of(stream), signature, options, self.plans)
        given = pack(call.outs, binding.several) if call.outs else None
        out = start(call.kernel, binding, stream, operands, given, site, outcome, call)
        return Task.giving(outcome, out)
