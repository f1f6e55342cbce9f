"""What is certain of a dynamic shape, whatever its lengths turn out to be."""

from typing import NamedTuple

from millstream.memory.spec import DType


class Outline(NamedTuple):
    dtype: DType | None = None
    ndim: int | None = None
    contiguous: bool = True  # False if it may not be.
