"""The service as a user starts it, with the real model, over loopback."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import millstream as ms
from embeddings import checkpoint
from embeddings.model import Encoder, Model
from embeddings.packing import SHAPES
from support.control import PATIENCE

SCRIPT = Path(checkpoint.__file__).parent.parent / "serve_embeddings.py"
TEXTS = [
    "A mill stream turns the wheel.",
    "",
    "Ünïcödé, 漢字 and 🙂 [SEP] too",
    "word " * 254,
    "The quick brown fox jumps over the lazy dog. " * 9,
    *(f"Sentence {number} " + "goes on and " * number + "ends." for number in range(0, 24, 2)),
]

REFERENCE = """
import json, sys, torch, transformers
name, texts = json.load(sys.stdin)
batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
with torch.no_grad():
    states = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state
mask = batch["attention_mask"][..., None]
print(torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1)).tolist())
"""


@pytest.fixture(scope="module")
def model():
    try:
        checkpoint.fetch(checkpoint.DEFAULT_MODEL)
    except checkpoint.Unavailable as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    return checkpoint.DEFAULT_MODEL


@pytest.fixture(scope="module")
def expected(model, tmp_path_factory):
    run = subprocess.run(
        [sys.executable, "-c", REFERENCE],
        input=json.dumps([model, TEXTS]),
        cwd=tmp_path_factory.mktemp("reference"),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return np.array(json.loads(run.stdout))


class Client:
    def __init__(self, port):
        self._port = port

    def send(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=100)
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body))
        return contextlib.closing(connection)

    def fetch(self, path, body=None):
        with self.send(path, body) as connection, connection.getresponse() as response:
            return response.status, response.read()

    def embed(self, *texts):
        status, body = self.fetch("/embed", {"texts": texts})
        assert status == 200, body
        return np.array(json.loads(body)["embeddings"])

    def counts_once(self, condition, part="service"):
        deadline = time.monotonic() + PATIENCE
        while not condition(counts := json.loads(self.fetch("/metrics")[1])[part]):
            assert time.monotonic() < deadline, counts
        return counts


@contextlib.contextmanager
def served(log, *options):
    """The block is to have the service end."""
    command = [sys.executable, SCRIPT, "--port", "0", *options]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            address = process.stdout.readline()
            assert address.startswith("Serving on http://127.0.0.1:"), log.read_text()
            client = Client(int(address.rpartition(":")[2]))
            assert client.fetch("/health")[0] == 200
            yield client, process
            # Once it has shut down, uvicorn raises SIGTERM again.
            assert process.wait(PATIENCE) in (0, -signal.SIGTERM), log.read_text()
        finally:
            process.kill()
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module", params=["uvicorn", "hypercorn"])
def client(request, model, tmp_path_factory):
    log = tmp_path_factory.mktemp("service") / "log"
    with served(log, "--server", request.param, "--max-pending", "64") as (client, process):
        yield client
        process.send_signal(signal.SIGINT)


def test_worker_processes_outlast_timeouts_a_kill_and_a_supervisors_sigterm(
    model, expected, tmp_path
):
    long = ["word " * 254] * 6

    def impatient(number):
        return client.fetch("/embed", {"texts": long, "timeout": 0.002 * (number + 1)})[0]

    def workers():
        return {each.pid for each in psutil.Process(process.pid).children()}

    with (
        served(tmp_path / "log", "--processes", "--lanes", "2") as (client, process),
        concurrent.futures.ThreadPoolExecutor(4) as pool,
    ):
        warm = workers()
        assert len(warm) == 2
        assert 504 in set(pool.map(impatient, range(20))) <= {200, 504}
        np.testing.assert_allclose(client.embed(*TEXTS), expected, rtol=0, atol=1e-4)
        assert workers() == warm

        answers = [pool.submit(client.embed, *long) for _ in range(3)]
        client.counts_once(lambda counts: counts["running"] == 2, "model")
        os.kill(warm.pop(), signal.SIGKILL)
        assert [each.result().shape for each in answers] == [(6, 384)] * 3
        assert client.counts_once(lambda counts: counts["restarts"], "model")["failed"] <= 1

        answers = [pool.submit(client.embed, *long) for _ in range(3)]
        client.counts_once(lambda counts: counts["pending_texts"] == 18)
        last = workers()
        for pid in (*last, process.pid):
            os.kill(pid, signal.SIGTERM)
        assert [each.result().shape for each in answers] == [(6, 384)] * 3
    assert len(last) == 2 and not any(map(psutil.pid_exists, last))


def test_embeddings_match_the_transformers_library_however_they_are_batched(client, expected):
    np.testing.assert_allclose(client.embed(*TEXTS), expected, rtol=0, atol=1e-4)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        singles = np.concatenate(list(pool.map(client.embed, TEXTS)))
    np.testing.assert_allclose(singles, expected, rtol=0, atol=1e-4)


async def test_each_shape_is_recorded_once_as_the_service_warms_up(model):
    before = Encoder.embed.recordings
    async with ms.open_device() as device:
        running = Model(device, checkpoint.load(model), lanes=2)
        await running.warm_up()
        for shape in 2 * list(SHAPES)[:3]:
            await running.embed(np.zeros((3, *shape), "int64"))
    assert Encoder.embed.recordings - before == len(SHAPES)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(checkpoint.Unavailable, match=r"lacks config\.json"):
        checkpoint.load(tmp_path)


def test_oversized_input_is_refused(client):
    status, body = client.fetch("/embed", {"texts": ["fine", "word " * 255]})
    assert status == 413 and b"Text 1 has 257 tokens" in body


def test_a_client_that_fills_the_service_and_leaves_makes_room_again(client):
    before = client.counts_once(lambda counts: counts["pending_texts"] == 0)
    with client.send("/embed", {"texts": ["word " * 254] * 64}):
        client.counts_once(lambda counts: counts["batches"] > before["batches"])
        assert client.fetch("/embed", {"texts": ["one more"]})[0] == 503
    assert client.counts_once(lambda counts: counts["pending_texts"] == 0)["dropped_texts"] > 0
    assert client.embed("one more").shape == (1, 384)


def test_the_timeline_is_a_page(client):
    client.embed("Something to draw.")
    # The batch of a client that has left may still be running.
    client.counts_once(lambda counts: counts["tasks"]["unfinished"] == 0, "device")
    status, page = client.fetch("/timeline?seconds=2")
    assert status == 200 and page.lower().startswith(b"<!doctype html")
    assert b'"unfinished":[]' in page
    assert [client.fetch(f"/timeline?seconds={each}")[0] for each in ("0", "nan", "x")] == [400] * 3
