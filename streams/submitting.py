"""What `stream.submit` makes of the work that it is given."""

import inspect
from collections.abc import Coroutine
from typing import Any

from millstream.base.errors import DTypeError
from millstream.base.sites import Site, caller
from millstream.streams.arguments import Arguments
from millstream.streams.context import BaseStream
from millstream.streams.engine.work import Placement
from millstream.streams.functions import FunctionWork, is_async
from millstream.streams.suspending import AsyncWork, Deferred, DeferredWork
from millstream.streams.task import Task

_WORKER, _LOOP = Placement.WORKER, Placement.LOOP


class Launchable:
    """Work that lowers itself to tasks, as a kernel does."""

    def _launch(
        self, stream: BaseStream, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        raise NotImplementedError


def submit(self: Any, work: Any, /, *args: Any, **kwargs: Any) -> Task:
    """Queue a kernel, a plain or async function, or `ms.deferred(start)`. Never blocks."""
    return submit_at(self, work, args, kwargs, caller())


def run(self: Any, work: Any, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
    """Await this to submit the work and get its result. Cancelling that cancels the task."""
    # The line is taken now: inside `gather`, say, the coroutine's own caller is the event loop.
    running: Coroutine[Any, Any, Any] = self._run(work, args, kwargs, caller())
    return running


# They are methods of `Stream`, and are here so as to be compiled.
submit.__qualname__, run.__qualname__ = "Stream.submit", "Stream.run"


def submit_at(
    stream: BaseStream, work: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
) -> Task:
    if isinstance(work, Launchable):
        return work._launch(stream, args, kwargs, site)
    stream._context.engine.check_open()
    arguments = Arguments(stream, args, kwargs, site)
    if callable(work):
        if is_async(work):
            return stream._put(AsyncWork(work, arguments, _LOOP), site)
        if stream._remote is not None:
            return stream._put(stream._remote(work, arguments), site)
        return stream._put(FunctionWork(work, arguments, _WORKER), site)
    if isinstance(work, Deferred):
        return DeferredWork(work.start, arguments, _WORKER).submit(stream, site)
    if inspect.iscoroutine(work):
        work.close()
    raise DTypeError(
        f"Can't submit {work!r}, which is not callable. "
        "Pass the function and then its arguments: submit(f, x), not submit(f(x))."
    )
