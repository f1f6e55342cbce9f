"""Moving a GPU's data without the host, by NCCL's own collectives.

Only `serves` and `open_group` need a GPU. The rest calls what every back end of `torch.distributed`
has, and so runs on Gloo as well.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from millstream.kernels.collectives.calls import (
    ALL_GATHER,
    BROADCAST,
    Call,
    accumulator,
    result_dtype,
)
from millstream.kernels.collectives.core import Staging
from millstream.memory.allocator import Array
from millstream.memory.layout import Layout
from millstream.scheduler.backends.pytorch import arrays
from millstream.scheduler.transports.pytorch.link import GlooLink, as_timeout
from millstream.scheduler.transports.remote.crossings import Crossing
from millstream.scheduler.transports.remote.link import GRACE, Finished

_REDUCIBLE = {np.dtype(name) for name in ("int8", "uint8", "int32", "int64", "float32", "float64")}
_OPS = {"sum": "SUM", "mean": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}


def serves(device: str) -> bool:
    """Whether NCCL can reach the memory of this kind of device."""
    return device.startswith("torch:cuda") and bool(dist.is_nccl_available())


def open_group(store: Any, seat: int, size: int, timeout: float) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = as_timeout(timeout + GRACE)  # After that, PyTorch ends the process.
    return dist.ProcessGroupNCCL(store, seat, size, options)


class OnDevice(Staging):
    """Leaves a part's arrays as they are. They are packed later, on the task's stream."""

    def __init__(self, allocator: Any) -> None:
        super().__init__(allocator)
        self.on_host = False
        self._ordered = allocator.ordered

    def read(self, array: Array, private: bool) -> Array:
        if not private:
            return array
        with self._ordered():  # At once, since the task's other part may write first.
            return arrays.gather(array).clone()

    def room(self, array: Array, layout: Layout, staged: list[tuple[Array, Array]]) -> Array:
        return array


class Nccl:
    """A `Fabric`. It has one communicator for each list of ranks, opened at its first use."""

    def __init__(self, link: GlooLink, store: Any, timeout: float) -> None:
        self._waiters = link.waiters
        self._store = store
        self._timeout = timeout
        self._groups: dict[tuple[int, ...], Any] = {}

    def attach(self, allocator: Any) -> None:
        self._allocator = allocator
        self._staging = OnDevice(allocator)

    def staging(self, call: Call) -> Staging | None:
        for layout in call.inputs if call.op is not None else ():
            wide = accumulator(result_dtype(layout.dtype, call.op))
            if layout.dtype not in arrays.TORCH_DTYPES or wide not in _REDUCIBLE:
                return None
        return self._staging

    def flow(self, crossing: Crossing) -> Iterator[Finished]:
        moving = self._waiters.start(functools.partial(self._move, crossing))
        yield moving.done
        moving.result()

    def close(self, *, cleanly: bool) -> None:
        for group in list(self._groups.values()):
            (group.shutdown if cleanly else group.abort)()

    def _move(self, crossing: Crossing) -> None:
        """Each `wait` only puts an event on the task's stream. Leaving the stream waits for all."""
        members, seat = crossing.meeting.channel.members, crossing.ticket.seat
        with self._allocator.ordered(crossing.node):
            if members not in self._groups:
                store = dist.PrefixStore(f"nccl{list(members)}", self._store)
                self._groups[members] = open_group(store, seat, len(members), self._timeout)
            _issue(self._groups[members], crossing.calls, seat, crossing.inputs, crossing.outputs)


def _issue(
    group: Any, calls: Sequence[Call], seat: int, inputs: Sequence[Array], outputs: Sequence[Array]
) -> None:
    kind = calls[0].kind
    sent = [arrays.gather(array).contiguous() for array in inputs]
    rooms = [arrays.gather(array).contiguous() for array in outputs]
    for position, (own, room) in enumerate(itertools.zip_longest(sent, rooms)):
        if kind.reduces:
            _reduce(group, calls[seat], position, seat, own, room)
        elif kind is BROADCAST or kind is ALL_GATHER:
            sizes = [call.inputs[position].nbytes if call.inputs else 0 for call in calls]
            _copy_to_all(group, sizes, seat, _bytes(own, room), _bytes(room, own))
        else:
            _copy_to_each(group, calls, seat, _bytes(own, room), _bytes(room, own))
    for array, room in zip(outputs, rooms, strict=True):
        if room is not array:
            arrays.scatter(array, room)


def _reduce(group: Any, call: Call, position: int, seat: int, own: Any, room: Any) -> None:
    assert call.op is not None
    size, op = group.size(), getattr(dist.ReduceOp, _OPS[call.op])
    wide = arrays.TORCH_DTYPES[accumulator(result_dtype(call.inputs[position].dtype, call.op))]
    if not own.numel():
        return
    if call.kind.splits and call.counts is None and len(own) % size == 0:
        total = room if room.dtype == wide else torch.empty_like(room, dtype=wide)
        options = dist.ReduceScatterOptions()
        options.reduceOp = op
        group._reduce_scatter_base(total.view(-1), own.to(wide).view(-1), options).wait()
    else:
        in_room = room is not None and room.dtype == wide and not call.kind.splits
        total = room.copy_(own) if in_room else own.to(wide, copy=True)
        options = dist.AllreduceOptions()
        options.reduceOp = op
        group.allreduce([total], options).wait()
        if call.kind.splits:
            start, stop = call.edges(size)[seat : seat + 2]
            total = total.view(-1)[start:stop].view(room.shape)
    if call.op == "mean":
        total /= size
    if room is not None and total is not room:
        room.copy_(total)


def _copy_to_all(group: Any, sizes: list[int], seat: int, own: Any, whole: Any) -> None:
    if len(set(sizes)) == 1 and sizes[0]:
        group._allgather_base(whole, own).wait()
        return
    pieces = whole.split(sizes)
    pieces[seat].copy_(own)
    for root, piece in enumerate(pieces):
        if len(piece):
            group.broadcast(piece, root).wait()


def _copy_to_each(group: Any, calls: Sequence[Call], seat: int, own: Any, room: Any) -> None:
    size = len(calls)
    itemsize = next(call.inputs[0].dtype.itemsize for call in calls if call.inputs)
    coming = [call.share(seat, size) * itemsize for call in calls]
    going = [calls[seat].share(target, size) * itemsize for target in range(size)]
    group.alltoall_base(room, own, coming, going).wait()


def _bytes(tensor: Any, other: Any) -> Any:
    """A packed tensor's bytes. A rank that lacks it gets none, on the device of the `other`."""
    if tensor is None or not tensor.numel():
        return (other if tensor is None else tensor).new_empty(0, dtype=torch.uint8)
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
