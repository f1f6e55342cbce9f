"""Native arrays: a tensor where PyTorch has one for the layout, and a `Bytes` where it hasn't."""

import contextlib
import math
from collections.abc import Sequence
from typing import TypeAlias

import attrs
import numpy as np
import torch

from millstream.base.errors import DTypeError
from millstream.memory.allocator import HostArray, readable
from millstream.memory.layout import Layout, layout_of, memory_order
from millstream.memory.spec import DType, Shape, bfloat16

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
_WIDEST = 16  # The bytes of a complex128.
# PyTorch can do little with these but copy them.
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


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
    """The array whose first element is at `offset`. A tensor has its `address` too."""
    # A slice of a storage can't be resized, so no op can grow this array over its neighbour.
    span = segment[offset + layout.low : offset + layout.high]
    if expresses(layout):
        if span.data_ptr() % layout.dtype.itemsize and (
            layout.dtype.kind == "c" or span.device.type != "cpu"
        ):  # It would crash the process, or fault the GPU.
            raise DTypeError(
                f"PyTorch needs {layout.dtype} at an address that is a multiple of "
                f"{layout.dtype.itemsize}, and this view of {layout} is not. Copy its base first."
            )
        strides = [step // layout.dtype.itemsize for step in layout.strides]
        tensor = _over(span, TORCH_DTYPES[layout.dtype], layout.shape, strides)
        vars(tensor)["address"] = span.data_ptr()  # For the ops, to which a call would show.
        return tensor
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


def alias(array: Native) -> tuple[Native, object]:
    """With a storage of its own, which PyTorch keeps alive for as long as any view of it."""
    span = tensor_of(array).untyped_storage()[:]
    return _moved(array, span), span


def replicate(originals: Sequence[Native]) -> list[Native]:
    spans = [tensor_of(each).untyped_storage() for each in originals]
    start = min(span.data_ptr() for span in spans) // _WIDEST * _WIDEST
    places = [(span.data_ptr() - start, span.data_ptr() - start + span.nbytes()) for span in spans]
    size = max(high for _, high in places)
    memory = torch.zeros(size, dtype=torch.uint8, device=spans[0].device).untyped_storage()
    copies = []
    for original, (low, high) in zip(originals, places, strict=True):
        memory[low:high].copy_(tensor_of(original).untyped_storage())
        copies.append(_moved(original, memory[low:high]))
    return copies


def _moved(array: Native, span: torch.UntypedStorage) -> Native:
    """An array like one that `carve` has made, over another span of the same size."""
    old = tensor_of(array)
    tensor = _over(span, old.dtype, tuple(old.shape), list(old.stride()))
    vars(tensor)["address"] = span.data_ptr()
    return attrs.evolve(array, tensor=tensor) if isinstance(array, Bytes) else tensor


def order_of(array: Native) -> Shape:
    """The axes, from the outermost in memory to the innermost."""
    strides = array.layout.strides if isinstance(array, Bytes) else array.stride()
    return memory_order(tuple(array.shape), strides)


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


def tensor_of(array: Native) -> torch.Tensor:
    return array.tensor if isinstance(array, Bytes) else array


def empty_like(array: Native) -> torch.Tensor:
    """A contiguous tensor of the form that `gather` gives."""
    tensor, dtype = tensor_of(array), TORCH_DTYPES.get(dtype_of(array))
    return tensor.new_empty(tensor.shape if dtype is None else array.shape, dtype=dtype)


def layout_of_tensor(tensor: torch.Tensor) -> Layout:
    dtype = dtype_of(tensor)
    return layout_of(tuple(tensor.shape), dtype, tuple(s * dtype.itemsize for s in tensor.stride()))


def convert(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor, or if need be a copy in a form from which PyTorch casts to `dtype` as NumPy does.

    A negative float wraps around in an unsigned integer, where a GPU would clamp it to zero.
    """
    if dtype not in SIGNED or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    if dtype != torch.uint64:
        return tensor.to(torch.int64)
    beyond_int64 = tensor.real.double() >= 2.0**63
    return torch.where(beyond_int64, tensor.to(dtype).view(torch.int64), tensor.to(torch.int64))


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else convert(tensor, dtype).to(dtype)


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
        target.copy_(convert(values, target.dtype), non_blocking=True)
        return
    dtype = TORCH_DTYPES.get(target.layout.dtype)
    if dtype is not None:
        values = _reinterpret(
            cast(values, dtype).expand(target.shape), torch.uint8, target.tensor.shape
        )
    values = values.expand(target.tensor.shape)
    target.tensor.copy_(values.flip(target.reversed) if target.reversed else values)


def as_numpy(array: Native) -> HostArray:
    """A NumPy view of an array that is in the host's memory."""
    if isinstance(array, Bytes):
        values: HostArray = array.tensor.numpy().view(array.layout.dtype)[..., 0]
        return np.flip(values, array.reversed) if array.reversed else values
    return np.asarray(readable(array))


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
