"""The model on a thread of its own, or in a process, where a crash in it ends no client's text."""

import contextlib
import dataclasses
import uuid

import millstream as ms

# A step that all its clients have left may take this many seconds to end. That keeps its process,
# where stopping it would mean loading the model again.
GRACE = 30


@dataclasses.dataclass
class Text:
    """One client's text so far. It goes to the model and back at each step, so it is kept small."""

    tokens: list[int]
    start: int  # Where the prompt ends.
    sent: int = 0  # Characters.
    key: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


class Worker:
    def __init__(self, device, queue):
        self._queue = queue
        self._wanted = set()  # The keys of the texts that have a client.
        # Whoever is waiting for a token when the model is free shares its next step.
        self._step = device.stream("steps").batched(self._step_all, max_size=16, max_wait=0.002)

    @classmethod
    async def start(cls, device, load_model, own_process):
        if own_process:
            processes = ms.Processes(_load, (load_model,), grace=GRACE)
            queue = device.queue("model", concurrency=1, executor=processes)
            await _at_most_twice(queue.ready)
        else:
            queue = device.stream("model", pinned=True)
            await queue.run(_load, load_model)
        return cls(device, queue)

    async def begin(self, prompt, max_tokens):
        return await _at_most_twice(self._queue.run, _begin, prompt, max_tokens)

    async def extend(self, text, max_tokens):
        """Yields the new characters of each token. Once it is cancelled, it is in no more steps."""
        self._wanted.add(text.key)
        try:
            for _ in range(max_tokens):
                text, news = await self._step(text)
                if news is None:
                    break
                yield news
        finally:
            self._wanted.remove(text.key)

    async def _step_all(self, texts):
        return await _at_most_twice(self._queue.run, _step, texts, set(self._wanted))


async def _at_most_twice(call, *args):
    with contextlib.suppress(ms.WorkerDied):  # It may have been no fault of this call's.
        return await call(*args)
    return await call(*args)


# The rest runs where the model is.

_model = None


def _load(load_model):
    global _model
    _model = load_model()


def _begin(prompt, max_tokens):
    tokens = _model.encode(prompt, max_tokens)
    return Text(tokens, len(tokens))


def _step(texts, wanted):
    _model.keep_only(wanted)
    return list(zip(texts, _model.step(texts), strict=True))
