"""How a whole job of `torch.distributed` starts and ends."""

import json
import os
import socket
import subprocess
import sys
import textwrap

import pytest
import trio

import millstream as ms
from support.ranks import LOOPBACK, torchrun
from support.settings import HAS_GPU, HAS_TORCH

pytestmark = pytest.mark.skipif(not HAS_TORCH, reason="PyTorch is not installed.")

# Processes that no launcher looks after, in a group of the program's own. They are forked, so that
# PyTorch is imported once.
FORKED = """
import os, signal, sys, time, traceback
import numpy as np, torch.distributed as dist, trio
from millstream import run_ranks
from millstream.scheduler.transports.remote import job

job.GRACE = 1.0

def process(worker, rank, size):
    store = dist.FileStore(os.path.join(sys.argv[1], worker.__name__), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    try:
        outcome = trio.run(lambda: run_ranks(worker, transport="torch", timeout=30))
    except Exception as error:
        outcome = " ".join(traceback.format_exception_only(error))
    with open(os.path.join(sys.argv[1], f"{worker.__name__}.{rank}"), "w") as file:
        file.write(str(outcome))

def run(worker, size):
    children = []
    for rank in range(size):
        if not (pid := os.fork()):
            try:
                signal.alarm(60)
                process(worker, rank, size)
            finally:
                os._exit(0)
        children.append(pid)
    for pid in children:
        os.waitpid(pid, 0)

async def alone(comm):
    return await comm.all_reduce(5).numpy()

async def killed_while_awaited(comm):
    await comm.barrier()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    await comm.barrier()

async def killed_while_moving(comm):
    if comm.rank == 1:
        type(comm._membership.transport.crossings)._start = lambda *_: os._exit(1)
    await comm.all_reduce(np.ones(1 << 20)).numpy()

run(alone, 1)
run(killed_while_awaited, 4)
run(killed_while_moving, 2)
"""


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forked")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    subprocess.run([sys.executable, "-c", FORKED, folder], env=environment, check=True)
    return lambda name: [path.read_text() for path in sorted(folder.glob(f"{name}.*"))]


def test_a_group_of_one(forked):
    assert forked("alone") == ["{0: array(5)}"]


@pytest.mark.parametrize(
    ("name", "size"), [("killed_while_awaited", 4), ("killed_while_moving", 2)]
)
def test_every_survivor_is_told_which_rank_has_died(forked, name, size):
    outcomes = forked(name)
    assert len(outcomes) == size - 1
    assert all("CollectiveError: The process of rank 1 has exited" in each for each in outcomes)


def test_the_demo_trains_under_torchrun_and_a_process_that_then_exits_fails_the_next_run(tmp_path):
    program = """
        import os, sys, trio
        import millstream as ms
        from millstream.cli import main

        async def meet(comm):
            await comm.barrier()

        os.chdir(sys.argv[1])
        assert main(["demo", "--steps", "60", "--json"]) == 0
        if os.environ["RANK"] == "0":
            try:
                trio.run(lambda: ms.run_ranks(meet, size=3, transport="torch"))
            except ms.UsageError as error:
                print(error, file=sys.stderr)
            trio.run(lambda: ms.run_ranks(meet, transport="torch"))
    """
    job = torchrun(2, "-c", textwrap.dedent(program), tmp_path)
    outcome = json.loads(job.stdout)
    assert outcome["last_loss"] < outcome["unigram_entropy"] < outcome["first_loss"]
    assert len(ms.load_trace(*tmp_path.glob("*.json")).summary().ranks) == 2
    assert job.returncode != 0
    assert "size=3, but this torch.distributed job has 2" in job.stderr
    assert "CollectiveError: The process of rank 1 has exited" in job.stderr


async def nothing(comm):
    pass


async def test_without_a_launcher_the_error_says_how_to_start(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for _ in range(2):
        with pytest.raises(ms.UsageError, match=r"MASTER_ADDR.*torchrun --nproc-per-node"):
            await ms.run_ranks(nothing, transport="torch")


async def test_without_pytorch_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ms.DeviceError, match=r"pip install 'millstream\[torch\]'"):
        await ms.run_ranks(nothing, transport="torch")


@pytest.mark.parametrize("rank", ["0", "1"])
async def test_waiting_for_a_rank_that_never_comes_ends_in_time_and_lets_the_loop_run(
    monkeypatch, rank
):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
    job = {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    turns = []

    async def tick():
        while True:
            turns.append(await trio.sleep(0.01))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick)
        with pytest.raises(ms.CollectiveError, match=r"has waited|Can't connect"):
            await ms.run_ranks(trio.sleep_forever, transport="torch", timeout=0.3)
        nursery.cancel_scope.cancel()
    assert turns


@pytest.mark.skipif(not HAS_GPU, reason="There is no GPU.")
def test_nccl_opens_on_cuda_and_reduces_among_one(monkeypatch):
    """A run of one rank needs no NCCL, and a second rank would need a second GPU."""
    import torch

    from millstream.scheduler.transports.pytorch import nccl

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", LOOPBACK)
    group = nccl.open_group(torch.distributed.HashStore(), 0, 1, 30)
    values = torch.full((1000,), 2.0, device="cuda")
    group.allreduce([values]).wait()
    assert values.mean().item() == 2
    group.shutdown()
