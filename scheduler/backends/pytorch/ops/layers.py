"""Matrix products, and ops that rescale along axes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from millstream.kernels import ops
from millstream.kernels.ops import rules
from millstream.memory.spec import DType, Shape, Spec
from millstream.scheduler.backends.pytorch.ops.builders import (
    KIND,
    Run,
    all_in,
    computed,
    implements,
)


@implements(ops.matmul)
def _matmul(a: Spec, b: Spec, *, out: Spec, dtype: DType | None = None) -> Run | None:
    if not all_in("fc", [out.dtype]):
        return None
    matrices = a.ndim == b.ndim == 2 or (a.ndim > 2 and a.shape[:-2] == b.shape[:-2])
    if matrices and a.dtype == b.dtype == out.dtype and rules.is_packed(out):
        return lambda a, b, *, out: torch.matmul(a, b, out=out)
    return computed(_product, out.dtype, out.dtype)


def _product(a: Any, b: Any) -> Any:
    with torch.autocast(a.device.type, enabled=False):  # The loop's thread may be in one.
        return torch.matmul(a, b)


@implements(ops.matmul, kind=f"{KIND}:cpu")  # A GPU has none for integers.
def _integer_matmul(a: Spec, b: Spec, *, out: Spec, dtype: DType | None = None) -> Run | None:
    return computed(torch.matmul, out.dtype, out.dtype) if all_in("iuU", [out.dtype]) else None


def _softmax(
    function: Callable[..., object], x: Spec, *, out: Spec, axis: int, dtype: DType | None
) -> Run | None:
    return computed(lambda x: function(x, axis), rules.working(out.dtype))


implements(ops.softmax)(functools.partial(_softmax, torch.softmax))
implements(ops.log_softmax)(functools.partial(_softmax, torch.log_softmax))


@implements(ops.layer_norm)
def _layer_norm(
    x: Spec, *others: Spec | None, out: Spec, normalized_shape: Shape | None, eps: float
) -> Run | None:
    shape = normalized_shape or x.shape[-1:]
    return computed(
        lambda x, weight, bias: functional.layer_norm(x, shape, weight, bias, eps),
        *[rules.working(out.dtype)] * 3,
    )
