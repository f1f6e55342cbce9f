"""What ranks say to each other.

Gloo and its store accept connections from anywhere, so all that arrives is decoded by these types,
and none of it can make this process run code.
"""

from typing import TypeAlias

import msgspec

from millstream.scheduler.transports.remote.errors import Described, encodable

Word: TypeAlias = tuple[int, bytes, list[bytes] | None]
"""A seat, its entry's header, and its inputs if they are small."""

MeetingKey: TypeAlias = tuple[str, int]
"""A channel's key, and the number of a meeting on it."""


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Enter(_Message):
    number: int
    words: list[Word]


class Excuse(_Message):
    number: int
    seat: int
    header: bytes


class Commit(_Message):
    key: str
    number: int
    seat: int
    tag: int
    stamp: int


class Broken(_Message):
    group: str
    report: str
    lost: list[MeetingKey]

    def __post_init__(self) -> None:
        self.report = encodable(self.report)


class Left(_Message):
    taken: dict[tuple[str, int], int]


class Ask(_Message):
    meetings: list[MeetingKey]


class Tell(_Message):
    streams: str

    def __post_init__(self) -> None:
        self.streams = encodable(self.streams)


class Failed(_Message):
    late: bool
    time: float
    error: Described


class Bye(_Message):
    """The sender has ended the run."""


class Exit(_Message):
    rank: int


Message: TypeAlias = Enter | Excuse | Commit | Broken | Left | Ask | Tell | Failed | Bye | Exit

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(tuple[int, Message]).decode
"""A message goes with the number of the run that it belongs to."""
