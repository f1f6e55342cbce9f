"""The model: it embeds the last few characters, and guesses the next through one hidden layer."""

from typing import Self

import attrs
import numpy as np

import millstream as ms
from millstream import ops

CONTEXT = 8
EMBEDDING = 16
HIDDEN = 128
MOMENTUM = 0.9


@attrs.frozen(eq=False)
class Bucket:
    """Parameters that lie side by side, as do their gradients.

    One clean, one all-reduce and one update then cover them all.
    """

    values: ms.Buffer
    gradient: ms.Buffer
    velocity: ms.Buffer
    parameters: list[ms.Buffer]  # Views of `values`.
    gradients: list[ms.Buffer]  # Views of `gradient`.

    @classmethod
    def holding(cls, device: ms.Device, *initial: np.ndarray) -> Self:
        specs = [(array.shape, "float32") for array in initial]
        values, parameters = device.allocate_contiguous(specs)
        gradient, gradients = device.allocate_contiguous(specs)
        for parameter, array in zip(parameters, initial, strict=True):
            parameter[...] = array
        return cls(values, gradient, ops.zeros_like(values), parameters, gradients)

    def descend(self, rate: ms.Buffer) -> None:
        ops.add(self.velocity * MOMENTUM, self.gradient, out=self.velocity)
        ops.subtract(self.values, self.velocity * rate, out=self.values)


class Model:
    """One rank's copy. All ranks start from the same weights, and take the same steps."""

    def __init__(self, comm: ms.Communicator, symbols: int, total_batch: int) -> None:
        device, random = comm.device, np.random.default_rng(0)

        def linear(inputs: int, outputs: int, gain: float) -> Bucket:
            weights = random.normal(0, gain / inputs**0.5, (inputs, outputs))
            return Bucket.holding(device, weights, np.zeros(outputs))

        self.embedding = Bucket.holding(device, random.normal(size=(symbols, EMBEDDING)))
        self.hidden = linear(CONTEXT * EMBEDDING, HIDDEN, gain=1)
        self.output = linear(HIDDEN, symbols, gain=0.1)
        self._one_hot = ms.current_stream().upload(np.eye(symbols, dtype="float32"))
        self._comm = comm
        self._symbols = symbols
        self._total_batch = total_batch

    def forward(self, contexts: ms.Buffer) -> tuple[ms.Buffer, ms.Buffer, ms.Buffer]:
        """The input and the output of the hidden layer, and each symbol's log probability."""
        (table,) = self.embedding.parameters
        inputs = ops.take(table, contexts, axis=0).reshape(-1, CONTEXT * EMBEDDING)
        weights, bias = self.hidden.parameters
        features = ops.tanh(inputs @ weights + bias)
        weights, bias = self.output.parameters
        return inputs, features, ops.log_softmax(features @ weights + bias, axis=-1)

    # Left to itself, the graph would merge all-reduces this small into one, after the last.
    @ms.graph(skip=["buckets"])
    def step(self, contexts: ms.Buffer, targets: ms.Buffer, rate: ms.Buffer) -> ms.Buffer:
        """Learn from this rank's share of a batch. Returns its share of the batch's mean loss."""
        buckets = (self.output, self.hidden, self.embedding)
        ops.atomic_clean(*(bucket.gradient for bucket in buckets))
        inputs, features, log_probabilities = self.forward(contexts)
        truth = ops.take(self._one_hot, targets, axis=0)
        loss: ms.Buffer = ops.sum(log_probabilities * truth) / -self._total_batch

        error = (ops.exp(log_probabilities) - truth) / self._total_batch
        error = self._back_through(self.output, features, error) * (1 - features * features)
        error = self._back_through(self.hidden, inputs, error).reshape(-1, EMBEDDING)
        (table_gradient,) = self.embedding.gradients
        ops.scatter_add(error, contexts.reshape(-1), size=self._symbols, add_to=table_gradient)
        self._share(self.embedding)

        # No wait is spelt out: an update reads a gradient, and so comes after its all-reduce.
        for bucket in buckets:
            bucket.descend(rate)
        return loss

    def _back_through(self, layer: Bucket, inputs: ms.Buffer, error: ms.Buffer) -> ms.Buffer:
        """Add to a linear layer's gradients, and return the error of its inputs."""
        (weights, _), (weight_gradient, bias_gradient) = layer.parameters, layer.gradients
        weight_gradient += inputs.T @ error
        bias_gradient += ops.sum(error, axis=0)
        self._share(layer)
        return error @ weights.T

    def _share(self, bucket: Bucket) -> None:
        """Sum a bucket's gradients over the ranks.

        The graph puts this on a communication stream, so the backward pass goes on meanwhile.
        """
        self._comm.all_reduce(bucket.gradient, out=bucket.gradient)
