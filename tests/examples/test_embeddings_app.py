"""The service's handling of requests, over a stand-in for the model that the test can stall."""

import contextlib
import json

import anyio
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import millstream as ms
from embeddings.app import MOST_BODY_BYTES, Settings, create_app
from embeddings.packing import MOST_TEXTS, MOST_TOKENS, SHAPES, pack
from support import eventually, on_each_loop


class CountingEngine:
    """A text's tokens are the lengths of its words, and its vector is their sum."""

    def __init__(self, device):
        self.device = device
        self.batches = []
        self.go = anyio.Event()

    async def tokenize(self, texts):
        return [[0, *map(len, text.split())] for text in texts]

    async def embed(self, planes):
        ids, _, owners = planes
        sums = [int(ids[owners == number].sum()) for number in range(owners.max() + 1)]
        self.batches.append(sums)
        await self.go.wait()
        if 13 in sums:
            raise MemoryError
        return np.array(sums)[:, None]

    def statistics(self):
        return {}


class Call:
    """One request, made straight through ASGI."""

    status = None
    error = None

    def __init__(self, body, method="POST", path="/embed"):
        self._body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._scope = {"type": "http", "method": method, "path": path, "headers": []}
        self.leave = anyio.Event()

    async def make(self, app):
        try:
            await app(self._scope, self._receive, self._send)
        except Exception as error:
            self.error = error
        return self

    async def _receive(self):
        if self._body is None:
            await self.leave.wait()
            return {"type": "http.disconnect"}
        body, self._body = self._body, None
        return {"type": "http.request", "body": body}

    async def _send(self, message):
        if "status" in message:
            self.status, self.headers = message["status"], dict(message["headers"])
        elif self.headers.get(b"content-type") == b"application/json":
            self.json = json.loads(message["body"])


class Harness:
    def __init__(self, app, engine, group):
        self.app, self.engine, self._group = app, engine, group

    async def counts(self):
        return (await Call(b"", "GET", "/metrics").make(self.app)).json["service"]

    async def start(self, *texts):
        """Returns once the request's texts are waiting for a batch, or are in one."""
        call = Call({"texts": texts})
        self._group.start_soon(call.make, self.app)
        await anyio.wait_all_tasks_blocked()
        return call


@contextlib.asynccontextmanager
async def service(**options):
    async with ms.open_device() as device:
        engine = CountingEngine(device)
        app = create_app(Settings(lanes=1, **options), lambda _: contextlib.nullcontext(engine))
        async with app.router.lifespan_context(app), anyio.create_task_group() as group:
            yield Harness(app, engine, group)
            engine.go.set()


@on_each_loop
async def test_what_arrives_while_the_lane_is_busy_shares_the_next_batch():
    async with service() as harness:
        calls = [await harness.start(*texts) for texts in (["a"], ["bb", "c c c"], ["dddd"])]
    assert list(map(sorted, harness.engine.batches)) == [[1], [2, 3, 4]]
    assert [call.json["embeddings"] for call in calls] == [[[1]], [[2], [3]], [[4]]]


@on_each_loop
async def test_a_request_larger_than_a_batch_gets_its_vectors_in_order():
    lengths = [200, 1, 255, 90, 0, 200, 30, 255]
    async with service() as harness:
        call = await harness.start(*("a " * length for length in lengths))
    assert len(harness.engine.batches) > 1
    assert call.json["embeddings"] == [[length] for length in lengths]


@on_each_loop
async def test_the_texts_of_a_client_that_left_are_never_run():
    async with service() as harness:
        running, gone, patient = [await harness.start(text) for text in ("a", "bb", "ccc")]
        running.leave.set()
        gone.leave.set()
        await eventually(lambda: running.status and gone.status)
        counts = await harness.counts()
        assert (counts["dropped_texts"], counts["pending_texts"]) == (1, 1)
    assert harness.engine.batches == [[1], [3]]
    assert patient.json["embeddings"] == [[3]]


@on_each_loop
async def test_overload_is_refused_with_503_and_then_passes():
    async with service(max_pending=3) as harness:
        admitted = [await harness.start("a"), await harness.start("b", "c")]
        refused = await harness.start("d")
        assert (refused.status, refused.headers[b"retry-after"]) == (503, b"1")
        assert (await harness.start(*"abcd")).status == 413
        harness.engine.go.set()
        await eventually(lambda: all(call.status for call in admitted))
        admitted.append(await harness.start("d"))
    assert [call.status for call in admitted] == [200] * 3


BAD = [
    (400, b""),
    (400, b"{"),
    (400, b'{"texts": ["\xff"]}'),
    (400, b'{"texts": ["\\ud800"]}'),
    (400, b'{"texts": ' + b"[" * 50_000),
    (400, {"texts": "one"}),
    (400, {"texts": []}),
    (400, {"texts": [1]}),
    (400, {"text": ["one"]}),
    (413, {"texts": ["a"] * 65}),
    (413, {"texts": ["a", "a " * MOST_TOKENS]}),
    (413, {"texts": ["a" * MOST_BODY_BYTES]}),
]


@on_each_loop
async def test_bad_input_is_refused_without_touching_other_requests():
    async with service() as harness:
        good = [await harness.start("a"), await harness.start("bb")]
        for status, body in BAD:
            call = await Call(body).make(harness.app)
            assert (call.status, call.error) == (status, None), body
            assert call.json["error"]
        assert (await harness.counts())["pending_texts"] == 2
    assert harness.engine.batches == [[1], [2]]
    assert [call.status for call in good] == [200, 200]


@on_each_loop
async def test_a_batch_that_fails_fails_only_its_own_requests():
    async with service() as harness:
        unlucky, later = await harness.start("a" * 13), await harness.start("a")
    assert (unlucky.status, later.status) == (500, 200)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 40) | st.integers(1, MOST_TOKENS), min_size=1, max_size=80))
def test_packing_takes_the_oldest_text_keeps_each_whole_and_uses_known_shapes(lengths):
    texts = [list(range(number, number + length)) for number, length in enumerate(lengths)]
    taken, (ids, places, owners) = pack(texts)
    assert taken[0] == 0 and len(taken) <= MOST_TEXTS
    assert ids.shape in SHAPES
    assert owners.max() == len(taken) - 1
    for number, position in enumerate(taken):
        assert ids[owners == number].tolist() == texts[position]
        assert places[owners == number].tolist() == list(range(lengths[position]))
        assert (owners == number).any(axis=1).sum() == 1


@on_each_loop
async def test_a_request_that_takes_longer_than_it_may_is_told_so():
    async with service() as harness:
        call = await Call({"texts": ["a"], "timeout": 0.001}).make(harness.app)
        counts = await harness.counts()
    assert (call.status, counts["timed_out_requests"], counts["pending_texts"]) == (504, 1, 0)
