"""What the core asks of a back end."""

from typing import TYPE_CHECKING, Protocol

from millstream.streams.node import Lane, Node

if TYPE_CHECKING:
    from millstream.streams.core import Core


class Executor(Protocol):
    """Drives lanes: for each one woken, `core.begin(lane)` and `core.execute(node)` in turns.

    A lane is the executor's from `wake` until `begin` returns None or `execute` returns None.
    """

    inline: bool
    """Whether cheap work may run on the loop's thread instead. Native work never does."""

    asynchronous: bool
    """Whether native work is only *issued* by `run`, and *completed* later, as on a GPU.

    The core then begins a native task as soon as its native predecessors on this device are
    issued; `node.deps` holds those on other lanes, for `run` to order it after. Any other task
    begins only when its predecessors have completed, and must itself be complete when `run`
    returns. After `execute`, if `node.issued`, the executor owes a call of `core.complete(node)`,
    in order on each lane. That can be so of a task that failed or was dropped, to keep its place.
    `run` may change `work.native`, to say whether the task is in fact complete when it returns.
    """

    def start(self, core: "Core") -> None: ...

    def wake(self, lane: Lane) -> None:
        """The lane may be able to go on. From any thread."""

    def run(self, node: Node) -> object:
        """Return `core.call(node)`, set up for its lane. Only an asynchronous one is asked."""

    def now(self) -> int:
        """The time in nanoseconds."""

    def close(self, *, wait: bool) -> None:
        """Stop. `wait` is false only if tasks may still be running and must not be waited for."""
