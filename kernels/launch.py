"""Launching a kernel: find its plan, allocate, clean, and submit."""

from collections.abc import Sequence
from typing import Any

from millstream.base.errors import UsageError
from millstream.base.sites import Site, caller
from millstream.kernels.binding import obtain
from millstream.kernels.context import KernelContext, context_of
from millstream.kernels.definition import Definition
from millstream.kernels.dynamic import as_result, launch_dynamic
from millstream.kernels.plans import Binding, PlanCache
from millstream.kernels.request import KernelCall, pack, stream_for
from millstream.kernels.signature import SCALARS, attributes_key
from millstream.memory.aliases import Lending
from millstream.memory.buffer import Buffer
from millstream.memory.elements import Elements
from millstream.memory.history import Region
from millstream.streams.context import BaseStream
from millstream.streams.engine.node import Node, Outcome, running
from millstream.streams.engine.work import Kind, Placement, Work
from millstream.streams.task import Task
from millstream.streams.transfers import CleanRequest

_KERNEL, _SPOT = Kind.KERNEL, Placement.SPOT
_MOST_OPERANDS = 16  # For `_relaunch`, whose tuples grow by copying.
_MISS = object()  # Makes a key that no plan has.


class Launch(Work):
    """A launch whose plan and memory are known at submit."""

    __slots__ = ("_arrays", "_binding", "_lending", "_out", "_x", "_y")

    _binding: Any
    _lending: Lending | None  # For a user's kernel, in place of the binding's call.
    _arrays: tuple[Any, ...] | None
    _x: Any  # A ufunc's two operands are here instead, which spares the garbage collector.
    _y: Any
    _out: Any

    def run(self, node: Node) -> object:
        binding, arrays = self._binding, self._arrays
        if self.placement is not _SPOT:
            running.set(node)
            if binding.spread is not None:
                return binding.spread(node, self._lending or binding.by_block, arrays, self._out)
        if arrays is None:
            binding.call(self._x, self._y, self._out)
        else:
            (self._lending or binding.call)(*arrays, out=self._out)
        return None

    def reads_as_it_writes(self) -> bool:
        return self._lending is not None

    def release(self) -> None:
        self._binding = self._lending = self._arrays = self._x = self._y = self._out = None


def _new_launch(
    binding: Binding,
    arrays: tuple[Any, ...],
    out: Any,
    reads: Sequence[Region],
    writes: Sequence[Region],
    lending: Lending | None,
) -> Launch:
    work = Launch.__new__(Launch)
    work.declare(binding.label, _KERNEL, binding.placement, reads, writes)
    work.gates = binding.gates
    work._binding, work._out, work._lending = binding, out, lending
    if binding.by_position and len(arrays) == 2 and lending is None:
        work._arrays, work._x, work._y = None, arrays[0], arrays[1]
    else:
        work._arrays = arrays
    return work


def _lending(
    binding: Binding, context: KernelContext, operands: Sequence[Any], written: Sequence[int]
) -> Lending:
    """`operands` goes on with the scratch and the outputs."""
    watches = [each._lease.watch() if isinstance(each, Elements) else None for each in operands]
    return Lending(binding.call, context.allocator, watches, written)


class LaunchRequest:
    """Any call of a kernel. `plans` is a prepared launch's own cache."""

    def __init__(self, call: KernelCall, plans: PlanCache | None) -> None:
        self.call = call
        self.plans = plans

    def submit(self) -> Task:
        call = self.call
        if call.is_dynamic:
            return launch_dynamic(call, self.plans)
        stream, site, given, context = call.stream, call.site, call.outs, context_of(call.stream)
        binding = obtain(call.kernel, context, call.signature(), self.plans)
        arrays = [each._array if type(each) is Buffer else each for each in call.operands]
        if binding.check is not None:
            binding.check(*arrays)

        fresh = binding.scratch if given else (*binding.outputs, *binding.scratch)
        memory = [*(given or ()), *[context.allocate(e, stream._reuse_lane, site) for e in fresh]]
        outs, scratch = memory[: len(binding.outputs)], memory[len(binding.outputs) :]
        arrays += [each._array for each in scratch]
        out_arrays = pack([out._array for out in outs], binding.several)
        reads, writes = call.accesses(memory)
        lending = None
        if not call.kernel._pure:
            lending = _lending(binding, context, [*call.operands, *scratch, *outs], call.written)
        for out in () if given else outs:
            as_result(call.kernel, out)
        work = _new_launch(binding, tuple(arrays), out_arrays, reads, writes, lending)
        work.inputs = call.intake.inputs
        call.intake.commit(work, 1 if binding.cleans else 0)
        if binding.cleans:
            # The kernel takes the clean's outcome, so that it never adds to what was not zeroed.
            after = [source.node for source in work.inputs]
            cleaning = CleanRequest(stream, [memory[at] for at in binding.cleans], site, after)
            call.intake.result(cleaning.submit())
        return stream._put(work, site, pack(outs, binding.several))


class Launcher(Definition):
    """The two ways to launch a kernel. They are here so as to be compiled."""

    def __call__(
        self, /, *args: Any, out: Any = None, stream: Any = None, **attributes: Any
    ) -> Any:
        """Submit the kernel, and return its output."""
        site = caller()
        if self._arguments is not None and (attributes or len(args) != self._arity):
            args, out, attributes = self._normalize(args, out, attributes)
        made = _relaunch(self, args, out, stream, attributes, site, None, None)
        if made is None:
            return _request(self, args, out, stream, attributes, site, None).out
        return made

    def _launch(
        self, stream: BaseStream, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        if "stream" in kwargs:
            raise UsageError("stream.submit() already names the stream. Leave stream= out.")
        return launch_task(self, stream, args, kwargs, site, None)


def launch_task(
    kernel: Definition,
    stream: BaseStream,
    args: tuple[Any, ...],
    attributes: dict[str, Any],
    site: Site,
    plans: PlanCache | None,
) -> Task:
    """Submit the kernel, and return its task. `out` is taken out of `attributes`."""
    out = attributes.pop("out", None)
    if kernel._arguments is not None and (attributes or len(args) != kernel._arity):
        args, out, attributes = kernel._normalize(args, out, attributes)
    outcome = Outcome()
    made = _relaunch(kernel, args, out, stream, attributes, site, plans, outcome)
    if made is None:
        return _request(kernel, args, out, stream, attributes, site, plans)
    return Task(outcome.node, outcome, made)


def _request(
    kernel: Definition,
    args: tuple[Any, ...],
    out: Any,
    stream: Any,
    attributes: dict[str, Any],
    site: Site,
    plans: PlanCache | None,
) -> Task:
    stream = stream_for(stream, *args, out, attributes.get("add_to"))
    call = KernelCall.of(kernel, stream, args, out, attributes, site)
    return context_of(stream).take(LaunchRequest(call, plans))


def _relaunch(
    kernel: Definition,
    args: tuple[Any, ...],
    out: Any,
    given: Any,
    attributes: dict[str, Any],
    site: Site,
    plans: PlanCache | None,
    outcome: Outcome | None,
) -> Any:
    """Submit a call whose plan is cached and simple, and which has therefore been checked before.

    Returns its output. For any other call, those in error too, does nothing and returns None.
    """
    if not kernel._plain:
        return None
    target: Elements | None = None
    if out is not None:
        if type(out) is not Buffer:
            return None
        target = out
    # No plan is cached for an operand's layout of None, so a shape that isn't known misses.
    out_form = None if target is None else target._layout
    options = _attributes_key(attributes) if attributes else None

    owner = None
    key: tuple[Any, ...]
    arrays: tuple[Any, ...]
    reads: tuple[Region, ...]
    if len(args) == 2 and type(args[0]) is Buffer and type(args[1]) is Buffer:
        # These are the commonest operands, and the loop below would take a fifth of the call.
        x: Elements = args[0]
        y: Elements = args[1]
        owner = x._lease.owner
        if owner is not y._lease.owner:
            return None
        key = kernel._token, out_form, options, x._layout, y._layout
        arrays, reads = (x._array, y._array), (x._region, y._region)
    elif len(args) > _MOST_OPERANDS:
        return None
    else:
        key, arrays, reads = (kernel._token, out_form, options), (), ()
        for arg in args:
            if type(arg) is Buffer:
                x = arg
                if reads and x._lease.owner is not owner:
                    return None
                owner = x._lease.owner
                key += (x._layout,)
                arrays += (x._array,)
                reads += (x._region,)
            elif type(arg) in SCALARS:
                key += (type(arg),)
                arrays += (arg,)
            else:
                return None
        if not reads:
            owner = stream_for(given, out, attributes.get("add_to"))._context
    if owner is None or not (given is None or isinstance(given, BaseStream)):
        return None
    context: KernelContext = owner
    stream: BaseStream = context.current_stream() if given is None else given
    if stream._context is not context or context.sink is not None:
        return None
    if not kernel._pure and context.dependents.any and _has_scalar(args):
        return None  # It may be an element, which `Operands.lent` has to see.

    if target is not None:
        if target._lease.owner is not owner or target._read_only is not None or out_form is None:
            return None
        if not kernel._elementwise and _shares_storage(target._region, reads):
            return None
    if plans is None:
        plans = context.plans
    binding = plans._by_key.get(key)
    if binding is None:
        binding = plans._fit(key) if kernel._elementwise else None
        if binding is None:
            return None
    elif binding.simple:
        binding.last_use = next(plans._ticks)
    else:
        return None

    if binding.check is not None:
        binding.check(*arrays)
    if target is None:
        context.engine.check_open()
        layout = binding.outputs[0]
        lease = context.pool.reallocate(layout, stream._reuse_lane, site)
        assert lease.block is not None
        target = Buffer.__new__(Buffer)
        target._place_at(lease, layout, 0, lease.storage, lease.block.array)
        if kernel._scalars and not layout.shape:
            target._scalar = True
    lending = None if kernel._pure else _lending(binding, context, (*args, target), ())
    work = _new_launch(binding, arrays, target._array, reads, target._regions, lending)
    stream._enqueue(work, site, (), outcome)
    return target


def _shares_storage(out: Region, reads: Sequence[Region]) -> bool:
    for region in reads:  # noqa: SIM110 - a generator would show in a launch.
        if region.marks is out.marks:
            return True
    return False


def _has_scalar(args: tuple[Any, ...]) -> bool:
    return any([type(arg) is Buffer and arg._scalar for arg in args])  # noqa: C419 - no closure.


def _attributes_key(attributes: dict[str, Any]) -> object:
    if "add_to" in attributes:
        return _MISS
    key = attributes_key(attributes)
    return _MISS if key.unknown else tuple(key.items)
