"""The last stretch of a collective in one process: all have joined, so move the data and end it."""

import itertools
from typing import Protocol, runtime_checkable

from millstream.base.errors import CollectiveError
from millstream.kernels.collectives.calls import Disagreement, results
from millstream.kernels.collectives.core import Part
from millstream.memory.allocator import HostArray
from millstream.scheduler.transports import movement, reports
from millstream.scheduler.transports.meetings import Meeting
from millstream.scheduler.transports.reports import Entry, peer_failed
from millstream.streams.engine.failure import summary
from millstream.streams.engine.helpers import Helper

# Reading and writing this much takes about as long as waking the workers and then the loop would.
_QUICK_BYTES = 4 << 20
_BYTES_PER_WORKER = 1 << 20
_MOST_WORKERS = 16  # More would only share the same memory bandwidth.


class Exchange:
    """Parts that agree, with their outputs allocated."""

    def __init__(self, parts: list[Part], outputs: dict[int, list[HostArray]]) -> None:
        self.parts = parts
        self._calls = [part.call for part in parts]
        self._inputs = [part.inputs for part in parts]
        self._outputs = outputs
        self._errors: list[Exception] = []
        self.shared = False
        """Whether workers have been asked to move it, and so will end it."""
        self.nbytes = 0
        """Read and written, by all ranks together."""
        for arrays in (*outputs.values(), *self._inputs):
            for array in arrays:
                self.nbytes += array.nbytes

    def move(self) -> None:
        """Fill the outputs, on this thread."""
        try:
            movement.move(self._calls, self._inputs, self._outputs)
        except Exception as error:
            self._errors.append(error)

    def finish(self) -> None:
        """End every part."""
        self._inputs.clear()
        self._outputs.clear()
        for part in self.parts:
            self.finish_part(part)

    def finish_part(self, part: Part) -> None:
        error = None
        if self._errors:
            error = CollectiveError(f"Moving the data failed with {summary(self._errors[0])}")
            error.__cause__ = self._errors[0]
        part.finish(error)

    def payload(self, seat: int) -> int:
        """The bytes of a seat's inputs or of its outputs, whichever are more."""
        sides = self.parts[seat].inputs, self._outputs.get(seat, ())
        return max(sum(array.nbytes for array in side) for side in sides)

    def carry(self) -> None:
        """`move` and `finish`, on as many of the ranks' workers as are worth waking."""
        weight = movement.weight(self.parts[0].call, self.nbytes)
        if weight <= _QUICK_BYTES:
            self.move()
            self.finish()
        else:
            self._share(weight)

    def _share(self, weight: int) -> None:
        steps = movement.steps(self._calls, self._inputs, self._outputs)
        # Taking from a count is atomic, so the workers share the steps with no lock.
        taken, ended, total = itertools.count(), itertools.count(1), len(steps)

        def work() -> None:
            while (position := next(taken)) < total:
                self._take(steps[position])
                if next(ended) == total:
                    steps.clear()
                    self.finish()

        wanted = min(total, weight // _BYTES_PER_WORKER, _MOST_WORKERS)
        helpers = [part.node for part in self.parts[:wanted]]
        on_loop = helpers[0].engine.is_home()
        try:
            self.shared = True
            for node in helpers if on_loop else helpers[1:]:
                node.engine.assist(node, Helper(work))
        except BaseException:  # Ctrl-C. One helper is enough, and one too many does no harm.
            if self.shared:
                helpers[0].engine.assist(helpers[0], Helper(work))
            raise
        if not on_loop:
            work()

    def _take(self, step: movement.Step) -> None:
        try:
            step()
        except Exception as error:
            self._errors.append(error)


@runtime_checkable
class Carrier(Protocol):
    """An executor that takes the place of `Exchange.carry`, say to model the time that it takes."""

    def carry(self, exchange: Exchange) -> None:
        """Call `exchange.move()` if values matter, and `exchange.finish()`, now or later."""


def prepare(meeting: Meeting, parts: list[Part]) -> Exchange | None:
    """The exchange among all the parts of a meeting. Or None, having failed them."""
    joined = parts[0].node.engine.now()
    for part in parts:
        part.joined = joined
    channel, number = meeting.channel, meeting.number
    try:
        layouts = results([part.call for part in parts])
    except Disagreement as disagreement:
        text = reports.mismatch(channel, number, meeting.entries, str(disagreement))
        for part in parts:
            part.finish(CollectiveError(text))
        return None
    outputs = {}
    for seat, part in enumerate(parts):
        try:
            if layouts[seat]:
                outputs[seat] = part.outputs(layouts[seat])
        except Exception as error:
            meeting.entries[seat] = Entry(None, part.site, f"failed with {summary(error)}")
            text = reports.absence(channel, number, meeting.entries)
            part.finish(error)
            for peer in (*parts[:seat], *parts[seat + 1 :]):
                peer.finish(peer_failed(text))
            return None
    return Exchange(parts, outputs)
