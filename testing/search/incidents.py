"""What befalls a run besides the order of its steps: faults and garbage collections."""

import errno
import gc
import os
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from millstream.base.errors import OutOfMemoryError
from millstream.base.sites import Site, quote
from millstream.scheduler.backends.simulator.world import Fault, Move
from millstream.streams.checks import deadlock
from millstream.streams.engine.core import Node
from millstream.testing.errors import InjectedFault
from millstream.testing.run.audit import ECHOES
from millstream.testing.run.stage import Stage

IncidentKind: TypeAlias = Literal["collect"] | Fault
KINDS: tuple[IncidentKind, ...] = ("collect", "fail", "cancel", "memory", "die", "disconnect")
"""A schedule's string has their positions here."""


class Incident(NamedTuple):
    """It happens at the chance for its kind that has this ordinal."""

    kind: IncidentKind
    ordinal: int


class Incidents:
    """Those of one run. With `faults`, it counts the chances for faults even if none is planned."""

    def __init__(
        self, stage: Stage, planned: frozenset[Incident], tell: Callable[[str], None], faults: bool
    ) -> None:
        self.chances = dict.fromkeys(KINDS, 0)
        self.pending = set(planned)
        self.deals_faults = faults or any(kind != "collect" for kind, _ in planned)
        self._stage = stage
        self._tell = tell
        self._struck: set[Fault] = set()
        self._errors: list[BaseException] = []

    def _happens(self, kind: IncidentKind, describe: Callable[[], str]) -> bool:
        ordinal = self.chances[kind]
        self.chances[kind] = ordinal + 1
        if self._stage.stopping or (kind, ordinal) not in self.pending:
            return False
        self.pending.remove(Incident(kind, ordinal))
        self._tell(describe())
        return True

    def strikes(self, kind: Fault, describe: Callable[[], str]) -> bool:
        if struck := self.deals_faults and self._happens(kind, describe):
            self._struck.add(kind)
        return struck

    def deal(self, error: BaseException) -> BaseException:
        self._errors.append(error)
        return error

    def explains(self, error: BaseException | None) -> bool:
        """Whether the error only passes on a fault, or was raised in place of one that does."""
        seen = set()
        while self._struck and error is not None and id(error) not in seen:
            if isinstance(error, ECHOES) or any(error is each for each in self._errors):
                return True
            if "disconnect" in self._struck and _tells_of_reset(error):
                return True
            seen.add(id(error))
            error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
        return False

    def perhaps_collect(self) -> None:
        if not self.pending:
            self.chances["collect"] += 1
        elif self._happens("collect", lambda: "collect garbage"):
            gc.collect()

    def perhaps_cancel(self, move: Move) -> None:
        if move.phase in ("issue", "start") and self._strikes_task("cancel", move.node):
            move.node.engine.cancel(move.node)

    def perhaps_fail(self, node: Node) -> BaseException | None:
        if self._strikes_task("fail", node):
            return self.deal(InjectedFault(f"explore() made {node} fail."))
        return None

    def perhaps_refuse_memory(self, site: Site) -> None:
        if self.strikes("memory", lambda: f"refuse memory to {quote(site)}"):
            raise self.deal(OutOfMemoryError("explore() made this allocation find no memory."))

    def _strikes_task(self, kind: Fault, node: Node) -> bool:
        """Only a task that the program submitted could fail or be cancelled."""
        is_victim = node.counted and not (node.done or node.exempt)
        return is_victim and self.strikes(kind, lambda: f"{kind} {deadlock.name(node)}")


def _tells_of_reset(error: BaseException) -> bool:
    """Libraries make errors of their own out of a reset, and some only quote it."""
    if isinstance(error, ConnectionError | EOFError):
        return True
    return not isinstance(error, AssertionError) and os.strerror(errno.ECONNRESET) in str(error)
