"""What takes a device's submits while a graph is being recorded."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from millstream.base.sites import Site
from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Buffer
from millstream.memory.spec import Layout
from millstream.streams.work import Work

if TYPE_CHECKING:
    from millstream.streams.task import Task


class Recorder(Protocol):
    """Set as `core.recorder`. Recording never yields to the loop, so all submits are its own."""

    def allocate(self, device: object, layout: Layout, site: Site) -> Buffer: ...
    def upload(self, stream: Any, values: HostArray, out: Buffer, site: Site) -> "Task": ...
    def clean(self, stream: Any, buffers: Sequence[Buffer], out: Any, site: Site) -> "Task": ...
    def launch(self, request: Any, plans: Any) -> "Task": ...
    def communicate(self, collective: Any, roles: Any, request: Any, keywords: Any) -> "Task": ...

    def task(self, out: Any = None) -> "Task":
        """Stands for a task or an event inside the graph."""

    def refuse(self, work: Work, site: Site) -> Exception:
        """The error for work that reached the core, and so has no way to be recorded."""
