"""The main script's functions and globals in a worker process."""

import importlib.util
import re
import textwrap

import pytest

from support.processes import run_script

SCRIPT = """
    import asyncio, concurrent.futures, dataclasses, enum, functools, multiprocessing, sqlite3, sys
    import types, attrs, millstream as ms

    MISSING, calls, table, rate = object(), 0, {"a": 1}, 1
    config = types.ModuleType("config")
    database = sqlite3.connect(":memory:")  # It can't be pickled, and a worker makes its own.

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Row:
        colour: Colour = Colour.RED
        def scaled(self): return rate
        @functools.cached_property
        def word(self): return self.colour.name

    @attrs.define
    class Box:
        items: list = attrs.Factory(list)

    @functools.cache
    def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)

    class Service:
        made, weights = 0, None
        def __init__(self): Service.made += 1
        def predict(self): return self.loaded, Service.weights, Service.made

    service = Service()

    def connect():
        service.loaded = Service.weights = True
        global database
        database = sqlite3.connect(":memory:")
        globals()["rate"] = 5

    def count():
        global calls
        calls += 1
        table["seen"] = table.get("seen", 0) + 1
        return calls, table["seen"], table["a"], database.execute("select 1").fetchone()[0]

    def given(value=MISSING): return value is not MISSING
    def cached(): return fib(30), fib.cache_info().misses
    def read(): return config.rate, concurrent.futures.Future.__name__, rate

    async def main():
        global calls, rate
        async with ms.open_device() as device:
            run = device.queue(concurrency=1, executor=ms.Processes(connect)).run
            assert [await run(count) for _ in range(2)] == [(1, 1, 1, 1), (2, 2, 1, 1)]
            calls = 10
            assert await run(count) == (11, 3, 1, 1)
            table["a"] = 2
            assert await run(lambda: count()) == (12, 1, 2, 1)
            assert [await run(given, *args) for args in ((), (), (1,))] == [False, False, True]
            assert [await run(cached) for _ in range(2)] == [(832040, 31)] * 2
            for config.rate in (1, 2):
                assert await run(read) == (config.rate, "Future", 5)
            assert await run(service.predict) == (True, True, 1)
            assert await run(lambda _: service.predict(), Service()) == (True, True, 2)
            assert await run(lambda: MISSING) is MISSING
            factory = await run(lambda: dataclasses.fields(Row)[0].default_factory)
            assert factory is dataclasses.MISSING
            assert await run(lambda: Row().word) == "RED"
            rate = 6
            assert await run(Row.scaled, Row()) == 6
            assert await run(lambda: (Row(), Box([1]))) == (Row(), Box([1]))
            try:
                await device.queue(concurrency=1, executor="process").run(count)
            except ms.DTypeError as error:
                print("global 'database'" in str(error))

    def serve(): asyncio.run(main())

    if __name__ == "__main__":
        START
"""


@pytest.mark.parametrize(
    "start",
    [
        "serve()",
        "p = multiprocessing.get_context('spawn').Process(target=serve); p.start(); p.join()",
    ],
    ids=["itself", "spawned"],
)
def test_a_scripts_functions_share_one_namespace_that_follows_the_parents_changes(tmp_path, start):
    assert run_script(tmp_path, SCRIPT.replace("START", start)) == "True\n"


def test_a_global_may_grow_while_it_is_being_sent(tmp_path):
    source = """
        import asyncio, millstream as ms

        class Grows:
            def __reduce__(self):  # As the loop might, at this very moment.
                table[len(table)] = None
                return int, ()

        table = {"first": Grows(), "last": 1}
        print(asyncio.run(ms.to_process(lambda: table["last"])))
    """
    assert run_script(tmp_path, source) == "1\n"


SHARING = """
    import asyncio, itertools, numpy as np, millstream as ms

    class Holder:
        def __init__(self, items): self.items = items

    class Slim:
        def __init__(self, items): self.items, self.size = items, 1
        def __getstate__(self): return {"items": self.items}

    def make():
        global listed, held, nested, slim, Kind, defaulted
        listed = [np.zeros(20_000)]
        held, nested, slim = Holder(listed), {"deep": [(listed,)], "step": 0}, Slim(listed)
        class Kind: items, step = listed, 0
        def defaulted(items=listed): return items

    WAYS = [
        lambda: listed, lambda: held.items, lambda: nested["deep"][0][0], lambda: slim.items,
        lambda: Kind.items, lambda: defaulted(),
    ]

    def add(way):
        way().append(None)
        way()[0][0] += 1
        return len(way()) - 1, way()[0][0]

    async def main():
        for first in range(len(WAYS)):
            make()
            run = ms.default_device().queue(concurrency=1, executor="process").run
            ways, count = WAYS[first:] + WAYS[:first], itertools.count(1)
            for way in ways:
                assert await run(add, way) == (next(count),) * 2

            # What is around the shared list changes, and is sent again.
            nested["step"] = Kind.step = held.step = 1
            for way in ways:
                assert await run(add, way) == (next(count),) * 2

            # The list itself changes, and replaces the worker's in all of them.
            listed[0][1], count = 1, itertools.count(1)
            for way in ways:
                assert await run(add, way) == (next(count),) * 2

    asyncio.run(main())
    print("shared")
"""


@pytest.mark.parametrize("flags", [(), ("-m", "cProfile", "-o", "profile")], ids=["", "profiled"])
def test_globals_that_share_an_object_share_it_in_whatever_order_they_are_sent(tmp_path, flags):
    assert run_script(tmp_path, SHARING, *flags) == "shared\n"


CELLS = """
    import argparse, enum, functools, itertools, threading, weakref, numpy as np, millstream as ms

    pool = ms.Executor(1, executor="process")
    def run(function, *args): return pool.submit(function, *args).result()
"""

CASES = {
    "a part is replaced by an equal one": """
        items = []
        first, second = {"items": items}, [items]
        run(lambda: first["items"].append(1))
        assert run(lambda: second) == [[1]]
        second[0] = []
        assert run(lambda: (first, second)) == ({"items": [1]}, [[]])
    """,
    "a global is bound to an equal object": """
        raw = np.ones(3)
        run(lambda: raw.fill(2))
        work = raw
        assert run(lambda: work.sum()) == 6
        work = raw.copy()
        assert run(lambda: (raw.sum(), work.sum())) == (6, 3)
        work = raw
        assert run(lambda: work is raw)
    """,
    "a function that a global holds is defined again": """
        for scale in (1, 2):
            @functools.cache
            def price(n, scale=scale): return n * scale
            steps = [price]
            assert run(lambda: steps[0](10)) == run(price, 10) == 10 * scale
        price.__wrapped__.__defaults__ = (3,)
        assert run(price, 11) == run(lambda: steps[0](11)) == 33
    """,
    "the class of a global is defined again": """
        for number in (1, 2):
            class Model:
                version = number
            class Mode(enum.Enum):
                A = 1
            model, mode = Model(), Mode.A
            assert run(lambda: (model.version, mode is Mode.A)) == (number, True)
        both = {mode: model}
        assert run(lambda: both[Mode.A] is model and isinstance(model, Model))
    """,
    "one global of several fails to load": """
        class Broken:
            def __reduce__(self): return divmod, (1, 0)
        config, last = {"file": "first"}, Broken()
        def read(): return config, last
        assert pool.submit(read).exception()
        config["file"], last = "second", None
        assert run(read) == ({"file": "second"}, None)
    """,
    "an object is picked out of a global that has been sent": """
        first = {"items": [], "options": argparse.Namespace(n=1)}
        run(lambda: first["items"].append(1) or setattr(first["options"], "n", 2))
        second, options = [first["items"]], vars(first["options"])
        assert run(lambda: (second, options)) == ([[1]], {"n": 2})
    """,
    "a class has its own idea of its attributes": """
        class Slim:
            __slots__ = ()
            __dict__ = property(lambda self: {})
        slim = Slim()
        assert run(lambda: vars(slim)) == {}
    """,
    "closures share a variable": """
        def counter():
            count = 0
            def add():
                nonlocal count
                count += 1
            return add, lambda: count
        step, read = counter()
        run(lambda: step())
        assert run(lambda: read()) == 1
        assert run(lambda add, get: add() or get(), *counter()) == 1
    """,
    "an array and its views, in either order": """
        for dtype, size, order in itertools.product(("f4", "M8[s]", object), (4, 200), (1, -1)):
            whole = np.zeros((size, size), dtype, "F")
            column, corner = whole[::-1, 1], whole[1:, 1:].T
            ways = [lambda: (whole, (1, 1)), lambda: (column, -2), lambda: (corner, (0, 0))]
            def add(way):
                array, index = way()
                array[index] += np.timedelta64(1, "s") if array.dtype.kind == "M" else 1
                return int(np.asarray(array[index]).astype(int))
            assert [run(add, way) for way in ways[::order]] == [1, 2, 3]
    """,
    "a small slice of a huge array goes without the rest": """
        huge = np.zeros(1 << 24)
        sample = huge[:3]
        assert run(lambda: (sample.sum(), np.asarray(sample.base).nbytes < 99)) == (0, True)
        for write in (lambda: sample.fill(1), lambda: huge.fill(1)):
            assert "`.copy()`" in pool.submit(write).exception().__notes__[0]
        huge = np.zeros(1 << 24)
        run(lambda: huge.fill(1))
        sample = huge[:3]
        assert run(lambda: sample.sum()) == 3
    """,
    "a model and its optimizer are sent in different calls": """
        import torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        run(lambda: model(torch.ones(1)).backward())
        run(lambda: optimizer.step())
        assert abs(run(lambda: model.bias.item()) - (model.bias.item() - 1)) < 1e-6
    """,
    "frames keep apart what they copy on writing": """
        import pandas as pd
        def fix(raw, clean):
            clean.loc[0, ["name", "size"]] = "b", 9
            return raw.loc[0].tolist()
        for is_sent_first in (False, True):
            raw = pd.DataFrame({"name": pd.Categorical(["a", "b"]), "size": [1, 2]})
            if is_sent_first:
                run(lambda: len(raw))
            clean = raw.assign(more=1)
            assert run(lambda: fix(raw, clean)) == run(fix, raw, clean) == ["a", 1]
    """,
    "what a pickle leaves out is not sent": """
        class Guarded:
            def __getstate__(self): return {}
        guarded, lock = Guarded(), threading.Lock()
        guarded.lock = lock
        assert run(lambda: vars(guarded)) == {}
    """,
    "what is replaced is freed": """
        def watch():
            global seen
            seen = weakref.ref(data["raw"])
        data = {"raw": np.ones(10)}
        run(watch)
        data = {}
        assert run(lambda: (data, seen())) == ({}, None)
    """,
    "globals are deleted": """
        def read(is_first): return first if is_first else never_defined
        first = []
        assert run(read, True) == []
        del first
        assert isinstance(pool.submit(read, True).exception(), NameError)
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_a_worker_follows_a_notebooks_cells(tmp_path, case):
    for library in re.findall(r"import (\w+)", CASES[case]):
        if importlib.util.find_spec(library) is None:
            pytest.skip(f"It needs {library}.")
    cells = textwrap.dedent(CELLS) + textwrap.dedent(CASES[case])
    assert run_script(tmp_path, f"{cells}print('done')") == "done\n"
