"""What the implementations share. Operands are always cast as NumPy would, never by PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from millstream.kernels.kernel import Kernel
from millstream.kernels.ops import rules
from millstream.kernels.plans.cache import Plan
from millstream.memory.spec import DType, Shape, Spec, is_bfloat16, kind_of
from millstream.scheduler.backends.pytorch import drivers
from millstream.scheduler.backends.pytorch.arrays import NUMPY_DTYPES, SIGNED, TORCH_DTYPES, cast

KIND = "torch"

Run: TypeAlias = Callable[..., Any]
Planner: TypeAlias = Callable[..., Run | None]

_INT64 = np.dtype("int64")


def implements(*kernels: Kernel, kind: str = KIND) -> Callable[[Planner], Planner]:
    """Register a function that plans a run, or returns None to leave the launch to the CPU."""

    def register(kernel: Kernel, planner: Planner) -> None:
        on_host = kernel.implementations[0].plan

        def plan(*specs: Spec | None, **attributes: object) -> Any:
            out = attributes.get("out")
            known = all(spec is None or spec.dtype in TORCH_DTYPES for spec in specs)
            run = planner(*specs, **attributes) if known else None
            if run is None:
                return NotImplemented
            if isinstance(out, Spec) and not out.size and kernel.elementwise:
                run = nothing
            return Plan(run, check=on_host(*specs, **attributes).check)

        kernel.planner(device=kind)(plan)
        # As the first, it loses a tie to any that the user adds, whenever that is.
        kernel.implementations.insert(1, kernel.implementations.pop())

    def decorate(planner: Planner) -> Planner:
        for kernel in kernels:
            register(kernel, planner)
        return planner

    return decorate


def nothing(*operands: object, out: object) -> None:
    pass


def family(dtype: DType) -> str:
    """NumPy's kind, except "U" for uint64, which int64 can stand for only where sums wrap."""
    return "U" if dtype == np.uint64 else kind_of(dtype)


def carrier(dtype: DType) -> DType:
    """The dtype in which PyTorch computes with values of `dtype`."""
    return _INT64 if dtype.kind == "u" and dtype.itemsize > 1 else dtype


def widened(dtype: DType) -> DType:
    """The dtype for an op of several steps, which rounds bfloat16 only after the last."""
    return rules.working(dtype) if is_bfloat16(dtype) else dtype


def is_scalar(spec: Spec) -> bool:
    return spec.strides is None


def number(value: object, dtype: DType) -> Any:
    """A scalar operand as NumPy would round it to `dtype`, in a form that PyTorch takes."""
    return np.asarray(value, dtype).astype(carrier(dtype), copy=False).item()


def load(operand: object, dtype: DType | None, device: torch.device) -> Any:
    """An operand as a tensor: cast to `dtype` if that is given, and then to its carrier."""
    if operand is None:
        return None
    if not isinstance(operand, torch.Tensor):
        dtype = np.asarray(operand).dtype if dtype is None else dtype
        carried = TORCH_DTYPES[carrier(dtype)]
        return torch.full((), number(operand, dtype), dtype=carried, device=device)
    if dtype is None:
        dtype = NUMPY_DTYPES[operand.dtype]
    return cast(operand, TORCH_DTYPES[dtype]).to(TORCH_DTYPES[carrier(dtype)])


def bits(operand: object, dtype: DType, device: torch.device) -> Any:
    """Like `load`, for an op that only moves elements, and so needs no wider copy of them."""
    tensor = operand if isinstance(operand, torch.Tensor) else load(operand, dtype, device)
    return signed(cast(tensor, TORCH_DTYPES[dtype]))


def signed(tensor: Any) -> Any:
    return tensor.view(SIGNED[tensor.dtype]) if tensor.dtype in SIGNED else tensor


def computed(function: Callable[..., Any], *dtypes: DType | None) -> Run:
    """A run of a function that returns its result, given the dtype to load each operand in."""

    def run(*operands: Any, out: Any) -> None:
        loaded = [load(*pair, out.device) for pair in zip(operands, dtypes, strict=True)]
        out.copy_(function(*loaded).reshape(out.shape))

    return run


def fill_leading(out: Any, values: Any) -> Shape:
    """Put a bounded op's result at the start of its output, and give the shape to trim that to."""
    out.view(-1)[: values.numel()].view(values.shape).copy_(values)
    return tuple(values.shape)


def settle(device: torch.device) -> None:
    """Sleep until the current stream is idle. A read of a value would wait too, but spinning."""
    driver = drivers.driver_of(device)
    if driver is not None:
        driver.record(driver.current_stream()).synchronize()


def nonzero(mask: Any) -> Any:
    settle(mask.device)  # PyTorch is about to read the count.
    return mask.nonzero()


def checked_indices(indices: Any, length: int, axis: int = 0) -> Any:
    """Indices from 0 up. One that is out of range would be a fault of the whole GPU."""
    if indices.numel():
        extremes = torch.stack(torch.aminmax(indices))
        settle(indices.device)
        rules.check_bounds(np.array(extremes.tolist()), length, axis)
    return torch.where(indices < 0, indices + length, indices)


def all_in(kinds: str, dtypes: Sequence[DType]) -> bool:
    return all(dtype in TORCH_DTYPES and family(dtype) in kinds for dtype in dtypes)
