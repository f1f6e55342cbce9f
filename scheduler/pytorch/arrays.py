"""Native arrays: a tensor where PyTorch has one for the layout, and a `Bytes` where it hasn't."""

import contextlib
import math
from typing import TypeAlias

import attrs
import numpy as np
import torch

from millstream.base.errors import DTypeError
from millstream.memory.allocator import HostArray
from millstream.memory.spec import DType, Layout, Shape, bfloat16, layout_of

_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 float32 float64 complex64 complex128"
)
TORCH_DTYPES: dict[DType, torch.dtype] = {
    np.dtype(name): getattr(torch, name) for name in _NAMES.split()
}
with contextlib.suppress(DTypeError):
    TORCH_DTYPES[bfloat16()] = torch.bfloat16
NUMPY_DTYPES: dict[torch.dtype, DType] = {ours: theirs for theirs, ours in TORCH_DTYPES.items()}


@attrs.frozen(eq=False)
class Bytes:
    """Elements with a negative stride, or of a dtype that PyTorch lacks, such as a date."""

    layout: Layout
    # Their bytes lie along one more axis, and the axes in `reversed` run backwards.
    tensor: torch.Tensor
    reversed: tuple[int, ...]

    @property
    def shape(self) -> Shape:
        return self.layout.shape


Native: TypeAlias = torch.Tensor | Bytes


def expresses(layout: Layout) -> bool:
    itemsize = layout.dtype.itemsize
    return layout.dtype in TORCH_DTYPES and (
        layout.contiguous or all(step >= 0 and not step % itemsize for step in layout.strides)
    )


def carve(segment: torch.UntypedStorage, offset: int, layout: Layout) -> Native:
    """The array whose first element is at `offset`."""
    # A slice of a storage can't be resized, so no op can grow this array over its neighbour.
    span = segment[offset + layout.low : offset + layout.high]
    if expresses(layout):
        strides = [step // layout.dtype.itemsize for step in layout.strides]
        return _over(span, TORCH_DTYPES[layout.dtype], layout.shape, strides)
    shape = (*layout.shape, layout.dtype.itemsize)
    backwards = tuple(axis for axis, step in enumerate(layout.strides) if step < 0)
    return Bytes(layout, _over(span, torch.uint8, shape, [*map(abs, layout.strides), 1]), backwards)


def _over(
    span: torch.UntypedStorage, dtype: torch.dtype, shape: Shape, strides: list[int]
) -> torch.Tensor:
    if torch.is_inference_mode_enabled():  # It would make a tensor that no worker may write.
        with torch.inference_mode(False):
            return _over(span, dtype, shape, strides)
    return torch.empty(0, dtype=dtype, device=span.device).set_(span, 0, shape, strides)


def dtype_of(array: Native) -> DType:
    if isinstance(array, Bytes):
        return array.layout.dtype
    if array.dtype not in NUMPY_DTYPES:
        if array.dtype == torch.bfloat16:
            bfloat16()  # Which says what to install.
        raise DTypeError(
            f"A buffer can't hold {array.dtype}, which NumPy lacks. Convert the tensor with "
            ".float(), or keep its bits with .view() as an integer dtype of the same size."
        )
    return NUMPY_DTYPES[array.dtype]


def layout_of_tensor(tensor: torch.Tensor) -> Layout:
    dtype = dtype_of(tensor)
    return layout_of(tuple(tensor.shape), dtype, tuple(s * dtype.itemsize for s in tensor.stride()))


def gather(array: Native) -> torch.Tensor:
    """The values as a tensor: of their own dtype if PyTorch has that, and else of bytes."""
    if not isinstance(array, Bytes):
        return array
    values = array.tensor.flip(array.reversed) if array.reversed else array.tensor
    dtype = TORCH_DTYPES.get(array.layout.dtype)
    return values if dtype is None else _reinterpret(values, dtype, array.shape)


def scatter(target: Native, values: torch.Tensor) -> None:
    """Store values in the form that `gather` gives, which must not overlap the target."""
    if not isinstance(target, Bytes):
        target.copy_(values, non_blocking=True)
        return
    dtype = TORCH_DTYPES.get(target.layout.dtype)
    if dtype is not None:
        values = _reinterpret(
            values.to(dtype).expand(target.shape), torch.uint8, target.tensor.shape
        )
    values = values.expand(target.tensor.shape)
    target.tensor.copy_(values.flip(target.reversed) if target.reversed else values)


def as_numpy(array: Native) -> HostArray:
    """A NumPy view of an array that is in the host's memory."""
    values: HostArray
    if isinstance(array, Bytes):
        values = array.tensor.numpy().view(array.layout.dtype)[..., 0]
        return np.flip(values, array.reversed) if array.reversed else values
    if array.dtype == torch.bfloat16:
        values = array.view(torch.int16).numpy().view(dtype_of(array))
    else:
        values = array.numpy()
    return values


def _reinterpret(tensor: torch.Tensor, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    if not math.prod(shape):
        return tensor.new_empty(shape, dtype=dtype)
    packed = tensor.new_empty(tensor.numel())
    packed.view(tensor.shape).copy_(tensor)
    return packed.view(dtype).view(shape)


def may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether their storages meet. PyTorch can't tell, since each array has its own."""
    one, other = first.untyped_storage(), second.untyped_storage()
    return bool(-other.nbytes() < other.data_ptr() - one.data_ptr() < one.nbytes())
