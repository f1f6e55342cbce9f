"""Keeps workers that call BLAS at once from each starting a thread for every core.

OpenBLAS has one thread count for the whole process, so the decision is the process's too: the
lowest `blas_threads` of any open device, or else the cores shared among the workers that compute.
MKL and OpenMP count per thread, which is why each worker applies the decision for itself.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

# A worker that got this little of a core over its last slice was asleep, not merely crowded.
_ASLEEP = 1 / 16
_AUDIT_NS = 50_000_000


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _Applied(threading.local):
    limit: int | None = None


class _Included:
    """A library that threadpoolctl can't find, as PyTorch's own threads are."""

    filepath = None

    def __init__(self, get: Callable[[], int], set_: Callable[[int], None]) -> None:
        self.get, self._set = get, set_

    @property
    def num_threads(self) -> int:
        return self.get()

    def set_num_threads(self, count: int) -> None:
        if count != self.get():
            self._set(count)


class _Governor:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.fixed: list[int] = []
        self.claims: set[Share] = set()
        self.limit: int | None = None
        self.applied = _Applied()
        self._cores = usable_cores()
        self._libraries: list[Any] = []
        self._modules_seen = 0
        self._was_fixed = False
        self._originals: dict[Any, int] = {}  # Their counts from before the last limit began.

    def find_libraries(self) -> None:
        """Looking takes a millisecond, and only an import can have brought a new one."""
        if self._modules_seen != len(sys.modules):
            import threadpoolctl  # type: ignore[import-untyped]

            self._modules_seen = len(sys.modules)
            found = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
            known = {library.filepath for library in self._libraries}
            self._libraries += [library for library in found if library.filepath not in known]

    def include(self, library: _Included) -> None:
        if not any(getattr(each, "get", None) is library.get for each in self._libraries):
            self._libraries.append(library)

    def update(self) -> None:
        """Decide anew, and apply that on this thread. Under the lock."""
        limit: int | None
        if self.fixed:
            limit = min(self.fixed)
        else:
            limit = max(1, self._cores // len(self.claims)) if len(self.claims) > 1 else None
        if self.limit is None and limit is not None:
            if self.applied.limit is not None:
                self._apply(None)  # Or this thread's old limit would pass for the original.
            self._originals = {}
        changed = limit != self.limit or bool(self.fixed) != self._was_fixed
        if changed or limit != self.applied.limit or self._has_new_library(limit):
            self.limit, self._was_fixed = limit, bool(self.fixed)
            self._apply(limit)

    def _has_new_library(self, limit: int | None) -> bool:
        return limit is not None and len(self._originals) < len(self._libraries)

    def _apply(self, limit: int | None) -> None:
        self.applied.limit = limit
        for library in list(self._originals) if limit is None else self._libraries:
            if library not in self._originals:
                self._originals[library] = library.num_threads or 1
            original = self._originals[library]
            exempt = isinstance(library, _Included) and not self.fixed
            library.set_num_threads(original if limit is None or exempt else min(limit, original))
            # From 3.8, threadpoolctl ignores all threads but the last to set it, until told this.
            if hasattr(library, "clear_controlling_thread"):
                library.clear_controlling_thread()

    def reset_in_child(self) -> None:
        self.lock = threading.Lock()
        self.fixed, self.claims = [], set()
        self.update()


_governor = _Governor()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_governor.reset_in_child)


def include(get: Callable[[], int], set_: Callable[[int], None]) -> None:
    """Have a number given as `blas_threads` also limit a library with a thread count of its own.

    "auto" leaves it alone, since each change of PyTorch's count empties its caches.
    """
    with _governor.lock:
        _governor.include(_Included(get, set_))
        _governor.update()


class Limit:
    """An open device's `blas_threads`."""

    def __init__(self, threads: int | str | None) -> None:
        self._threads = None if threads is None or isinstance(threads, str) else threads
        if threads is None:
            return
        with _governor.lock:
            _governor.find_libraries()
            if self._threads is not None:
                _governor.fixed.append(self._threads)
                _governor.update()

    def lift(self) -> None:
        if self._threads is not None:
            with _governor.lock:
                _governor.fixed.remove(self._threads)
                _governor.update()


class Share:
    """One worker's claim on the cores, which it holds while it has work, if its last kept it busy.

    Short tasks must not pay for this, so a worker calls `begin` and `rest` only if it `computes`.
    """

    def __init__(self, *, automatic: bool) -> None:
        self.computes = False
        self._automatic = automatic
        self._confirmed = False
        self._cpu_time = time.thread_time_ns()
        self._clock: int | None = None  # Where there is one, others can read its CPU time.
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._audited = time.monotonic_ns(), self._cpu_time
        self._claim(False)

    def begin(self) -> None:
        self._confirmed = False
        self._claim(True)

    def worked(self, nanoseconds: int) -> None:
        """It has had work for that long."""
        before, self._cpu_time = self._cpu_time, time.thread_time_ns()
        busy = self._cpu_time - before > nanoseconds * _ASLEEP
        self.computes = self._confirmed = self._automatic and busy
        self._claim(self.computes)
        if len(_governor.claims) > 1:
            with _governor.lock:
                _governor.claims = {each for each in _governor.claims if not each._has_slept()}
                _governor.update()

    def rest(self) -> None:
        self.computes = self._confirmed
        self._claim(False)

    def _claim(self, claimed: bool) -> None:
        if claimed != (self in _governor.claims) or _governor.limit != _governor.applied.limit:
            with _governor.lock:
                if claimed:
                    self._audited = time.monotonic_ns(), time.thread_time_ns()
                    _governor.claims.add(self)
                else:
                    _governor.claims.discard(self)
                _governor.update()

    def _has_slept(self) -> bool:
        """Asked by the others, since a worker that blocks for long can't give up its own claim."""
        then, cpu_then = self._audited
        now = time.monotonic_ns()
        if self._clock is None or now - then < _AUDIT_NS:
            return False
        self._audited = now, time.clock_gettime_ns(self._clock)
        return self._audited[1] - cpu_then < (now - then) * _ASLEEP
