"""What a worker process tells the library, if a function that it runs has imported that."""

from collections.abc import Callable

cancel_requested: Callable[[], bool] = bool
"""Whether this process's parent has cancelled the call that it is making."""
