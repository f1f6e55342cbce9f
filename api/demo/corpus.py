"""The text to learn from."""

import re
from pathlib import Path
from typing import Self

import attrs
import charset_normalizer
import numpy as np
from numpy.typing import NDArray

from millstream.base.errors import UsageError

MOST_SYMBOLS = 512
_RARE = "\N{REPLACEMENT CHARACTER}"
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def default_text() -> str:
    """The language reference that comes with Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def read_text(path: Path) -> str:
    """A file in UTF-8, UTF-16, UTF-32 or Windows-1252, with its line ends made `\\n`."""
    found = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS).best()
    if found is None or _CONTROLS.search(text := str(found)):
        raise UsageError(f"{path} is not a text file. Give one in UTF-8, UTF-16 or Windows-1252.")
    if not text.strip():
        raise UsageError(f"{path} is empty. Give a file with some text in it.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@attrs.frozen(eq=False)
class Corpus:
    alphabet: str
    ids: NDArray[np.int16]  # The text, as positions in the alphabet.

    @classmethod
    def of(cls, text: str) -> Self:
        """To keep the model small, the rarest characters of a large alphabet become one."""
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
        counts = np.bincount(codes)
        common = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MOST_SYMBOLS)]
        table = np.full(len(counts), len(common), "int16")
        table[common] = np.arange(len(common))
        rare = _RARE if np.count_nonzero(counts) > len(common) else ""
        return cls("".join(map(chr, common)) + rare, table[codes])

    @property
    def unigram_entropy(self) -> float:
        """The loss, in nats per character, of a model that knows only how common each one is."""
        shares = np.bincount(self.ids) / len(self.ids)
        return float(shares @ np.log(1 / shares))

    def windows(self, starts: NDArray[np.int64], length: int) -> NDArray[np.int64]:
        """A row of ids from each start. The text wraps around, so that a short one will do."""
        return self.ids.take(starts[:, None] + np.arange(length), mode="wrap").astype("int64")
