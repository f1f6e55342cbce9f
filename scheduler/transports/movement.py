"""The arithmetic and copying of a collective, on flat arrays in this process's memory.

A reduction always folds from the first seat to the last, element by element. So its bits depend
neither on how the work is divided, nor on the transport.
"""

import contextvars
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from millstream.kernels.collectives.calls import ALL_TO_ALL, Call, accumulator, is_half
from millstream.memory.allocator import HostArray

Step: TypeAlias = Callable[[], None]
Arrays: TypeAlias = Sequence[HostArray]

BLOCK_BYTES = 256 << 10
"""A block of each array is to stay in a core's cache between its reduction and its copies."""

_SMALL_PIECE_BYTES = 16 << 10  # For less, a NumPy call per pair of ranks costs more than a copy.
_SLOW_FLOATS = 32  # How many times longer NumPy takes over half and extended floats.
_UFUNCS = {"sum": np.add, "mean": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}

# A warning would reach one rank at random, or be raised there. NumPy keeps its error state in a
# context variable, and running in a copy of this takes a tenth of the time of `np.errstate`.
_without_warnings = contextvars.Context()
_without_warnings.run(np.seterr, all="ignore")


def weight(call: Call, nbytes: int) -> int:
    """How many bytes could be copied in the time that the call takes over this many."""
    if call.op is not None:
        for layout in call.inputs:
            if is_half(layout.dtype) or layout.dtype.char in "gG":
                return nbytes * _SLOW_FLOATS
    return nbytes


def fold(op: str, sources: Arrays, target: HostArray) -> None:
    """Reduce into `target`, which may be one of the sources."""
    if len(sources) == 1:
        target[...] = sources[0]
    elif len(sources) == 2 and op != "mean":
        _without_warnings.copy().run(_UFUNCS[op], sources[0], sources[1], out=target)
    else:
        _without_warnings.copy().run(_accumulate, op, sources, target)


def _accumulate(op: str, sources: Arrays, target: HostArray) -> None:
    ufunc, count = _UFUNCS[op], len(sources)
    total = ufunc(sources[0], sources[1], dtype=accumulator(target.dtype))
    for source in sources[2:-1]:
        ufunc(total, source, out=total)
    if op != "mean":
        ufunc(total, sources[-1], out=target, casting="unsafe")
        return
    if count > 2:
        ufunc(total, sources[-1], out=total)
    np.divide(total, count, out=target, casting="unsafe")


def move(calls: list[Call], inputs: list[Arrays], outputs: Mapping[int, Arrays]) -> None:
    """Do the work of `steps` on this thread, which is quicker for a reduction that is not big."""
    first = calls[0]
    if first.op is None or first.kind.splits:
        for step in steps(calls, inputs, outputs):
            step()
    elif outputs:
        for position in range(len(first.inputs)):
            sources = [arrays[position] for arrays in inputs]
            _fill(first.op, sources, [arrays[position] for arrays in outputs.values()])


def steps(
    calls: Sequence[Call], inputs: Sequence[Arrays], outputs: Mapping[int, Arrays]
) -> list[Step]:
    """The work of filling the receivers' `outputs`, in steps that may run in any order or at once.

    All three are by seat.
    """
    if not outputs:
        return []
    first, size = calls[0], len(calls)
    kind = first.kind
    senders = [first.root or 0] if kind.from_root else range(size)
    found: list[Step] = []
    if not (kind.splits or kind.joins):
        for position, copies in enumerate(zip(*outputs.values(), strict=True)):
            found += _blocks(first.op, [inputs[seat][position] for seat in senders], copies)
        return found
    sources = [inputs[seat][0] for seat in senders]
    targets = {seat: arrays[0] for seat, arrays in outputs.items()}
    pieces = len(sources) * (size if kind.splits else 1)
    small = sum(source.nbytes for source in sources) <= pieces * _SMALL_PIECE_BYTES
    if not kind.splits:
        receivers = list(targets.values())
        return [partial(_gather, sources, receivers)] if small else _join(sources, receivers)
    if small and first.op is not None and len(targets) > 1:
        return [partial(_reduce_and_split, first.op, sources, first.edges(size), targets)]
    even = first.counts is None and first.inputs and first.inputs[0].shape[0] % size == 0
    if small and even and kind is ALL_TO_ALL and calls.count(first) == size:
        return [partial(_transpose, sources, targets)]
    edges = [calls[seat].edges(size) for seat in senders]
    for seat, target in targets.items():
        shares = [each[at[seat] : at[seat + 1]] for each, at in zip(sources, edges, strict=True)]
        if first.op is not None:
            found += _blocks(first.op, shares, [target])
        else:
            found += [partial(_gather, shares, [target])] if small else _join(shares, [target])
    return found


def _blocks(op: str | None, sources: Arrays, targets: Arrays) -> list[Step]:
    if targets[0].nbytes <= BLOCK_BYTES:
        return [partial(_fill, op, sources, targets)]
    stride = max(1, BLOCK_BYTES // targets[0].itemsize)
    blocks = (slice(start, start + stride) for start in range(0, len(targets[0]), stride))
    return [partial(_fill_block, op, sources, targets, block) for block in blocks]


def _fill_block(op: str | None, sources: Arrays, targets: Arrays, block: slice) -> None:
    _fill(op, [each[block] for each in sources], [each[block] for each in targets])


def _fill(op: str | None, sources: Arrays, targets: Arrays) -> None:
    values = sources[0]
    if op is not None:
        values = targets[0]
        fold(op, sources, values)
    for target in targets:
        if target is not values:
            target[...] = values


def _join(sources: Arrays, targets: Arrays) -> list[Step]:
    found: list[Step] = []
    start = 0
    for source in sources:
        found += _blocks(None, [source], [each[start : start + len(source)] for each in targets])
        start += len(source)
    return found


def _gather(sources: Arrays, targets: Arrays) -> None:
    np.concatenate(sources, out=targets[0])
    _fill(None, targets[:1], targets[1:])


def _reduce_and_split(
    op: str, sources: Arrays, edges: Sequence[int], targets: Mapping[int, HostArray]
) -> None:
    total = np.empty(len(sources[0]), next(iter(targets.values())).dtype)
    fold(op, sources, total)
    for seat, target in targets.items():
        target[...] = total[edges[seat] : edges[seat + 1]]


def _transpose(sources: Arrays, targets: Mapping[int, HostArray]) -> None:
    size = len(sources)
    share = len(sources[0]) // size
    shares = np.concatenate(sources).reshape(size, size, share)
    for seat, target in targets.items():
        target.reshape(size, share)[...] = shares[:, seat]
