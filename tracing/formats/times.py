"""The format's microseconds as whole nanoseconds."""

from collections.abc import Sequence
from decimal import Decimal

import msgspec
import numpy as np

from millstream.tracing.model.columns import NO_TIME, Column

_LIMIT = 4e15  # Microseconds. Beyond it, nanoseconds overflow.
_EXACT = 2**43  # Below it, a float tells nanoseconds apart.
_FLOATS = msgspec.json.Decoder(list[float | None], strict=False)


def nanoseconds(microseconds: Sequence[float | None]) -> Column:
    """NO_TIME stands for what is missing or out of range."""
    values = np.array(microseconds, np.float64)
    usable = np.abs(values) < _LIMIT
    fraction, whole = np.modf(np.where(usable, values, 0))
    exact = whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64)
    return np.where(usable, exact, NO_TIME)


def parse_nanoseconds(texts: Sequence[msgspec.Raw]) -> Column:
    """The same from JSON text, exact even for times since 1970, which are too fine for a float."""
    joined = b"[%b]" % b",".join(texts)
    try:
        times = nanoseconds(_FLOATS.decode(joined))
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass
    else:
        if b"." not in joined or np.abs(times[times != NO_TIME]).max(initial=0) < _EXACT * 1000:
            return times
    return np.array([_parse_exactly(bytes(text).strip(b'" ')) for text in texts], np.int64)


def _parse_exactly(text: bytes) -> int:
    whole, _, fraction = text.partition(b".")
    try:
        if len(fraction) <= 3 and fraction.isdigit():
            time = int(whole + fraction.ljust(3, b"0"))
        else:
            value = Decimal(text.decode())
            time = round(value * 1000) if abs(value) < _LIMIT else NO_TIME
    except (ValueError, ArithmeticError):
        return NO_TIME
    return time if abs(time) < _LIMIT * 1000 else NO_TIME
