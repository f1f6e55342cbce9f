"""Recording and replaying: what is caught, what is cached, and what comes back."""

import collections
import dataclasses
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import millstream as ms
from millstream import ops
from support import Hold, conformance


def upload(device, values, dtype="float32"):
    return device.default_stream.upload(np.array(values, dtype))


async def values(buffer):
    return (await buffer.numpy()).tolist()


@conformance
async def test_a_signature_is_recorded_once_and_replayed_as_one_task(device):
    @ms.graph
    def affine(x, scale):
        return x * scale + 1

    first, second, longer = upload(device, [1, 2]), upload(device, [3, 4]), upload(device, [1] * 3)
    before = device.statistics().tasks.submitted
    results = [affine(first, 2), affine(second, 2), affine(longer, 2), affine(first, 2.5)]

    assert device.statistics().tasks.submitted - before == 4
    assert affine.recordings == 3
    assert [await values(each) for each in results] == [[3, 5], [7, 9], [3, 3, 3], [3.5, 6]]


@conformance
async def test_arguments_that_are_equal_but_of_other_types_are_recorded_apart(device):
    scale = ms.graph(lambda x, factor: x * factor)
    x = upload(device, [1], "int8")
    assert [scale(x, factor).dtype for factor in (1, 1.0, True)] == ["int8", "float64", "int8"]
    signs = [np.signbit(await scale(x, zero).numpy())[0] for zero in (0.0, -0.0)]
    assert signs == [False, True]


@conformance
async def test_the_cache_is_bounded_and_drops_the_least_recently_used(device):
    shift = ms.graph(lambda x, by: x + by, cache_size=2)
    x = upload(device, [0])
    for by, recordings in (1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4):
        shift(x, by)
        assert shift.recordings == recordings


@conformance
async def test_arguments_and_results_nest(device):
    Pair = collections.namedtuple("Pair", "low high")

    @dataclasses.dataclass
    class Layer:
        w: object
        scale: float

    @ms.graph
    def run(batch, *, layers):
        total = batch["x"] + batch["more"][0]
        scaled = [total * layer.w * layer.scale for layer in layers]
        return {"pair": Pair(*scaled), "layer": Layer(total[1:], 0.5), "count": len(layers)}

    x = upload(device, [1, 2])
    for _ in range(2):
        out = run({"x": x, "more": [np.float32([10, 20])]}, layers=(Layer(x, 1), Layer(x, 2)))
        assert await values(out["pair"].high) == [22, 88]
        assert await values(out["layer"].w) == [22]
        assert (out["count"], out["layer"].scale) == (2, 0.5)


@conformance
async def test_each_call_has_fresh_outputs_even_where_they_are_equal(device):
    twice = ms.graph(lambda x: (x + 1, x + 1, device.default_stream.upload(np.zeros(1))))
    x = upload(device, [1])
    first, second = twice(x), twice(x)
    for buffer in (first[0], first[2]):
        buffer += 10
    assert [await values(each) for each in (*first, *second)] == [[12], [2], [10], [2], [2], [0]]


@conformance
async def test_results_share_memory_as_the_eager_ones_would(device):
    @ms.graph
    def bump(x):
        x += 1
        doubled = x * 2
        return x, x[1:], doubled, doubled[::-1]

    x = upload(device, [1, 2])
    same, tail, doubled, reversed_ = bump(x)
    tail += 10
    doubled += 1
    assert same is x
    assert [await values(x), await values(reversed_)] == [[2, 13], [7, 5]]


@conformance
async def test_captured_buffers_are_held_by_reference(device):
    weights, parts = device.allocate_contiguous([((2,), "float32"), ((1,), "float32")])
    weights[...] = 1
    settings = {"rate": 2}

    @ms.graph
    def step():
        parts[0][...] += parts[1] * settings["rate"]
        return weights.sum()

    assert await values(step()) == 7
    parts[1][...] = 5
    assert (await values(step()), step.recordings) == (31, 1)


@conformance
async def test_every_route_to_a_stream_is_recorded(device):
    side, queue = device.stream(), device.queue(concurrency=2)
    captured, ids = upload(device, [1, 1]), upload(device, [0, 0], "int64")
    prepared = ops.add.prepare(captured, captured)
    inner = ms.graph(lambda x: x * 2)
    captured + captured  # Its plan is cached, so the short path could take it.

    @ms.graph
    def everything(x):
        total = device.zeros(2, "float32")
        total += captured + captured
        ops.add(total, x, out=total, stream=side)
        task = queue.submit(ops.add, total, np.float32([1, 1]))
        side.wait_event(task)
        side.wait_event(queue.record())
        side.wait_stream(queue)
        with side:
            total = prepared(task, captured)
        whole, (first, _) = device.allocate_contiguous([((2,), "float32"), ((2,), "float32")])
        ops.atomic_clean(whole)
        ops.scatter_add(inner(total), ids, size=2, add_to=first)
        spare = side.upload(np.float32([1, 2]), out=device.empty(2, "float32"))
        return side.submit(inner, whole[:2] + spare)

    assert await values(everything(upload(device, [0, 0]))) == [34, 4]
    captured += 1
    x = upload(device, [1, 1])
    before = device.statistics().tasks.submitted
    result = everything(x)
    assert device.statistics().tasks.submitted == before + 1
    assert await values(result) == [66, 4]


@conformance
async def test_accumulation_starts_from_zero_in_every_replay(device):
    count = ms.graph(lambda x, ids: ops.scatter_add(x, ids, size=2) + 0)
    x, ids = upload(device, [1, 2, 3]), upload(device, [0, 1, 0], "int64")
    assert [await values(count(x, ids)) for _ in range(3)] == [[4, 2]] * 3


@conformance
async def test_overlapping_arguments_give_the_eager_results(device):
    @ms.kernel(infer=lambda x: x)
    def backwards(x, *, out):
        for position in range(len(x)):
            out[position] = x[-1 - position]

    def function(a, b):
        before = b + 0
        backwards(b, out=a)
        return before + (b + 0)

    graph = ms.graph(function)
    for first, second in [(0, 3), (0, 0), (0, 1), (2, 1), (3, 0)]:
        found = []
        for run in (function, graph):
            x = upload(device, range(6))
            result = run(x[first : first + 3], x[second : second + 3])
            found.append([await values(result), await values(x)])
        assert found[0] == found[1]


@conformance
async def test_an_argument_that_is_also_captured_is_recorded_apart(device):
    weights = upload(device, [1, 2])

    @ms.graph
    def step(x):
        before = x * 2
        ops.add(weights, 1, out=weights)
        return before + x * 2

    other = upload(device, [0, 1])
    found = [await values(step(x)) for x in (other, weights, other, weights)]
    assert found == [[0, 4], [10, 14], [0, 4], [18, 22]]


@conformance
async def test_views_of_one_buffer_that_lie_apart_share_a_recording(device):
    add = ms.graph(lambda a, b: a[1:] + b[::-1][1:])
    x = upload(device, range(9))
    found = [await values(add(x[a : a + 2], x[b : b + 2])) for a, b in [(0, 2), (5, 1), (3, 7)]]
    assert (found, add.recordings) == ([[3], [7], [11]], 1)


@conformance
async def test_dynamic_shapes_work_inside_and_across_its_edge(device):
    @ms.graph
    def positives(x):
        kept = x[x > 0] * 2
        ops.atomic_clean(kept[:1])
        return kept, kept[1:].sum() + x[0]

    for given, expected in [([1, -1, 2, 3], [0, 4, 6]), ([5, 4, 0, 0], [0, 8])]:
        kept, total = positives(upload(device, given))
        again, _ = positives(kept)
        assert await values(total) == sum(expected) + given[0]
        assert await values(again) == [0, *(2 * each for each in expected[2:])]
        assert await values(kept) == expected


@conformance
async def test_a_method_has_recordings_for_each_instance_which_go_with_it(device):
    @dataclasses.dataclass
    class Model:
        w: object

        @ms.graph
        def __call__(self, x):
            return x * self.w

    x = upload(device, [1])
    models = [Model(upload(device, [2])), Model(upload(device, [3]))]
    assert [await values(model(x)) for model in models * 2] == [[2], [3], [2], [3]]
    await device.synchronize()
    before = device.statistics().memory.buffers
    del models
    gc.collect(1)
    assert device.statistics().memory.buffers == before - 2


@conformance
async def test_it_takes_a_stream_and_tasks_as_a_kernel_does(device):
    double = ms.graph(lambda x: x * 2)
    side = device.stream("side")
    hold = Hold(side)
    x = upload(device, [1])
    with side:
        ambient = double(x)
    named = double(x, stream=side)
    chained = side.submit(double, side.submit(double, side.submit(np.ones, 1)))
    assert await values(double(x)) == [2]
    assert not chained.done()

    hold.release()
    assert [await values(each) for each in (ambient, named, await chained)] == [[2], [2], [4]]


@conformance
async def test_a_freed_capture_is_refused_unless_it_has_a_successor(device):
    state = {"w": upload(device, [2])}
    scale = ms.graph(lambda x: x * state["w"])
    x = upload(device, [1])
    assert await values(scale(x)) == [2]
    state["w"].free()
    with pytest.raises(ms.ClosedError):
        scale(x)
    state["w"] = upload(device, [3])
    assert await values(scale(x)) == [3]


@conformance
async def test_a_graph_may_do_nothing(device):
    x = upload(device, [1])
    assert ms.graph(lambda x: x)(x) is x
    assert await device.default_stream.submit(ms.graph(lambda: None)) is None
    assert_array_equal(await ms.graph(lambda x: x[:0] + 1)(x).numpy(), [])


@pytest.mark.parametrize("size", [2, 1 << 18])
async def test_an_errstate_entered_inside_holds_for_its_steps_alone(size):
    @ms.graph
    def logarithms(x, y):
        with np.errstate(divide="ignore"):
            quiet = ops.log(x) + ops.log(x[x == 0]).sum()
        return quiet + ops.log(y)

    async with ms.open_device() as device:
        zeros, ones = device.zeros(size), ops.ones(size)
        with np.errstate(divide="raise"):
            assert (await logarithms(zeros, ones).numpy() == -np.inf).all()
            with pytest.raises(FloatingPointError):
                await logarithms(ones, zeros).numpy()


async def test_one_graph_serves_several_devices_and_keeps_none_alive():
    double = ms.graph(lambda x: x * 2)
    async with ms.open_device() as first, ms.open_device() as second:
        results = [double(upload(device, [1])) for device in (first, second)]
        assert [each.device for each in results] == [first, second]
        assert [await values(each) for each in results] == [[2], [2]]
    context = weakref.ref(first.context)
    del first, results
    gc.collect()
    assert context() is None


@conformance
async def test_explain_tells_what_each_pass_did_and_runs_nothing(device, capsys):
    @ms.graph
    def step(x):
        ops.exp(x)
        x += (x * 2) + (x * 2)

    x = upload(device, [1])
    report = step.explain(x)
    assert capsys.readouterr().out == report + "\n"
    assert "graph step(float32[1])" in report
    assert "dropped exp" in report
    assert "reused the results of multiply" in report
    assert await values(x) == [1]
