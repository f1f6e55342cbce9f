"""Generated functions give the same bytes as graphs as they do eagerly, with any passes on."""

import array
import collections
import dataclasses
import random
import types
import typing

import attrs
import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.kernels.graphs import passes
from millstream.kernels.graphs.passes import branches, fusion, in_place
from millstream.kernels.graphs.replay import recording
from millstream.kernels.loops import tiles
from support.settings import HAS_TORCH

SIDE = 4
SKIPS = [
    (),
    passes.OPTIONAL,
    *([name] for name in passes.OPTIONAL),
    *(set(passes.OPTIONAL) - {name} for name in passes.OPTIONAL),
]
SEEDS = 4 * (len(SKIPS) - 1)


@pytest.fixture(autouse=True)
def small_arrays_count_as_large(monkeypatch):
    monkeypatch.setattr(fusion, "LEAST_BYTES", 20)
    monkeypatch.setattr(tiles, "SHARED_BYTES", 256)
    monkeypatch.setattr(in_place, "LEAST_BYTES", 0)
    monkeypatch.setattr(branches, "WORTHWHILE", 0.01)


@ms.kernel(infer=lambda x: x, dtypes=["float64"], contiguous=True)
def rolled(x, *, out):
    for row in range(len(x)):
        out[row] = x[row - 1]


@ms.kernel(infer=lambda x, y: None)
def halve_into(x, y):
    x[...] = y / 2


@ms.kernel
def peak(x):
    return x.max(keepdims=True)


@ms.kernel(infer=lambda x, *, rng: x)
def shaken(x, *, out, rng):
    np.add(x, rng.integers(9), out=out, casting="unsafe")


@ms.kernel(infer=lambda x, *, settings: x)
def amplified(x, *, out, settings):
    gain = cell_of(settings)[0]
    out[...] = np.copysign(x, gain) * (gain + isinstance(gain, float))


@ms.kernel(infer=lambda x: x)
def told_of_errstate(x, *, out):
    np.add(x, np.geterr()["under"] == "ignore", out=out)


@ms.kernel(infer=lambda x: (ms.Spec((), x.dtype), x))
def returned_instead(x, *, out):
    return x.max(), -x


@dataclasses.dataclass(unsafe_hash=True)
class Data:
    gains: list = dataclasses.field(hash=False)


@attrs.frozen
class Frozen:
    gains: list


class Row(typing.NamedTuple):
    gains: list


class Strict(dict):
    def __init__(self, gains):
        super().__init__(gains=gains)


HOLDERS = [
    *(Data, Frozen, Row, Strict),
    lambda gains: types.SimpleNamespace(gains=gains),
    lambda gains: collections.UserDict(gains=gains),
    lambda gains: collections.OrderedDict(gains=gains),
]
CELLS = [list, collections.deque, collections.UserList, lambda e: array.array("d", e)]
GAINS = [1, 1.0, True, 0, 0.0, -0.0, 2.5, np.float32(1)]


def cell_of(settings):
    return settings.gains if hasattr(settings, "gains") else settings["gains"]


VIEWS = [
    *[lambda x: x] * 6,
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x.T[:, ::-1].T,
    lambda x: x.reshape(-1).reshape(SIDE, SIDE),
]
PARTS = [np.s_[:2], np.s_[1:3], np.s_[2:], np.s_[::2], np.s_[1::2]]


def generate(seed, captured, comm=None):
    """A function of three squares, settings and a generator. Each call makes the same choices."""

    def function(*arguments, settings, rng):
        chance = random.Random(seed)
        device = arguments[0].device
        streams = [device.default_stream, device.stream()]
        held = [*arguments, *captured]

        def pick():
            return chance.choice(VIEWS)(chance.choice(held[-2:] if chance.random() < 0.5 else held))

        def operand():
            forms = [pick, pick, pick, lambda: pick()[1], lambda: pick()[:, :1], lambda: 2]
            return chance.choice([*forms, lambda: np.arange(SIDE, dtype="float32")])()

        def binary():
            return chance.choice([ops.add, ops.subtract, ops.multiply, ops.maximum])

        def repeat():
            x, y = pick(), pick()
            held.append(x - y)
            if chance.random() < 0.5:
                ops.add(x, 1, out=chance.choice([x, y, held[-1], pick()]))
            return x - y

        def update_part():
            first, second = chance.choice(PARTS), chance.choice(PARTS)
            binary()(pick()[first], 1.5, out=pick()[second])

        def assembled():
            whole = device.empty((SIDE, SIDE), "float32")
            whole[:2], whole[2:] = pick()[2:], pick()[0]
            return whole

        def scatter():
            x = pick().astype("float64")
            target = chance.choice([{}, {"out": pick()}, {"add_to": device.zeros((SIDE, SIDE))}])
            return ops.scatter_add(x, np.array([0, 3, 3, 1]), size=SIDE, **target)

        def dynamic():
            x = pick()
            total = (x[x > 0] * 2)[1:].sum() + peak(x)[0, 0]
            return ops.add(x, total, out=device.empty((SIDE, SIDE)))

        def drawn():
            # Eagerly, only one stream keeps draws in order.
            x = pick()
            draws = [shaken(x, rng=rng, stream=streams[0]) for _ in range(chance.randint(1, 2))]
            return chance.choice([*draws, None])

        def rescheduled():
            x, own = pick(), chance.choice(HOLDERS)([chance.choice(GAINS)])
            first = amplified(x, settings=own)
            cell_of(own)[0] = chance.choice(GAINS)
            return first - amplified(x, settings=own)

        def under_errstate():
            x = pick()
            with np.errstate(under=chance.choice(["ignore", "call"]), call=lambda *_: None):
                inside = told_of_errstate(x)
            return inside - 2 * told_of_errstate(x)

        moves = [
            lambda: amplified(pick(), settings=settings),
            lambda: pick() * cell_of(settings)[0],
            lambda: ops.add(*returned_instead(pick())),
            *(drawn, rescheduled, under_errstate),
            *[lambda: binary()(pick(), operand())] * 6,
            lambda: binary()(pick(), operand(), out=pick()),
            lambda: ops.relu(pick() @ pick() / 8 + operand()),
            lambda: ops.where(pick() > 0, pick(), -1),
            lambda: pick().copy(),
            lambda: pick().astype("float64"),
            lambda: pick() + pick().max(axis=0),
            lambda: rolled(pick()),
            lambda: halve_into(ms.writes(pick()), pick().copy()),
            lambda: ops.atomic_clean(pick()[chance.choice(PARTS)], pick()[3]) and None,
            lambda: device.zeros((SIDE, SIDE), "float32"),
            lambda: ops.copyto(pick(), operand()),
            *(repeat, update_part, assembled, scatter, dynamic),
        ]
        if comm is not None:
            moves += [
                *[lambda: comm.all_reduce(pick(), op=chance.choice(["sum", "sum", "max"]))] * 5,
                lambda: comm.all_reduce(x := pick(), out=x),
                lambda: comm.broadcast(pick(), root=chance.randrange(comm.size)),
            ]
        for _ in range(chance.randint(1, 16)):
            with streams[chance.random() < 0.15]:
                made = chance.choice(moves)()
            if made is not None:
                held.append(made)
        return [pick() for _ in range(chance.randint(0, 3))]

    return function


def ignore(*error):
    pass


async def outcome(device, seed, wrap, comm=None):
    """All that three calls return and leave behind, when each result is then changed."""
    numbers = np.random.default_rng([seed, comm.rank if comm else 0])
    memory = device.default_stream.upload(numbers.normal(size=(5 * SIDE, SIDE)).astype("float32"))
    other = memory[:SIDE] * 3
    run = wrap(generate(seed, [memory[:SIDE], memory[SIDE : 2 * SIDE], other], comm))
    chance, found = random.Random(seed), []
    settings = chance.choice(HOLDERS)(chance.choice(CELLS)([1.0]))
    rng, under = np.random.default_rng(seed), "ignore"
    rows = [chance.choice([2, 8, 8, 10, 12, 16]) for _ in range(2)]
    for _ in range(3):
        if (change := chance.randrange(4)) == 0:
            under = "call"
        elif change == 1:
            rows = [chance.choice([2, 8, 8, 10, 12, 16]) for _ in range(2)]
        arguments = memory[rows[0] :][:SIDE], memory[rows[1] :][:SIDE], memory[-SIDE:] + 1
        with np.errstate(under=under, call=ignore):
            results = run(*arguments, settings=settings, rng=rng)
        if change > 1:
            cell_of(settings)[0] = chance.choice(GAINS)
        for result in results:
            result += 1
        found += [await each.numpy() for each in (*results, memory, other)]
    await device.synchronize()
    found.append(rng.integers(1 << 30, size=1))
    return [(each.dtype, each.shape, each.tobytes()) for each in found]


async def compare(device, seed, comm=None):
    with np.errstate(all="ignore"):
        eager = await outcome(device, seed, lambda function: function, comm)
        for skip in [(), SKIPS[1 + seed % (len(SKIPS) - 1)]]:
            replayed = await outcome(device, seed, ms.graph(skip=skip), comm)
            assert replayed == eager, f"seed {seed}, skipping {skip}"


@pytest.mark.parametrize("kind", ["cpu", "sim", *["torch:cpu"] * HAS_TORCH])
async def test_graphs_give_the_eager_results(kind):
    async with ms.open_device(kind) as device:
        for seed in range(SEEDS if kind == "cpu" else SEEDS // 4):
            await compare(device, seed)


async def test_they_do_so_too_if_the_first_replay_runs_the_passes(monkeypatch):
    monkeypatch.setattr(recording, "_FEW_STEPS", 0)
    async with ms.open_device() as device:
        for seed in range(SEEDS):
            await compare(device, seed)


@pytest.mark.parametrize("size", [1, 2])
async def test_graphs_with_collectives_give_the_eager_results(size):
    async def worker(comm):
        for seed in range(SEEDS // 4):
            await compare(comm.device, seed, comm)

    await ms.run_ranks(worker, size=size, timeout=20)
