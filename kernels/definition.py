"""What a kernel is declared to be. Planning and launching read this, and `Kernel` extends it."""

import inspect
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import numpy as np

from millstream.base.errors import DTypeError, MillstreamError, UsageError
from millstream.base.options import at_least
from millstream.kernels.selection import Implementation
from millstream.streams.engine.gate import Gate

defined: "weakref.WeakValueDictionary[str, Definition]" = weakref.WeakValueDictionary()
"""The latest kernel of each name."""


class Definition:
    """See `Kernel` for the options."""

    ufunc: np.ufunc | None = None
    """The elementwise ufunc that a launch with no attributes amounts to, if there is one."""

    def __init__(
        self,
        name: str,
        *,
        infer: Callable[..., Any] | None = None,
        accumulates: bool | Sequence[int] = False,
        outputs: int | Callable[..., int | None] | None = None,
        values: Sequence[int] = (),
        bounded: bool = False,
        exclusive: bool = False,
        per_worker: Callable[[], AbstractContextManager[Any]] | None = None,
        cache: bool = True,
        elementwise: bool = False,
        casting: Literal["no", "safe", "same_kind", "unsafe"] = "no",
        inline: bool = False,
        arguments: Callable[..., tuple[Sequence[Any], dict[str, Any]]] | None = None,
        arity: int | None = None,
    ) -> None:
        if infer is None and (accumulates or values or bounded):
            raise UsageError(f"Kernel {name!r} needs infer= for accumulates, values or bounded.")
        if not (infer is None or callable(infer)):
            raise UsageError(f"infer= takes a function of the operands' specs, not {infer!r}.")
        if not (isinstance(values, Collection) and isinstance(accumulates, bool | Collection)):
            raise UsageError("values= and accumulates= take positions as a sequence, like (0,).")
        if casting not in ("no", "equiv", "safe", "same_kind", "unsafe"):
            raise UsageError(f"casting= takes a rule of numpy.can_cast, not {casting!r}.")
        if accumulates and bounded:
            raise UsageError(f"Kernel {name!r} can't both accumulate and be bounded.")
        if not (outputs is None or callable(outputs)):
            at_least(0, "outputs", outputs)
        self.name = name
        self._infer = infer
        self._accumulates = accumulates
        self._outputs = outputs
        self._values = tuple(values)
        self._bounded = bounded
        self._gates = (Gate(1),) if exclusive else ()
        self._per_worker = per_worker
        self._cache = cache
        self._elementwise = elementwise
        self._casting = casting
        self._inline = inline
        self._arguments = arguments
        self._arity = arity
        # Whether a launch needs nothing but a cached plan and its one output.
        self._plain = infer is not None and not (accumulates or values or bounded)
        self._implementations: list[Implementation] = []
        self._parameters: inspect.Signature | None = None
        self._token = object()  # Stands for it in plan keys, until its implementations change.
        defined[name] = self

    def _normalize(
        self, args: Sequence[Any], out: Any, keywords: dict[str, Any]
    ) -> tuple[Any, Any, dict[str, Any]]:
        assert self._arguments is not None
        add_to = keywords.pop("add_to", None)
        try:
            operands, attributes = self._arguments(*args, **keywords)
        except TypeError as error:
            if isinstance(error, MillstreamError) or error.__traceback__.tb_next:  # type: ignore[union-attr]
                raise
            parameters = ", ".join(inspect.signature(self._arguments).parameters)
            problem = str(error).partition("() ")[2]
            raise DTypeError(f"{self.name}({parameters}) {problem}.") from None
        if add_to is not None:
            attributes["add_to"] = add_to
        named = attributes.pop("out", None)
        if named is not None and out is not None:
            raise UsageError(f"{self.name!r} was given its output twice. Leave out= out.")
        return tuple(operands), out if named is None else named, attributes

    def _check_call(self, operands: int, attributes: Mapping[str, Any]) -> None:
        """Raise at submit if the kernel's own function could never take these arguments."""
        if self._parameters is None or self._arguments is not None:
            return
        provided = ("workspace", "state", *(() if self._infer is None else ("out",)))
        ours = {name: None for name in provided if name in self._parameters.parameters}
        try:
            self._parameters.bind(*[None] * operands, **{**attributes, **ours})
        except TypeError as error:
            raise DTypeError(
                f"Bad call of kernel {self.name}{self._parameters}: {error}. "
                "Operands go by position, and attributes by keyword."
            ) from None

    def _check_takes_out(self) -> None:
        """Likewise, once `infer` has given it an output."""
        if self._parameters is not None and len(self._implementations) == 1:
            taken = self._parameters.parameters.values()
            if not any(each.name == "out" or each.kind is each.VAR_KEYWORD for each in taken):
                raise DTypeError(
                    f"Kernel {self.name}{self._parameters} has infer=, so it must take `out` and "
                    "write its result there. Add that keyword, or leave infer= out."
                )

    def _accumulates_into(self, position: int) -> bool:
        chosen = self._accumulates
        return chosen if isinstance(chosen, bool) else position in chosen
