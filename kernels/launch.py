"""Launching a kernel: find its plan, allocate, clean, and submit."""

from collections.abc import Sequence
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple

from millstream.base.sites import Site, caller
from millstream.kernels.binding import obtain
from millstream.kernels.dynamic import launch_dynamic
from millstream.kernels.plans import Binding, PlanCache
from millstream.kernels.request import LaunchRequest, pack, stream_for
from millstream.kernels.signature import SCALARS, Unhashable, attributes_key
from millstream.memory.buffer import Buffer
from millstream.memory.history import Region
from millstream.streams import ambient, instants
from millstream.streams.bridge import uninterrupted
from millstream.streams.node import Node
from millstream.streams.task import Task
from millstream.streams.work import Work
from millstream.tracing import records

if TYPE_CHECKING:
    from millstream.kernels.kernel import Kernel

_current = ambient.current
_logs = records.active
_MOST_OPERANDS = 16  # For the short path, whose tuples grow by copying.
_MISS = object()  # Makes a key that no plan has.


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

    @property
    def inline(self) -> bool:  # type: ignore[override]
        return bool(self._binding.inline)

    def run(self, node: Node) -> None:
        if not self.cheap:
            ambient.enter_task(node)
        self._binding.call(*self._arrays, out=self._out)

    def release(self) -> None:
        self._binding = self._out = None
        self._arrays = self.reads = self.writes = self.inputs = ()


class _SpreadLaunch(Launch):
    """A large elementwise launch, which the free workers help with."""

    def run(self, node: Node) -> Any:
        return self._binding.spread(node, self._arrays, self._out)


class _Raised(Work):
    """Stands for a launch that has already been run on the spot, and raised."""

    cheap = True

    def __init__(
        self, binding: Binding, error: Exception, reads: Sequence[Region], out: Buffer
    ) -> None:
        self.label = binding.label
        self.reads = reads
        self.writes = (out._region,)
        self._error = error

    def run(self, node: Node) -> None:
        raise self._error


class Submission(NamedTuple):
    """Tells `launch` that its caller wants a task, and on what terms."""

    site: Site
    plans: PlanCache | None = None


@uninterrupted
def launch(
    kernel: "Kernel",
    /,
    *args: Any,
    out: Any = None,
    stream: Any = None,
    _submission: Submission | None = None,
    **attributes: Any,
) -> Any:
    """Submit the kernel and return its output. This is `Kernel.__call__`.

    It is the short path, for a cached plan with one output and operands of known shape, and is
    written flat because each call would show. All else, errors too, goes to `_launch_any`.
    """
    if (attributes or len(args) != kernel._arity) and kernel._arguments is not None:
        args, out, attributes = kernel._normalize(args, out, attributes)
    forms: Any
    arrays: Any
    reads: Sequence[Region]
    # Two buffers are the commonest operands, and a loop over them would take a fifth of the call.
    if (
        len(args) == 2
        and type(x := args[0]) is Buffer
        and type(y := args[1]) is Buffer
        and (owner := x._lease.owner) is y._lease.owner
    ):
        forms, arrays, reads = (x._layout, y._layout), (x._array, y._array), (x._region, y._region)
    else:
        owner, forms, arrays, reads = _take_apart(args, stream, out, attributes)

    binding = None
    on_owner = stream is None or getattr(stream, "_device", None) is owner
    if kernel._plain and owner is not None and on_owner:
        if out is None:
            out_form = None
        elif (
            type(out) is Buffer
            and (lease := out._lease).owner is owner
            and lease.writable
            and (kernel._elementwise or not _shares_storage(out, reads))
        ):
            out_form = out._layout or _MISS
        else:
            out_form = _MISS
        # No plan is cached for an operand's layout of None, so a shape that isn't known misses.
        key = kernel._token, forms, out_form, _attributes_key(attributes) if attributes else None
        plans = owner.plans if _submission is None else _submission.plans or owner.plans
        binding = plans._by_key.get(key)

    if binding is None or not binding.simple or owner._core.recorder is not None:
        site, held = _submission or (caller(), None)
        stream = stream_for(stream, *args, out, attributes.get("add_to"))
        task = _launch_any(LaunchRequest.of(kernel, stream, args, out, attributes, site), held)
        return task.out if _submission is None else task

    core = owner._core
    if core.thread != get_ident():
        core.check_open()
    if binding.check is not None:
        binding.check(*arrays)
    plans._hit(binding)

    # A cheap kernel on an idle device needs no task: see `instants`.
    on_the_spot = (
        binding.cheap
        and core.inline
        and not core.busy
        and _submission is None
        and not (core.troubled and _is_marked(reads, out))
    )
    unwatched = on_the_spot and not _logs and core.races is None
    if not (unwatched and out is not None):
        site = caller() if _submission is None else _submission.site
    if not unwatched:
        around = _current()
        if stream is None:
            stream = around.stream
            if stream is None or stream._device is not owner:
                stream = owner._default_stream
        lane = stream._reuse_lane
    if out is None:
        layout = binding.outputs[0]
        if on_the_spot:
            lease = owner._pool.reallocate(layout, None, site)
            on_the_spot = not core.busy  # At the limit, the pool may have added a wait.
        elif lane is not None and core.inline and core.races is None:
            lease = owner._pool.reallocate(layout, lane, site)
        else:
            lease = owner._pool.allocate(layout, lane, site)
        out = Buffer(lease, layout, 0, lease.storage, lease.block.array)

    if on_the_spot:
        try:
            if unwatched:
                if len(arrays) == 2:  # A call with a star would first make a dict of its keywords.
                    binding.call(arrays[0], arrays[1], out=out._array)
                else:
                    binding.call(*arrays, out=out._array)
                core.submitted += 1
                return out
            if lane and (node := instants.enter(binding.label, lane, site, reads, out._region)):
                if _logs:
                    node.submitted = node.started = core.now()
                binding.call(*arrays, out=out._array)
                core.submitted += 1
                for log in _logs:
                    node.ended, node.span = core.now(), around.span
                    log.tasks.append(node)
                return out
        except Exception as error:
            stream_for(stream, out)._enqueue(_Raised(binding, error, reads, out), caller())
            return out

    work = Launch(binding, arrays, out._array, reads, (out._region,))
    node = (stream or stream_for(None, out))._enqueue(work, site)
    return out if _submission is None else Task(node, work, out)


def _take_apart(
    args: Sequence[Any], stream: Any, out: Any, attributes: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], tuple[Any, ...], Sequence[Region]]:
    """The operands' device, forms, arrays and regions. No device, unless all of them are plain."""
    owner = None
    forms: tuple[Any, ...] = ()
    arrays: tuple[Any, ...] = ()
    reads: tuple[Region, ...] = ()
    for arg in args if len(args) <= _MOST_OPERANDS else (_MISS,):
        if type(arg) is Buffer and (not reads or arg._lease.owner is owner):
            owner = arg._lease.owner
            forms += (arg._layout,)
            arrays += (arg._array,)
            reads += (arg._region,)
        elif type(arg) in SCALARS:
            forms += (type(arg),)
            arrays += (arg,)
        else:
            return None, (), (), ()
    if not reads:
        owner = stream_for(stream, out, attributes.get("add_to"))._device
    return owner, forms, arrays, reads


def _shares_storage(out: Buffer, reads: Sequence[Region]) -> bool:
    return any(region.marks is out._region.marks for region in reads)


def _is_marked(reads: Sequence[Region], out: Buffer | None) -> bool:
    return any(region.marks for region in reads) or (out is not None and bool(out._region.marks))


def _attributes_key(attributes: dict[str, Any]) -> object:
    try:
        return _MISS if "add_to" in attributes else attributes_key(attributes)
    except Unhashable:
        return _MISS


def _launch_any(request: LaunchRequest, plans: PlanCache | None) -> Task:
    if (recorder := request.stream._core.recorder) is not None:
        return recorder.launch(request, plans)
    if request.is_late:
        return launch_dynamic(request, plans)
    stream, site, given = request.stream, request.site, request.outs
    binding = obtain(request.kernel, stream._device, request.signature(), plans)
    arrays = [each._array if type(each) is Buffer else each for each in request.operands]
    if binding.check is not None:
        binding.check(*arrays)

    pool, lane = stream._device._pool, stream._reuse_lane
    fresh = binding.scratch if given else (*binding.outputs, *binding.scratch)
    memory = [*(given or ()), *(Buffer._over(pool.allocate(each, lane, site)) for each in fresh)]
    outs, scratch = memory[: len(binding.outputs)], memory[len(binding.outputs) :]
    arrays += [each._array for each in scratch]
    out_arrays = pack([out._array for out in outs], binding.several)
    kind = Launch if binding.spread is None else _SpreadLaunch
    work = kind(binding, arrays, out_arrays, *request.accesses(memory))
    work.inputs = request.inputs
    after = request.after
    if binding.cleans:
        stream._preflight(work, site, after)
        clean = stream._clean([memory[place] for place in binding.cleans], site, after)
        after = [*after, clean._node]
    return stream._put(work, site, after, pack(outs, binding.several))
