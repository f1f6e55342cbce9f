"""These fail if trio changes the private names that the loop relies on."""

import itertools

import pytest
import trio

from millstream.testing.loops.trio_loop import TrioLoop


class ByName:
    """Steps the tasks in the order of `names`, and jumps to each deadline."""

    seconds = 0.0
    jitter = False

    def __init__(self, names):
        self.loop = TrioLoop(self)
        self.names = names
        self.ready = []

    def add_task(self, task):
        self.ready.append(task)

    def can_go_on(self):
        return bool(self.ready)

    def next_task(self):
        assert trio.lowlevel.in_trio_task()
        self.ready.sort(key=lambda task: -self.names.find(task.name))
        return self.ready.pop() if self.ready else None

    def idle(self, deadline):
        assert deadline == self.loop.next_deadline()
        assert not self.loop.awaits_io()
        self.seconds = deadline
        return 0


@pytest.mark.parametrize("names", list(map("".join, itertools.permutations("abc"))))
def test_the_director_decides_the_order_and_the_time(names):
    director, log = ByName(names), []

    async def child():
        await trio.sleep(1000)
        log.append((trio.lowlevel.current_task().name, trio.current_time()))

    async def main():
        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(child, name=name)
            assert [task.name for task in director.loop.tasks()[1:]] == ["a", "b", "c"]

    director.loop.run(main)
    assert log == [(name, 1000) for name in names]


def test_trio_calls_from_other_threads_still_arrive():
    director, calls = ByName(""), []

    async def main():
        arrived = trio.Event()
        trio.lowlevel.current_trio_token().run_sync_soon(arrived.set)
        await arrived.wait()
        calls.append(trio.current_time())

    director.loop.run(main)
    assert calls == [0]
