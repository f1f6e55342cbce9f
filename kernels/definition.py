"""What a kernel is declared to be. Planning and launching read this, and `Kernel` extends it."""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeAlias

import numpy as np

from millstream.base.errors import DTypeError, MillstreamError, UsageError
from millstream.kernels.launch.core import Launcher
from millstream.kernels.loops.machine import Recipe
from millstream.kernels.selection import Implementation
from millstream.streams.engine.core import Gate

defined: "weakref.WeakValueDictionary[str, Definition]" = weakref.WeakValueDictionary()
"""The latest kernel of each name."""

Resolved: TypeAlias = tuple["Definition", tuple[Any, ...], Any, dict[str, Any]]
"""A kernel, its operands, its output or the layout of a new one, and its attributes."""


class Definition(Launcher):
    """See `Kernel` for the options."""

    ufunc: np.ufunc | None = None
    """The elementwise ufunc that a launch with no attributes amounts to, if there is one."""

    model: Callable[..., Any] | None = None
    """A function of the operands and attributes whose results' axes lie as this one's are to."""

    recipe: Callable[..., Recipe | None] | None = None
    """Finds the loops that its first implementation comes to. See `ops.recipes`."""

    shape: Callable[..., Any] | None = None
    """Set if the plan of its first implementation serves any lengths and strides.

    It is like `infer`, but may give just the shape, or None for operands that need their own plan.
    """

    squeezes = False
    """Whether its result's number of axes depends on its operands' lengths."""

    casts_out = False
    """Whether its plan takes an `out=` of another dtype as it is, and computes in that."""

    can_fail = True
    """Whether some values of its operands make it raise."""

    name: str
    infer: Callable[..., Any] | None
    accumulates: bool | Sequence[int]
    outputs: int | Callable[..., int | None] | None
    value_operands: tuple[int, ...]
    elementwise: bool
    gates: tuple[Gate, ...]
    per_worker: Callable[[], AbstractContextManager[Any]] | None
    caches_plans: bool
    casting: Literal["no", "safe", "same_kind", "unsafe"]
    inline: bool
    implementations: list[Implementation]
    parameters: inspect.Signature | None

    def normalize(
        self, args: Sequence[object], out: object, keywords: dict[str, Any]
    ) -> tuple[Any, Any, dict[str, Any]]:
        assert self.arguments is not None
        add_to = keywords.pop("add_to", None)
        try:
            operands, attributes = self.arguments(*args, **keywords)
        except TypeError as error:
            if isinstance(error, MillstreamError) or error.__traceback__.tb_next:  # type: ignore[union-attr]
                raise
            parameters = ", ".join(inspect.signature(self.arguments).parameters)
            problem = str(error).partition("() ")[2]
            raise DTypeError(f"{self.name}({parameters}) {problem}.") from None
        if add_to is not None:
            attributes["add_to"] = add_to
        named = attributes.pop("out", None)
        if named is not None and out is not None:
            raise UsageError(f"{self.name!r} was given its output twice. Leave out= out.")
        return tuple(operands), out if named is None else named, dict(attributes)

    def resolve(self, args: Sequence[object], out: object, keywords: dict[str, Any]) -> Resolved:
        return self, *self.normalize(args, out, keywords)

    def check_call(self, operands: int, attributes: Mapping[str, object]) -> None:
        """Raise at submit if the kernel's own function could never take these arguments."""
        if self.parameters is None or self.arguments is not None:
            return
        provided = ("workspace", "state", *(() if self.infer is None else ("out",)))
        ours = {name: None for name in provided if name in self.parameters.parameters}
        try:
            self.parameters.bind(*[None] * operands, **{**attributes, **ours})
        except TypeError as error:
            raise DTypeError(
                f"Bad call of kernel {self.name}{self.parameters}: {error}. "
                "Operands go by position, and attributes by keyword."
            ) from None

    def check_takes_out(self) -> None:
        """Likewise, once `infer` has given it an output."""
        if self.parameters is not None and len(self.implementations) == 1:
            taken = self.parameters.parameters.values()
            if not any(each.name == "out" or each.kind is each.VAR_KEYWORD for each in taken):
                raise DTypeError(
                    f"Kernel {self.name}{self.parameters} has infer=, so it must take `out` and "
                    "write its result there. Add that keyword, or leave infer= out."
                )

    def accumulates_into(self, position: int) -> bool:
        chosen = self.accumulates
        return chosen if isinstance(chosen, bool) else position in chosen
