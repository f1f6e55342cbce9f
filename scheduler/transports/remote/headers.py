"""A rank's entry in a collective, as bytes. A loop repeats its calls, so both ways are cached."""

import functools
import pickle
from typing import Any

from millstream.base.sites import quote
from millstream.kernels.collectives.calls import KINDS, Call, Layouts
from millstream.kernels.collectives.transport import Channel
from millstream.memory.spec import layout_of
from millstream.scheduler.transports.reports import Entry


@functools.lru_cache(maxsize=1024)
def encode(channel: Channel, entry: Entry) -> bytes:
    call, site, excuse = entry
    fields = None
    if call is not None:
        outs = None if call.outs is None else _specs(call.outs)
        fields = call.kind.name, call.op, call.root, _specs(call.inputs), call.counts, outs
    where = site if isinstance(site, str) else quote(site)
    about = channel.key, channel.group, channel.members, channel.paired
    return pickle.dumps((about, fields, where, excuse), pickle.HIGHEST_PROTOCOL)


@functools.lru_cache(maxsize=4096)
def decode(header: bytes) -> tuple[Channel, Entry]:
    about, fields, where, excuse = pickle.loads(header)
    call = None
    if fields is not None:
        kind, op, root, inputs, counts, outs = fields
        room = None if outs is None else _layouts(outs)
        call = Call(KINDS[kind], op, root, _layouts(inputs), counts, room)
    return Channel(*about), Entry(call, where, excuse)


def _specs(layouts: Layouts) -> list[Any]:
    return [(layout.shape, layout.dtype) for layout in layouts]


def _layouts(specs: list[Any]) -> Layouts:
    return tuple(layout_of(shape, dtype) for shape, dtype in specs)
