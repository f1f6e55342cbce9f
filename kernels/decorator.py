"""`@ms.kernel`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from millstream.base.errors import DTypeError
from millstream.kernels.kernel import DTypes, Kernel
from millstream.kernels.ops.ufuncs import from_ufunc
from millstream.kernels.selection import HOST


@overload
def kernel(function: Callable[..., Any], /, **options: Any) -> Kernel: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    device: str = HOST,
    dtypes: DTypes | None = None,
    contiguous: bool = False,
    **options: Any,
) -> Any:
    """Make a kernel of an array function. Takes the options of `Kernel` and `Kernel.implement`.

    A ufunc needs no options: it knows its results' shapes and dtypes.
    """

    def make(function: Callable[..., Any]) -> Kernel:
        if not callable(function):
            raise DTypeError(f"@ms.kernel goes on a function, not on {function!r}.")
        if isinstance(function, np.ufunc) and not options and (device, dtypes) == (HOST, None):
            return from_ufunc(function, name=name)
        made = Kernel(name or getattr(function, "__name__", type(function).__name__), **options)
        made.implement(device=device, dtypes=dtypes, contiguous=contiguous)(function)
        functools.update_wrapper(made, function, updated=())
        if inspect.isfunction(function):
            made.parameters = inspect.signature(function, follow_wrapped=False)
        return made

    return make if function is None else make(function)
