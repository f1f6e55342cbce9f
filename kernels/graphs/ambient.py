"""The context variables that a kernel runs under, of which `np.errstate` is one."""

import contextvars
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from millstream.kernels.values import Key

Settings = dict[contextvars.ContextVar[Any], Any]

_ERRORS = {"divide": 1, "over": 2, "under": 4, "invalid": 8}


def set_since(before: contextvars.Context) -> Settings:
    """The program's variables that are no longer as they were."""
    return {
        variable: value
        for variable, value in contextvars.copy_context().items()
        if before.get(variable, before) is not value and not variable.name.startswith("millstream")
    }


def under(settings: Settings, function: Callable[..., object]) -> Callable[..., Any]:
    def enter(*args: object, **kwargs: object) -> Any:
        for variable, value in settings.items():
            variable.set(value)
        return function(*args, **kwargs)

    return lambda *args, **kwargs: contextvars.copy_context().run(enter, *args, **kwargs)


def _find_errstate() -> contextvars.ContextVar[Any]:
    before = contextvars.copy_context()
    with np.errstate():
        (variable,) = set_since(before)
    return variable


_ERRSTATE = _find_errstate()


def _modes() -> Hashable:
    return *np.geterr().values(), np.getbufsize()


_USUAL = contextvars.Context().run(_modes)


def add_errstate(key: Key) -> None:
    """An errstate that a function enters is its caller's with changes, so it depends on that."""
    if _ERRSTATE.get(None) is None:
        key.items += _USUAL, type(None), None
    else:
        key.items.append(_modes())
        key.add(np.geterrcall())


def watched_errors() -> int:
    """The floating-point errors that are not ignored, as NumPy numbers them."""
    return sum(_ERRORS[kind] for kind, mode in np.geterr().items() if mode != "ignore")
