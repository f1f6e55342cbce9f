from collections.abc import Callable, Mapping, Sequence
from typing import Any

from millstream.memory.spec import DType
from millstream.streams.engine.core import Node

AVAILABLE: bool
"""Whether this NumPy lets its inner loops be called directly."""

CAST_TYPES: tuple[DType, ...]

def report(name: str, errors: int) -> None:
    """Warn of these floating-point errors, or raise, as the present `np.errstate` says."""

class Loop:
    """A C function over one axis of some arrays. It keeps no state, so threads can share it."""

    sets_errors: bool
    @staticmethod
    def of_ufunc(capsule: object) -> Loop:
        """Raises ValueError if the loop needs the GIL, or if the capsule is of another version."""
    @staticmethod
    def copy(size: int) -> Loop: ...
    @staticmethod
    def choose(size: int) -> Loop: ...
    @staticmethod
    def cast(source: DType, target: DType) -> Loop: ...

class Nest:
    """A loop, with the `outer` axes around it: for each, its length and every array's stride.

    `conversions` has a loop, and the size of what that makes, for each array to be cast first.
    With `lookup`, the last array holds indices: it has the arrays whose rows they pick, and the
    number and stride of those rows.
    """

    def __init__(
        self,
        loop: Loop,
        arrays: int,
        lengths: Sequence[int],
        strides: Sequence[int],
        outer: Sequence[tuple[int, Sequence[int]]],
        conversions: Mapping[int, tuple[Loop, int]],
        lookup: tuple[Sequence[int], int, int] = ...,
    ) -> None: ...

class Routine:
    """Calls in a row. Each is a nest, the places of its arrays, and the errors to watch for.

    A place is a position in `slots`, and an offset from the array that a table has in that slot.
    """

    def __init__(
        self, slots: Sequence[int], calls: Sequence[tuple[Nest, Sequence[tuple[int, int]], int]]
    ) -> None: ...
    def run(
        self, table: list[Any], node: Node, start: int, stop: int, brief: bool
    ) -> tuple[int, int, int | None]:
        """Make these calls until one goes wrong or the task is cancelled, with the GIL if `brief`.

        Returns the position of the next call, and of the one before it the floating-point errors
        and the index that was out of bounds.
        """

class Sweep:
    """A routine for each tile of a grid, which is `edge` for the last tile of a row.

    `strides` tells how far each of the routines' slots moves along each axis of the grid. `ahead`
    has the size of a tile for each slot whose tiles lie end to end, and are prefetched; else 0.
    """

    def __init__(
        self,
        body: Routine,
        edge: Routine,
        grid: Sequence[int],
        strides: Sequence[Sequence[int]],
        ahead: Sequence[int],
    ) -> None: ...
    def run(self, table: list[Any], node: Node, start: int, stop: int) -> list[tuple[int, int]]:
        """Do these tiles, unless the task is cancelled. Returns the calls' positions and errors."""

class Direct:
    """Stands for a ufunc or a copy on packed arrays of one length, and calls it only if they
    overlap or are misaligned. An operand whose stride is zero is a 0-d array, or else a Python
    number for a loop that takes floats."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        loop: Loop,
        length: int,
        sizes: Sequence[int],
        strides: Sequence[int],
    ) -> None: ...
    def resized(self, length: int) -> Direct: ...
    def __call__(self, *operands: Any, out: Any) -> None: ...
