"""Moving arrays that are too big to ride along with a call's description.

A flow is a generator that starts some sends and receives, and yields the requests that must be over
before it can go on. Between two ranks, messages with one tag arrive in the order that they were
sent, so both sides only have to cut the arrays alike.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from millstream.kernels.collectives.calls import Call, result_dtype
from millstream.memory.allocator import HostArray
from millstream.scheduler.transports.movement import fold
from millstream.scheduler.transports.mpi.link import Link, Request

Flow: TypeAlias = Iterator[list[Request]]

_BLOCK_BYTES = 512 << 10  # What a rank reduces at a time, while the next block is on its way.
_MESSAGE_BYTES = 16 << 20  # Far below 2**31, the most that a count can be before MPI 4.


class _Block(NamedTuple):
    """Part of one operand, of which each seat reduces a span."""

    position: int
    spans: list[slice]


@attrs.define
class Route:
    """One rank's view of a collective that all its ranks have agreed to. The lists are by seat."""

    link: Link
    seat: int
    members: Sequence[int]
    tags: Sequence[int]
    calls: Sequence[Call]
    inputs: Sequence[HostArray]
    outputs: Sequence[HostArray]

    def flow(self) -> Flow:
        return self._reduce() if self.calls[0].kind.reduces else self._copy()

    @property
    def _others(self) -> list[int]:
        """Starting with the next seat, so that the ranks don't all turn to the same one first."""
        return [*range(self.seat + 1, len(self.members)), *range(self.seat)]

    def _receives(self, seat: int) -> bool:
        return self.calls[0].kind.receives(seat, self.calls[0].root)

    def _put(self, array: HostArray, seat: int, phase: int = 0) -> list[Request]:
        peer, tag = self.members[seat], self.tags[seat] + phase
        return [self.link.put(each, peer, tag) for each in _messages(array)]

    def _get(self, array: HostArray, seat: int, phase: int = 0) -> list[Request]:
        peer, tag = self.members[seat], self.tags[self.seat] + phase
        return [self.link.get(each, peer, tag) for each in _messages(array)]

    def _copy(self) -> Flow:
        size, mine = len(self.members), self.calls[self.seat]
        edges = mine.edges(size) if mine.inputs and mine.kind.splits else None
        requests, own = [], []

        def piece(array: HostArray, seat: int) -> HostArray:
            return array if edges is None else array[edges[seat] : edges[seat + 1]]

        for position, output in enumerate(self.outputs):
            start = 0
            for seat, call in enumerate(self.calls):
                if call.inputs:
                    stop = start + _piece_size(call, position, self.seat, size)
                    if seat == self.seat:
                        own.append((output[start:stop], piece(self.inputs[position], seat)))
                    else:
                        requests += self._get(output[start:stop], seat)
                    start = stop
        for array in self.inputs:
            for seat in filter(self._receives, self._others):
                requests += self._put(piece(array, seat), seat)
        for target, source in own:
            target[...] = source
        for request in requests:  # One at a time, so that a long transfer shows its progress.
            yield [request]

    def _reduce(self) -> Flow:
        """Each rank reduces its share of every rank's input, and sends on the result."""
        sharing: list[Request] = []
        arrived: list[tuple[_Block, list[HostArray]]] = []
        for blocks in self._rounds():
            requests: list[Request] = []
            coming = [(block, self._collect(block, requests)) for block in blocks]
            for block, sources in arrived:
                sharing += self._share(block, sources)
            yield requests + sharing
            arrived, sharing = coming, []
        yield [request for block, sources in arrived for request in self._share(block, sources)]

    def _rounds(self) -> Iterator[list[_Block]]:
        """Blocks, with those of small operands going together."""
        size, call = len(self.members), self.calls[self.seat]
        blocks, nbytes = [], 0
        for position, array in enumerate(self.inputs):
            even = [len(array) * seat // size for seat in range(size + 1)]
            edges = call.edges(size) if call.kind.splits else even
            shares = list(itertools.pairwise(edges))
            longest, stride = (
                max(high - low for low, high in shares),
                _BLOCK_BYTES // array.itemsize,
            )
            for at in range(0, longest, stride):
                spans = [slice(low + at, min(low + at + stride, high)) for low, high in shares]
                blocks.append(_Block(position, spans))
                nbytes += min(stride, longest - at) * array.itemsize
                if nbytes >= _BLOCK_BYTES:
                    yield blocks
                    blocks, nbytes = [], 0
        if blocks:
            yield blocks

    def _collect(self, block: _Block, requests: list[Request]) -> list[HostArray]:
        """Start trading a block's spans. Returns where every seat's values for ours will be."""
        array = self.inputs[block.position]
        sources = [array[block.spans[self.seat]]] * len(self.members)
        for seat in self._others:
            sources[seat] = np.empty_like(sources[self.seat])
            requests += self._get(sources[seat], seat)
            requests += self._put(array[block.spans[seat]], seat)
        return sources

    def _share(self, block: _Block, sources: list[HostArray]) -> list[Request]:
        """Reduce our span of a block, and start trading the results."""
        call, span = self.calls[self.seat], block.spans[self.seat]
        assert call.op is not None
        if call.kind.splits:
            start = span.start - call.edges(len(self.members))[self.seat]
            fold(call.op, sources, self.outputs[0][start : start + len(sources[0])])
            return []
        output = self.outputs[block.position] if self.outputs else None
        dtype = result_dtype(sources[0].dtype, call.op)
        result = np.empty(len(sources[0]), dtype) if output is None else output[span]
        fold(call.op, sources, result)
        requests = []
        for seat in self._others:
            if output is not None:
                requests += self._get(output[block.spans[seat]], seat, phase=1)
            if self._receives(seat):
                requests += self._put(result, seat, phase=1)
        return requests


def _messages(array: HostArray) -> list[HostArray]:
    stride = max(1, _MESSAGE_BYTES // array.itemsize)
    return [array[start : start + stride] for start in range(0, len(array), stride)]


def _piece_size(call: Call, position: int, seat: int, size: int) -> int:
    """How many elements a sender's operand has for `seat`."""
    layout = call.inputs[position]
    if not (call.kind.splits and layout.size):
        return layout.size
    return layout.size // layout.shape[0] * call.rows(seat, size)
