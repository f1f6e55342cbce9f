"""What `help()` and `inspect.signature` say of ops, and of the buffer methods that call them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from millstream.memory.operators import OP_METHODS

_KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY


class _OpSignature(inspect.Signature):
    """Printed, it leaves out the `stream=` that every op has, so that it reads as NumPy's does."""

    def __str__(self) -> str:
        own = [each for each in self.parameters.values() if each.name != "stream"]
        return str(inspect.Signature(own))


class Documented:
    """A callable object that has a name, a text and a signature of its own, as a function does."""

    def document(
        self, name: str, text: str | None, like: Callable[..., object], outputs: Sequence[str]
    ) -> None:
        """It takes the parameters of `like`, the keywords that `outputs` names, and `stream=`."""
        own = inspect.signature(like).parameters
        added = [keyword for keyword in (*outputs, "stream") if keyword not in own]
        parameters = [
            *(each.replace(annotation=each.empty) for each in own.values()),
            *(inspect.Parameter(keyword, _KEYWORD_ONLY, default=None) for keyword in added),
        ]
        vars(self).update(
            __name__=name,
            __doc__=f"{text}\n\nLike every op, it also takes `stream=`.",
            __signature__=_OpSignature(sorted(parameters, key=lambda each: each.kind)),
        )

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """`help()` shows a signature only for a routine, which is anything that has this method."""
        return self


def document_methods(ops: Mapping[str, Callable[..., object]]) -> None:
    """Give each of the buffer's methods the text and the signature of the op that it calls."""
    for name, method in OP_METHODS.items():
        signature = inspect.signature(ops[name])
        first, *others = signature.parameters.values()
        method.__doc__ = ops[name].__doc__
        vars(method)["__signature__"] = signature.replace(
            parameters=[first.replace(name="self"), *others]
        )
