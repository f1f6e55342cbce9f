"""Train a PyTorch module data-parallel, all-reducing its gradients during the backward pass.

    python examples/data_parallel_pytorch.py

The ranks here are threads of one process. Each stage of the model has one bucket of gradients, and
one kernel for its part of the backward pass. A bucket is reduced on another stream as soon as its
kernel has ended, while the earlier stages are still computing theirs.
"""

import numpy as np
import torch
import trio
from torch import nn

import millstream as ms

PLACE = "cuda" if torch.cuda.is_available() else "cpu"
RATE = 0.1


def make_model():
    torch.manual_seed(0)  # Every rank starts from the same weights.
    return nn.Sequential(
        nn.Sequential(nn.Linear(16, 64), nn.Tanh()),
        nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()),
        nn.Linear(64, 1),
    )


def batches(rank, steps):
    rng = np.random.default_rng(rank)
    for _ in range(steps):
        rows = rng.normal(size=(32, 16)).astype("float32")
        yield rows, np.sin(rows[:, :1]) + rows[:, 1:2] * rows[:, 2:3]


class Stage:
    """A part of the model. Its weights and gradients are buffers, which orders their uses."""

    def __init__(self, module, device):
        self.module = module.to(PLACE)
        self.parameters = list(module.parameters())
        flat = nn.utils.parameters_to_vector(self.parameters).detach()
        nn.utils.vector_to_parameters(flat, self.parameters)  # They become views of it.
        self.weights = device.wrap(flat)
        self.bucket = device.empty(len(flat), "float32")
        *_, last = (each for each in module.modules() if isinstance(each, nn.Linear))

        def result(x, weights):
            return ms.Spec((x.shape[0], last.out_features), x.dtype)

        self.forward = ms.kernel(self._forward, name="forward", device="torch", infer=result)
        self.backward = ms.kernel(
            self._backward, name="backward", device="torch", infer=lambda x, *others: x
        )

    def _forward(self, x, weights):
        with torch.enable_grad():
            self.graph = x.requires_grad_(), self.module(x)
        return self.graph[1]

    def _backward(self, x, weights, slope, bucket):
        # Autograd reads `x` and the weights again, so they are operands of this kernel too.
        source, result = vars(self).pop("graph")
        earlier, *gradients = torch.autograd.grad(result, [source, *self.parameters], slope)
        torch.cat([each.reshape(-1) for each in gradients], out=bucket)
        return earlier


async def train(comm, model, steps):
    """Returns the loss of each step. The model has the trained weights."""
    device, losses = comm.device, []
    stages = [Stage(module, device) for module in model]
    reducing = device.stream("reducing")
    for rows, answers in batches(comm.rank, steps):
        values = [device.default_stream.upload(rows)]
        for stage in stages:
            values.append(stage.forward(values[-1], stage.weights))
        errors = values.pop() - answers
        slope = errors * (2 / answers.size)
        for stage in reversed(stages):
            slope = stage.backward(values.pop(), stage.weights, slope, ms.writes(stage.bucket))
            with reducing:
                comm.all_reduce(stage.bucket, op="mean", out=stage.bucket)
                stage.weights -= RATE * stage.bucket
        losses.append((errors * errors).mean())
        await device.default_stream.throttle(100)
    await device.synchronize()
    return [float(await loss.numpy()) for loss in losses]


async def main(size=2, steps=200):
    models = [make_model() for _ in range(size)]

    async def worker(comm):
        return await train(comm, models[comm.rank], steps)

    losses = (await ms.run_ranks(worker, size=size, device=f"torch:{PLACE}"))[0]
    print(f"The loss fell from {np.mean(losses[:10]):.3f} to {np.mean(losses[-10:]):.3f}.")


if __name__ == "__main__":
    trio.run(main)
