"""Steps that each replay makes anew from its buffers, just as an eager call would."""

from typing import Any

from millstream.kernels.graphs.core import GraphStep, View
from millstream.kernels.graphs.program import (
    CollectiveStep,
    DynamicStep,
    UploadStep,
)
from millstream.kernels.graphs.replay.table import Roots, buffer_of
from millstream.kernels.launch.call import KernelCall
from millstream.kernels.launch.dynamic import prepare_dynamic
from millstream.streams.calls.operands import Operands
from millstream.streams.copies import transfers
from millstream.streams.core import BaseStream
from millstream.streams.engine.work import Work


def prepare(step: GraphStep, stream: BaseStream, roots: Roots) -> Work:
    """The work of a step of dynamic shape. The outputs that it allocates are added to `roots`."""
    allocates = isinstance(step, DynamicStep) and step.allocates
    outs = () if allocates else tuple(buffer_of(out, roots) for out in step.outs)
    if isinstance(step, UploadStep):
        return transfers.Upload(step.values, outs[0], stream.context.allocator)
    if not isinstance(step, DynamicStep):
        return transfers.Clean(outs, stream.context.allocator)
    call = KernelCall(
        step.kernel, Operands(stream, step.site), dict(step.attributes), outs or None, step.adds
    )
    call.operands, call.written = _operands(step, roots), tuple(step.written)
    work, buffers, _ = prepare_dynamic(call, step.plans)
    if allocates:
        roots.update(zip((out.base for out in step.outs), buffers, strict=True))
    return work


def communicate(step: CollectiveStep, stream: BaseStream, roots: Roots) -> None:
    """Submit a collective. The outputs that it allocates are added to `roots`."""
    operands, keywords = _operands(step, roots), dict(step.keywords)
    if step.has_counts:
        keywords["counts"] = operands.pop()
    if step.outs and not step.allocates:
        keywords["out"] = [buffer_of(out, roots) for out in step.outs]
    args = tuple(operands) or (None,) * step.count
    made = step.collective.submit_to(stream, args, keywords, step.site).out
    if step.allocates:
        buffers = made if isinstance(made, tuple) else (made,)
        roots.update(zip((out.base for out in step.outs), buffers, strict=True))


def _operands(step: GraphStep, roots: Roots) -> list[Any]:
    return [buffer_of(each, roots) if type(each) is View else each for each in step.operands]
