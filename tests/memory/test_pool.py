"""The pool by itself, with stand-ins for tasks."""

import gc
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import millstream as ms
from millstream.memory import core
from millstream.memory.core import record
from millstream.memory.layout import layout_of
from millstream.memory.pool.pool import Pool
from millstream.tracing.record.records import Origin
from support import assert_linear

SITE = (sys._getframe().f_code, 0)
LIMIT = 64 * 512
numbers = itertools.count(1)


@pytest.fixture(autouse=True)
def small_heap():
    """A full pool collects garbage, which takes long among all that earlier tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


class User(core.User):
    def __init__(self, lane, after=(), done=False):
        super().__init__(next(numbers), lane)
        self.lane, self.after, self.done = lane, list(after), done


@attrs.define
class Paper:
    """An allocator with no memory behind it."""

    can_discard: bool = True
    held: int = 0

    def reserve(self, nbytes):
        self.held += nbytes
        return object()

    def discard(self, segment, offset, nbytes):
        self.held -= nbytes

    def array(self, segment, offset, layout):
        return None


def of_size(nbytes):
    return layout_of((nbytes,), np.dtype("uint8"))


def make_pool(limit, allocator, after=None):
    return Pool(core.Owner(), allocator, limit, after=after, origin=Origin("test"), now=int)


def place(lease):
    return lease.block.segment, lease.block.offset, lease.block.offset + lease.block.size


def intersect(first, second):
    return first[0] is second[0] and first[1] < second[2] and second[1] < first[2]


class PoolMachine(RuleBasedStateMachine):
    @initialize(can_discard=st.booleans())
    def start(self, can_discard):
        self.allocator = Paper(can_discard)
        self.pool = make_pool(LIMIT, self.allocator, self.after)
        self.live = []
        self.uses = []  # Each an unfinished user and the place that it touches.
        self.releases = []

    def after(self, users, site, action):
        marker = User(object(), list(users))
        self.releases.append((marker, action))
        return marker

    @rule(nbytes=st.integers(0, LIMIT // 2), lane=st.sampled_from(["a", "b", None]))
    def allocate(self, nbytes, lane):
        before, layout = self.pool.statistics(), of_size(nbytes)
        try:
            lease = self.pool.allocate(layout, lane, SITE)
        except ms.OutOfMemoryError:
            assert before.in_use + layout.padded > LIMIT or not self.allocator.can_discard
            return
        assert (lease.block.offset % 512, lease.block.size) == (0, layout.padded)
        wait = lease.storage.writer
        assert wait is None or before.reserved + layout.padded > LIMIT
        # The new owner's first write must come after all who may still touch these bytes.
        first = User(lane or "a", [wait] if wait else [])
        self.follow_lane(first)
        for user, where in self.uses:
            assert not intersect(where, place(lease)) or self.precedes(user, first)
        self.use(first, lease, write=True)
        self.live.append(lease)

    def follow_lane(self, user):
        user.after += [each for each, _ in self.uses if each.lane == user.lane][-1:]

    def precedes(self, user, later):
        seen, frontier = set(), [later]
        while frontier:
            fresh = set(frontier.pop().after) - seen
            seen |= fresh
            frontier += fresh
        return user in seen

    def use(self, user, lease, *, write):
        regions = [lease.storage]
        record(user, () if write else (*regions,), (*regions,) if write else ())
        self.uses.append((user, place(lease)))

    @precondition(lambda self: self.live)
    @rule(data=st.data(), lane=st.sampled_from(["a", "b"]))
    def read(self, data, lane):
        lease = self.live[data.draw(st.integers(0, len(self.live) - 1))]
        reader = User(lane, [lease.storage.writer])
        self.follow_lane(reader)
        self.use(reader, lease, write=False)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def free(self, data):
        self.live.pop(data.draw(st.integers(0, len(self.live) - 1))).free()

    @rule(count=st.integers(1, 4))
    def finish(self, count):
        for user, _ in self.uses[:count]:
            user.done = True
        del self.uses[:count]
        for marker, action in self.releases:
            if not marker.done and all(user.done for user in marker.after):
                marker.done = True
                if action:
                    action()

    @rule()
    def trim(self):
        self.pool.trim()
        if not (self.uses or self.live):
            assert self.allocator.held == 0

    @invariant()
    def live_blocks_are_apart_and_counted(self):
        places = [place(lease) for lease in self.live]
        assert not any(intersect(*pair) for pair in itertools.combinations(places, 2))
        now = self.pool.statistics()
        assert now.in_use == sum(stop - start for _, start, stop in places)
        assert now.in_use <= now.peak <= LIMIT
        assert now.in_use <= now.reserved <= LIMIT
        if all(marker.done for marker, _ in self.releases):
            assert self.allocator.held == now.reserved

    @invariant()
    def idle_neighbours_are_merged(self):
        assert not any(block.after and block.after.idle for block in self.pool._free)


TestPool = PoolMachine.TestCase
TestPool.settings = settings(
    derandomize=True, deadline=None, database=None, max_examples=40, stateful_step_count=60
)


def test_the_best_fit_is_split_and_neighbours_merge():
    pool = make_pool(8192, Paper())
    leases = [pool.allocate(of_size(size), None, SITE) for size in (2048, 512, 1536, 512, 3584)]
    leases[0].free()
    leases[2].free()
    snug = pool.allocate(of_size(1000), None, SITE)
    assert snug.block.offset == 2560
    snug.free()
    leases[1].free()
    assert pool.allocate(of_size(4096), None, SITE).block.offset == 0
    assert pool.statistics().reserved == 8192


def test_ever_larger_requests_do_not_fill_the_limit_with_cache():
    pool = make_pool(1 << 50, Paper())
    for megabytes in range(1, 200):
        pool.allocate(of_size(megabytes << 20), None, SITE).free()
    now = pool.statistics()
    assert now.reserved < 3 * now.peak


@pytest.mark.parametrize("done", [False, True])
def test_blocks_left_by_short_lived_streams_do_not_pile_up(done):
    pool = make_pool(1 << 30, Paper())
    for _ in range(3000):
        user = User(object(), done=done)
        lease = pool.allocate(of_size(8), user.lane, SITE)
        record(user, (), (lease.storage,))
        lease.free()
        pool.statistics()
        user.done = True
    assert len(pool._bins) < 600


@pytest.mark.parametrize("at_limit", [False, True])
async def test_running_far_ahead_takes_linear_time(at_limit):
    async def program(count):
        size = 2 << 20
        limit = count * size // 2 if at_limit else 1 << 50
        pool = make_pool(limit, Paper(), lambda users, site, action: User(object()))
        for _ in range(count):
            lease = pool.allocate(of_size(size), "producer", SITE)
            record(User("producer"), (), (lease.storage,))
            record(User("consumer"), (lease.storage,), ())
            lease.free()

    await assert_linear(program, 100)


def test_a_freed_part_is_collected_only_by_the_thread_that_uses_the_others():
    pool = make_pool(1 << 20, Paper())
    freed, _kept = pool.carve(pool.allocate(of_size(1024), None, SITE), [(0, 512), (512, 1024)])
    freed.free()
    with ThreadPoolExecutor(1) as other:
        assert other.submit(pool.statistics).result().in_use == 1024
    assert pool.statistics().in_use == 512
