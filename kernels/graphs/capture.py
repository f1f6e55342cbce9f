"""Recording one call of a graph, and finding out whether the recording can serve later calls."""

import contextlib
import contextvars
import functools
import gc
import itertools
import weakref
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from millstream.base.errors import MillstreamError
from millstream.kernels.graphs import explain, reasons
from millstream.kernels.graphs.ambient import set_since
from millstream.kernels.graphs.cache import Cache, CacheEntry
from millstream.kernels.graphs.call import Call, is_operand
from millstream.kernels.graphs.guards.walk import Unwatchable, Walk
from millstream.kernels.graphs.guards.watches import Bytes, Guards
from millstream.kernels.graphs.program import Program
from millstream.kernels.graphs.record.invocation import Invocation
from millstream.kernels.graphs.record.placeholders import refusal
from millstream.kernels.graphs.record.recorder import Recorder
from millstream.kernels.graphs.record.results import Returned
from millstream.kernels.graphs.replay.recording import Recording
from millstream.kernels.values import Key, is_kept_as_itself, transform
from millstream.streams.engine.helpers import most_threads
from millstream.streams.loop.interrupts import uninterrupted
from millstream.streams.task import Task


@uninterrupted
def replay(recording: Recording, call: Call) -> Task:
    return recording.replay(call)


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
        self._arguments = _key_of(self._call)
        self._variables = contextvars.copy_context()

    def record(self, *, submit: bool) -> CacheEntry:
        """Without `submit`, nobody is to get what the function returns."""
        self._watch()
        try:
            change = self._run(submit)
        except Exception as error:
            self._salvage(wanted=submit and not isinstance(error, MillstreamError))
            raise
        self._keep_survivors(may_be_garbage=self._is_watched and not (change or self.obstacle))
        self.has_changed_something = bool(change or self._returned.kept)
        self.obstacle = self.obstacle or change
        if self._returned.kept and not self.obstacle:
            self.obstacle = "it stores a buffer somewhere, or in an object that it returns"
        if self._is_watched:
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
                transform(value, functools.partial(_start_from, walk, str(name)), lambda each: each)
            for kind, value in itertools.pairwise(call.key.items):
                if kind is type(value) and kind in (str, type) and value not in (str, type):
                    walk.start(value, getattr(value, "__name__", ""))
            self._guards, self._is_watched = walk.finish(), not call.key.unknown
        except Unwatchable as cause:
            self.obstacle = f"it {cause}"
        except RecursionError:
            self.obstacle = "it reaches containers that are nested too deep to watch"

    def _run(self, submit: bool) -> str:
        """Returns what the function has changed, of what it reads."""
        recorder, call, walk = self._recorder, self._call, self._walk
        arrays = [each for each in call.key.apart if isinstance(each, np.ndarray)]
        saved = [(each, Bytes(each)) for each in arrays if walk.has_memory_of(each)]
        with recorder.listening():
            recorder.stand_in(call.buffers, call.overlaps)
            try:
                value = self._invocation.run(walk.has_reached)
            finally:
                recorder.separate_elements()
            if not all(before.holds(array) for array, before in saved):
                doing = "changes an array that is also its argument"
                advice = "Pass a buffer, from stream.upload or device.wrap, and change that."
                raise refusal(self._invocation.name, doing, call.intake.site, advice)
            change = self._change()
            self._take(value, change, submit)
        return change

    def _take(self, value: object, change: str, submit: bool) -> None:
        originals = self._invocation.originals
        key = Key(is_operand)
        key.add(value)
        held = [each for each in key.containers if self._walk.has_reached(each)]
        if held and not (change or self.obstacle):
            self.obstacle = f"it returns a {type(held[0]).__name__} that it captures"
        if submit and (held or change or not self._is_watched):  # There will be no other replay.
            self._returned.take_verbatim(value, originals)
            return
        given = {id(each): at for at, each in enumerate(self._call.key.containers)}
        given |= {copy: given[id(each)] for copy, each in originals.items() if id(each) in given}
        self._returned.take(value, self._recorder, given)

    def _change(self) -> str:
        if change := self._guards.change():
            return f"it changes what it reads ({change})"
        if _key_of(self._call) != self._arguments:
            return "it changes an argument"
        return "it sets a context variable" if set_since(self._variables) else ""

    def _keep_survivors(self, *, may_be_garbage: bool) -> None:
        if may_be_garbage and self._recorder.survivors():
            gc.collect()
        self._returned.keep(self._recorder.survivors(), self._recorder)

    def _salvage(self, *, wanted: bool) -> None:
        """Replay the steps that came before an exception, as the plain function would have run.

        Even if that isn't `wanted`, what it has stored, such as new weights, must get its values.
        """
        with contextlib.suppress(Exception):  # The function's own is the one to raise.
            if not self._is_watched or self._change():
                self._keep_survivors(may_be_garbage=False)
            if self._returned.kept or (wanted and self._recorder.steps):
                replay(self._compile().recording, self._call)

    def _compile(self) -> CacheEntry:
        call, recorder, name = self._call, self._recorder, self._invocation.name
        context = call.context
        for buffer in (*call.buffers, *recorder.captured_buffers):
            buffer.check_use(context)  # The function may have freed it.
        program = Program(
            recorder.arguments,
            recorder.steps,
            tuple(self._returned.views),
            on_host=context.allocator.on_host,
            asynchronous=context.engine.executor.asynchronous,
            threads=most_threads(context.engine.executor),
        )
        weights = self._cache.weigh(program.steps, self._guards, call.key.nbytes + recorder.nbytes)
        origin = explain.recorded(recorder, self._why, self.obstacle)
        leases = dict.fromkeys(buffer.lease for buffer in recorder.captured_buffers)
        captured = {lease: number for number, lease in enumerate(leases)}
        recording = Recording(name, program, self._returned, self._skip, context)
        guards, reached = self._guards, self._walk.identities()
        entry = CacheEntry(recording, origin, self._facets, captured, weights, guards, reached)
        entry.shared = entry.sharing(call)
        return entry


def _start_from(walk: Walk, path: str, value: object) -> bool:
    """Of a part of an argument, whose value is in the key. Returns whether it has no parts."""
    if is_operand(value):
        return True
    if is_kept_as_itself(value):
        walk.start(value, path)
        return True
    walk.start_from_class(type(value), path)
    return False


def _key_of(call: Call) -> list[Any]:
    key = Key(is_operand)
    key.add(call.given)
    given = set(call.objects)  # Taking an argument apart may make other containers each time.
    return [*key.items, *map(id, key.apart), *filter(given.__contains__, map(id, key.containers))]


def _on_loss(cache: "weakref.ref[Cache]", key: Hashable, path: str) -> None:
    """The recording can never be used again, and may hold buffers that the program has dropped."""
    if (live := cache()) is not None:
        live.forget(key, f"{path or 'the function'} is another object")
