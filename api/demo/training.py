"""What each rank does."""

from collections.abc import Callable

import attrs
import numpy as np

import millstream as ms
from millstream.demo.corpus import Corpus
from millstream.demo.model import CONTEXT, Model

TOTAL_BATCH = 256
PEAK_RATE = 0.3
REPORT_EVERY = 20
QUEUED_TASKS = 6  # The host gets about three steps ahead of the compute stream.
TEMPERATURE = 0.8


@attrs.frozen
class TrainingResult:
    first_loss: float
    last_loss: float  # The mean of the last few steps'.
    sample: str


async def train(
    comm: ms.Communicator, corpus: Corpus, steps: int, report: Callable[[int, float], None]
) -> TrainingResult:
    """Train, calling `report` on rank 0 with the steps done and the latest loss."""
    device = comm.device
    copy, compute = device.stream("copy"), device.stream("compute")
    # Every rank draws the same batch and takes its own share, so any number of them learn alike.
    random = np.random.default_rng(1)
    with compute:
        model = Model(comm, len(corpus.alphabet), TOTAL_BATCH)
        losses = device.zeros(steps, "float32")
        for first in range(0, steps, REPORT_EVERY):
            last = min(first + REPORT_EVERY, steps)
            # These calls only queue work. The host runs ahead, as far as the throttle lets it.
            for step in range(first, last):
                starts = random.integers(len(corpus.ids), size=TOTAL_BATCH)
                batch = corpus.windows(np.array_split(starts, comm.size)[comm.rank], CONTEXT + 1)
                with ms.span(f"step {step}"):
                    contexts, targets = copy.upload(batch[:, :-1]), copy.upload(batch[:, -1])
                    rate = copy.upload(np.float32(PEAK_RATE * (1 - step / steps)))
                    losses[step] = model.step(contexts, targets, rate)
                await compute.throttle(QUEUED_TASKS)
            recent = await comm.all_reduce(losses[first:last], out=losses[first:last]).numpy()
            if comm.rank == 0:
                report(last, float(recent.mean()))
        history = await losses.numpy()
        sample = await generate(model, corpus) if comm.rank == 0 else ""
    tail = history[-max(1, min(REPORT_EVERY, steps // 10)) :]
    return TrainingResult(float(history[0]), float(tail.mean()), sample)


async def generate(model: Model, corpus: Corpus, length: int = 240) -> str:
    """Go on from the start of the text, one character at a time."""
    random = np.random.default_rng(2)
    ids = corpus.windows(np.zeros(1, "int64"), CONTEXT)[0].tolist()
    with ms.span("sample"):
        while len(ids) < length:
            *_, log_probabilities = model.forward(ms.current_stream().upload([ids[-CONTEXT:]]))
            (scores,) = await log_probabilities.numpy() / TEMPERATURE
            ids.append(int(np.argmax(scores + random.gumbel(size=len(scores)))))
    return "".join(corpus.alphabet[each] for each in ids)
