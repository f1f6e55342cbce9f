"""The transformer, in `ms.ops`."""

import numpy as np

import millstream as ms
from embeddings.packing import MOST_TEXTS, SHAPES
from millstream import ops


class Model:
    """The encoder on a device's own threads, with up to `lanes` batches at once."""

    def __init__(self, device, checkpoint, lanes):
        self.queue = device.queue("model", concurrency=lanes)
        self._encoder = Encoder(checkpoint, device.default_stream)

    async def warm_up(self):
        """Record the graph for every shape now, since recording holds up the event loop."""
        stream = self.queue.device.stream()
        for shape in SHAPES:
            stream.submit(self._encoder.embed, np.zeros((3, *shape), "int64")).cancel()
        await stream.device.synchronize()

    async def embed(self, planes):
        vectors = await self.queue.run(self._encoder.embed, planes)
        return await vectors.numpy()


class Encoder:
    def __init__(self, checkpoint, stream):
        self._config = checkpoint.config
        self._weights = {name: stream.upload(array) for name, array in checkpoint.weights.items()}
        self._numbers = stream.upload(np.arange(MOST_TEXTS)[:, None])

    @ms.graph(cache_size=len(SHAPES))
    def embed(self, planes):
        """A unit vector for each text of a packed batch, and zeros in the remaining rows."""
        ids, places, owners = planes
        words = self._weights["embeddings.word_embeddings.weight"]
        positions = self._weights["embeddings.position_embeddings.weight"]
        x = ops.take(words, ids, axis=0) + ops.take(positions, places, axis=0)
        x = self._norm("embeddings", x)

        same_text = owners[:, None, :, None] == owners[:, None, None, :]
        mask = ops.astype(~same_text, "float32") * -1e9
        for layer in range(self._config["num_hidden_layers"]):
            x = self._layer(f"encoder.layer.{layer}", x, mask)

        # The sum has the mean's direction, which is all that is left of it after normalizing.
        membership = ops.astype(self._numbers == owners.reshape(1, -1), "float32")
        sums = membership @ x.reshape(-1, x.shape[-1])
        return sums / ops.maximum(ops.sqrt(ops.sum(sums * sums, axis=1, keepdims=True)), 1e-12)

    def _layer(self, name, x, mask):
        rows, width, hidden = x.shape
        heads = self._config["num_attention_heads"]
        projected = self._linear(f"{name}.attention.self.all", x)
        query, key, value = projected.reshape(rows, width, 3, heads, -1).transpose(2, 0, 3, 1, 4)
        attended = ops.softmax(query @ key.swapaxes(2, 3) + mask) @ value
        attended = attended.swapaxes(1, 2).reshape(rows, width, hidden)
        x = x + self._linear(f"{name}.attention.output.dense", attended)
        x = self._norm(f"{name}.attention.output", x)

        inner = ops.gelu(self._linear(f"{name}.intermediate.dense", x))
        return self._norm(f"{name}.output", x + self._linear(f"{name}.output.dense", inner))

    def _linear(self, name, x):
        rows = x.reshape(-1, x.shape[-1])  # One large product is quicker than one for each text.
        y = rows @ self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]
        return y.reshape(*x.shape[:-1], -1)

    def _norm(self, name, x):
        weight, bias = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return ops.layer_norm(x, weight=weight, bias=bias, eps=self._config["layer_norm_eps"])
