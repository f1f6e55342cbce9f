"""The main script's functions and globals in a worker process."""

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


def test_globals_share_only_what_they_share_now(tmp_path):
    source = """
        import asyncio, millstream as ms

        async def main():
            global first, second, third
            run = ms.default_device().queue(concurrency=1, executor="process").run
            first = {"items": []}
            await run(lambda: first["items"].append("the worker's"))

            second = [first["items"]]
            first["items"] = []  # It is as it was, with another list.
            second[0].append("the parent's")
            print(await run(lambda: (first, second)))

            first = {"items": []}  # And again, as when a notebook's cell is run twice.
            third = [first["items"]]
            print(await run(lambda: third))

        asyncio.run(main())
    """
    assert run_script(tmp_path, source).splitlines() == [
        str(({"items": ["the worker's"]}, [["the parent's"]])),
        str([["the worker's"]]),
    ]
