"""Connections: the bytes that are on their way, and how a schedule has them arrive."""

import errno
from collections.abc import Callable
from typing import Literal

from millstream.testing.loops.protocol import Delay, Director

LATENCY = 0.05
"""The most seconds that anything is on its way. Twenty legs fit into the shortest usual timeout."""

_MOST_CUTS = 2  # Within writes, until all that is on its way has arrived.
_MOST_PLACES = 64  # For a cut.


class Link:
    """One direction of a connection. Bytes arrive in order, and then perhaps an ending."""

    back: "Link"  # The other direction.

    def __init__(self, director: Director, number: int, name: str, reader: str) -> None:
        self.unread = bytearray()  # What has arrived.
        self.ended = False  # Whether an ending has arrived.
        self.broken = False  # Whether that was a reset, or one has followed it.
        self.error = 0  # What the reader has yet to be told, as an errno.
        self.is_struck = False  # Whether the fault is why it is reset.
        self.deserted = False  # Whether the reader has closed its socket.
        self.ending: Literal["close", "reset"] | None = None  # Once the writer has sent one.
        self.stir: Callable[[], object] = bool  # Tells the reader's socket that this has changed.
        self._director, self._number = director, number
        self._name, self._where = name, f"at the {reader} of {name}"
        self._writes: list[bytes] = []  # Those on their way.
        self._delay: Delay | None = None
        self._deadline = 0.0
        self._cuts = 0

    def __len__(self) -> int:
        """How many bytes have been sent and not yet read."""
        return len(self.unread) + sum(map(len, self._writes))

    def send(self, data: bytes) -> None:
        self._writes.append(data)
        self._set_out()

    def end(self, ending: Literal["close", "reset"]) -> None:
        if self.ending not in (ending, "reset"):
            self.ending = ending
            self._set_out()

    def hurry(self) -> None:
        """Have the next thing arrive now, if any is on its way."""
        if self._delay is not None:
            self._director.withdraw(self._delay)
            self._delay.end()

    def perhaps_strike(self) -> None:
        """A chance for the fault, which loses all that is on its way and resets both ends."""
        if "reset" in (self.ending, self.back.ending) or self.deserted:
            return
        if self._director.strikes("disconnect", f"reset {self._name}"):
            for link in (self, self.back):
                link.is_struck = True
                link._writes.clear()
                link.end("reset")

    def _set_out(self) -> None:
        if self._delay is None:
            self._deadline, self._cuts = self._director.seconds + LATENCY, 0
            self._offer()

    def _offer(self) -> None:
        def end() -> None:
            if self._delay is delay:  # Or else it has been hurried.
                self._arrive()

        what = f"the arrival of {'data' if self._writes else f'a {self.ending}'} {self._where}"
        at_most = max(self._deadline - self._director.seconds, 0)
        self._delay = delay = Delay("network", self._number, end, what, None, at_most=at_most)
        self._director.add_delay(delay)

    def _arrive(self) -> None:
        self.perhaps_strike()
        has_data = bool(self._writes)
        if has_data and self.deserted:
            self._writes.clear()
            self.back.end("reset")
        elif has_data:
            self._deliver(self._choose_size())
        elif self.ending == "reset":
            self.error = errno.EPIPE if self.ended else errno.ECONNRESET
            self.ended = self.broken = True
        else:
            self.ended = True
        self._delay = None
        if self._writes or (has_data and self.ending):
            self._offer()
        self.stir()

    def _choose_size(self) -> int:
        """All that is on its way, or its first write, or any part."""
        choose, size = self._director.choose, sum(map(len, self._writes))

        def describe(part: object) -> str:
            return f"let only {part} of {size:,} bytes arrive {self._where}"

        sizes = [size, len(self._writes[0])][: len(self._writes)]
        may_cut = size > 1 and self._cuts < _MOST_CUTS
        way = choose(len(sizes) + may_cut, lambda way: describe([*sizes, "a part"][way]))
        if way < len(sizes):
            return sizes[way]
        self._cuts += 1
        count = min(size - 1, _MOST_PLACES)
        places = [1 + (size - 2) * each // max(count - 1, 1) for each in range(count)]
        return places[choose(count, lambda place: f"make that part {places[place]:,} bytes")]

    def _deliver(self, size: int) -> None:
        while size:
            write = self._writes.pop(0)
            if len(write) > size:
                self._writes.insert(0, write[size:])
            self.unread += write[:size]
            size -= min(size, len(write))
