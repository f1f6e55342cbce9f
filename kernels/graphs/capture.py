"""Recording one call of a graph, and finding out whether the recording can serve later calls."""

import contextlib
import contextvars
import functools
import gc
import itertools
import weakref
from collections.abc import Collection, Hashable
from typing import Any

from millstream.kernels.graphs import explain, passes, reasons
from millstream.kernels.graphs.ambient import set_since
from millstream.kernels.graphs.cache import Cache, CacheEntry
from millstream.kernels.graphs.call import Call, is_operand
from millstream.kernels.graphs.guards.walk import Unwatchable, Walk
from millstream.kernels.graphs.guards.watches import Guards
from millstream.kernels.graphs.invocation import Invocation
from millstream.kernels.graphs.program import Program
from millstream.kernels.graphs.recorder import Recorder
from millstream.kernels.graphs.recording import Recording
from millstream.kernels.graphs.results import Returned
from millstream.kernels.values import Key, is_kept_as_itself, transform
from millstream.streams.engine.helpers import most_threads
from millstream.streams.loop.bridge import uninterrupted
from millstream.streams.task import Task


@uninterrupted
def replay(recording: Recording, call: Call) -> Task:
    return recording.replay(call.intake, call.buffers)


class Capture:
    """`record`, replay the entry's recording, and `close`."""

    def __init__(
        self,
        invocation: Invocation,
        skip: Collection[str],
        cache: Cache,
        key: Hashable,
        facets: reasons.Facets,
        why: str,
    ) -> None:
        """`why` says why there was no recording for this call."""
        self.obstacle = ""  # Why the recording can't serve another call, if it can't.
        self.has_changed_something = False  # Whether the program's state now counts on a replay.
        self._invocation = invocation
        self._call = invocation.call
        self._skip = skip
        self._cache = cache
        self._facets = facets
        self._why = why
        self._recorder = Recorder(invocation.name, self._call.context)
        self._returned = Returned()
        self._guards = Guards()
        self._walk = Walk(functools.partial(_on_loss, weakref.ref(cache), key))
        self._is_watched = False

    def record(self) -> CacheEntry:
        self._watch()
        arguments, variables = _key_of(self._call), contextvars.copy_context()
        try:
            self._run()
        except Exception:
            # What it has stored so far, such as new weights, must not be left without values.
            if self._change(arguments, variables) or not self._is_watched:
                self._salvage()
            raise
        change = self._change(arguments, variables)
        self._keep_survivors(may_be_garbage=self._is_watched and not change)
        self.has_changed_something = bool(change or self._returned.kept)
        self.obstacle = self.obstacle or change
        if self._returned.kept and not self.obstacle:
            self.obstacle = "it stores a buffer somewhere, or in an object that it returns"
        self.obstacle = self.obstacle or self._returned.make_reusable(self._walk)
        return self._compile()

    def close(self) -> None:
        self._recorder.expire()
        self._walk.close()

    def _watch(self) -> None:
        walk, call, function = self._walk, self._call, self._invocation.function
        try:
            walk.start(function, "")
            for instance in call.instance:
                walk.start(instance, "self")
            for name, value in reasons.named_arguments(function, call):
                transform(value, functools.partial(self._start_from, str(name)), lambda each: each)
            for kind, value in itertools.pairwise(call.key.items):
                if (
                    (kind is str or kind is type)
                    and type(value) is kind
                    and value not in (str, type)
                ):
                    walk.start(value, getattr(value, "__name__", ""))
            self._guards, self._is_watched = walk.finish(), not call.key.unknown
        except Unwatchable as cause:
            self.obstacle = f"it {cause}"
        except RecursionError:
            self.obstacle = "it reaches containers that are nested too deep to watch"

    def _start_from(self, path: str, value: Any) -> bool:
        """Of a part of an argument, whose value is in the key. Returns whether it has no parts."""
        if is_operand(value):
            return True
        if is_kept_as_itself(value):
            self._walk.start(value, path)
            return True
        self._walk.start_from_class(type(value), path)
        return False

    def _run(self) -> None:
        recorder, call = self._recorder, self._call
        with recorder.listening():
            try:
                value = self._invocation.run(recorder.stand_in(call.buffers, call.overlaps))
            finally:
                recorder.separate_elements()
            self._returned.take(value, recorder)

    def _change(self, arguments: list[Any], variables: contextvars.Context) -> str:
        """What the function has changed, of what it reads."""
        if change := self._guards.change():
            return f"it changes what it reads ({change})"
        if _key_of(self._call) != arguments:
            return "it changes an argument"
        return "it sets a context variable" if set_since(variables) else ""

    def _keep_survivors(self, *, may_be_garbage: bool) -> None:
        if may_be_garbage and self._recorder.survivors():
            gc.collect()
        self._returned.keep(self._recorder.survivors(), self._recorder)

    def _salvage(self) -> None:
        """Replay the steps that came before an exception, as the plain function would have run."""
        self._keep_survivors(may_be_garbage=False)
        if self._returned.kept:
            with contextlib.suppress(Exception):  # The function's own is the one to raise.
                replay(self._compile().recording, self._call)

    def _compile(self) -> CacheEntry:
        call, recorder, name = self._call, self._recorder, self._invocation.name
        context = call.context
        for buffer in (*call.buffers, *recorder.captured):
            buffer._check(context)  # The function may have freed it.
        program = Program(
            recorder.arguments,
            recorder.steps,
            list(self._returned.views),
            on_host=context.allocator.on_host,
            asynchronous=context.engine.executor.asynchronous,
            threads=most_threads(context.engine.executor),
        )
        weights = self._cache.weigh(program.steps, self._guards, call.key.nbytes)
        reports = explain.recorded(program, self._why, self.obstacle)
        report = explain.describe(name, program, reports | passes.optimise(program, self._skip))
        leases = dict.fromkeys(buffer._lease for buffer in recorder.captured)
        captured = {lease: number for number, lease in enumerate(leases)}
        recording = Recording(name, program, self._returned, context.allocator)
        entry = CacheEntry(recording, report, self._facets, captured, weights, self._guards)
        entry.shared = entry.sharing(call.buffers)
        return entry


def _key_of(call: Call) -> list[Any]:
    key = Key(is_operand)
    key.add(call.given)
    return [*key.items, *map(id, key.apart)]


def _on_loss(cache: "weakref.ref[Cache]", key: Hashable, path: str) -> None:
    """The recording can never be used again, and may hold buffers that the program has dropped."""
    if (live := cache()) is not None:
        live.forget(key, f"{path or 'the function'} is another object")
