"""A rank's entry in a collective, as bytes. A loop repeats its calls, so both ways are cached."""

import functools
from typing import TypeAlias

import msgspec
import numpy as np

from millstream.base.sites import quote
from millstream.kernels.collectives.calls import KINDS, Call, Layouts
from millstream.kernels.collectives.core import Channel
from millstream.memory.layout import layout_of
from millstream.memory.spec import DType, Shape, as_dtype, as_shape, is_bfloat16
from millstream.scheduler.transports.remote.errors import encodable
from millstream.scheduler.transports.reports import Entry


class _Record(msgspec.Struct, array_like=True):
    """A structured dtype. Each field has a name, a title, a dtype, a shape and an offset."""

    fields: "list[tuple[str, str | None, str | _Record, Shape, int]]"
    itemsize: int
    aligned: bool


_Specs: TypeAlias = list[tuple[Shape, str | _Record]]


class _Call(msgspec.Struct, array_like=True):
    kind: str
    op: str | None
    root: int | None
    inputs: _Specs
    counts: Shape | None
    outs: _Specs | None


class _Header(msgspec.Struct, array_like=True):
    channel: tuple[str, str, Shape, bool]
    call: _Call | None
    where: str
    excuse: str


_decode = msgspec.msgpack.Decoder(_Header).decode


@functools.lru_cache(maxsize=1024)
def encode(channel: Channel, entry: Entry) -> bytes:
    call, site, excuse = entry
    fields = None
    if call is not None:
        outs = None if call.outs is None else _specs(call.outs)
        fields = _Call(call.kind.name, call.op, call.root, _specs(call.inputs), call.counts, outs)
    where = site if isinstance(site, str) else quote(site)
    about = channel.key, channel.group, channel.members, channel.paired
    return msgspec.msgpack.encode(_Header(about, fields, encodable(where), encodable(excuse)))


@functools.lru_cache(maxsize=4096)
def decode(data: bytes) -> tuple[Channel, Entry]:
    header, call = _decode(data), None
    if (fields := header.call) is not None:
        inputs, room = (
            _layouts(fields.inputs),
            None if fields.outs is None else _layouts(fields.outs),
        )
        call = Call(KINDS[fields.kind], fields.op, fields.root, inputs, fields.counts, room)
    return Channel(*header.channel), Entry(call, header.where, header.excuse)


def _specs(layouts: Layouts) -> _Specs:
    return [(layout.shape, _described(layout.dtype)) for layout in layouts]


def _layouts(specs: _Specs) -> Layouts:
    return tuple(layout_of(as_shape(shape), _dtype(dtype)) for shape, dtype in specs)


def _described(dtype: DType) -> str | _Record:
    if dtype.names is None or dtype.fields is None:
        return "bfloat16" if is_bfloat16(dtype) else dtype.str
    fields = []
    for name in dtype.names:
        own, offset, *title = dtype.fields[name]
        fields.append(
            (name, str(title[0]) if title else None, _described(own.base), own.shape, offset)
        )
    return _Record(fields, dtype.itemsize, dtype.isalignedstruct)


def _dtype(described: str | _Record) -> DType:
    """`as_dtype` refuses one that holds objects, whose bytes would be taken for pointers."""
    if isinstance(described, str):
        return as_dtype(described)
    fields = described.fields
    parts = {
        "names": [each[0] for each in fields],
        "titles": [each[1] for each in fields],
        "formats": [(_dtype(each[2]), each[3]) for each in fields],
        "offsets": [each[4] for each in fields],
        "itemsize": described.itemsize,
    }
    return as_dtype(np.dtype(parts, align=described.aligned))  # type: ignore[call-overload]
