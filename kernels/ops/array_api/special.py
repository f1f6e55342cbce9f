"""`xp.special`, where SciPy looks for its special functions before it falls back on arrays."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call
from millstream.kernels.ops.computed import by_numpy
from millstream.kernels.ops.ufuncs import from_ufunc
from millstream.memory.spec import Shape, Spec

_OTHERS = ("multigammaln", "polygamma", "sinc", "zeta")  # Elementwise, though they are no ufuncs.


@functools.cache
def find(name: str) -> Callable[..., Any]:
    """An op that runs the elementwise function of `scipy.special` that has this name."""
    found: Any = None if name.startswith("_") else getattr(_scipy(), name, None)
    function = inspect.unwrap(found)  # SciPy's wrapper would only come back here.
    if isinstance(function, np.ufunc):
        made = from_ufunc(function, name=f"special.{name}")
        made.pure = made.can_fail = True
        return made
    if name in _OTHERS and found is not None:
        bind = inspect.signature(function).bind

        def arguments(*args: object, **keywords: object) -> Call:
            return bind(*args, **keywords).args, {}

        return by_numpy(f"special.{name}", function, arguments, _broadcast, required=1)
    raise AttributeError(f"xp.special has SciPy's elementwise functions, and {name!r} is not one.")


def _broadcast(*specs: Spec | None) -> Shape:
    return rules.broadcast(*(each.shape for each in specs if each is not None))


def _scipy() -> object:
    try:
        return importlib.import_module("scipy.special")
    except ImportError:
        return None
