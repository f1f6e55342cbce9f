"""Finds the entries of a JSON array that may be damaged, and mends the faults that profilers have.

One stray quote turns all the text after it inside out. So after an entry that doesn't parse,
reading goes on from the next place where an event evidently begins.
"""

import json
import re
from typing import NamedTuple

# No valid string holds this, since its quotes would be escaped.
_BOUNDARY = re.compile(r'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args|id)"\s*:)')
_SEPARATORS = re.compile(r"[\s,]*")
_NEXT_FIELD = r'\s*,\s*"[^"]*"\s*:'
_CLOSING = re.compile(rf"\](?:{_NEXT_FIELD}|[\s,}}\x00\x1a]*\Z)")
_CLOSING_AFTER_EVENT = re.compile(rf"\}}\s*,?\s*(?={_CLOSING.pattern})")

_parse = json.JSONDecoder(strict=False).raw_decode


class Entries(NamedTuple):
    spans: list[tuple[int, int]]  # Each is one entry, which may be damaged.
    used: int  # The text before this place has been dealt with.
    closed: bool  # The array's closing bracket is at that place.


def find_entries(data: bytes, is_all: bool) -> Entries:
    """The entries in text that starts with one. Unless it `is_all`, the last may be yet to come.

    Raises RecursionError if they are nested too deeply.
    """
    text = data.decode("latin-1")  # It has a character for each byte.
    spans: list[tuple[int, int]] = []
    place = 0
    # The parser gets a short piece at a time, since its errors count the lines before them.
    origin, piece = 0, ""
    while (place := _skip_separators(text, place)) < len(text):
        if closing := _CLOSING.match(text, place):
            return Entries(spans, place, is_all or closing.end() < len(text))
        if place >= origin + len(piece):
            origin, piece = place, text[place : _next_event(text, place)]
        end: int | None
        try:
            end = origin + _parse(piece, place - origin)[1]
        except ValueError as error:
            reach = origin + len(piece)
            if getattr(error, "pos", 0) < len(piece):
                end = _end_of_damage(text, place, is_all)
            elif reach < len(text):
                # The entry is sound so far: what looked like the next event is inside it.
                origin, piece = place, text[place : _next_event(text, 2 * reach - place)]
                continue
            else:
                end = None
        if end is None:
            break
        spans.append((place, end))
        place = end
    return Entries(spans, place, False)


def _skip_separators(text: str, place: int) -> int:
    separators = _SEPARATORS.match(text, place)
    return separators.end() if separators else place


def _next_event(text: str, place: int) -> int:
    boundary = _BOUNDARY.search(text, place)
    return boundary.end() if boundary else len(text)


def _end_of_damage(text: str, start: int, is_all: bool) -> int | None:
    """Where an entry that doesn't parse ends, or None if that is beyond the text."""
    boundary = _BOUNDARY.search(text, start)
    closing = _CLOSING_AFTER_EVENT.search(text, start, boundary.start() if boundary else len(text))
    # The fields after the events may have lists of objects too, but those have no "ph".
    if closing and text.find('"ph"', closing.end()) < 0:
        return closing.start() + 1 if is_all else None
    return boundary.start() + 1 if boundary else None


_CONTROLS_TO_SPACES = bytes(max(byte, 32) for byte in range(256))
_TOKENS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|-?\b(?:NaN|nan|Infinity|inf)\b')
_ESCAPES = re.compile(
    rb"\\ud[89ab]..\\ud[c-f]..|(?P<lone>\\ud[89a-f]..)|\\u[0-9a-f]{4}|\\(?-i:[\"\\/bfnrt])|\\",
    re.IGNORECASE,
)
_NAME = re.compile(rb'("name"\s*:\s*)"(.*?)"(?=\s*,\s*"(?:ph|cat|pid|tid|ts|dur|args)"\s*:)')


def clean(text: bytes) -> bytes:
    """Without raw control characters and invalid UTF-8."""
    return text.translate(_CONTROLS_TO_SPACES).decode(errors="replace").encode()


def mend(text: bytes) -> bytes:
    """Without NaN and infinities, stray backslashes (of Windows paths) and lone surrogates."""

    def mend_escape(match: re.Match[bytes]) -> bytes:
        return rb"\ufffd" if match["lone"] else rb"\\" if match[0] == b"\\" else match[0]

    text = _ESCAPES.sub(mend_escape, text)
    return _TOKENS.sub(lambda match: match[0] if match[0].startswith(b'"') else b"null", text)


def escape_name(event: bytes) -> bytes:
    """A clean event whose name was written between quotes just as it is, as PyTorch does."""
    return _NAME.sub(lambda name: name[1] + json.dumps(name[2].decode()).encode(), event, count=1)
