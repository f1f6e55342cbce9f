"""Reads a Chrome trace document in batches of events, in memory that doesn't grow with it.

The text is cut where an event seems to end and given to msgspec. If that parses, the cut was a
true one. If not, an exact scan finds the cut, and faults that profilers are known for are mended.
"""

import re
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from millstream.base.errors import TraceError
from millstream.tracing.columns import Column

Event = TypeVar("Event")

MAX_DEPTH = 500
MAX_PIECE = 256 << 20  # Of one event, and of all that stands before the events or after them.

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb"\}\s*,\s*\{")
_SEPARATORS = b" \t\r\n,"
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_STRUCTURAL = bytes(byte in b'"{}[],' for byte in range(256))
_STEP = np.zeros(256, np.int8)
_STEP[list(b"{[")], _STEP[list(b"}]")] = 1, -1


class Document:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.fields: dict[str, msgspec.Raw] = {}  # Those after the events come once these are read.
        self.truncated = False
        self.skipped = 0  # Entries that are not events.
        self._chunks = chunks
        self._text = b""
        while not self._text and self._read_more():
            self._text = self._text.lstrip()
        self._is_object = self._text.startswith(b"{")
        if self._is_object:
            self._read_head()
        elif self._text.startswith(b"["):
            self._text = self._text[1:]
        elif self._text:
            raise TraceError("is not a trace: expected Chrome trace JSON, plain or gzipped")
        else:
            raise TraceError("is empty")

    def field(self, name: str, kind: type[Event]) -> Event | None:
        """A top-level field, if it is there and of that type."""
        try:
            return msgspec.json.decode(self.fields[name], type=kind, strict=False)
        except (KeyError, *_UNREADABLE):
            return None

    def events(self, kind: type[Event]) -> Iterator[list[Event]]:
        decoder = _Decoder(kind)
        while True:
            more = self._read_more()
            self._text = text = self._text.lstrip().lstrip(_SEPARATORS)
            if more and not text:
                continue
            cut = _likely_cut(text) if more else 0
            if cut and (batch := decoder.strictly(memoryview(text)[:cut])) is not None:
                self._text = text[cut:]
                yield batch
                continue

            cuts, closed = _exact_cuts(text)
            if cuts:
                batch, skipped = decoder.leniently(text, cuts)
                self.skipped += skipped
                self._text = text[cuts[-1] :]
                yield batch
            if closed:
                self._read_tail()
                return
            if not more:
                # The format lets a bare array go unclosed, since a process may die while writing.
                self.truncated = self._is_object or bool(self._text.strip(_SEPARATORS))
                return

    def _read_more(self) -> bool:
        """At least doubles the text in hand, so that rescanning it stays linear."""
        if len(self._text) > MAX_PIECE:
            raise TraceError(f"is not a trace: no event ends within {MAX_PIECE >> 20} MiB")
        pieces, wanted = [self._text], len(self._text)
        for chunk in self._chunks:
            pieces.append(chunk)
            wanted -= len(chunk)
            if wanted <= 0:
                break
        self._text = b"".join(pieces)
        return len(pieces) > 1

    def _read_head(self) -> None:
        while True:
            if _EVENTS_KEY.search(self._text):
                positions, marks, depths = _scan(self._text)
                arrays = positions[(marks == ord("[")) & (depths == 2)]
                for key in _EVENTS_KEY.finditer(self._text):
                    found = np.searchsorted(arrays, key.end() - 1)
                    if found < len(arrays) and arrays[found] == key.end() - 1:
                        self._read_fields(self._text[1 : key.start()])
                        self._text = self._text[key.end() :]
                        return
            if not self._read_more():
                raise TraceError('is not a trace: it has no "traceEvents" list')

    def _read_tail(self) -> None:
        while self._read_more():
            self._text = self._text.rstrip(b"\0") if self._text.strip() != b"]" else b"]"
        tail = self._text[1:].strip(_SEPARATORS + b"\0\x1a")
        if self._is_object:
            self.truncated = not (self._read_fields(tail[:-1]) or self._read_fields(tail))
        else:
            self.truncated = bool(tail)

    def _read_fields(self, text: bytes) -> bool:
        text = _mend(_clean(b"{%b}" % text.strip(_SEPARATORS)))
        try:
            self.fields |= msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        except RecursionError:
            raise _too_deep() from None
        except msgspec.DecodeError:
            return False
        return True


def _too_deep() -> TraceError:
    return TraceError(f"is not a trace: it is nested more than {MAX_DEPTH} levels deep")


def _likely_cut(text: bytes) -> int:
    cuts = [match.start() + 1 for match in _BETWEEN_EVENTS.finditer(text, len(text) - 16384)]
    return cuts[-1] if cuts else 0


def _scan(text: bytes) -> tuple[Column, Column, Column]:
    """The brackets and commas outside strings: their places, themselves, and the depth after."""
    text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    positions = np.flatnonzero(np.frombuffer(text.translate(_STRUCTURAL), np.bool_))
    marks = np.frombuffer(text, np.uint8)[positions]
    quotes = marks == ord('"')
    outside = ~(np.logical_xor.accumulate(quotes) | quotes)
    marks = marks[outside]
    depths = np.cumsum(_STEP[marks], dtype=np.int32)
    if depths.max(initial=0) > MAX_DEPTH:
        raise _too_deep()
    return positions[outside], marks, depths


def _exact_cuts(text: bytes) -> tuple[list[int], bool]:
    """Where each whole entry ends, and whether the last of those places closes the array."""
    positions, marks, depths = _scan(text)
    beyond = np.flatnonzero(depths < 0)
    count = beyond[0] if len(beyond) else len(depths)
    cuts = (positions + (marks != ord(",")))[:count][depths[:count] == 0].tolist()
    return ([*cuts, int(positions[count])], True) if len(beyond) else (cuts, False)


_CONTROLS_TO_SPACES = bytes(max(byte, 32) for byte in range(256))
_TOKENS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|-?\b(?:NaN|nan|Infinity|inf)\b')
_ESCAPES = re.compile(
    rb"\\ud[89ab]..\\ud[c-f]..|(?P<lone>\\ud[89a-f]..)|\\u[0-9a-f]{4}|\\(?-i:[\"\\/bfnrt])|\\",
    re.IGNORECASE,
)


def _clean(text: bytes) -> bytes:
    """Without raw control characters and invalid UTF-8."""
    return text.translate(_CONTROLS_TO_SPACES).decode(errors="replace").encode()


def _mend(text: bytes) -> bytes:
    """Without NaN and infinities, stray backslashes (of Windows paths) and lone surrogates."""

    def mend_escape(match: re.Match[bytes]) -> bytes:
        return rb"\ufffd" if match["lone"] else rb"\\" if match[0] == b"\\" else match[0]

    text = _ESCAPES.sub(mend_escape, text)
    return _TOKENS.sub(lambda match: match[0] if match[0].startswith(b'"') else b"null", text)


class _Decoder(Generic[Event]):
    def __init__(self, kind: type[Event]) -> None:
        batch: Any = list[kind]  # type: ignore[valid-type]
        self._batch: msgspec.json.Decoder[list[Event]] = msgspec.json.Decoder(batch, strict=False)

    def strictly(self, entries: bytes | memoryview) -> list[Event] | None:
        try:
            return self._batch.decode(b"".join((b"[", entries, b"]")))
        except _UNREADABLE:
            return None

    def leniently(self, text: bytes, cuts: list[int]) -> tuple[list[Event], int]:
        """The events that can be made out, and the number of entries that can't."""
        batch = self.strictly(_clean(text[: cuts[-1]].rstrip(_SEPARATORS)))
        if batch is not None:
            return batch, 0
        batch, skipped = [], 0
        for start, end in zip([0, *cuts], cuts, strict=False):
            entry = text[start:end].strip(_SEPARATORS)
            if entry.startswith(b"{") and (event := self._salvage(entry)):
                batch += event
            elif entry:
                skipped += 1
        return batch, skipped

    def _salvage(self, entry: bytes) -> list[Event] | None:
        if event := self.strictly(entry) or self.strictly(entry := _mend(_clean(entry))):
            return event
        # Anyone may put anything in `args`, under the very names that we read.
        try:
            fields = msgspec.json.decode(entry, type=dict[str, msgspec.Raw])
        except _UNREADABLE:
            return None
        fields.pop("args", None)
        return self.strictly(msgspec.json.encode(fields))
