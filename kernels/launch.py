"""Launching a kernel: find its plan, allocate, clean, and submit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from millstream.base.sites import Site
from millstream.kernels.binding import obtain
from millstream.kernels.late import launch_late
from millstream.kernels.plans import Binding, PlanCache
from millstream.kernels.request import Request, pack, stream_for
from millstream.kernels.signature import SCALARS, Signature, Unhashable, attributes_key
from millstream.memory.buffer import Buffer
from millstream.memory.history import Region
from millstream.streams import ambient
from millstream.streams.bridge import uninterrupted
from millstream.streams.node import Node
from millstream.streams.task import Task
from millstream.streams.work import Work

if TYPE_CHECKING:
    from millstream.kernels.kernel import Kernel

_current = ambient.current


class Launch(Work):
    """A launch whose plan and memory are known at submit."""

    def __init__(
        self,
        binding: Binding,
        arrays: Sequence[Any],
        out: Any,
        reads: Sequence[Region],
        writes: Sequence[Region],
    ) -> None:
        self.label = binding.label
        self.cheap = binding.cheap
        self.native = binding.native
        self.gates = binding.gates
        self.reads = reads
        self.writes = writes
        self.inputs: Sequence[Work] = ()
        self.context = None
        self._binding: Any = binding
        self._arrays = arrays
        self._out = out

    def run(self, node: Node) -> None:
        if not self.cheap:
            ambient.enter_task(node)
        self._binding.call(*self._arrays, out=self._out)

    def release(self) -> None:
        self._binding = self._out = None
        self._arrays = self.reads = self.writes = self.inputs = ()


@uninterrupted
def launch(
    kernel: "Kernel",
    stream: Any,
    args: Sequence[Any],
    out: Any,
    attributes: dict[str, Any],
    site: Site,
    plans: PlanCache | None = None,
) -> Task:
    """Launch on `stream`, or on the current stream if that is None.

    This is the short path, for a cached plan with one output and operands of known shape. All else,
    errors too, falls through to `_launch_any`.
    """
    if (attributes or len(args) != kernel._arity) and kernel._arguments is not None:
        args, out, attributes = kernel._normalize(args, out, attributes)
    if stream is None and args and type(args[0]) is Buffer and args[0]._lease.owner is not None:
        device = args[0]._lease.owner
        stream = _current().stream
        if stream is None or stream._device is not device:
            stream = device._default_stream
    else:
        stream = stream_for(stream, *args, out, attributes.get("add_to"))
        device = stream._device

    key = [kernel._token]
    arrays = []
    reads = []
    for arg in args:
        if type(arg) is Buffer:
            if arg._lease.owner is not device or arg._layout is None:
                break
            key.append(arg._layout)
            arrays.append(arg._array)
            reads.append(arg._region)
        elif type(arg) in SCALARS:
            key.append(type(arg))
            arrays.append(arg)
        else:
            break
    else:
        if kernel._plain and (out is None or _is_plain_out(kernel, out, args, device)):
            cache = plans or device.plans
            try:
                described = attributes_key(attributes) if attributes else None
            except Unhashable:
                described = Unhashable
            key += (None if out is None else out._layout, described)
            binding = cache._by_key.get(tuple(key))
            if binding is not None and binding.simple:
                if binding.check is not None:
                    binding.check(*arrays)
                if out is None:
                    stream._core.check_open()
                    lease = device._pool.allocate(binding.outputs[0], stream._reuse_lane, site)
                    out = Buffer._over(lease)
                cache._hit(binding)
                work = Launch(binding, arrays, out._array, reads, (out._region,))
                return Task(stream._enqueue(work, site), work, out)
    return _launch_any(Request.of(kernel, stream, args, out, attributes, site), plans)


def _is_plain_out(kernel: "Kernel", out: Any, args: Sequence[Any], device: object) -> bool:
    if type(out) is not Buffer or out._layout is None:
        return False
    lease = out._lease
    if lease.owner is not device or not lease.writable:
        return False
    return kernel._elementwise or not any(type(a) is Buffer and a._lease is lease for a in args)


def _launch_any(request: Request, plans: PlanCache | None) -> Task:
    if request.is_late:
        return launch_late(request, plans)
    stream, site, given = request.stream, request.site, request.outs
    signature = Signature(
        tuple(map(_form, request.operands)),
        request.attributes,
        None if given is None else tuple(map(_form, given)),
        request.written,
        request.adds,
        request.aliased,
        {place: request.operands[place] for place in request.value_positions},
    )
    binding = obtain(request.kernel, stream._device, signature, plans)
    arrays = [each._array if type(each) is Buffer else each for each in request.operands]
    if binding.check is not None:
        binding.check(*arrays)

    pool, lane = stream._device._pool, stream._reuse_lane
    fresh = binding.scratch if given else (*binding.outputs, *binding.scratch)
    memory = [*(given or ()), *(Buffer._over(pool.allocate(each, lane, site)) for each in fresh)]
    outs, scratch = memory[: len(binding.outputs)], memory[len(binding.outputs) :]
    arrays += [each._array for each in scratch]
    out_arrays = pack([out._array for out in outs], binding.several)
    work = Launch(binding, arrays, out_arrays, *request.accesses(memory))
    work.inputs = request.inputs
    after = request.after
    if binding.cleans:
        stream._preflight(work, site, after)
        clean = stream._clean([memory[place] for place in binding.cleans], site, after)
        after = [*after, clean._node]
    return stream._put(work, site, after, pack(outs, binding.several))


def _form(operand: Any) -> Any:
    return operand._layout if type(operand) is Buffer else type(operand)
