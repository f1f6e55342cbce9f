"""Generated programs under explicit ordering, judged by a brute-force model of its rules.

The model keeps every task for ever, with the full set of those before it and of the elements that
it touches. It shares no code and no short cut with the checker.
"""

import contextlib

import attrs
import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support.control import checkpoint

SHAPE = 4, 6
KEYS = [
    np.s_[...],
    np.s_[...],
    np.s_[0],
    np.s_[1:3],
    np.s_[::2],
    np.s_[1::2],
    np.s_[:, 0],
    np.s_[:, ::2],
    np.s_[:, 1::2],
    np.s_[::-1, 1::3],
    np.s_[2:, 3:],
    np.s_[1:1],
]


def touch(*arguments):
    pass


@attrs.define(eq=False)
class Point:
    """A task or an event."""

    before: set
    reads: frozenset = frozenset()
    writes: frozenset = frozenset()
    handle: object = None
    is_task: bool = False
    dropped: bool = False

    @property
    def through(self):
        return self.before | {self}

    def conflicts(self, other):
        return self.writes & (other.reads | other.writes) or self.reads & other.writes


@attrs.define(eq=False)
class Line:
    """A stream or a queue."""

    stream: object
    is_queue: bool
    next_after: set = attrs.field(factory=set)  # What its next task comes after.
    held: set = attrs.field(factory=set)  # What an event recorded now comes after.
    tasks: list = attrs.field(factory=list)


class Generated:
    def __init__(self, random, devices):
        self.random = random
        self.devices = devices
        self.verdicts = []
        self.points = []
        self.seen = set()  # Observed to be over, or never to run.
        self.lines = [self.new_line(device) for device in (*devices, devices[0], devices[0])]
        self.every_line = list(self.lines)
        self.buffers = {device: [device.empty(SHAPE) for _ in range(2)] for device in devices}
        self.scopes = []

    def new_line(self, device):
        is_queue = self.random.random() < 0.2
        return Line(device.queue(concurrency=2) if is_queue else device.stream(), is_queue)

    async def run(self, steps):
        weights = {
            self.submit: 24,
            self.wait: 14,
            self.record: 3,
            self.replace_line: 1,
            self.pause: 2,
            self.await_one: 1,
            self.poll: 1,
            self.call_back: 1,
            self.cancel: 3,
            self.read_on_host: 1,
            self.synchronize: 0.5,
            self.throttle: 1,
            self.in_scope: 0.5,
        }
        for step in self.random.choices(list(weights), weights.values(), k=steps):
            await step(self.random.choice(self.lines))
        await self.settle()

    async def settle(self):
        for point in self.points:
            if point.is_task:
                await self.outcome(point)

    def view(self, line):
        buffer = self.random.choice(self.buffers[line.stream.device])
        key = self.random.choice(KEYS)
        elements = np.arange(np.prod(SHAPE)).reshape(SHAPE)[key].ravel().tolist()
        return buffer[key], frozenset((id(buffer), element) for element in elements)

    def recent(self, tasks_only=False):
        points = [each for each in self.points[-8:] if each.is_task or not tasks_only]
        return self.random.choice(points) if points else None

    async def submit(self, line):
        stream, draw = line.stream, self.random.random()
        (x, in_x), (y, in_y) = self.view(line), self.view(line)
        point = Point(set(line.next_after), is_task=True)
        if draw < 0.2:  # As a call, a small kernel on an idle device takes a path of its own.
            point.writes = in_x
            start = lambda: ops.negative(x, out=x, stream=stream)  # noqa: E731
        elif draw < 0.3:
            point.writes = in_x
            start = lambda: stream.submit(ops.atomic_clean, x)  # noqa: E731
        else:
            point.reads, point.writes = in_x, in_y if draw < 0.55 else frozenset()
            arguments = [x, ms.writes(y)] if draw < 0.55 else [x]
            source = self.recent(tasks_only=True)
            if source is not None and source.handle.out is None and self.random.random() < 0.2:
                arguments.append(source.handle)
                point.before |= source.through
            start = lambda: stream.submit(touch, *arguments)  # noqa: E731

        earlier = [task for each in self.every_line for task in each.tasks]
        races = any(point.conflicts(each) for each in set(earlier) - point.before - self.seen)
        self.verdicts.append(races)
        if races:
            with pytest.raises(ms.RaceError):
                start()
            return
        point.handle = start()
        if isinstance(point.handle, ms.Task):
            self.points.append(point)
        else:
            point.handle = None  # It would keep the view alive.
        line.tasks.append(point)
        line.held |= point.through
        if not line.is_queue:
            line.next_after |= point.through
        for scope in self.scopes[-1:]:
            scope.append(point)

    async def record(self, line):
        self.points.append(Point(set(line.held), handle=line.stream.record()))

    async def wait(self, line):
        if self.random.random() < 0.5 and (point := self.recent()) is not None:
            line.stream.wait_event(point.handle)
            through = point.through
        else:
            other = self.random.choice(self.lines)
            line.stream.wait_stream(other.stream)
            through = other.held
        line.next_after |= through
        line.held |= through

    async def replace_line(self, line):
        self.every_line.append(self.new_line(line.stream.device))
        self.lines[self.lines.index(line)] = self.every_line[-1]

    async def pause(self, line):
        await checkpoint()

    def observe(self, point):
        self.seen |= {point} if point.dropped else point.through

    async def outcome(self, point):
        with contextlib.suppress(ms.TaskCancelled):
            await point.handle
        self.observe(point)

    async def await_one(self, line):
        if (point := self.recent()) is not None:
            await self.outcome(point)

    async def poll(self, line):
        if (point := self.recent()) is not None and point.handle.done():
            self.observe(point)

    async def call_back(self, line):
        if (point := self.recent()) is not None:
            point.handle.add_done_callback(lambda handle: self.observe(point))

    async def cancel(self, line):
        point = self.recent(tasks_only=True)
        if point is not None and not self.scopes and point.handle.cancel():
            point.dropped = True
            if self.random.random() < 0.7:
                await self.outcome(point)

    async def read_on_host(self, line):
        x, elements = self.view(line)
        writers = [
            task for each in self.every_line for task in each.tasks if task.writes & elements
        ]
        if elements and not any(task.dropped for task in writers):
            with contextlib.suppress(ms.TaskCancelled):
                await x.numpy()
            for task in writers:
                self.seen |= task.through

    async def synchronize(self, line):
        whole = self.random.random() < 0.3
        device = line.stream.device
        lines = [each for each in self.every_line if each.stream.device is device]
        with contextlib.suppress(ms.TaskCancelled):
            await (device if whole else line.stream).synchronize()
        for each in lines if whole else [line]:
            self.seen |= each.held

    async def throttle(self, line):
        limit = self.random.randint(1, 3)
        await line.stream.throttle(limit)
        if not line.is_queue or limit == 1:
            for task in line.tasks[: max(0, len(line.tasks) - limit + 1)]:
                self.seen |= task.through

    async def in_scope(self, line):
        self.scopes.append([])
        try:
            async with ms.scope():
                for step in (self.submit, self.wait, self.submit):
                    await step(self.random.choice(self.lines))
        except* ms.TaskCancelled:
            pass
        for point in self.scopes.pop():
            self.observe(point)
