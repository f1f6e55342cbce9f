import subprocess
import sys
import time
from pathlib import Path

import data_parallel_pytorch as example
import torch

import millstream as ms
from support.control import PATIENCE

STEPS = 20

PEER = """
import sys, torch, torch.distributed as dist, data_parallel_pytorch as example
rank, folder, steps = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(example.make_model())
optimizer = torch.optim.SGD(model.parameters(), example.RATE)
for batch in example.batches(rank, steps):
    rows, answers = map(torch.from_numpy, batch)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(rows), answers).backward()
    optimizer.step()
torch.save(model.module.state_dict(), f"{folder}/{rank}.pt")
dist.barrier()
dist.destroy_process_group()
"""


async def trained(models, steps):
    async def worker(comm):
        await example.train(comm, models[comm.rank], steps)

    await ms.run_ranks(worker, size=2, device=f"torch:{example.PLACE}")
    return models


async def test_the_weights_are_those_of_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    peers = [
        subprocess.Popen(
            [sys.executable, "-c", PEER, str(rank), tmp_path, str(STEPS)],
            cwd=Path(example.__file__).parent,
        )
        for rank in range(2)
    ]
    try:
        models = await trained([example.make_model() for _ in range(2)], STEPS)
        assert [peer.wait(2 * PATIENCE) for peer in peers] == [0, 0]
    finally:
        for peer in peers:
            peer.kill()
    expected = torch.load(tmp_path / "0.pt")
    assert (expected["0.0.weight"] - example.make_model()[0][0].weight).abs().max() > 0.01
    for model in models:
        torch.testing.assert_close(model.cpu().state_dict(), expected)


async def test_a_bucket_is_reduced_before_the_backward_pass_has_ended():
    models = [example.make_model() for _ in range(2)]
    last_bias = models[0][-1].bias
    before = last_bias.item()

    def hold_up_the_first_stage(gradient):
        deadline = time.monotonic() + PATIENCE
        while last_bias.item() == before and time.monotonic() < deadline:
            time.sleep(0)
        seen.append(last_bias.item())

    seen = []
    models[0][0][0].weight.register_hook(hold_up_the_first_stage)
    await trained(models, 1)
    assert seen == [last_bias.item()] != [before]
