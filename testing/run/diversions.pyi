"""Diverts the builtin functions that tell the time.

The diversion is inside each function, so it holds however a program came by it: as an attribute of
`time`, by `from time import monotonic`, or as a default argument.
"""

from collections.abc import Callable
from typing import Any

def divert(asked: Callable[[str, Any], Callable[..., object] | None]) -> None:
    """Until `restore`, each call first asks for a stand-in, and is a real one if there is none.

    `asked` gets the function's name, and its module or class. The functions are `time.monotonic`,
    `perf_counter`, `time`, their `_ns` twins and `sleep`, and `datetime.now`, `utcnow` and `today`.
    `time.gmtime`, `localtime`, `ctime`, `asctime` and `strftime` ask for that of `time`, if they
    are given no time.
    """

def restore() -> None: ...
