"""How attributes and a graph's arguments are kept and compared, and when caches let go of them."""

import argparse
import array
import collections
import contextvars
import dataclasses
import decimal
import gc
import inspect
import logging
import types
import weakref

import attrs
import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.kernels.values import Key, keep
from support import Hold


@dataclasses.dataclass(slots=True)
class Slotted:
    items: object


@attrs.define
class Forgetful:
    items: object

    def __getstate__(self):
        return {}


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Tagged(int):
    pass


def tagged(items):
    made = Tagged(1)
    made.items = items
    return made


def cyclic(items):
    made = types.SimpleNamespace(items=items)
    made.parent = made
    return made


def boxed(items):
    made = np.empty(1, object)
    made[0] = items
    return made


def key_of(value):
    key = Key()
    key.add(value)
    assert not key.unknown
    return tuple(key.items)


@pytest.mark.parametrize(
    "hold",
    [
        *(Slotted, Forgetful, tagged, cyclic, boxed, slice),
        lambda items: Dotted(items=items),
        lambda items: argparse.Namespace(items=items),
        lambda items: collections.deque([items], maxlen=3),
        lambda items: collections.defaultdict(list, items=items),
        lambda items: collections.ChainMap({"items": items}),
        lambda items: types.MappingProxyType({"items": items}),
        lambda items: {"items": items}.items(),
    ],
)
def test_a_holder_is_copied_and_compared_all_the_way_down(hold):
    assert len({key_of(hold([each])) for each in (1, 1.0, True, 0.0, -0.0, np.int64(1))}) == 6
    items = [np.zeros(2)]
    kept = keep(value := hold(items))
    items[0][0] = 1
    assert type(kept) is type(value)
    assert key_of(kept) == key_of(hold([np.zeros(2)])) != key_of(value)


@pytest.mark.parametrize(
    "make",
    [bytearray, lambda e: array.array("b", e), lambda e: memoryview(bytearray(e)), np.ma.array],
)
def test_raw_values_are_copied(make):
    kept = keep(value := make([1, 2]))
    value[0] = 5
    assert list(kept) == [1, 2]
    assert key_of(kept) == key_of(keep(make([1, 2]))) != key_of(keep(value))


def test_equal_values_differ_by_their_bits_and_sets_not_by_their_order():
    assert key_of(decimal.Decimal("1.0")) != key_of(decimal.Decimal("1.00"))
    assert key_of(np.ma.array([1], mask=True)) != key_of(np.ma.array([1], mask=False))
    assert key_of({1, 9}) == key_of({9, 1}) != key_of({1.0, 9})


def test_what_has_an_identity_stays_itself():
    log, rng = [], np.random.default_rng()
    kept = keep({"rng": rng, "note": log.append})
    kept["note"](1)
    assert kept["rng"] is rng and log == [1]
    assert key_of(log.append) == key_of(log.append) != key_of([1].append)


async def test_a_kernel_that_changes_its_attribute_spoils_no_later_launch():
    last = ms.kernel(lambda x, *, out, stack: out.fill(stack.pop()), infer=lambda x, *, stack: x)
    async with ms.open_device() as device:
        hold, stack = Hold(device.default_stream), collections.deque([1, 2])
        results = [last(np.zeros(()), stack=stack) for _ in range(2)]
        stack.clear()
        hold.release()
        assert [await each.numpy() for each in results] == [2, 2]


class Model:
    def __init__(self):
        self.itself = self
        self.kernel = ms.kernel(lambda x, *, out: self.forward(x, out=out), infer=lambda x: x)
        self.graph = ms.graph(lambda x: self.kernel(x))

    def forward(self, x, *, out):
        out[...] = x


@pytest.mark.parametrize("use", ["attribute", "method", "nested", "kernel", "graph"])
async def test_caches_serve_a_model_while_it_is_in_use_and_then_let_go(use):
    given = ms.kernel(lambda x, *, out, model: model.forward(x, out=out), infer=lambda x, model: x)
    bound = ms.kernel(lambda x, *, out, run: run(x, out=out), infer=lambda x, run: x)
    first = ms.kernel(lambda x, *, out, runs: runs[0][0](x, out=out), infer=lambda x, runs: x)
    call = {
        "nested": lambda x, model: first(x, runs=[(model.forward, model)]),
        "attribute": lambda x, model: given(x, model=model),
        "method": lambda x, model: bound(x, run=model.forward),
        "kernel": lambda x, model: model.kernel(x),
        "graph": lambda x, model: model.graph(x),
    }[use]
    async with ms.open_device() as device:
        x, model = device.zeros(1), Model()
        for _ in range(2):
            await call(x, model).numpy()
            gc.collect()
        assert device.statistics().plans.misses == 1
        alive, model = weakref.ref(model), None
        gc.collect()
        assert alive() is None
        assert device.statistics().plans.size == 0


@pytest.mark.parametrize("wrap", [lambda function: function, ms.graph], ids=["eager", "graph"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("cache", [False, True])
async def test_a_queued_launch_keeps_the_model_that_its_plan_holds_weakly(cache, dynamic, wrap):
    def launch(x):
        kernel = ms.kernel(
            lambda x, *, out, model: model.forward(x, out=out),
            infer=lambda x, model: x,
            cache=cache,
        )
        return kernel(x, model=Model())

    async with ms.open_device() as device:
        x, hold = device.default_stream.upload([1, 2]), Hold(device.default_stream)
        y = wrap(launch)(x[x > 0] if dynamic else x)
        gc.collect()
        hold.release()
        assert (await y.numpy()).tolist() == [1, 2]


async def test_a_plan_that_refers_to_a_model_keeps_it_only_while_it_is_cached():
    planned = ms.Kernel("planned", infer=lambda x, *, model: x)
    planned.planner()(lambda x, *, out, model: ms.Plan(model.forward))
    callbacks = list(gc.callbacks)
    async with ms.open_device() as device:
        device.plans.resize(2)
        models = weakref.WeakSet()
        for _ in range(5):
            models.add(model := Model())
            await planned(np.zeros(1), model=model).numpy()
        gc.collect()
        assert (len(models), gc.callbacks) == (2, callbacks)


async def test_caches_are_bounded_in_bytes_and_recordings_share_equal_arrays():
    table = np.zeros(5 << 20)
    first = ms.kernel(lambda x, *, out, table: out.fill(table[0]), infer=lambda x, *, table: x)
    async with ms.open_device() as device:
        for number in range(5):
            await first(np.zeros(1), table=np.full(10 << 17, number)).numpy()
        assert device.statistics().plans.size == 3
        for vary, recordings in (False, 2), (True, 3):

            @ms.graph
            def look_up(x, vary=vary):
                return ops.take(table + len(x) * vary, x)

            for length in (1, 2, 1):
                await look_up(np.zeros(length, "int64")).numpy()
            assert look_up.recordings == recordings


async def test_a_context_variable_that_the_function_sets_holds_for_its_steps():
    gain = contextvars.ContextVar("gain")
    scaled = ms.kernel(lambda x, *, out: np.multiply(x, gain.get(), out=out), infer=lambda x: x)

    @ms.graph
    def both(x):
        token = gain.set(10)
        inside = scaled(x)
        gain.reset(token)
        return inside + scaled(x)

    async with ms.open_device():
        for outside in (1, 2):
            gain.set(outside)
            assert await both(np.ones(())).numpy() == 10 + outside


async def test_a_graph_says_why_it_records_again_and_logs_once_if_that_is_always(caplog):
    @ms.graph(cache_size=2)
    def step(x, rate, model=None):
        return x * rate

    async with ms.open_device() as device:
        x = device.zeros(2)
        assert "again" not in step.explain(x, 1)
        assert "argument 'rate' was 1, and is 1.0" in step.explain(x, 1.0)
        assert "argument 'x' was float64[2], and is float64[1]" in step.explain(x[:1], 1.0)
        assert "cache_size=2" in step.explain(x, 1)
        with np.errstate(divide="raise"):
            assert "np.errstate was" in step.explain(x, 1)
        step(x, 1, Model())
        assert "'model' is another object" in step.explain(x, 1, Model())
        with caplog.at_level(logging.WARNING, "millstream"):
            for rate in range(60):
                step(x, rate // 2)
            assert not caplog.records
            for rate in range(60):
                step(x, -rate)
    (record,) = caplog.records
    assert "'step' records again" in record.message and "argument 'rate'" in record.message


@pytest.mark.parametrize("failed", [np.s_[::2, ::3], np.s_[1, 1:2], np.s_[2, 1:2]])
async def test_a_replay_heals_just_the_bytes_that_strided_writes_cover(failed):
    def refill(x):
        x[::2, ::3] = 1
        return x + 1

    async with ms.open_device(on_error=lambda error: None) as device:
        outcomes = []
        for run in (refill, ms.graph(refill)):
            x = device.zeros((6, 7))
            device.default_stream.submit(lambda _: 1 / 0, ms.writes(x[failed]))
            try:
                outcomes.append((await run(x).numpy()).tolist())
            except ZeroDivisionError:
                outcomes.append(None)
        assert outcomes[0] == outcomes[1]


async def test_a_returned_result_is_checked_and_copied_in_but_a_status_is_not():
    async with ms.open_device() as device:
        x = device.default_stream.upload([1.0, 2.0])
        total = ms.kernel(lambda x, *, out: float(x.sum()), infer=lambda x: ms.Spec(1, x.dtype))
        assert await total(x).numpy() == 3
        status = ms.kernel(lambda x, *, out: out.fill(7) or 0, infer=lambda x: x)
        assert (await status(x).numpy()).tolist() == [7, 7]
        for returned, message in [((x.shape, [1, 2]), "shape"), (([1j, 1j], None), "complex")]:
            wrong = ms.kernel(lambda x, *, out, value: value, infer=lambda x, *, value: (x, x))
            with pytest.raises(ms.MillstreamError, match=message):
                await wrong(x, value=returned)[0].numpy()


async def test_a_subclass_whose_meaning_would_be_lost_is_refused():
    class Metres(np.ndarray):
        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    masked = np.ma.masked_less([1.0, -1.0], 0)
    async with ms.open_device() as device:
        for take in (device.wrap, ops.sum, lambda each: ops.sum([each, each])):
            with pytest.raises(ms.DTypeError, match="filled"):
                take(masked)
        with pytest.raises(ms.DTypeError, match="filled"):
            await ms.kernel(lambda x: np.ma.masked_less(x, 0))(masked.data).numpy()
        assert await ops.sum(np.ma.array([1.0, 2.0])).numpy() == 3
        with pytest.raises(ms.DTypeError, match="Metres"):
            ops.sum(np.ones(2).view(Metres))


def test_a_graph_shows_the_signature_of_its_function():
    class Layer:
        @ms.graph
        def step(self, x, *, rate=1.0):
            pass

    assert str(inspect.signature(Layer.step)) == "(self, x, *, rate=1.0)"
    assert str(inspect.signature(Layer().step)) == "(x, *, rate=1.0)"
