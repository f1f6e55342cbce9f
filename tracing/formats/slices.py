"""Another profiler's events, as columns."""

import attrs
import numpy as np

from millstream.tracing.model.columns import Column, Table, holding
from millstream.tracing.model.timeline import SliceState


@attrs.frozen(eq=False)
class Slices(Table):
    place: Column = attrs.field(metadata=holding(np.int32))
    name: Column = attrs.field(metadata=holding(np.int32))
    details: Column = attrs.field(metadata=holding(np.int32))
    state: Column = attrs.field(metadata=holding(np.int8, SliceState.OK))
    start: Column = attrs.field(metadata=holding(np.int64))
    duration: Column = attrs.field(metadata=holding(np.int64))
    # Shared by a task and the host's call that launched it. Zero if there is none.
    correlation: Column = attrs.field(metadata=holding(np.int64))
    # Autograd's sequence number plus one, negated for an op of the backward pass. Zero if none.
    sequence: Column = attrs.field(metadata=holding(np.int64))
