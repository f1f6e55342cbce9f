"""Reads a Chrome trace document in batches of events, in memory that doesn't grow with it.

The text is cut where an event seems to end and given to msgspec. If that parses, the cut was a
true one. If not, that stretch is read an entry at a time.
"""

import re
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from millstream.base.errors import TraceError
from millstream.tracing.formats.entries import clean, escape_name, find_entries, mend

Event = TypeVar("Event")

MAX_PIECE = 256 << 20  # Of one event, and of all that stands before the events or after them.

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_OBJECTS = re.compile(rb'\}\s*,\s*(\{\s*"\w*")')
_SEPARATORS = b" \t\r\n,"
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_STRUCTURAL = bytes(byte in b'"{}[]' for byte in range(256))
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
            if (cut := _likely_cut(text)) and (batch := decoder.whole(text[:cut])) is not None:
                self._text = text[cut:]
                yield batch
                continue

            try:
                entries = find_entries(text, is_all=not more)
            except RecursionError:
                raise _too_deep() from None
            self._text = text[entries.used :]
            batch, skipped = decoder.one_by_one([text[start:end] for start, end in entries.spans])
            self.skipped += skipped
            yield batch
            if entries.closed:
                self._read_tail()
                return
            if not more:
                # The format lets a bare array go unclosed, since a process may die while writing.
                self.truncated = self._is_object or bool(self._text)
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
            if keys := list(_EVENTS_KEY.finditer(self._text)):
                lists = _field_lists(self._text[: keys[-1].end()])
                if key := next((key for key in keys if key.end() - 1 in lists), None):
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
        text = clean(b"{%b}" % text.strip(_SEPARATORS))
        return self._decode_fields(text) or self._decode_fields(mend(text))

    def _decode_fields(self, text: bytes) -> bool:
        try:
            self.fields |= msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        except RecursionError:
            raise _too_deep() from None
        except msgspec.DecodeError:
            return False
        return True


def _too_deep() -> TraceError:
    return TraceError("is not a trace: it is nested too deeply")


def _likely_cut(text: bytes) -> int:
    """Before the last object that starts with the first event's key, or else before any."""
    found = list(_BETWEEN_OBJECTS.finditer(text, len(text) - 16384))
    found = [match for match in found if text.startswith(match[1])] or found
    return found[-1].start() + 1 if found else 0


def _field_lists(text: bytes) -> set[int]:
    """The places of the brackets that open a list directly inside the outermost object."""
    text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    positions = np.flatnonzero(np.frombuffer(text.translate(_STRUCTURAL), np.bool_))
    marks = np.frombuffer(text, np.uint8)[positions]
    outside = ~np.logical_xor.accumulate(marks == ord('"'))
    depths = np.cumsum(_STEP[marks] * outside, dtype=np.int32)
    return set(positions[outside & (marks == ord("[")) & (depths == 2)].tolist())


class _Decoder(Generic[Event]):
    def __init__(self, kind: type[Event]) -> None:
        batch: Any = list[kind]  # type: ignore[valid-type]
        self._batch: msgspec.json.Decoder[list[Event]] = msgspec.json.Decoder(batch, strict=False)

    def whole(self, entries: bytes) -> list[Event] | None:
        """The events in a run of entries, if every one of them can be read."""
        batch = self._strictly(entries)
        return self._strictly(clean(entries)) if batch is None else batch

    def one_by_one(self, entries: list[bytes]) -> tuple[list[Event], int]:
        """The events that can be made out, and the number of entries that can't."""
        salvaged = [self._salvage(entry) if entry.startswith(b"{") else None for entry in entries]
        return [event for events in salvaged for event in events or ()], salvaged.count(None)

    def _strictly(self, entries: bytes) -> list[Event] | None:
        try:
            return self._batch.decode(b"[%b]" % entries)
        except _UNREADABLE:
            return None

    def _salvage(self, entry: bytes) -> list[Event] | None:
        if event := self._strictly(entry):
            return event
        entry = clean(entry)
        if event := self._strictly(mend(entry)) or self._strictly(mend(escape_name(entry))):
            return event
        # Anyone may put anything in `args`, under the very names that we read.
        try:
            fields = msgspec.json.decode(mend(entry), type=dict[str, msgspec.Raw])
        except _UNREADABLE:
            return None
        fields.pop("args", None)
        return self._strictly(msgspec.json.encode(fields))
