from collections.abc import Iterable, Mapping, Sequence
from typing import Any, final

from millstream.memory.spec import DType
from millstream.streams.engine.core import Node

AVAILABLE: bool
"""Whether this NumPy lets its inner loops be called directly."""

CAST_TYPES: tuple[DType, ...]

@final
class Loop:
    """A C function over one axis of some arrays. It keeps no state, so threads can share it."""

    exact: bool  # Whether its bits are the same for any strides.
    @staticmethod
    def of_ufunc(capsule: object, name: str, dtypes: Sequence[DType], exact: bool) -> Loop:
        """Raises ValueError if the loop needs the GIL, or if the capsule is of another version."""
    @staticmethod
    def cast(source: DType, target: DType) -> Loop: ...
    @staticmethod
    def choose(dtype: DType) -> Loop: ...
    @staticmethod
    def scalar_power(dtype: DType) -> Loop:
        """For one element of `float32` or `float64`."""
    def after(self, casts: Mapping[int, Loop], *, spreads: bool = False) -> Loop:
        """It casts these operands first. With `spreads`, it lays out a repeated value in full."""
    def named(self, name: str | None) -> Loop:
        """Its floating-point errors are reported under this name, or else not at all."""

class Recipe:
    """How one op is laid over arrays of given dtypes and numbers of axes, whatever their lengths.

    It gives the layout of the result, and a nest for each loop: that loop with the axes around it.
    It declines whatever it isn't sure that NumPy would do alike. With no loop, it gives only the
    layout.
    """

@final
class Elementwise(Recipe):
    def __init__(self, loop: Loop | None, *constants: object) -> None:
        """The constants are the loop's last operands."""

@final
class Reduction(Recipe):
    def __init__(
        self,
        loop: Loop | None,
        copy: Loop | None,
        axes: Iterable[int],
        keepdims: bool,
        start: object,
        divide: Loop | None = None,
    ) -> None:
        """With no `start`, it starts from the first values. With `divide`, it is a mean."""

@final
class Product(Recipe):
    def __init__(self, loop: Loop | None, most: int, is_dot: bool = False) -> None:
        """The loop is `matmul`'s. It declines matrices that take `most` multiplications."""

@final
class Indexed(Recipe):
    def __init__(self, loop: Loop, axis: int, table: int, picked: int) -> None:
        """The second operand picks rows of the array at `table`, which is the first or the output.

        `picked` has a bit for each of the loop's arrays that is that row.
        """

@final
class Masked(Recipe):
    def __init__(self, dtype: DType, assigns: bool) -> None:
        """Its operands are `(x, mask)`, or if it assigns, `(values, mask, x)`."""

@final
class Origins:
    """The addresses of the arrays that a table has in these slots."""

    def __init__(self, table: list[Any], slots: list[int]) -> None: ...

@final
class Routine:
    """Nests in a row, each of which may have a graph's step as its owner.

    A loop's exception, and its floating-point errors, are raised or reported as NumPy would.
    """

    end: int  # The position after its last nest.
    nanoseconds: float  # A guess.
    tiles: int
    def parts(self) -> list[tuple[Any, int, int]]:
        """Each owner, with the range of its nests."""
    def run(self, origins: Origins | None, node: Node, start: int = 0, stop: int = -1) -> None:
        """Run each nest on the whole. Raises if the task is cancelled before the last."""
    def cut(self, elements: int, scratch: int, prefetches: bool) -> None:
        """Cut its nests, which are elementwise and have the same axes, into tiles."""
    def run_tiles(
        self, origins: Origins | None, node: Node, start: int, stop: int
    ) -> list[tuple[int, int]]:
        """Run all the nests on each of these tiles, unless the task is cancelled."""
    def report(self, number: int, errors: int) -> None: ...
