"""Each pass by itself, on a recorded program. That they keep its results is tested elsewhere."""

import random

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.kernels.graphs.core import declared, survey
from millstream.kernels.graphs.passes import (
    arena,
    branches,
    cleans,
    constants,
    dead,
    fusion,
    in_place,
    repeats,
    segments,
)
from millstream.kernels.graphs.program import Program
from millstream.kernels.graphs.record.recorder import Recorder
from millstream.memory.history.byteset import ByteSet

LARGE = 1 << 18


def user_kernel(**options):
    return ms.kernel(lambda x, *, out, **_: None, name="user", infer=lambda x, **_: x, **options)


own, exclusive = user_kernel(), user_kernel(exclusive=True)
report = ms.kernel(lambda x: None, name="report", infer=lambda x: None)


@pytest.fixture
async def record():
    """Records a function of one float32 buffer, and runs the given passes on it."""

    def record(function, *passes, shape=4):
        recorder = Recorder("test", device.context)
        argument = device.empty(shape, "float32")
        with recorder.listening():
            recorder.stand_in([argument], ())
            returned = function(argument)
            returned = returned if isinstance(returned, tuple) else (returned,)
            results = [recorder.view(each) for each in returned if each is not None]
        program = Program(
            recorder.arguments, recorder.steps, tuple(results), True, False, threads=2
        )
        for each in passes:
            each(program)
        return program

    async with ms.open_device() as device:
        yield record


def names(program):
    return [step.label.name for step in program.steps]


async def test_a_chain_of_views_is_one_layout(record):
    (step,) = record(lambda x: ops.exp(x.reshape(4, 4).T[1:][::2, 3]), shape=16).steps
    (view,) = step.reads
    assert (view.layout.shape, view.layout.strides, view.offset) == ((2,), (8,), 52)


async def test_dead_steps_go_but_users_kernels_updates_and_what_could_fail_stay(record):
    def function(x):
        ops.exp(own(ops.sin(x)))
        ops.sqrt(x[[7]])
        with np.errstate(divide="raise"):
            ops.log(x)
        overwritten = x.device.zeros(4, "float32")
        ops.cos(x, out=overwritten)
        exclusive(x)
        report(ops.tan(x))
        own(ms.writes(ops.abs(x)))
        x += 1
        return overwritten

    kept = ["sin", "user", "upload", "take", "log", "cos", "user", "tan", "report", "absolute"]
    kept += ["user", "add"]
    assert names(record(function, dead.drop)) == kept


async def test_a_partial_overwrite_keeps_the_first_write(record):
    def function(x):
        y = ops.exp(x)
        y[:2] = 0
        return y

    assert names(record(function, dead.drop)) == ["exp", "copyto"]


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: ops.exp(x + 1) * ops.exp(x + 1), 3),
        (lambda x: own(x, by=1) * own(x, by=1), 3),
        (lambda x: (x + 1, (x + 1) * 2), 2),
        (lambda x: (x + 1, x + 1), 2),
        (lambda x: (x + 1) * (x + 1.0), 3),
        (lambda x: (x * 0.0) * (x * -0.0), 3),
        (lambda x: own(x, by=1) * own(x, by=2), 3),
        (lambda x: exclusive(x) * exclusive(x), 3),
        (lambda x: own(x, by=(by := np.random.default_rng())) * own(x, by=by), 3),
        (lambda x: (x + 1) * ops.exp(x[:1], out=x[:1]) * (x + 1), 5),
        (lambda x: ops.exp(y := x + 1, out=y) * (x + 1), 4),
    ],
)
async def test_only_what_must_give_the_same_again_is_reused(record, function, left):
    assert len(record(function, repeats.drop).steps) == left


async def test_cleans_are_inserted_and_neighbours_become_one_memset(record):
    def function(x):
        ids = x.device.empty(2, "int64")
        values = x.device.empty(2, "float32")
        ops.scatter_add(values, ids, size=2, out=x[:2])
        ops.scatter_add(values, ids, size=2, out=x[2:4])
        ops.scatter_add(values, ids, size=2, add_to=x[4:6])
        ops.atomic_clean(x[3:5])

    inserted = ["atomic_clean", "scatter_add"] * 2 + ["scatter_add", "atomic_clean"]
    assert names(record(function, cleans.insert, shape=8)) == inserted
    merged = record(function, cleans.insert, cleans.merge, shape=8)
    assert names(merged) == ["atomic_clean", *["scatter_add"] * 3, "atomic_clean"]
    assert [(out.offset, out.layout.nbytes) for out in merged.steps[0].outs] == [(0, 16)]


async def test_constants_are_uploaded_once_unless_they_change_or_leave(record):
    def function(x):
        upload = x.device.default_stream.upload
        changed = upload(np.ones(4))
        changed += x * 2 + np.ones(4)
        return upload(np.ones(4))

    program = record(function, constants.fold)
    assert names(program).count("upload") == 2


async def test_bias_and_activation_overwrite_the_product(record):
    program = record(lambda x: ops.gelu(x @ x + x[0]).copy(), in_place.overwrite, shape=(128, 128))
    assert names(program) == ["matmul", "add", "gelu"]
    assert {step.outs[0] for step in program.steps} == set(program.results)


async def test_what_is_read_again_is_not_overwritten(record):
    program = record(lambda x: (y := x @ x) + 1 + y.T, in_place.overwrite, shape=(128, 128))
    assert program.steps[1].outs != program.steps[0].outs


async def test_a_chain_is_fused_and_its_intermediates_never_reach_memory(record):
    def function(x):
        y = x * 2
        scale = x[:1] + 1
        return ops.relu(y + scale).sum()

    program = record(function, fusion.fuse, shape=LARGE)
    assert names(program) == ["add", "multiply+add+relu", "sum"]
    assert len(program.steps[1].private) == 2


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x * 2 + 1, 4),
        (lambda x: (x * 2)[::-1] + 1, LARGE),
        (lambda x: ops.add(x[1:] * 2, 1, out=x[:-1]), LARGE),
        (lambda x: own(x * 2) + 1, LARGE),
    ],
)
async def test_small_steps_and_those_that_cross_blocks_are_not_fused(record, function, shape):
    assert not any("+" in name for name in names(record(function, fusion.fuse, shape=shape)))


async def test_only_branches_worth_a_hand_over_get_a_stream(record):
    light = record(lambda x: ops.exp(x) + ops.sin(x), branches.assign, segments.cut)
    chain = record(lambda x: own(own(own(x))), branches.assign, segments.cut)
    assert light.segments is chain.segments is None


async def test_branches_are_joined_by_the_fewest_waits(record):
    def function(x):
        shared = ops.sort(x)
        left, right = ops.sort(ops.sort(shared)), ops.sort(early := ops.sort(shared))
        return left + right + early + shared

    program = record(function, branches.assign, segments.cut, shape=LARGE)
    assert len({segment.lane for segment in program.segments}) == 2
    assert sum(len(segment.after) for segment in program.segments) == 2


def arena_bytes(program):
    (base,) = {base.home for base in survey(program.steps)} - {None}
    return base.layout.nbytes


async def test_temporaries_share_the_arena_by_lifetime(record):
    def function(x):
        for _ in range(20):
            x = ops.cumsum(x)
        return x

    assert arena_bytes(record(function, arena.plan, shape=1024)) == 2 * 4096


async def test_branches_that_may_run_at_once_share_no_bytes(record):
    def function(x):
        return ops.sort(ops.sort(x)), ops.sort(ops.sort(x))

    assert arena_bytes(record(function, arena.plan, shape=LARGE)) == 4 * LARGE
    apart = record(function, branches.assign, segments.cut, arena.plan, shape=LARGE)
    assert arena_bytes(apart) == 2 * 4 * LARGE


@pytest.mark.parametrize("seed", range(40))
async def test_accesses_are_declared_to_the_byte_and_as_few_views(record, seed):
    chance = random.Random(seed)
    read, written = np.zeros((2, 9, 70), bool)

    def key():
        bounds = [sorted(chance.sample(range(length + 1), 2)) for length in read.shape]
        return tuple(
            chance.choice([low, slice(low, high, chance.choice([1, 1, 3])), slice(high, low, -1)])
            for low, high in bounds
        )

    def function(x):
        for _ in range(chance.choice([2, 5, 30])):
            if chance.random() < 0.5:
                x[where := key()] = 1
                written[where] = True
            else:
                x[where := key()] + 1
                read[where] |= ~written[where]

    found = declared(record(function, shape=read.shape).steps)
    for views, expected in zip(found, (read, written), strict=True):
        marked = np.zeros(4 * read.size, bool)
        for view in views:
            for start, stop in ByteSet.of(view.layout, view.offset).edges.reshape(-1, 2):
                marked[start:stop] = True
        assert len(views) <= 6
        assert marked.tolist() == expected.ravel().repeat(4).tolist()


async def test_columns_of_a_tall_matrix_are_declared_as_they_are(record):
    def function(x):
        for column in range(0, 16, 2):
            x[:, column] *= 2

    for views in declared(record(function, shape=(10_000, 16)).steps):
        assert [view.layout.shape for view in views] == [(10_000,)] * 8
