"""The demo's training step, as a graph, beside the same step in plain NumPy."""

import numpy as np
from harness import speedup
from threadpoolctl import threadpool_limits

import millstream as ms
from millstream.demo.corpus import Corpus, default_text
from millstream.demo.model import CONTEXT, EMBEDDING, MOMENTUM, Model
from millstream.demo.training import TOTAL_BATCH

STEPS = 20
RATE = np.float32(0.05)


class NumPyModel:
    def __init__(self, parameters):
        self.parameters = parameters
        self.velocities = [np.zeros_like(each) for each in parameters]
        self.one_hot = np.eye(len(parameters[0]), dtype="float32")

    def step(self, contexts, targets):
        table, hidden_weights, hidden_bias, weights, bias = self.parameters
        inputs = table[contexts].reshape(-1, CONTEXT * EMBEDDING)
        features = np.tanh(inputs @ hidden_weights + hidden_bias)
        scores = features @ weights + bias
        scores -= scores.max(axis=-1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(axis=-1, keepdims=True))
        truth = self.one_hot[targets]
        loss = (scores * truth).sum() / -TOTAL_BATCH

        error = (np.exp(scores) - truth) / TOTAL_BATCH
        inner = error @ weights.T * (1 - features * features)
        table_gradient = np.zeros_like(table)
        rows = (inner @ hidden_weights.T).reshape(-1, EMBEDDING)
        np.add.at(table_gradient, contexts.ravel(), rows)
        gradients = table_gradient, inputs.T @ inner, inner.sum(0), features.T @ error, error.sum(0)
        for parameter, velocity, gradient in zip(
            self.parameters, self.velocities, gradients, strict=True
        ):
            velocity *= MOMENTUM
            velocity += gradient
            parameter -= velocity * RATE
        return loss


async def compare(comm):
    corpus = Corpus.of(default_text())
    starts = np.random.default_rng(0).integers(len(corpus.ids), size=TOTAL_BATCH)
    batch = corpus.windows(starts, CONTEXT + 1)
    arrays = batch[:, :-1].copy(), batch[:, -1].copy()
    buffers = [comm.device.default_stream.upload(each) for each in (*arrays, RATE)]
    model = Model(comm, len(corpus.alphabet), TOTAL_BATCH)
    buckets = model.embedding, model.hidden, model.output
    plain = NumPyModel([await each.numpy() for bucket in buckets for each in bucket.parameters])

    async def ours():
        for _ in range(STEPS):
            loss = model.step(*buffers)
        return await loss.numpy()

    def peer():
        for _ in range(STEPS):
            loss = plain.step(*arrays)
        return loss

    np.testing.assert_allclose(await ours(), peer(), rtol=1e-4)
    work = "the demo's step as a graph, on one rank"
    return await speedup(work, ours, peer, peer_name="NumPy", floor=1.3, per=STEPS)


async def rows():
    with threadpool_limits(1):
        yield (await ms.run_ranks(compare, size=1))[0]
