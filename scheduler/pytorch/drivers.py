"""The little that differs between PyTorch's devices. Only `Accelerator` needs one to run."""

import contextlib
import functools
import inspect
import time
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from millstream.base.errors import DeviceError
from millstream.memory.allocator import HostAllocator


class NativeEvent(Protocol):
    """A recorded event, as PyTorch has it. Each method raises if the device has faulted."""

    def query(self) -> bool: ...

    def wait(self, stream: Any) -> None:
        """Order the stream's later work after this."""

    def synchronize(self) -> None:
        """Sleep until it has completed."""

    def elapsed_time(self, other: Any) -> float:
        """In milliseconds, and negative if `other` came first."""


class Driver(Protocol):
    device: torch.device
    is_host: bool  # Whether its memory is the host's, and an op is complete when its call returns.

    def capacity(self) -> int: ...

    def attach_thread(self) -> None:
        """Make the device the calling thread's default."""

    def new_stream(self, *, urgent: bool) -> Any: ...

    def current_stream(self) -> Any: ...

    def using(self, stream: Any) -> AbstractContextManager[object]:
        """Within this, the thread's ops go to `stream`."""

    def record(self, stream: Any) -> NativeEvent: ...

    def pinned(self, nbytes: int) -> torch.Tensor:
        """Bytes on the host that the device can copy to and from while the host goes on."""


class Accelerator:
    """CUDA, or any other device whose PyTorch module has `Stream` and `Event`."""

    is_host = False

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
        with contextlib.suppress(RuntimeError):  # A fault, which the fences report.
            self._module.set_device(self.device)

    def new_stream(self, *, urgent: bool) -> Any:
        return self._module.Stream(self.device, priority=-1 if urgent else 0)

    def current_stream(self) -> Any:
        return self._module.current_stream(self.device)

    def using(self, stream: Any) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self._module.stream(stream)
        return context

    def record(self, stream: Any) -> NativeEvent:
        event = self._module.Event(**self._flags)
        event.record(stream)
        recorded: NativeEvent = event
        return recorded

    def pinned(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


class _Moment:
    """The CPU's event, which has completed as soon as it is recorded."""

    __slots__ = ("_time",)

    def __init__(self) -> None:
        self._time = time.perf_counter_ns()

    def query(self) -> bool:
        return True

    def wait(self, stream: object) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, other: "_Moment") -> float:
        return (other._time - self._time) / 1e6


class HostDriver:
    """PyTorch's CPU, whose streams are the threads that call it."""

    is_host = True
    device = torch.device("cpu")

    def capacity(self) -> int:
        return HostAllocator().capacity()

    def attach_thread(self) -> None:
        pass

    def new_stream(self, *, urgent: bool) -> None:
        return None

    def current_stream(self) -> None:
        return None

    def using(self, stream: object) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def record(self, stream: object) -> NativeEvent:
        return _Moment()

    def pinned(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def open_driver(kind: str) -> Driver:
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
        return driver_of(HostDriver.device)
    return driver_of(torch.device(name, int(index) if colon else module.current_device()))


@functools.cache
def driver_of(device: torch.device) -> Driver:
    return (
        HostDriver()
        if device.type == "cpu"
        else Accelerator(device, torch.get_device_module(device))
    )
