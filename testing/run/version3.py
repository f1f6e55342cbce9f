"""How devices and buffers behave while a schedule from before version 4 is replayed.

Such a schedule counts its way through the tasks that the program had then. So each call has to
submit those very tasks, under their old names, and have them run where they did.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from millstream.kernels import ops
from millstream.kernels.graphs.core import GraphStep, KernelStep
from millstream.kernels.graphs.passes import branches, dead, fusion
from millstream.kernels.graphs.program import DynamicStep
from millstream.kernels.graphs.record.recorder import Recorder
from millstream.kernels.graphs.replay import interpreter
from millstream.kernels.launch import dynamic_call
from millstream.kernels.loops import tiles
from millstream.kernels.ops import keys, rules
from millstream.kernels.ops.builders import Routed, Viewing
from millstream.kernels.ops.protocols import functions, ufuncs
from millstream.kernels.plans import binding
from millstream.memory.buffer import Buffer
from millstream.memory.layout import layout_of
from millstream.memory.outline import Outline
from millstream.streams.copies import transfers
from millstream.streams.engine.core import Node, Observer
from millstream.streams.engine.work import Placement
from millstream.streams.remote.jobs import Job
from millstream.testing.takeovers import Patch, Takeover

# Whether helpers could share a large launch, for the ops where that has changed.
_WAS_SHARED = {"clip": True, "fmax": True, "fmin": True, "power": True, "full": False}
# In a graph, these were never run on the spot unless they were so outside one.
_WERE_NOT_COMPILED = "dot", "full", "full_like"
_CONVERSIONS = np.asarray, np.asanyarray, np.ascontiguousarray


class OldProcesses(Observer):
    """A process queue's call was a plain function then, which can't be cancelled once it runs."""

    def submitted(self, node: Node, earlier: Sequence[Node] | None, after: Sequence[Node]) -> None:
        if isinstance(node.work, Job):
            node.work.interrupt = lambda node, abandon: False  # type: ignore[method-assign]


class _Property(property):
    """Unlike a plain one, it takes the attribute by which a `Patch` knows its own."""


def _then(owner: object, name: str, old: Callable[..., Any]) -> Patch:
    """Replace a function or a property for the run's threads. `old` gets today's one first."""

    def either(now: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **keywords: Any) -> Any:
            chosen = functools.partial(old, now) if old_ops.owner() else now
            return chosen(*args, **keywords)

        return call

    def wrap(now: Any) -> object:
        return either(now) if callable(now) else _Property(either(now.__get__), now.__set__)

    return Patch(owner, name, wrap)


def _op(now: Any, x: Buffer, name: str) -> Any:
    """An operator was always the op of its name, whatever its operands."""
    return now(x, {"_power": "power", "_assign": "setitem"}.get(name, name))


def _route(now: Any, op: Routed, *args: Any, **options: Any) -> Any:
    """`x[ids]` was a `take`, in whichever order the axes of `x` lay in memory."""
    if op is ops.getitem and len(args) == 2:
        x, (pattern, arrays) = rules.known(args[0]), keys.split(args[1])
        ids = rules.known(arrays[0]) if pattern == (keys.ARRAY,) else None
        if x is not None and x.shape and x.size and ids is not None and ids.dtype.kind in "iu":
            return ops.take(args[0], arrays[0], 0, **options)
    return now(op, *args, **options)


def _item(now: Any, x: Buffer, key: object) -> Buffer:
    """An element was a view."""
    item = x.select(key)
    item.scalar = False
    return item


def _set_item(now: Any, x: Buffer, key: object, values: object) -> None:
    """Today's doesn't ask `Buffer.op` if the key is a buffer."""
    (Buffer.assign if isinstance(key, Buffer) else now)(x, key, values)


def _numpys(now: Any, x: Buffer, function: Any, types: Any, args: Any, options: Any) -> Any:
    """A diagonal was a task, and a conversion that changes nothing was none."""
    if function in (np.diag, np.diagonal) and len(args) == 1 and not options:
        return getattr(ops, function.__name__)(x)
    if function in _CONVERSIONS and isinstance(args[0], Buffer):
        layout, dtype = args[0].layout, args[1] if args[1:] else options.get("dtype")
        if layout and (dtype is None or dtype == layout.dtype) and not options.get("copy"):
            is_strided = function is np.ascontiguousarray and not layout.contiguous
            return ops.copy(args[0]) if is_strided else args[0]
    return now(x, function, types, args, options)


def _foresee(now: Any, *args: Any) -> tuple[tuple[Outline, ...], bool]:
    """A dynamic shape's number of axes was unknown, so a reduction of it was dynamic too."""
    outlines, several = now(*args)
    return tuple(Outline(each.dtype, contiguous=True) for each in outlines), several


def _assemble(now: Any, kernel: Any, context: Any, call: Any, choice: Any, *args: Any) -> Any:
    plan, *others = args
    if kernel.pure and kernel.name in _WAS_SHARED:
        plan = attrs.evolve(plan, divisible=_WAS_SHARED[kernel.name])
    return now(kernel, context, call, choice, plan, *others)


def _binding(now: Any, name: str, *args: Any, built_in: bool, **options: Any) -> Any:
    """These two never ran on the spot, however small."""
    return now(name, *args, built_in=built_in and name not in ("setitem", "linalg.norm"), **options)


def _is_complex(x: Buffer) -> bool:
    return x.layout is not None and x.dtype.kind == "c"


def _submit(now: Any, op: Viewing, *args: Any) -> Any:
    return now(ops.copy if op is ops.ascontiguousarray else op, *args)


def _added(now: Any, recorder: Recorder, step: GraphStep, out: object) -> Any:
    """A user's kernel was dropped, merged and put on a branch as a built-in one is."""
    if isinstance(step, KernelStep | DynamicStep):
        kernel = step.kernel
        step.effects = bool(kernel.gates or kernel.per_worker or step.shares or not step.outs)
    return now(recorder, step, out)


def _threads(now: Any, chain: Sequence[KernelStep], program: Any) -> int:
    """A chain needed as much work to be shared as a single op does."""
    effort = sum(step.nbytes * step.binding.weight for step in chain)
    return int(program.threads) if effort >= tiles.SHARED_BYTES else 1


def _code(now: Any, code: interpreter.Code, name: str, steps: list[GraphStep], *args: Any) -> None:
    now(code, name, steps, *args)
    if code.placement is Placement.SPOT and any(
        isinstance(step, KernelStep)
        and step.label.name in _WERE_NOT_COMPILED
        and step.binding.placement is not Placement.SPOT
        for step in steps
    ):
        code.placement = Placement.BRIEF


def _nanoseconds(now: Any, instruction: interpreter.Instruction) -> float:
    """These two were compiled, and so had a guess at their time."""
    step, guess = instruction[-1], float(now(instruction))
    was_compiled = isinstance(step, KernelStep) and step.label.name in ("fmax", "fmin")
    return step.binding.outputs[0].nbytes / 2 if was_compiled and guess == math.inf else guess


old_ops: Takeover[bool] = Takeover(
    _then(Buffer, "op", _op),
    _then(Buffer, "__setitem__", _set_item),
    _then(Routed, "__call__", _route),
    _then(dynamic_call.DynamicCall, "_foresee", _foresee),
    _then(binding, "_assemble", _assemble),
    _then(binding, "Binding", _binding),
    _then(Recorder, "_added", _added),
    _then(dead, "_could_fail", lambda now, step: False),
    _then(branches, "_may_gain", lambda now, steps: True),
    _then(fusion, "_threads", _threads),
    _then(interpreter.Code, "__init__", _code),
    _then(interpreter, "_nanoseconds", _nanoseconds),
    # An outer product had an op of its own.
    *(_then(each, "are_known", lambda now, *values: False) for each in (functions, ufuncs)),
    # No buffer was a scalar, and no copy followed its source.
    _then(Buffer, "scalar", lambda now, x: False),
    _then(Buffer, "__getitem__", _item),
    _then(Buffer, "mirror", lambda now, *args: None),
    # These were tasks, even where NumPy gives a view.
    _then(Viewing, "__call__", lambda now, *args, **options: Viewing.copying(*args, **options)),
    _then(Viewing, "submit_to", _submit),
    _then(Buffer, "__array_function__", _numpys),
    _then(Buffer, "real", lambda now, x: now(x) if x.layout else ops.real(x)),
    _then(Buffer, "imag", lambda now, x: now(x) if _is_complex(x) else ops.imag(x)),
    *(
        _then(Buffer, name, lambda now, *args, **options: ops.conj(*args, **options))
        for name in ("conj", "conjugate")
    ),
    # These were views wherever they could be, and every result was in C order.
    *(_then(Buffer, name, lambda now, x: x.reshape(-1)) for name in ("flatten", "ravel")),
    *(_then(each, "arranged", lambda now, *args: args[-1]) for each in (binding, dynamic_call)),
    _then(transfers, "layout_like", lambda now, array: layout_of(array.shape, array.dtype)),
)
