"""A file as a stream of UTF-8, whether or not it is gzipped, and whatever its encoding."""

import codecs
import io
import itertools
import json
import os
import zlib
from collections.abc import Iterator

from millstream.base.errors import TraceError

CHUNK = 1 << 18  # The events of so much text fit in a core's cache.
DEFAULT_MAX_BYTES = 4 << 30

_PACKED_CHUNK = 1 << 16
# Real traces pack 10 or 20 to 1. Reaching the limit takes many seconds, and a file that keeps up
# this ratio for this long isn't worth them.
_BOMB_RATIO = 200
_BOMB_SAMPLE = 256 << 20


class Source:
    def __init__(self, file: io.BufferedReader, max_bytes: int) -> None:
        self._file = file
        self._max_bytes = max_bytes
        self.damaged = False  # The compressed data failed its check, or could not be unpacked.
        self.head = b""  # The beginning of the unpacked file, once it has been read.

    def chunks(self) -> Iterator[bytes]:
        chunks = self._bytes()
        self.head = first = next(chunks, b"")
        encoding = json.detect_encoding(first)
        chunks = itertools.chain([first], chunks)
        if encoding == "utf-8":
            return chunks
        return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))

    def _bytes(self) -> Iterator[bytes]:
        if self._file.peek(2).startswith(b"\x1f\x8b"):
            return self._unpack_within_limit()
        return iter(lambda: self._file.read(CHUNK), b"")

    def _unpack_within_limit(self) -> Iterator[bytes]:
        """Unpacking is far quicker than parsing, so a file that looks too big is measured first."""
        file, measured = self._file, False
        for total, unpacked in self._unpack():
            yield unpacked
            if not measured and self._heads_past_limit(total):
                resume_at, measured = file.tell(), True
                file.seek(0)
                self._measure()
                file.seek(resume_at)

    def _heads_past_limit(self, total: int) -> bool:
        file = self._file
        size = os.fstat(file.fileno()).st_size
        return file.seekable() and total * size > self._max_bytes * file.tell()

    def _measure(self) -> None:
        for total, _ in self._unpack():
            is_bomb = total > _BOMB_SAMPLE and total > _BOMB_RATIO * self._file.tell()
            if is_bomb and self._heads_past_limit(total):
                raise self._too_big("is on course to unpack")

    def _too_big(self, verb: str) -> TraceError:
        return TraceError(
            f"{verb} to more than the limit of {self._max_bytes:,} bytes; "
            "raise it with --max-bytes (max_bytes= in Python)"
        )

    def _unpack(self) -> Iterator[tuple[int, bytes]]:
        """Each piece, with the total so far."""
        # Not `gzip.open`, whose reads drop what they had unpacked on meeting a cut or a fault.
        member = zlib.decompressobj(wbits=31)
        total = 0
        while packed := self._file.read(_PACKED_CHUNK):
            unpacked = b""
            while packed or unpacked:
                try:
                    unpacked = member.decompress(packed, CHUNK)
                except zlib.error:
                    self.damaged = True
                    return
                total += len(unpacked)
                if total > self._max_bytes:
                    raise self._too_big("unpacks")
                if unpacked:
                    yield total, unpacked
                packed = member.unconsumed_tail
                if member.eof:
                    packed, member = member.unused_data.lstrip(b"\0"), zlib.decompressobj(wbits=31)
