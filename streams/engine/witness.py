"""An observer that also hears what a program does to learn how far a device has come."""

from millstream.memory.core import Storage
from millstream.streams.engine.core import Node, Observer


class Witness(Observer):
    """Waiting for a task tells a program nothing about the order of others, but these calls do."""

    def asked(self, node: Node | None) -> None:
        """What the program gets depends on whether this task is over, or if None, on any."""

    def hooked(self) -> None:
        """From now on, the loop's callbacks may run the program's code."""

    def wrapped(self, storage: Storage, array: object) -> None:
        """The program can reach this memory by itself, as that array."""
