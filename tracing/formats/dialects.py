"""What a slice means in the files of PyTorch, MindSpore and Ascend, and JAX."""

import enum
import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import attrs

from millstream.tracing.model import kernel_names
from millstream.tracing.model.timeline import Category

Scalar: TypeAlias = str | int | float | None

_TORCH_COPIES = {"gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_TORCH_NOT_WORK = re.compile(r".*(_sync|annotation|_range|cuda_event|overhead)$")
_TORCH_HOST = re.compile(r"cpu_op|operator|python_function|user_annotation|(.*_)?(runtime|driver)")

_ASCEND_COMPUTE = re.compile(
    r"AI_CORE|AI_CPU|AI_VECTOR_CORE|DSA_SQE|(KERNEL_)?MIX_AI[CV]|KERNEL_AI(CORE|CPU|VEC)"
)


class Place(NamedTuple):
    """All that tells what an event is, but for its name. Many events share one."""

    phase: Scalar
    category: Scalar
    pid: Scalar
    tid: Scalar
    stream: Scalar = None
    task_type: Scalar = None  # Ascend's.
    launch_type: Scalar = None  # MindSpore's, on a GPU.
    hlo_category: Scalar = None  # XLA's.


class HostRole(enum.IntEnum):
    """The part that a slice on the host plays in a launch."""

    NONE = 0
    RANGE = 1
    FRAME = 2
    OP = 3
    PROFILER = 4  # The profiler's record of its own session, which is no part of the run.


_TORCH_ROLES = {
    "cpu_op": HostRole.OP,
    "operator": HostRole.OP,
    "python_function": HostRole.FRAME,
    "user_annotation": HostRole.RANGE,
}


class Meaning(NamedTuple):
    category: Category
    device: str
    lane: str
    on_stream: bool = False
    by_name: Callable[[str], Category] | None = None  # Tells the category better, where given.
    role: HostRole = HostRole.NONE


@attrs.define
class Names:
    """What the metadata events call processes and threads, by pid and tid as text."""

    processes: dict[str, str] = attrs.field(factory=dict)
    labels: dict[str, str] = attrs.field(factory=dict)
    threads: dict[tuple[str, str], str] = attrs.field(factory=dict)


class Dialects:
    """Tells the profiler by each event's place, so files that mix several are read too."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._npus = [pid for pid, name in names.processes.items() if name == "Ascend Hardware"]

    def meaning(self, place: Place) -> Meaning:
        pid, tid = str(place.pid), str(place.tid)
        process = self._names.processes.get(pid, "")
        thread = self._names.threads.get((pid, tid), "")
        label = self._names.labels.get(pid, "")
        known = (
            self._ascend(place, process, thread, label)
            or _jax(place, process, thread)
            or _torch(place, thread, label)
            or _mindspore_gpu(place)
        )
        if known:
            return known
        device = process or _numbered("process", pid)
        if label.startswith("GPU"):
            device = label
        elif process and pid.isdecimal():
            device = f"{process} ({pid})"
        return Meaning(Category.HOST, device, thread or _numbered("thread", tid), role=_role(place))

    def _ascend(self, place: Place, process: str, thread: str, label: str) -> Meaning | None:
        if process not in ("Ascend Hardware", "HCCL", "Communication"):
            return None
        if len(self._npus) == 1:
            label = self._names.labels.get(self._npus[0], "")
        device = label or "NPU"
        if process != "Ascend Hardware":
            # The planes repeat the streams' tasks. The other lane spans each whole collective.
            whole = "Communication" in thread and not thread.startswith("Plane")
            category = Category.COLLECTIVE if whole else Category.ANNOTATION
            return Meaning(category, device, f"HCCL {thread or place.tid}")
        if not (thread.startswith("Stream") or (not thread and place.task_type)):
            return Meaning(Category.ANNOTATION, device, thread or str(place.tid))
        task_type = str(place.task_type).upper()
        if _ASCEND_COMPUTE.fullmatch(task_type):
            category = Category.KERNEL
        elif "DMA" in task_type or "MEMCPY" in task_type:
            category = Category.COPY
        else:
            category = Category.WAIT if "WAIT" in task_type else Category.ANNOTATION
        return Meaning(category, device, thread or f"Stream {place.tid}", on_stream=True)


def _jax(place: Place, process: str, thread: str) -> Meaning | None:
    device = re.search(r"/device:(\w+:\d+)", process)
    if not device:
        return None
    if thread.startswith("Stream #"):
        return Meaning(Category.KERNEL, device[1], thread, on_stream=True, by_name=_kernel_or_copy)
    if device[1].startswith("TPU") and thread == "XLA Ops":
        kind = str(place.hlo_category or "")
        # The category of an asynchronous op doesn't say what it does, but its name does.
        by_name = kernel_names.xla_category if not kind or kind.startswith("async") else None
        return Meaning(kernel_names.xla_category(kind), device[1], thread, True, by_name)
    return Meaning(Category.ANNOTATION, device[1], thread)


def _torch(place: Place, thread: str, label: str) -> Meaning | None:
    category = str(place.category).lower()
    has_stream = type(place.stream) is int and place.stream >= 0
    device = label if label and label != "CPU" else _numbered("GPU", str(place.pid))
    lane = thread or _numbered("stream", str(place.tid))
    if category == "kernel":
        return Meaning(Category.KERNEL, device, lane, on_stream=True)
    if category in _TORCH_COPIES:
        return Meaning(Category.COPY, device, lane, on_stream=True)
    if not place.category or _TORCH_HOST.fullmatch(category):
        return None
    if _TORCH_NOT_WORK.match(category):
        on_device = place.stream is not None or category.startswith("gpu_")
        return Meaning(Category.ANNOTATION, device, lane) if on_device else None
    if has_stream and re.search("memcpy|memset", category):
        return Meaning(Category.COPY, device, lane, on_stream=True)
    if has_stream and "wait" in category:
        return Meaning(Category.WAIT, device, lane, on_stream=True)
    if has_stream:
        return Meaning(Category.KERNEL, device, lane, on_stream=True, by_name=_kernel_or_copy)
    return None


def _kernel_or_copy(name: str) -> Category:
    return Category.COPY if kernel_names.is_copy(name) else Category.KERNEL


def _role(place: Place) -> HostRole:
    if place.category == "Trace":
        return HostRole.PROFILER
    return _TORCH_ROLES.get(str(place.category).lower(), HostRole.NONE)


def _mindspore_gpu(place: Place) -> Meaning | None:
    launch = str(place.launch_type)
    if not launch.startswith(("cuLaunchKernel", "cuMemcpy", "cuMemset")):
        return None
    category = Category.KERNEL if launch == "cuLaunchKernel" else Category.COPY
    device, lane = _numbered("GPU", str(place.pid)), _numbered("stream", str(place.tid))
    return Meaning(category, device, lane, on_stream=True)


def _numbered(noun: str, identity: str) -> str:
    if identity == "None":
        return noun
    return f"{noun} {identity}" if identity.lstrip("-").isdecimal() else identity
