"""The few calls that need a real accelerator to run."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from millstream.base.contexts import bracket
from millstream.base.errors import DeviceError


class NativeEvent(Protocol):
    """A recorded event, as PyTorch has it. Each method raises if the device has faulted."""

    def query(self) -> bool: ...

    def wait(self, stream: Any) -> None:
        """Order the stream's later work after this."""

    def synchronize(self) -> None:
        """Sleep until it has completed."""

    def elapsed_time(self, other: Any) -> float:
        """In milliseconds, and negative if `other` came first."""


class Accelerator:
    """CUDA, or any other device whose PyTorch module has `Stream` and `Event`."""

    def __init__(self, device: torch.device, module: Any) -> None:
        self.device = device
        self._module = module
        # A thread that waits for an event spins unless the event is `blocking`. The generic
        # `torch.Event` ignores that flag, hence the module's own class.
        self._flags = {"enable_timing": True}
        if "blocking" in inspect.signature(self._module.Event).parameters:
            self._flags["blocking"] = True

    def capacity(self) -> int:
        return int(self._module.get_device_properties(self.device).total_memory)

    def attach_thread(self) -> None:
        """Make the device the calling thread's default."""
        with contextlib.suppress(RuntimeError):  # A fault, which the fences report.
            self._module.set_device(self.device)

    def new_stream(self, *, urgent: bool) -> Any:
        return self._module.Stream(self.device, priority=-1 if urgent else 0)

    def current_stream(self) -> Any:
        return self._module.current_stream(self.device)

    @bracket
    def using(self, stream: Any) -> Iterator[None]:
        """Within this, the thread's ops go to `stream`."""
        # Left alone, a stream's block ends by setting the thread's former device, and so makes a
        # context there.
        with self._module.device(self.device), self._module.stream(stream):
            yield

    def record(self, stream: Any) -> NativeEvent:
        event = self._module.Event(**self._flags)
        event.record(stream)
        recorded: NativeEvent = event
        return recorded

    def end_of(self, stream: Any) -> NativeEvent | None:
        """An event after all that the stream holds, unless it holds nothing."""
        return None if stream.query() else self.record(stream)

    def pinned(self, nbytes: int) -> torch.Tensor:
        """Bytes on the host that the device can copy to and from while the host goes on."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def fault_of(cause: Exception) -> DeviceError:
    error = DeviceError(
        f"The device has faulted, and all its later tasks will fail: {cause}\n"
        "The guilty task may be an earlier one. To find it, use open_device(debug=True)."
    )
    error.__cause__ = cause
    return error


def open_driver(kind: str) -> Accelerator | None:
    """The driver of a kind like "torch:cuda:1"."""
    name, colon, index = kind.partition(":")[2].partition(":")
    try:
        module = torch.get_device_module(torch.device(name))
    except RuntimeError:
        module = None
    if not (hasattr(module, "Stream") and hasattr(module, "Event")):
        raise DeviceError(
            f"{kind!r} names no PyTorch device that has streams. Use 'torch:cpu', 'torch:cuda' or "
            "'torch:cuda:1'. For another accelerator, import its PyTorch extension first."
        )
    count = module.device_count() if module.is_available() else 0
    if not count:
        raise DeviceError(
            f"Can't open {kind!r}: PyTorch {torch.__version__} finds no {name} device. Check the "
            f"driver, and that this build of PyTorch supports {name}; or use 'torch:cpu'."
        )
    if colon and index not in map(str, range(count)):
        raise DeviceError(
            f"Can't open {kind!r}: PyTorch finds {count} {name} device{'s' * (count > 1)}, "
            f"so the index must be {'0' if count == 1 else f'from 0 to {count - 1}'}."
        )
    if name == "cpu":
        return driver_of(torch.device(name))
    return driver_of(torch.device(name, int(index) if colon else module.current_device()))


@functools.cache
def driver_of(device: torch.device) -> Accelerator | None:
    """None for the CPU, which has no streams."""
    return None if device.type == "cpu" else Accelerator(device, torch.get_device_module(device))
