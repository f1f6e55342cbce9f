"""A graph's arguments and results are the caller's own objects, as the plain function's are.

Each case is run twice, with `graph` as `ms.graph` and as nothing, and must give the same.
"""

import contextlib
import dataclasses
import logging
import pathlib
import sys
import types

import numpy as np
import pytest

import millstream as ms
from support import conformance

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@dataclasses.dataclass
class Record:
    inner: object
    other: object = None


@case
def a_helper_changes_the_same_dict(graph, new):
    state = {"w": new(0), "steps": 0}

    @graph
    def step(given, x):
        given["w"] = given["w"] + x
        state["steps"] += 1

    for _ in range(3):
        step(state, new(1))
    return state


@case
def an_optimiser_rebinds_a_field_of_the_argument(graph, new):
    model = Record(new(10))

    @graph
    def step(given, x):
        model.inner = model.inner - x
        return given.inner.sum()

    return [step(model, new(1)) for _ in range(3)]


@case
def one_list_is_given_twice(graph, new):
    @graph
    def count(first, second):
        first.append(None)
        found = len(second)
        first.pop()
        return found

    items = [new(1), np.ones(1)]
    return [count(items, items.copy()), count(items, items), count(items, items.copy())]


@case
def state_is_kept_by_parameter(graph, new):
    velocity = {}

    @graph
    def step(p, g):
        if p not in velocity:
            velocity[p] = np.zeros_like(p)
        velocity[p] += g
        p -= velocity[p]

    weights = [new(0), new(5)]
    for _ in range(4):
        for each in weights:
            step(each, new(1))
    return [weights, len(velocity)]


@case
def a_parameter_is_known_by_its_identity(graph, new):
    frozen, free = new(1), new(1)
    ids = {id(frozen)}
    by_is = graph(lambda p: p * (2 if p is frozen else 3))
    by_id = graph(lambda p: p * (2 if id(p) in ids else 3))
    both = graph(lambda p, q: p * (2 if p is q else 3))
    order = [free, frozen, frozen[...], free, frozen]
    return [[by_is(each), by_id(each), both(each, frozen)] for each in order]


@case
def a_captured_buffer_is_also_an_argument(graph, new):
    w = new(2)
    task = w.device.default_stream.submit(ms.ops.add, w, 1)
    direct, by_task = graph(lambda x: x * w), graph(lambda x: x * task.out)
    return [direct(w), direct(new(5)), by_task(task.out), by_task(new(5))]


@case
def an_argument_is_returned(graph, new):
    @graph
    def step(params, x):
        params["w"] -= x
        return x * 2, params

    given = [{"w": new(n), "table": table} for n in (1, 2) for table in (None, np.ones(1))]
    return [step(each, new(1))[1] is each for each in given]


@case
def what_it_captures_or_stores_is_returned(graph, new):
    history, model = [], types.SimpleNamespace(last=None)

    @graph
    def store(x):
        model.last = {"double": x * 2}
        return model.last

    show = graph(lambda x: (x * 2, history))
    return [[show(new(1))[1] is history, store(new(n)) is model.last, model.last] for n in (1, 2)]


@case
def a_list_is_replaced_by_an_equal_one(graph, new):
    model, lists = types.SimpleNamespace(seen=[]), []

    @graph
    def reset(x):
        model.seen = []
        return x * 2

    for _ in range(3):
        reset(new(1))
        lists.append(model.seen)
    return len(set(map(id, lists)))


@case
def a_captured_list_gives_way_to_an_equal_one(graph, new):
    default = [1]
    model = types.SimpleNamespace(sizes=default)
    captured = graph(lambda x: x * (model.sizes is default))
    given = graph(lambda x, sizes: x * (sizes is default))
    before = [captured(new(1)), given(new(1), model.sizes)]
    model.sizes = [1]
    return [before, captured(new(1)), given(new(1), model.sizes)]


@case
def it_writes_and_then_raises(graph, new):
    w = new(0)

    @graph
    def step(x):
        w[:] += x
        x *= 2
        raise LookupError

    with contextlib.suppress(LookupError):
        step(x := new(1))
    return [w, x]


@case
def whole_objects_are_compared(graph, new):
    @dataclasses.dataclass(unsafe_hash=True)
    class Key:
        size: int

    config, key = types.SimpleNamespace(size=1), Key(1)
    table, known = {Key(1): 2, Key(2): 3}, [Key(0), Key(1), Key(2)]
    functions = [
        graph(lambda x: x * (2 if config == types.SimpleNamespace(size=1) else 3)),
        graph(lambda x: x * table[key]),
        graph(lambda x: x * known.index(key)),
    ]
    before = [each(new(1)) for each in functions]
    config.size = key.size = 2
    return [before, [each(new(1)) for each in functions]]


@case
def a_loggers_level_decides(graph, new):
    log, found = logging.getLogger("graphs.example"), []
    held = graph(lambda x: x * log.isEnabledFor(logging.DEBUG))
    named = graph(lambda x: x * logging.getLogger("graphs.example").getEffectiveLevel())
    for level in (logging.INFO, logging.DEBUG, logging.NOTSET):
        log.setLevel(level)
        found += held(new(1)), named(new(1))
    return found


async def plainly(value):
    if isinstance(value, ms.Buffer):
        return (await value.numpy()).tolist()
    if isinstance(value, dict):
        return {key: await plainly(each) for key, each in value.items()}
    return [await plainly(each) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize("name", CASES)
@conformance
async def test_a_graph_does_as_the_plain_function_does(device, name):
    def new(number):
        return device.default_stream.upload(np.full(2, number, float))

    expected = await plainly(CASES[name](lambda function: function, new))
    assert await plainly(CASES[name](ms.graph, new)) == expected


@conformance
async def test_an_array_that_is_changed_behind_its_copy_is_refused(device):
    array = np.ones(2)
    state = {"table": array, "steps": 0}

    def change_array(x):
        array[:] += 1
        return x * 2

    def change_dict(given):
        state["steps"] += 1
        return given["table"] * given["steps"]

    for function, argument in (change_array, array), (change_dict, state):
        with pytest.raises(ms.UsageError, match=r"changes an? (array|dict)"):
            ms.graph(function)(argument)


@conformance
async def test_ordinary_settings_cost_no_recording(device, tmp_path):
    config = Record(0.5, other=pathlib.Path("runs"))
    served = dataclasses.make_dataclass("Served", ["scale", "requests"])(2, 0)

    @ms.graph
    def step(x, given):
        x = x if x.ndim == len(x.shape) else None
        return x * config.inner * given["rate"] * served.scale + sys.float_info.epsilon

    for _ in range(3):
        step(device.zeros(2), {"rate": 1, "folder": tmp_path})
        served.requests += 1
    assert step.recordings == 1


@conformance
async def test_a_file_is_read_anew_through_a_path_or_an_archive(device, tmp_path):
    path = tmp_path / "scale"
    np.savez(tmp_path / "saved.npz", w=np.ones(1))
    with np.load(tmp_path / "saved.npz") as saved:
        for read in (lambda: float(path.read_text()), lambda: saved["w"] * len(path.read_text())):
            graph = ms.graph(lambda x, read=read: x + read())
            for text in ("2", "35"):
                path.write_text(text)
                assert await graph(device.zeros(1)).numpy() == read()


@conformance
async def test_explain_runs_nothing_for_a_function_that_returns_what_it_captures(device):
    params = {"w": device.zeros(1)}

    @ms.graph
    def step():
        params["w"] += 1
        return params["w"] * 2, params

    assert "returns a dict that it captures" in step.explain()
    assert await params["w"].numpy() == 0
