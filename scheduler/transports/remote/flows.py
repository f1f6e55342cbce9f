"""Moving arrays that are too big to ride along with a call's description.

A flow is a generator that starts some sends and receives, and yields the requests that must be over
before it can go on. Between two ranks, messages with one tag arrive in the order that they were
sent, so both sides only have to cut the arrays alike and take the same steps.

Ranks pass on each other's values as they are, and never partial sums. Each element is then reduced
by one rank, in the order of the seats, which keeps the bits the same as in one process.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from millstream.kernels.collectives.calls import (
    ALL_GATHER,
    ALL_REDUCE,
    BROADCAST,
    Call,
    result_dtype,
)
from millstream.memory.allocator import HostArray
from millstream.scheduler.transports.movement import Arrays, fold
from millstream.scheduler.transports.remote.link import Link, Request
from millstream.scheduler.transports.remote.rounds import RADIX, rounds

Flow: TypeAlias = Iterator[list[Request]]

_LEAST_SPAN_BYTES = 256 << 10  # In a big group, blocks grow rather than have tiny spans.
_MESSAGE_BYTES = 16 << 20  # Far below 2**31, the most that a count can be before MPI 4.


class _Block(NamedTuple):
    """Part of one operand, of which each seat reduces a span."""

    position: int
    starts: list[int]
    stops: list[int]

    def spans(self, array: HostArray) -> list[HostArray]:
        return [array[start:stop] for start, stop in zip(self.starts, self.stops, strict=True)]


@attrs.define
class Route:
    """One rank's view of a collective that all its ranks have agreed to."""

    link: Link
    seat: int
    members: Sequence[int]
    tags: Mapping[int, int]  # For each seat that this one sends to, and for itself.
    calls: Sequence[Call]
    inputs: Arrays
    outputs: Arrays

    def flow(self) -> Flow:
        kind = self.calls[0].kind
        if kind.reduces:
            return self._reduce()
        if kind is BROADCAST or kind is ALL_GATHER:
            return _together([self._copy_to_all(at) for at in range(len(self.outputs))])
        return self._copy_to_each()

    # The two patterns that all collectives are made of.

    def _spread(self, own: HostArray, whole: HostArray, edges: Sequence[int]) -> Flow:
        """Fill `whole` with every seat's piece, which `edges` places. This seat's is `own`."""
        size, seat = len(self.members), self.seat

        def pieces(last: int, count: int) -> list[HostArray]:
            first = last - count + 1
            if first >= 0:
                return [whole[edges[first] : edges[last + 1]]]
            return [whole[edges[0] : edges[last + 1]], whole[edges[first + size] : edges[size]]]

        for stride, hops in rounds(size):
            requests: list[Request] = []
            for length, reach, _ in hops:
                sender = (seat - length) % size
                for piece in pieces(sender, reach):
                    requests += self._get(piece, sender)
                for piece in [own] if stride == 1 else pieces(seat, reach):
                    requests += self._put(piece, (seat + length) % size)
            if stride == 1:
                whole[edges[seat] : edges[seat + 1]] = own  # NumPy skips this if it is in place.
            yield requests

    def _deal(self, shares: Arrays, rooms: Arrays, count: Callable[[int, int], int]) -> Flow:
        """Send each other seat its share, and fill each other seat's room with what it sends here.

        Both are by seat. `count(source, target)` is the length of any share.
        """
        size, seat = len(self.members), self.seat
        held = [*shares[seat:], *shares[:seat]]  # By the whole distance that each has to go.
        for stride, hops in rounds(size):
            requests: list[Request] = []
            landed: list[tuple[HostArray, HostArray]] = []
            for length, _, distances in hops:
                sender = (seat - length) % size
                parcel = _pack([held[distance] for distance in distances])
                if distances == (length,):  # It comes from the sender itself, and is for this seat.
                    coming = rooms[sender]
                else:
                    sources = [(sender - distance % stride) % size for distance in distances]
                    pairs = zip(sources, distances, strict=True)
                    counts = [count(source, (source + way) % size) for source, way in pairs]
                    coming, start = np.empty(sum(counts), parcel.dtype), 0
                    for source, distance, each in zip(sources, distances, counts, strict=True):
                        held[distance] = coming[start : (start := start + each)]
                        if distance < stride * RADIX:
                            landed.append((rooms[source], held[distance]))
                requests += self._get(coming, sender)
                requests += self._put(parcel, (seat + length) % size)
            yield requests
            for room, share in landed:
                room[...] = share

    def _put(self, array: HostArray, seat: int) -> list[Request]:
        peer, tag = self.members[seat], self.tags[seat]
        return _in_messages(self.link.put, array, peer, tag)

    def _get(self, array: HostArray, seat: int) -> list[Request]:
        peer, tag = self.members[seat], self.tags[self.seat]
        return _in_messages(self.link.get, array, peer, tag)

    # Collectives that only copy.

    def _copy_to_all(self, position: int) -> Flow:
        whole = self.outputs[position]
        sizes = (call.inputs[position].size if call.inputs else 0 for call in self.calls)
        own = self.inputs[position] if self.inputs else whole[:0]
        return self._spread(own, whole, [0, *itertools.accumulate(sizes)])

    def _copy_to_each(self) -> Flow:
        calls, seat, size = self.calls, self.seat, len(self.members)

        def count(source: int, target: int) -> int:
            return calls[source].share(target, size)

        nothing = (self.inputs or self.outputs)[0][:0]
        sent = self.inputs[0] if self.inputs else nothing
        if self.inputs and calls[seat].kind.splits:
            shares = np.split(sent, calls[seat].edges(size)[1:-1])
        else:
            shares = [sent[: count(seat, target)] for target in range(size)]
        stops = list(itertools.accumulate(count(source, seat) for source in range(size - 1)))
        rooms = np.split(self.outputs[0] if self.outputs else nothing, stops)
        yield from self._deal(shares, rooms, count)
        rooms[seat][...] = shares[seat]

    # Reductions.

    @property
    def _swaps(self) -> bool:
        """Two ranks each reduce all of the input, which sends no more and takes half the steps."""
        return len(self.members) == 2 and self.calls[0].kind is ALL_REDUCE

    def _reduce(self) -> Flow:
        """Each rank reduces its span of every rank's input, and sends on the result."""
        sharing: list[Flow] = []
        for blocks in self._batches():
            collecting, following = [], []
            for block in blocks:
                spans = block.spans(self.inputs[block.position])
                sources, result = self._rooms(block, spans[self.seat])
                collecting.append(self._collect(spans, sources))
                following.append(self._share(block, sources, result))
            yield from _together(collecting + sharing)
            sharing = following
        yield from _together(sharing)

    def _batches(self) -> Iterator[list[_Block]]:
        """Blocks, with those of small operands going together."""
        span_bytes = max(self.link.block_bytes // len(self.members), _LEAST_SPAN_BYTES)
        blocks, nbytes = [], 0
        for position, array in enumerate(self.inputs):
            for starts, stops in self._cuts(len(array), span_bytes // array.itemsize):
                blocks.append(_Block(position, starts, stops))
                nbytes += max(map(operator.sub, stops, starts)) * array.itemsize
                if nbytes >= span_bytes:
                    yield blocks
                    blocks, nbytes = [], 0
        if blocks:
            yield blocks

    def _cuts(self, length: int, stride: int) -> Iterator[tuple[list[int], list[int]]]:
        """For each block of an operand, where the seats' spans start and stop."""
        size, call = len(self.members), self.calls[self.seat]
        if call.kind.splits:
            shares = list(itertools.pairwise(call.edges(size)))
            for at in range(0, max(high - low for low, high in shares), stride):
                starts = [min(low + at, high) for low, high in shares]
                yield starts, [min(low + at + stride, high) for low, high in shares]
            return
        for start in range(0, length, stride * size):
            stop = min(start + stride * size, length)
            if self._swaps:
                yield [start, start], [stop, stop]
            else:
                edges = [start + (stop - start) * seat // size for seat in range(size + 1)]
                yield edges[:-1], edges[1:]

    def _rooms(self, block: _Block, own: HostArray) -> tuple[list[HostArray], HostArray]:
        """Where every seat's values for our span will be, and where their reduction is to go."""
        size, seat, call = len(self.members), self.seat, self.calls[self.seat]
        if self.outputs:
            start = block.starts[seat] - (call.edges(size)[seat] if call.kind.splits else 0)
            result = self.outputs[block.position][start : start + len(own)]
        else:
            result = np.empty(len(own), result_dtype(own.dtype, call.op))
        # One peer's values can go straight to the result, which then stays in the cache.
        spare = [] if result.dtype != own.dtype or np.may_share_memory(result, own) else [result]
        sources = [spare.pop() if spare else np.empty_like(own) for _ in range(size - 1)]
        sources.insert(seat, own)
        return sources, result

    def _collect(self, spans: Arrays, sources: Arrays) -> Flow:
        return self._deal(spans, sources, lambda _, target: len(spans[target]))

    def _share(self, block: _Block, sources: Arrays, result: HostArray) -> Flow:
        """Reduce our span of a block, and send it to those that get the result."""
        call = self.calls[self.seat]
        assert call.op is not None
        fold(call.op, sources, result)
        if call.kind.to_root:
            root, seats = call.root, range(len(self.members))

            def count(source: int, target: int) -> int:
                return block.stops[source] - block.starts[source] if target == root else 0

            shares = [result[: count(self.seat, target)] for target in seats]
            rooms = block.spans(self.outputs[block.position] if self.outputs else result[:0])
            yield from self._deal(shares, rooms, count)
        elif not (call.kind.splits or self._swaps):
            edges = [*block.starts, block.stops[-1]]
            yield from self._spread(result, self.outputs[block.position], edges)


def _together(flows: Sequence[Flow]) -> Flow:
    """The flows in step, so that every rank starts their messages in one order."""
    if len(flows) == 1:
        return flows[0]
    steps: Iterator[tuple[list[Request], ...]] = itertools.zip_longest(*flows, fillvalue=[])
    return ([*itertools.chain(*step)] for step in steps)


def _pack(arrays: Arrays) -> HostArray:
    if len(arrays) == 1:
        return arrays[0]
    filled = [array for array in arrays if len(array)] or arrays[:1]
    return filled[0] if len(filled) == 1 else np.concatenate(filled, dtype=filled[0].dtype)


def _in_messages(
    start: Callable[[HostArray, int, int], Request], array: HostArray, peer: int, tag: int
) -> list[Request]:
    if array.nbytes <= _MESSAGE_BYTES:
        return [start(array, peer, tag)] if len(array) else []
    stride = max(1, _MESSAGE_BYTES // array.itemsize)
    return [start(array[at : at + stride], peer, tag) for at in range(0, len(array), stride)]
