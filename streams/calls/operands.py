"""Taking in what a call is given: buffers, tasks and arrays.

Kernels, collectives, graphs and functions all do so here. An array becomes a buffer at once, but is
uploaded only by `commit`, so that a call which is refused leaves nothing behind.
"""

from millstream.base.sites import Site
from millstream.memory.buffer import Buffer, Writes
from millstream.streams.copies.results import ResultUpload
from millstream.streams.copies.transfers import UploadRequest
from millstream.streams.core import BaseStream
from millstream.streams.engine.core import Node, Outcome
from millstream.streams.engine.work import Work
from millstream.streams.task import Task


class Operands:
    __slots__ = ("_uploads", "inputs", "site", "stream")

    def __init__(self, stream: BaseStream, site: Site) -> None:
        self.stream = stream
        self.site = site
        self.inputs: list[Outcome] = []  # For `Work.inputs`.
        self._uploads: list[UploadRequest | ResultUpload] | None = None

    def buffer(self, value: object, role: str) -> Buffer:
        """What stands for a buffer, `ms.writes` of one, a task or an array."""
        context = self.stream.context
        if isinstance(value, Writes):
            return context.require(value.buffer, role, True)
        if isinstance(value, Buffer):
            value.check_use(context)
            return value
        if isinstance(value, Task) and value.out is not None:
            self.result(value)
            return context.require(value.out, role)
        upload: UploadRequest | ResultUpload
        if isinstance(value, Task):
            upload = ResultUpload(self.stream, value.outcome, self.site)
        else:
            upload = UploadRequest(self.stream, value, None, self.site)
        self._uploads = [*(self._uploads or ()), upload]
        self.inputs.append(upload.outcome)
        return upload.out

    def lent(self, value: object, role: str) -> Buffer:
        """`buffer`, for a call that gives its array to user code."""
        buffer = self.buffer(value, role)
        dependents = self.stream.context.dependents
        if dependents.any:
            dependents.before_lending(buffer)
        return buffer

    def result(self, task: Task) -> Outcome:
        """Have the call come after a task, and fail if that does."""
        self.inputs.append(task.outcome)
        return task.outcome

    def commit(self, work: Work | Node | None, others: int = 0) -> None:
        """Submit the uploads, unless `work` would be refused after them and `others` more tasks."""
        uploads = self._uploads or ()
        if work is not None and (uploads or others):
            self.stream.preflight(work, self.site, self._awaited(), len(uploads) + others + 1)
        self._uploads = None
        for upload in uploads:
            self.stream.context.take(upload)

    def _awaited(self) -> list[Node]:
        """The tasks there are already that the call will come after, directly or by an upload."""
        outcomes = dict.fromkeys(self.inputs)
        for upload in self._uploads or ():
            del outcomes[upload.outcome]
            if isinstance(upload, ResultUpload):
                outcomes[upload.source] = None
        return [outcome.node for outcome in outcomes]
