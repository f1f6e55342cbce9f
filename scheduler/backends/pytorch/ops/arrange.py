"""Ops that join or repeat arrays."""

from typing import Any

import torch

from millstream.kernels import ops
from millstream.kernels.ops import rules
from millstream.memory.spec import Shape, Spec
from millstream.scheduler.backends.pytorch.ops.builders import Run, bits, implements, load, signed


@implements(ops.concatenate)
def _concatenate(*parts: Spec, out: Spec, axis: int | None, **casts: object) -> Run | None:
    dtype = out.dtype

    def run(*parts: Any, out: Any) -> None:
        tensors = [bits(part, dtype, out.device) for part in parts]
        if axis is None:
            tensors = [tensor.reshape(-1) for tensor in tensors]
        torch.cat(tensors, axis or 0, out=signed(out))

    return run


@implements(ops.stack)
def _stack(*parts: Spec, out: Spec, axis: int, **casts: object) -> Run | None:
    dtype = out.dtype

    def run(*parts: Any, out: Any) -> None:
        tensors = [bits(part, dtype, out.device).unsqueeze(axis) for part in parts]
        torch.cat(tensors, axis, out=signed(out))

    return run


@implements(ops.tile)
def _tile(x: Spec, *, out: Spec, reps: Shape) -> Run | None:
    dtype = out.dtype
    return lambda x, *, out: out.copy_(bits(x, dtype, out.device).tile(reps))


@implements(ops.repeat)
def _repeat(x: Spec, repeats: Spec, *, out: Spec, axis: int | None) -> Run | None:
    dtype, flat = out.dtype, axis is None or not x.ndim

    def run(x: Any, repeats: Any, *, out: Any) -> None:
        if out.numel():
            x, counts = bits(x, dtype, out.device), load(repeats, rules.INDEX, out.device)
            x, along = (x.reshape(-1), 0) if flat else (x, axis)
            counts = counts.expand(x.shape[along]).contiguous()
            out.copy_(x.repeat_interleave(counts, along, output_size=out.shape[along]))

    return run
