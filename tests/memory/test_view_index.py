"""Memory's history of many views, against a list of all accesses with a set of bytes for each."""

import random

import numpy as np
import pytest

import millstream as ms
from millstream.memory import core
from millstream.memory.history.footprints import Footprint

SHAPE = (6, 8, 5)
BYTES = np.arange(np.prod(SHAPE)).reshape(SHAPE)


class User(core.User):
    def __init__(self, number, lane, reads, writes):
        super().__init__(number, lane)
        self.lane, self.reads, self.writes = lane, reads, writes
        self.after = set()  # The ids of all that it is ordered behind.

    def clashes(self, other):
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)


def random_index(chance):
    def axis(length):
        start = chance.randrange(length)
        stop = chance.randint(start, length)
        return chance.choice(
            [
                start,
                start,
                slice(None),
                slice(start, stop),
                slice(start, None, chance.choice([2, -3])),
            ]
        )

    return tuple(axis(length) for length in SHAPE)


def random_views(chance, buffer, count):
    views = []
    for _ in range(count):
        index = random_index(chance)
        view = buffer[*index, ...].T if chance.random() < 0.2 else buffer[*index, ...]
        views.append((view.region, frozenset(BYTES[index].flat)))
    return views


@pytest.mark.parametrize("seed", range(16))
async def test_each_access_comes_after_all_that_it_conflicts_with_and_waits_for_no_other(seed):
    chance = random.Random(seed)
    async with ms.open_device(blas_threads=None) as device:
        buffer = device.empty(SHAPE, "int8")
        views = random_views(chance, buffer, chance.choice([25, 200]))
        storage, whole = buffer.region, (buffer.region, frozenset(BYTES.flat))
        lanes = [object() for _ in range(chance.choice([2, 3, 7]))]
        stay, pace = chance.choice([0, 0.7, 0.98]), chance.choice([0, 0.3, 0.9])
        lane, last, unfinished, indexed = lanes[0], {}, [], False
        for number in range(1, 400):
            lane = lane if chance.random() < stay else chance.choice(lanes)
            reads = chance.sample(views, chance.randrange(3)) + [whole] * (chance.random() < 0.03)
            writes = chance.sample(views, chance.randrange(2)) + [whole] * (chance.random() < 0.003)
            regions = [[region for region, _ in each] for each in (reads, writes)]
            covered = [frozenset().union(*(at for _, at in each)) for each in (reads, writes)]
            user = User(number, lane, *covered)

            found = core.conflicts(lane, *map(tuple, regions)) or []
            assert all(each.lane is not lane for each in found)
            if whole not in reads + writes:  # A view with no bytes still counts as inside that.
                assert all(each.clashes(user) for each in found)
            for earlier in filter(None, [*found, last.get(lane)]):
                user.after |= {earlier.id, *earlier.after}
            assert {each.id for each in unfinished if each.clashes(user)} <= user.after
            core.record(user, *map(tuple, regions))
            last[lane] = user
            unfinished.append(user)
            indexed |= storage.views.many is not None

            if chance.random() < 0.05:
                assert_users_are_known(chance, storage, unfinished)
            if chance.random() < pace:
                unfinished.pop(0).done = True
        assert indexed
        for user in unfinished:
            user.done = True


def assert_users_are_known(chance, storage, unfinished):
    """What the pool asks, before it gives some of the bytes to another buffer."""
    low = chance.randrange(BYTES.size)
    high = chance.randint(low + 1, BYTES.size)
    for where, span in [(None, BYTES.flat), (Footprint.between(low, high), range(low, high))]:
        span = set(span)
        known = {id for each in storage.unfinished(where) for id in (each.id, *each.after)}
        assert {each.id for each in unfinished if span & (each.reads | each.writes)} <= known
