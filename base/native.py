"""The interpreter's services that every task needs.

Each name here is one of the interpreter's own callables. This module is never compiled: a compiled
module that calls `native.clock()` gets the inline C function of that name in `native.pxd` instead.
"""

import contextvars
import operator
import threading
import time
from collections.abc import Callable
from typing import Any

IS_COMPILED = False
"""Whether the module that asks is. The fields of a compiled class start as None or zero."""

clock = time.perf_counter_ns
thread_id = threading.get_ident

copy_context = contextvars.copy_context
value_of: Callable[[contextvars.ContextVar[Any]], Any] = contextvars.ContextVar.get

thread_of: Callable[[threading.local], Any] = operator.attrgetter("thread")
"""`local.thread`, for one object whose attribute is never assigned again."""

# A latch holds the id of at most one thread. Each of these is atomic, with or without the GIL.
# Here it is a dict whose one key is None, which the caller passes.
new_latch: Callable[[], Any] = dict
claim: Callable[[Any, None, int], int] = dict.setdefault
"""Put the id in the latch if that is empty. Returns the id that it holds."""
holder: Callable[[Any, None], int | None] = dict.get
vacate: Callable[[Any, None], object] = dict.pop
