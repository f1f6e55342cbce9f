"""The commonest launch on tensors: a function of two, into a third."""

from collections.abc import Callable
from typing import Any


class Binary:
    """Calls a function of two carved tensors, copying first one that writing `out` would change.

    `update` is the function's in-place method, if it has one: that is quicker than `out=`. Each
    size is how many bytes the tensor spans, and `alike` says that it has the layout of `out`.
    """

    def __init__(
        self,
        function: Callable[..., object],
        update: Callable[..., object] | None,
        sizes: tuple[int, int, int],
        alike: tuple[bool, bool],
    ) -> None:
        self._function = function
        self._update = update
        self._x_size, self._y_size, self._out_size = sizes
        self._x_alike, self._y_alike = alike

    def run(self, x: Any, y: Any, out: Any) -> None:
        start = out.address
        if overlaps(start - y.address, self._y_size, self._out_size, self._y_alike):
            y = y.clone()
        if x is out and self._update is not None:
            self._update(x, y)
            return
        if overlaps(start - x.address, self._x_size, self._out_size, self._x_alike):
            x = x.clone()
        self._function(x, y, out=out)


vars(Binary.run)["takes_out_by_position"] = True  # Which spares each launch a dict.


def overlaps(distance: int, size: int, out_size: int, alike: bool) -> bool:
    """Whether an output that starts so far after an operand meets it, other than one to one."""
    return -out_size < distance < size and (distance != 0 or not alike)
