"""A call of a graph gives what the plain function would give at that moment."""

import argparse
import collections
import contextvars
import dataclasses
import datetime
import functools
import gc
import io
import itertools
import logging
import os
import random
import sys
import threading
import time
import types
import weakref

import attrs
import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import conformance

pytestmark = pytest.mark.filterwarnings("ignore:Setting the shape on a NumPy array")


@pytest.fixture
async def x():
    async with ms.open_device() as device:
        yield device.default_stream.upload(np.array([1.0, 2.0]))


async def values(buffer):
    return (await buffer.numpy()).tolist()


# Each holder keeps an inner value. It gives the object, and code that reads and replaces that value
# where the object is `{}`.


class Plain:
    def __init__(self, inner):
        self.inner = inner

    def get(self):
        return self.inner

    def __call__(self):
        return self.inner

    def __getitem__(self, key):
        return self.inner

    def __neg__(self):
        return self.inner

    @property
    def shown(self):
        return self.inner

    @functools.cached_property
    def cached(self):
        return self.inner


class Child(Plain):
    def get(self):
        return super().get()


class Delegate:
    def __init__(self, inner):
        self.table = {"anything": inner}

    def __getattr__(self, name):
        return self.table[name]


@attrs.define(eq=False)
class Slotted:
    inner: object


class BareSlots:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


@dataclasses.dataclass
class Record:
    inner: object


class Table(collections.UserDict):
    pass


def closure(inner):
    return lambda: inner


def with_default(inner):
    return lambda given=inner: given


def with_keyword(inner):
    return lambda *, given=inner: given


def filled(holder, inner):
    holder.inner = inner
    return holder


def in_class(inner):
    return type("Settings", (), {"inner": staticmethod(inner)})()


def in_context(inner):
    variable = contextvars.ContextVar("held")
    variable.set(inner)
    return variable


def in_cells(inner):
    cells = np.empty(1, object)
    cells[0] = inner
    return cells


def in_globals(inner):
    return eval("lambda: inner", {"inner": inner})


def in_cache(inner):
    box = [inner]
    cached = functools.cache(lambda: box.copy())
    cached()
    return cached


def passing(function):
    return functools.wraps(function)(lambda: function())


def identity(value):
    return value


ATTRIBUTE = "{}.inner", "{}.inner = NEW"
HOLDERS = {
    "attribute": (Plain, *ATTRIBUTE),
    "slot": (Slotted, *ATTRIBUTE),
    "slot, with no weak references": (BareSlots, *ATTRIBUTE),
    "dataclass": (Record, *ATTRIBUTE),
    "namespace": (lambda inner: types.SimpleNamespace(inner=inner), *ATTRIBUTE),
    "options": (lambda inner: argparse.Namespace(inner=inner), *ATTRIBUTE),
    "class": (lambda inner: type("Settings", (), {"inner": inner}), *ATTRIBUTE),
    "class, by an instance": (
        in_class,
        "{}.inner",
        "type({}).inner = staticmethod(NEW)",
    ),
    "class, then shadowed": (in_class, *ATTRIBUTE),
    "module": (lambda inner: filled(types.ModuleType("settings"), inner), *ATTRIBUTE),
    "function's attribute": (lambda inner: filled(lambda: None, inner), *ATTRIBUTE),
    "thread's own": (lambda inner: filled(threading.local(), inner), *ATTRIBUTE),
    "method": (Plain, "{}.get()", "{}.inner = NEW"),
    "method, replaced": (Plain, "{}.get()", "{}.get = lambda new=NEW: new"),
    "bound method": (lambda inner: Plain(inner).get, "{}()", "{}.__self__.inner = NEW"),
    "super": (Child, "{}.get()", "{}.inner = NEW"),
    "call": (Plain, "{}()", "{}.inner = NEW"),
    "item of an object": (Plain, "{}[0]", "{}.inner = NEW"),
    "operator": (Plain, "(-{})", "{}.inner = NEW"),
    "property": (Plain, "{}.shown", "{}.inner = NEW"),
    "cached property": (Plain, "{}.cached", "{}.cached = NEW"),
    "new __dict__": (Plain, "{}.inner", "{}.__dict__ = dict(inner=NEW)"),
    "new class": (
        Plain,
        "{}.get()",
        "{}.__class__ = type('Other', (), dict(get=lambda s, n=NEW: n))",
    ),
    "__getattr__": (Delegate, "{}.anything", "{}.table['anything'] = NEW"),
    "getattr": (Plain, "getattr({}, 'INNER'.lower())", "{}.inner = NEW"),
    "getattr, by a literal": (Plain, "getattr({}, 'inner', None)", "{}.inner = NEW"),
    "vars": (Plain, "list(vars({}).values())[0]", "{}.inner = NEW"),
    "attrgetter": (Plain, "operator.attrgetter('inner')({})", "{}.inner = NEW"),
    "list": (lambda inner: [inner], "{}[-1]", "{}[0] = NEW"),
    "list, grown": (lambda inner: [inner], "{}[-1]", "{}.append(NEW)"),
    "list in a tuple": (lambda inner: ([inner],), "{}[0][0]", "{}[0][0] = NEW"),
    "dict": (lambda inner: {"key": inner}, "{}['key']", "{}['key'] = NEW"),
    "dict's method": (lambda inner: {"key": inner}.get, "{}('key')", "{}.__self__['key'] = NEW"),
    "ordered dict": (lambda inner: collections.OrderedDict(a=inner), "{}['a']", "{}['a'] = NEW"),
    "user's dict": (lambda inner: Table(key=inner), "{}.get('key')", "{}['key'] = NEW"),
    "deque": (lambda inner: collections.deque([inner], 1), "{}[0]", "{}.append(NEW)"),
    "array of objects": (in_cells, "{}[0]", "{}[0] = NEW"),
    "closure": (closure, "{}()", "{}.__closure__[0].cell_contents = NEW"),
    "decorated": (
        lambda inner: passing(closure(inner)),
        "{}()",
        "{}.__wrapped__.__closure__[0].cell_contents = NEW",
    ),
    "default": (with_default, "{}()", "{}.__defaults__ = (NEW,)"),
    "keyword's default": (with_keyword, "{}()", "{}.__kwdefaults__['given'] = NEW"),
    "helper's global": (in_globals, "{}()", "{}.__globals__['inner'] = NEW"),
    "partial": (
        lambda inner: functools.partial(identity, value=inner),
        "{}()",
        "{}.keywords['value'] = NEW",
    ),
    "cached result": (in_cache, "{}()[0]", "{}()[0] = NEW"),
    "context variable": (in_context, "{}.get()", "{}.set(NEW)"),
}

# What is at the bottom: how to make it, read a number from it, and change it in place.
LEAVES = {
    "number": (lambda: 2.0, "{}", None),
    "text": (lambda: "2", "int({})", None),
    "set": (lambda: {1}, "len({})", "{}.add(len({}) + 1)"),
    "array": (lambda: np.ones(2), "{}", "{}[1] += 1"),
    "strided array": (lambda: np.ones((2, 3))[:, 1], "{}", "{}.base[0, 1] += 1"),
    "array's shape": (lambda: np.ones(6), "len({})", "{}.shape = (len({}) // 2 or 6, -1)"),
    "bytes": (lambda: bytearray(1), "{}[0]", "{}[0] += 1"),
}

# How the graph's function comes by the outermost holder.
ROOTS = {
    "global": "def function(x): return x * {root}\narguments = ()",
    "closure": "def make(own): return lambda x: x * {own}\nfunction, arguments = make(root), ()",
    "argument": "def function(x, own): return x * {own}\narguments = (root,)",
    "method": (
        "class Model:\n"
        "    def forward(self, x): return x * {self}\n"
        "model = Model(); model.own = root; function, arguments = model.forward, ()"
    ),
    "inner graph": (
        "inner = ms.graph(lambda x: x * {root})\ndef function(x): return inner(x)\narguments = ()"
    ),
    "import": (
        "def function(x):\n    from guarded_settings import own\n    return x * {own}\n"
        "arguments = ()"
    ),
}


def within(template, inner):
    return template.replace("{}", inner)


async def check_route(x, monkeypatch, root, holders, leaf):
    """Change the leaf, and then each holder's value from the innermost out."""
    if root == "argument" and "array of objects" in holders:  # It would be taken for an operand.
        root = "global"
    make, read_leaf, change_leaf = LEAVES[leaf]
    numbers = itertools.count(3)

    def build(depth):
        value = make()
        if change_leaf is None:
            value = type(value)(next(numbers))
        for _ in range(next(numbers) % 2 + 1 if change_leaf and depth else 0):
            exec(within(change_leaf, "value"), {"value": value})
        for name in reversed(holders[depth:]):
            value = HOLDERS[name][0](value)
        return value

    def path(start, depth):
        for name in holders[:depth]:
            start = within(HOLDERS[name][1], start)
        return start

    space = {"ms": ms, "operator": __import__("operator"), "root": build(0)}
    settings = types.ModuleType("guarded_settings")
    settings.own = space["root"]
    monkeypatch.setitem(sys.modules, "guarded_settings", settings)
    starts = {"root": "root", "own": "own", "self": "self.own"}
    reads = {key: within(read_leaf, path(each, len(holders))) for key, each in starts.items()}
    exec(ROOTS[root].format(**reads), space)
    function, arguments = space["function"], space["arguments"]
    graph, case = ms.graph(function), (root, holders, leaf)

    async def check():
        for _ in range(2):  # The first call may fill a cache, and so be recorded for itself alone.
            assert await values(graph(x, *arguments)) == await values(function(x, *arguments)), case
        recordings = graph.recordings
        graph(x, *arguments)
        assert graph.recordings == recordings, case

    await check()
    if change_leaf is not None:
        exec(within(change_leaf, path("root", len(holders))), space)
        await check()
    for depth in reversed(range(len(holders))):
        change = within(HOLDERS[holders[depth]][2], path("root", depth))
        exec(change, {**space, "NEW": build(depth + 1)})
        await check()


@pytest.mark.parametrize("holder", HOLDERS)
async def test_a_change_is_seen_by_each_route_and_then_recorded_once(x, monkeypatch, holder):
    for root, leaf in zip(ROOTS, itertools.cycle(["number", "array"]), strict=False):
        await check_route(x, monkeypatch, root, [holder], leaf)


@pytest.mark.parametrize("seed", range(8))
async def test_a_change_is_seen_at_any_depth_by_any_mix_of_routes(x, monkeypatch, seed):
    chance = random.Random(seed)
    for _ in range(25):
        holders = chance.choices(list(HOLDERS), k=chance.randint(2, 4))
        await check_route(
            x, monkeypatch, chance.choice(list(ROOTS)), holders, chance.choice(list(LEAVES))
        )


async def test_a_change_to_what_it_does_not_read_records_nothing(x):
    class Model:
        def __init__(self):
            self.rate, self.steps, self.random = 2.0, 0, np.random.default_rng()
            self.w = x + 1

        def save(self):
            with open(os.devnull, "w") as file:
                file.write(str(time.time()))

        @ms.graph
        def forward(self, x):
            print("recording", self.rate)
            logging.getLogger("model").info("recording at %s", self.rate)
            return x * self.w * self.rate if isinstance(self, Model) else None

    model = Model()
    for _ in range(3):
        model.forward(x)
        model.steps += 1
        model.random.normal()
        model.rate = float("2")  # Another object, of the same value.
        model.w += 1
        setattr(model, f"note{model.steps}", None)
    assert (await values(model.forward(x)), model.forward.recordings) == ([10, 24], 1)


async def test_a_patched_function_or_builtin_is_seen(x, monkeypatch):
    space = {"np": np}
    graph = ms.graph(eval("lambda x: np.negative(x) * len('ab')", space))
    assert await values(graph(x)) == [-2, -4]
    monkeypatch.setattr(np, "negative", np.square)
    assert await values(graph(x)) == [2, 8]
    space["len"] = lambda text: 3
    assert await values(graph(x)) == [3, 12]


async def test_explain_names_what_changed(x):
    model = Plain(1.0)
    graph = ms.graph(lambda x: x * model.inner)
    graph(x)
    model.inner = 0.5
    assert "model.inner was 1.0, and is 0.5" in graph.explain(x)


def changing_functions():
    generator, legacy, own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    counter, items, state, calls = itertools.count(), iter(range(9)), {"calls": 0}, []
    stream, array, count = io.StringIO("123456789"), np.zeros(1), 0

    def count_in_dict():
        state["calls"] += 1
        return state["calls"]

    def count_in_closure():
        nonlocal count
        count += 1
        return count

    def count_in_array():
        return np.add(array, 1, out=array)[0]

    return {
        "generator": generator.normal,
        "legacy generator": legacy.normal,
        "global generator": lambda: np.random.normal(),
        "fresh generator": lambda: np.random.default_rng().normal(),
        "spawned generator": lambda: generator.spawn(1)[0].normal(),
        "Python's generator": lambda: own.gauss(),
        "Python's global generator": lambda: random.random(),
        "entropy": lambda: int.from_bytes(os.urandom(6)),
        "clock": lambda: time.perf_counter_ns() % 10**9,
        "date": lambda: datetime.datetime.now().microsecond,
        "file": lambda: int(stream.read(1)),
        "counter": lambda: next(counter),
        "iterator": lambda: next(items),
        "list": lambda: calls.append(None) or len(calls),
        "dict": count_in_dict,
        "closure": count_in_closure,
        "array": count_in_array,
    }


@pytest.mark.parametrize("name", changing_functions())
async def test_what_changes_or_cannot_be_watched_is_recorded_at_each_call(x, caplog, name):
    draw = changing_functions()[name]
    graph = ms.graph(lambda x: x + draw())
    found = [tuple(await values(graph(x))) for _ in range(4)]
    assert len(set(found)) == graph.recordings == 4
    (message,) = caplog.messages
    assert "recorded at every call" in message and "test_guards.py" in message


async def test_a_draw_is_made_again_even_from_the_same_seed(x):
    graph = ms.graph(lambda x: x + np.random.normal())
    for _ in range(2):
        np.random.seed(0)
        graph(x)
        assert np.random.normal() == np.random.RandomState(0).normal(size=2)[1]


async def test_a_file_and_the_environment_are_read_anew(x, tmp_path, monkeypatch):
    path = tmp_path / "scale.npy"
    for read in (lambda: np.load(path), lambda: float(os.environ["SCALE"])):
        graph = ms.graph(lambda x, read=read: x * read())
        for scale in (2, 3):
            np.save(path, scale)
            monkeypatch.setenv("SCALE", str(scale))
            assert await values(graph(x)) == [scale, 2 * scale]


async def test_a_generator_that_is_not_drawn_from_costs_no_recording(x):
    model = types.SimpleNamespace(training=False, random=np.random.default_rng(0))
    graph = ms.graph(lambda x: x * model.random.random(2) if model.training else x * 1)
    assert [await values(graph(x)) for _ in range(3)] == [[1, 2]] * 3
    assert graph.recordings == 1


class Fit:
    def __init__(self, w):
        self.w, self.losses = w, []

    def step(self, target):
        error = self.w - target
        self.w = self.w - 0.5 * error
        self.losses.append(error[0])
        return (error * error).sum()


@conformance
async def test_a_buffer_that_outlives_its_recording_is_an_output_of_that_call(device):
    plain, fit = Fit(np.zeros(2)), Fit(device.zeros(2))
    step, target = ms.graph(fit.step), np.full(2, 4.0)
    for _ in range(3):
        assert await step(target).numpy() == plain.step(target)
    assert await values(fit.w) == plain.w.tolist()
    assert [await each.numpy() for each in fit.losses] == plain.losses


async def test_what_it_stored_before_it_raised_or_was_explained_has_its_values(x):
    state = Plain(x)

    @ms.graph
    def step(fail):
        state.inner = state.inner * 2
        if fail:
            raise KeyError("late")

    with pytest.raises(KeyError):
        step(True)
    step.explain(False)
    assert await values(state.inner) == [4, 8]


async def test_a_change_to_an_argument_reaches_the_callers_own(x):
    @ms.graph
    def step(state, record, log):
        state["w"] = state["w"] + 1
        state["steps"] += 1
        record.inner = record.inner * 2
        log.append(len(log))

    table = np.ones(2)
    state, record, log = {"w": x, "steps": 0, "table": table}, Record(x), []
    for _ in range(2):
        step(state, record, log)
    assert (await values(state["w"]), state["steps"], log) == ([3, 4], 2, [0, 1])
    assert await values(record.inner) == [4, 8]
    assert state["table"] is table


async def test_a_write_to_an_array_argument_is_refused(x):
    def descend(weights):
        weights[1:] -= x[1:]

    for graph in (ms.graph(descend), ms.graph(lambda: ms.graph(descend)(np.ones(2)))):
        with pytest.raises(ms.UsageError, match=r"device\.wrap"):
            graph(*[np.ones(2)] * (graph.name == "descend"))


async def test_what_it_makes_and_returns_is_new_each_time(x):
    bias = np.zeros(2)
    graph = ms.graph(lambda x: (x + 1, np.arange(2), bias))
    _, first, shared = graph(x)
    first += 10
    assert (graph(x)[1].tolist(), graph.recordings) == ([0, 1], 1)
    assert shared is bias
    boxed = ms.graph(lambda x: Plain(x + 1))
    first, second = boxed(x), boxed(x * 2)
    assert (await values(first.inner), await values(second.inner)) == ([2, 3], [3, 5])


async def test_a_recording_keeps_neither_its_model_nor_replaced_weights_alive(x):
    class Model:
        def __init__(self):
            self.layers = [Plain(x.device.zeros(1 << 16))]
            self.layers[0].model = weakref.ref(self)

        @ms.graph
        def forward(self, x):
            return x.sum() + self.layers[0].inner.sum()

    model, memory = Model(), lambda: x.device.statistics().memory.in_use
    gc.disable()
    try:
        await model.forward(x).numpy()
        before = memory()
        model.layers[0].inner = x.device.zeros(1 << 16)
        await x.device.synchronize()
        assert memory() <= before
        await model.forward(x).numpy()
        del model
        await x.device.synchronize()
        assert memory() < 1 << 16
    finally:
        gc.enable()


@conformance
async def test_a_step_that_could_fail_does_fail_though_nothing_needs_its_result(device):
    @ms.kernel
    def require_positive(x):
        if (x <= 0).any():
            raise ValueError("not positive")

    x = device.default_stream.upload(-np.eye(2))
    for check in (require_positive, np.linalg.cholesky, lambda x: x[x > 0][5] + 1):
        with pytest.raises((ValueError, np.linalg.LinAlgError)):
            await ms.graph(lambda x, check=check: (check(x), x * 2)[1])(x).numpy()


async def test_users_kernels_all_run_and_in_their_order(x):
    seen = []

    @ms.kernel(infer=lambda x, *, tag: x)
    def note(x, *, out, tag):
        seen.append(tag)
        out[...] = x

    other = x.device.stream()

    @ms.graph
    def function(x):
        note(ops.sort(ops.sort(x)), tag="first")
        same = note(x, tag="again") - note(x, tag="again")
        other.wait_stream(ms.current_stream())
        note(x, tag="last", stream=other)
        return same

    for _ in range(2):
        await function(x).numpy()
    assert (seen, function.recordings) == (["first", "again", "again", "last"] * 2, 1)
