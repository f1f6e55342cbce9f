"""Where a program's calls go: to the engine, or to a graph that is being recorded."""

from typing import Any, Protocol

from millstream.base.sites import Site
from millstream.memory.buffer import Buffer
from millstream.memory.core import Owner
from millstream.memory.layout import Layout
from millstream.streams.engine.core import Node
from millstream.streams.task import Task


class Request(Protocol):
    """A call that has been checked, and that a graph can record: a launch, an upload and so on."""

    def submit(self) -> Task: ...


class Sink(Protocol):
    """Takes the engine's place. Recording never yields to the loop, so all calls are its own."""

    def allocate(self, owner: Owner, layout: Layout, site: Site) -> Buffer: ...

    def take(self, request: Request) -> Task: ...

    def task(self, out: Any = None) -> Task:
        """Stands for a task or an event inside the graph."""

    def wait(self, stream: Any) -> None:
        """The stream is to wait for another, or for an event, inside the graph."""

    def refuse(self, node: Node, site: Site) -> Exception:
        """The error for work that came as no request, and so has no way to be recorded."""
