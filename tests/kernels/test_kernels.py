import contextlib
import threading

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.streams.engine.work import PENDING
from support import Blocker, Hold, conformance, eventually


def same(x, *others, **attributes):
    return x


@ms.kernel(infer=lambda ids, *, bins: ms.Spec((bins,), "int64"), accumulates=True)
def histogram(ids, *, out, bins):
    np.add.at(out, ids, 1)


@ms.kernel(infer=same)
def reverse(x, *, out):
    for position in range(len(x)):
        out[position] = x[-1 - position]


async def values(buffer):
    return (await buffer.numpy()).tolist()


@conformance
async def test_an_accumulator_starts_from_zero_on_every_launch(device):
    ops.full(3, 99, "int64").free()
    counts = histogram([0, 2, 2], bins=3)
    assert await values(counts) == [1, 0, 2]
    assert await values(histogram([1], bins=3, out=counts)) == [0, 1, 0]
    assert await values(histogram([1], bins=3, add_to=counts)) == [0, 2, 0]


@conformance
async def test_the_clean_is_a_task_of_its_own(device):
    ids = device.default_stream.upload([0])
    with ms.trace() as trace:
        counts = histogram(ids, bins=1)
        histogram(ids, bins=1, add_to=counts)
        ops.atomic_clean(counts, ids)
        await device.synchronize()
    names = [task.name for task in trace.tasks()]
    assert names == ["atomic_clean", "histogram", "histogram", "atomic_clean"]


@conformance
async def test_out_may_be_an_input(device):
    x = device.default_stream.upload([0, 0, 2])
    assert await values(reverse(x, out=x)) == [2, 0, 0]
    assert await values(reverse(x[:2], out=x[1:])) == [0, 2]
    assert await values(histogram(x, bins=3, out=x)) == [1, 0, 2]
    assert await values(histogram(x, bins=3, add_to=x)) == [2, 1, 3]


@conformance
async def test_several_outputs_of_which_one_accumulates(device):
    @ms.kernel(infer=lambda x: (x, ms.Spec((), x.dtype)), accumulates=[1])
    def double_and_sum(x, *, out):
        np.multiply(x, 2, out=out[0])
        out[1][...] += x.sum()

    doubled, total = double_and_sum([1, 2])
    assert (await values(doubled), await values(total)) == ([2, 4], 3)
    assert double_and_sum([5, 5], out=(doubled, total)) == (doubled, total)
    assert await values(total) == 10
    with pytest.raises(ValueError, match="share memory"):
        double_and_sum([5, 5], out=(doubled, doubled[0, ...]))


@conformance
async def test_operands_are_read_only_unless_declared(device):
    @ms.kernel(infer=lambda x: None, contiguous=True)
    def bump(x):
        x += 1

    x = device.zeros(4)
    with pytest.raises(ValueError, match="read-only"):
        await device.default_stream.submit(bump, x)
    assert bump(ms.writes(x[::2])) is None
    assert await values(x) == [1, 0, 1, 0]


@conformance
async def test_selection_widens_as_little_as_it_can_and_never_narrows(device):
    describe = ms.Kernel("describe", infer=lambda x: ms.Spec((), "int64"))
    for dtype in ("float64", "float32", "int32"):
        describe.implement(dtypes=[dtype])(lambda x, *, out: out.fill(ord(x.dtype.char)))
    for given, chosen in {"e": "f", "f": "f", "b": "i", "q": "d", "d": "d"}.items():
        assert chr(await values(describe(np.ones(1, given)))) == chosen
    with pytest.raises(ms.DTypeError, match=r"(?s)complex64.*cpu: float64.*cpu: int32"):
        describe(np.ones(1, "complex64"))


@conformance
async def test_a_contiguous_implementation_gets_copies_only_if_there_is_no_other(device):
    @ms.kernel(infer=same, contiguous=True)
    def mark(x, *, out):
        assert x.flags.c_contiguous and out.flags.c_contiguous
        out[...] = x + 100

    x, out = device.default_stream.upload(np.arange(4)), device.zeros(4, "int64")
    mark(x[::2], out=out[1::2])
    assert await values(out) == [0, 100, 0, 102]
    mark.implement()(lambda x, *, out: out.fill(-1))
    assert (await values(mark(x[:2])), await values(mark(x[::2]))) == ([100, 101], [-1, -1])


@conformance
async def test_a_written_operand_is_never_cast(device):
    bump = ms.kernel(lambda x: None, infer=lambda x: None, dtypes=["float64"])
    with pytest.raises(ms.DTypeError):
        bump(ms.writes(device.zeros(1, "float32")))


@conformance(threads=True)
async def test_an_exclusive_kernel_waits_its_turn_without_a_worker(device):
    blockers = [Blocker(), Blocker()]
    run = ms.kernel(lambda *, which: blockers[which](), outputs=0, exclusive=True)
    device.stream().submit(run, which=0)
    await blockers[0].started()
    second = device.stream().submit(run, which=1)
    assert "waits its turn" in device.describe()
    for blocker in blockers:
        blocker.release()
    await second


async def test_set_up_and_tear_down_happen_once_on_each_worker():
    log = []

    @contextlib.contextmanager
    def handle():
        log.append(("up", threading.get_ident()))
        yield threading.get_ident()
        log.append(("down", threading.get_ident()))

    meeting = threading.Barrier(2, timeout=30)

    @ms.kernel(per_worker=handle, outputs=0)
    def work(*, state):
        assert state == threading.get_ident()
        meeting.wait()

    async with ms.open_device(workers=2) as device:
        for stream in [device.stream(), device.stream()] * 3:
            work(stream=stream)
    assert len(log) == len(set(log)) == 4
    assert len({thread for _, thread in log}) == 2


@conformance
async def test_attributes_are_taken_as_they_are_at_submit(device):
    hold = Hold(device.default_stream)
    planned = ms.kernel(lambda x, *, out, terms: out.fill(sum(terms)), infer=same)
    unplanned = ms.kernel(lambda x, *, terms: x + sum(terms))
    x, terms = device.zeros(1), [1]
    results = [planned(x, terms=terms), unplanned(x, terms=terms)]
    terms.append(2)
    results += [planned(x, terms=terms), planned(x, terms=[1])]
    hold.release()
    assert [await values(result) for result in results] == [[1], [1], [3], [1]]


@conformance
async def test_a_functions_result_can_be_an_operand(device):
    loaded = device.stream().submit(np.arange, 3)
    assert await values(ops.add(loaded, 1)) == [1, 2, 3]


@conformance
async def test_an_authors_or_callers_slip_says_how_to_mend_it(device):
    x = device.zeros(3, "int64")
    for message, slip in {
        "attributes by keyword": lambda: histogram(x, 3),
        "as an operand": lambda: histogram(x, bins=x),
        "not add_to": lambda: reverse(x, add_to=x),
        "not both": lambda: histogram(x, bins=3, out=x, add_to=x),
        "device.wrap": lambda: reverse(x, out=np.zeros(3)),
        "astype": lambda: reverse(x, out=device.zeros(3, "float32")),
        "ms.Spec": lambda: ms.kernel(same, infer=lambda x: (3,))(x),
        "must take `out`": lambda: ms.kernel(lambda x: x, infer=same)(x),
        "needs infer": lambda: ms.kernel(same, accumulates=True),
        "device.stream": lambda: reverse(x, stream="copy"),
        "takes a stream": lambda: (ops.negative(x), ops.negative(x, stream=device)),
        "A task can't be": lambda: histogram(x, bins=device.stream().submit(abs, 3)),
        "a function of the operands' specs": lambda: ms.kernel(same, infer=ms.Spec(3, "int64")),
        "the same attributes": lambda: ms.kernel(same, infer=lambda x: x)(x, n=1),
        "positions": lambda: ms.kernel(same, infer=same, values=0),
        "casting": lambda: ms.kernel(same, infer=same, casting="any"),
    }.items():
        with pytest.raises(ms.MillstreamError, match=message):
            slip()
    for message, kernel in {
        "must write into `out`": ms.kernel(lambda x, *, out: x + 1, infer=same, accumulates=True),
        "outputs=2": ms.kernel(lambda x: (x, x)),
        "returned None": ms.kernel(lambda x: None),
    }.items():
        with pytest.raises(ms.MillstreamError, match=message):
            await kernel(x).numpy()


async def test_debug_runs_a_ready_task_inside_submit_and_raises_there():
    async with ms.open_device(debug=True) as device:
        stream = device.stream()
        assert stream.submit(threading.get_ident).result() == threading.get_ident()
        with pytest.raises(IndexError):
            histogram([5], bins=2)
        assert ops.unique(np.ones(5000)).shape == (1,)


async def test_a_launch_that_workers_share_is_never_taken_for_a_cheap_one(monkeypatch):
    monkeypatch.setattr("millstream.kernels.loops.tiles.SHARED_BYTES", 64)
    monkeypatch.setattr("millstream.kernels.plans.binding.most_threads", lambda executor: 2)
    finish = []

    def share(node, blocks, job, *, threads, then):
        """As when a helper is still at work after the leader has run out of blocks."""
        finish.append(lambda: node.engine.resolve(node, [job(n) for n in range(blocks)]))
        return PENDING

    monkeypatch.setattr("millstream.streams.engine.helpers.share", share)
    async with ms.open_device() as device:
        task = device.stream().submit(ops.add, np.zeros(16), 1)
        await eventually(lambda: finish)
        assert not task.done()
        finish.pop()()
        assert (await task.out.numpy()).tolist() == [1] * 16


@conformance
async def test_a_planned_kernel_may_return_its_result(device):
    assert await values(ms.kernel(lambda x, *, out: x + 1, infer=same)([1, 2])) == [2, 3]
    with pytest.raises(ms.ShapeError):
        await device.default_stream.run(ms.kernel(lambda x, *, out: x[:1], infer=same), [1, 2])
