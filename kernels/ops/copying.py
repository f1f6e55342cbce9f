"""Ops that copy or zero."""

from typing import Any

import numpy as np

from millstream.base.errors import UsageError
from millstream.base.sites import Site, caller
from millstream.kernels.kernel import kernel
from millstream.kernels.request import stream_for
from millstream.memory.buffer import Buffer
from millstream.streams.stream import Launchable, Stream
from millstream.streams.task import Task


class _AtomicClean(Launchable):
    """Zero any buffers in one task."""

    name = "atomic_clean"

    def __call__(self, *buffers: Buffer, stream: Stream | None = None) -> Any:
        return self._launch(stream_for(stream, *buffers), buffers, {}, caller()).out

    def _launch(
        self, stream: Stream, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        if kwargs:
            raise UsageError(f"atomic_clean takes only buffers, not {', '.join(kwargs)}.")
        return stream._clean(args, site)


atomic_clean = _AtomicClean()


@kernel(infer=lambda x: x, elementwise=True, casting="same_kind", inline=True)
def copy(x: Any, *, out: Any) -> None:
    np.copyto(out, x)
