"""All-reduce of float32 on two ranks, beside MPICH through plain mpi4py, and PyTorch's Gloo.

The rivals need two processes, so all three take turns inside one MPI job, which is this file too.
Each call is awaited before the next is made, and writes into an output that already exists.
"""

import json
import os
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import attrs
import numpy as np
import trio
from harness import Row, duration, interleave, median_round, speedup

import millstream as ms

KB, MB = 1 << 10, 1 << 20
CALLS = {KB: 200, MB: 30, 64 * MB: 2}  # In one round.
NAMES = {KB: "1 KB", MB: "1 MB", 64 * MB: "64 MB"}
ROUNDS = 9


async def rows():
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    interfaces = dict.fromkeys(["GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES", "FI_TCP_IFACE"], loopback)
    mpiexec = Path(sysconfig.get_path("scripts")) / "mpiexec"
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, "-m", "mpi4py", __file__, folder]  # It aborts on an exception.
        command = [mpiexec, "-iface", loopback, "-n", "2", *program]
        await trio.run_process(command, env=os.environ | interfaces)
        for fields in json.loads(Path(folder, "rows").read_text()):
            yield Row(**fields)
    yield await idle_share("in one process", size=2)
    yield await scaling()


async def reduce_repeatedly(comm, nbytes, calls):
    """Returns the seconds that the calls took, after one like them, as for the rivals."""
    stream = comm.device.default_stream
    x = stream.upload(np.ones(nbytes // 4, "float32"))
    out = comm.device.empty(x.shape, x.dtype)

    async def reduce(times):
        for _ in range(times):
            await stream.submit(comm.all_reduce, x, out=out)

    await reduce(1)
    await comm.barrier()
    start = time.perf_counter()
    await reduce(calls)
    seconds = time.perf_counter() - start
    assert await out[-1].numpy() == comm.size
    return seconds


async def ours(nbytes, calls, **options):
    seconds = await ms.run_ranks(lambda comm: reduce_repeatedly(comm, nbytes, calls), **options)
    return max(seconds.values())


async def idle_share(where, **options):
    async def worker(comm):
        await comm.barrier()
        start, spent = time.perf_counter(), time.process_time()
        if comm.rank == 1:
            await trio.sleep(1)
        await comm.all_reduce(np.ones(256, "float32")).numpy()
        return 100 * (time.process_time() - spent) / (time.perf_counter() - start)

    shares = await ms.run_ranks(worker, **options)
    work = f"waiting a second for a peer, {where}"
    return Row(work, shares[min(shares)], "% of a core", ceiling=5)


async def scaling():
    calls = 20
    rounds = await interleave(
        lambda: ours(KB, calls, size=32), lambda: ours(KB, calls, size=256), rounds=5
    )
    few, many = median_round(*rounds)
    return Row(
        "1 KB on 256 ranks in one process",
        many / few * 32 / 256,
        "x the cost per rank on 32",
        f"{duration(many, calls)} against {duration(few, calls)}",
        ceiling=1.5,
    )


class Rivals:
    def __init__(self, folder):
        import torch
        from mpi4py import MPI

        self.torch, self.world = torch, MPI.COMM_WORLD
        store = torch.distributed.FileStore(str(Path(folder, "store")), 2)
        torch.distributed.init_process_group(
            "gloo", store=store, rank=self.world.rank, world_size=2
        )

    def mpich(self, nbytes):
        x, out = np.ones(nbytes // 4, "float32"), np.empty(nbytes // 4, "float32")
        return self._time(lambda: self.world.Allreduce(x, out), CALLS[nbytes])

    def gloo(self, nbytes):
        x = self.torch.zeros(nbytes // 4)
        return self._time(lambda: self.torch.distributed.all_reduce(x), CALLS[nbytes])

    def _time(self, reduce, calls):
        reduce()
        self.world.Barrier()
        start = time.perf_counter()
        for _ in range(calls):
            reduce()
        return time.perf_counter() - start

    async def in_one_process(self, nbytes):
        """The first process runs both ranks, while the second sleeps and leaves it the cores."""
        seconds = await ours(nbytes, CALLS[nbytes], size=2) if self.world.rank == 0 else 1.0
        meeting = self.world.Ibarrier()
        while not meeting.Test():
            time.sleep(0.02)
        return seconds

    async def over_mpi(self, nbytes):
        return await ours(nbytes, CALLS[nbytes], transport="mpi")

    async def over_torch(self, nbytes):
        return await ours(nbytes, CALLS[nbytes], transport="torch")

    async def compare(self, where, mine, theirs, nbytes, floor=None):
        return await speedup(
            f"{NAMES[nbytes]} {where}",
            lambda: mine(nbytes),
            lambda: theirs(nbytes),
            peer_name="MPICH" if theirs == self.mpich else "Gloo",
            floor=floor,
            per=CALLS[nbytes],
            rounds=5 if nbytes > MB else ROUNDS,
        )


async def job(folder):
    rivals = Rivals(folder)
    local, remote = ("in one process", rivals.in_one_process), ("over MPI", rivals.over_mpi)
    torch = 'over "torch"', rivals.over_torch
    found = [
        await rivals.compare(*local, rivals.mpich, 64 * MB, floor=3),
        await rivals.compare(*local, rivals.mpich, MB, floor=1.3),
        await rivals.compare(*local, rivals.gloo, KB),
        await rivals.compare(*remote, rivals.mpich, 64 * MB, floor=0.8),
        await rivals.compare(*remote, rivals.mpich, MB, floor=0.7),
        await rivals.compare(*remote, rivals.mpich, KB, floor=0.15),
        await rivals.compare(*remote, rivals.gloo, KB, floor=2),
        await rivals.compare(*torch, rivals.gloo, 64 * MB, floor=0.8),
        await rivals.compare(*torch, rivals.gloo, MB),
        await rivals.compare(*torch, rivals.gloo, KB, floor=0.8),
        await idle_share("over MPI", transport="mpi"),
        await idle_share('over "torch"', transport="torch"),
    ]
    rivals.torch.distributed.destroy_process_group()
    if rivals.world.rank == 0:
        Path(folder, "rows").write_text(json.dumps([attrs.asdict(row) for row in found]))


if __name__ == "__main__":
    trio.run(job, sys.argv[1])
