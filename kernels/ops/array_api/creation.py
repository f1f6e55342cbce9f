"""The standard's functions that take `device=`. Without it, they follow their operand, if any."""

from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, UsageError
from millstream.kernels import ops
from millstream.kernels.launch.call import stream_for
from millstream.memory.buffer import Buffer, ExchangeError
from millstream.memory.spec import as_dtype
from millstream.streams.context import DeviceContext

__all__ = [
    "arange",
    "asarray",
    "astype",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]


def _stream(device: object, *operands: object) -> Any:
    if device is None:
        return stream_for(None, *operands)
    context = getattr(device, "context", None)
    if not isinstance(context, DeviceContext) or context.device is not device:
        raise DTypeError(f"device= takes a buffer's .device, or None, not {device!r}.")
    return context.current_stream()


def _holds_buffers(values: object) -> bool:
    if isinstance(values, list | tuple):
        return any(map(_holds_buffers, values))
    return isinstance(values, Buffer)


def asarray(
    obj: Any, /, *, dtype: Any = None, device: object = None, copy: bool | None = None
) -> Buffer:
    """A buffer is copied only if it has to be. Anything else is uploaded."""
    stream = _stream(device, obj)
    if isinstance(obj, Buffer) and obj.device is stream.device:
        return np.asarray(obj, dtype, copy=copy, like=obj)  # type: ignore[return-value]
    if copy is False:
        raise UsageError(
            "asarray() has to copy this to the device. Pass copy=None to allow that, or share an "
            "array's memory with device.wrap(array)."
        )
    if isinstance(obj, Buffer):
        return asarray(obj.to(stream.device), dtype=dtype)
    if _holds_buffers(obj):
        return ops.stack([asarray(each, dtype=dtype, device=device) for each in obj])
    uploaded: Buffer = stream.upload(obj if dtype is None else np.asanyarray(obj, as_dtype(dtype)))
    return uploaded


def from_dlpack(x: Any, /, *, device: object = None, copy: bool | None = None) -> Buffer:
    """A copy. With `copy=False` it is `device.wrap(x)`, which shares the memory."""
    if isinstance(x, Buffer):
        return asarray(x, device=device, copy=copy)
    if copy is False:
        wrapped: Buffer = _stream(device).device.wrap(x)
        return wrapped
    try:
        array = np.from_dlpack(x)
    except (BufferError, RuntimeError) as error:
        raise ExchangeError(
            f"from_dlpack() copies only what NumPy can read ({error}). Pass copy=False and the "
            "device= that the memory is on."
        ) from None
    return asarray(array, device=device)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: object = None) -> Buffer:
    moved = x if isinstance(x, Buffer) and device is None else asarray(x, device=device)
    return moved.astype(dtype, copy=copy and moved is x)


def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: object = None) -> Buffer:
    return ops.full(shape, fill_value, dtype, stream=_stream(device, fill_value))


def zeros(shape: Any, *, dtype: Any = None, device: object = None) -> Buffer:
    return ops.zeros(shape, dtype, stream=_stream(device))


def ones(shape: Any, *, dtype: Any = None, device: object = None) -> Buffer:
    return ops.ones(shape, dtype, stream=_stream(device))


def _like(op: Callable[..., Buffer], x: Any, *value: object, dtype: Any, device: object) -> Buffer:
    stream = _stream(device, x)
    if isinstance(x, Buffer) and x.layout is None:  # Its shape can only travel with its values.
        x = x.to(stream.device)
    return op(x, *value, dtype, stream=stream)


def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: object = None) -> Buffer:
    return _like(ops.full_like, x, fill_value, dtype=dtype, device=device)


def zeros_like(x: Any, /, *, dtype: Any = None, device: object = None) -> Buffer:
    return _like(ops.zeros_like, x, dtype=dtype, device=device)


def ones_like(x: Any, /, *, dtype: Any = None, device: object = None) -> Buffer:
    return _like(ops.ones_like, x, dtype=dtype, device=device)


empty, empty_like = zeros, zeros_like


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: object = None
) -> Buffer:
    return ops.arange(start, stop, step, dtype, stream=_stream(device, start, stop, step))


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Buffer:
    made = zeros((n_rows, n_rows if n_cols is None else n_cols), dtype=dtype, device=device)
    width = made.shape[1]
    start, length = k if k >= 0 else -k * width, max(0, min(n_rows + min(k, 0), width - max(k, 0)))
    made.reshape(-1)[start :: width + 1][:length] = 1
    return made


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: object = None,
    endpoint: bool = True,
) -> Buffer:
    return asarray(np.linspace(start, stop, num, endpoint, dtype=dtype), device=device)


def fftfreq(n: int, /, *, d: Any = 1.0, dtype: Any = None, device: object = None) -> Buffer:
    return asarray(np.fft.fftfreq(n, d), dtype=dtype, device=device)


def rfftfreq(n: int, /, *, d: Any = 1.0, dtype: Any = None, device: object = None) -> Buffer:
    return asarray(np.fft.rfftfreq(n, d), dtype=dtype, device=device)
