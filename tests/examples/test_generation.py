"""The token-streaming service, under a real server on loopback."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
import uvicorn

import millstream as ms
from generation.app import create_app, load_model
from support.control import PATIENCE

PROMPTS = {"The mill stream": 24, "Once upon a time, in a land far away, there": 9, "日本語の": 16}


@contextlib.contextmanager
def serving(model):
    server = uvicorn.Server(
        uvicorn.Config(create_app(lambda: model), log_level="warning", ws="none")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def generating(port, prompt, max_tokens):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    body = json.dumps({"prompt": prompt, "max_tokens": max_tokens})
    with contextlib.closing(connection):
        connection.request("POST", "/generate", body, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            yield response


def text_of(port, prompt, max_tokens):
    with generating(port, prompt, max_tokens) as response:
        *events, last = response.read().decode().removesuffix("\n\n").split("\n\n")
    assert last == "event: end\ndata: null"
    return "".join(json.loads(event.removeprefix("data: ")) for event in events)


@pytest.fixture(scope="module")
def model():
    try:
        with pytest.MonkeyPatch.context() as patch:
            # From the checkout, transformers would take our `kernels` for a library of that name.
            checkout = Path(__file__).parents[2]
            patch.setattr(
                sys,
                "path",
                [each for each in sys.path if Path(each).resolve() != checkout.resolve()],
            )
            return load_model()
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def test_clients_share_steps_and_each_gets_what_generate_gives(model, monkeypatch):
    def step(texts):
        sizes.append(len(texts))
        if len(sizes) == 5:
            model.keep_only(())  # As a new process has no caches.
        return really_step(texts)

    really_step, sizes = model.step, []
    monkeypatch.setattr(model, "step", step)
    with serving(model) as port, concurrent.futures.ThreadPoolExecutor(3) as clients:
        texts = list(clients.map(text_of, [port] * 3, PROMPTS, PROMPTS.values()))
        with generating(port, "word " * 700, 500) as response:
            assert response.status == 413
    for (prompt, count), text in zip(PROMPTS.items(), texts, strict=True):
        given = model._tokenizer(prompt, return_tensors="pt")
        [tokens] = model._network.generate(**given, max_new_tokens=count, do_sample=False)
        new = tokens[given.input_ids.shape[1] :]
        assert text == model._tokenizer.decode(new, skip_special_tokens=True).rstrip("\ufffd")
    assert max(sizes) > 1


class Patient:
    """Its second step lasts until it is told that nobody wants it."""

    def __init__(self):
        self.steps = []

    def encode(self, prompt, max_tokens):
        return prompt

    def keep_only(self, keys):
        self.kept = keys

    def step(self, texts):
        texts = [text.tokens for text in texts]
        self.steps.append(texts)
        deadline = time.monotonic() + PATIENCE
        while self.steps == [["leaver"]] * 2 and not ms.cancel_requested():
            assert time.monotonic() < deadline
            time.sleep(0)
        return texts


def test_a_client_that_leaves_costs_no_more_steps():
    model = Patient()
    with serving(model) as port:
        with generating(port, "leaver", 500) as response:
            assert response.readline() == b'data: "leaver"\n'
        assert text_of(port, "stayer", 3) == "stayer" * 3
    assert sum(texts.count("leaver") for texts in model.steps) <= 2
    assert len(model.kept) == 1
