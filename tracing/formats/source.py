"""A file as a stream of UTF-8, whether or not it is gzipped, and whatever its encoding."""

import codecs
import itertools
import json
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from millstream.base.errors import TraceError

CHUNK = 1 << 20
DEFAULT_MAX_BYTES = 4 << 30


class Source:
    def __init__(self, file: BinaryIO, max_bytes: int) -> None:
        self._file = file
        self._max_bytes = max_bytes
        self.damaged = False  # The compressed data failed its check, or could not be unpacked.

    def chunks(self) -> Iterator[bytes]:
        chunks = self._bytes()
        first = next(chunks, b"")
        encoding = json.detect_encoding(first)
        chunks = itertools.chain([first], chunks)
        if encoding == "utf-8":
            return chunks
        return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))

    def _bytes(self) -> Iterator[bytes]:
        first = self._file.read(CHUNK)
        chunks = itertools.chain([first], iter(lambda: self._file.read(CHUNK), b""))
        return self._unpack(chunks) if first.startswith(b"\x1f\x8b") else chunks

    def _unpack(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        # Not `gzip.open`, whose reads drop what they had unpacked on meeting a cut or a fault.
        member = zlib.decompressobj(wbits=31)
        total = 0
        for packed in chunks:
            while True:
                try:
                    unpacked = member.decompress(packed, CHUNK)
                except zlib.error:
                    self.damaged = True
                    return
                total += len(unpacked)
                if total > self._max_bytes:
                    raise TraceError(
                        f"unpacks to more than the limit of {self._max_bytes:,} bytes; "
                        "raise it with --max-bytes (max_bytes= in Python)"
                    )
                if unpacked:
                    yield unpacked
                packed = member.unconsumed_tail
                if member.eof:
                    packed, member = member.unused_data.lstrip(b"\0"), zlib.decompressobj(wbits=31)
                if not packed and not unpacked:
                    break
