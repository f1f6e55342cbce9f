"""The start of a run over `torch.distributed`: finding the other processes through its store.

Each run has process groups of its own, which PyTorch doesn't list. So the program may make, use and
destroy its own groups at any time.
"""

import atexit
import contextlib
import datetime
import functools
import os
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from millstream.base.errors import CollectiveError, UsageError
from millstream.scheduler.device import Device
from millstream.scheduler.transports.pytorch import nccl
from millstream.scheduler.transports.pytorch.link import GlooLink, as_timeout
from millstream.scheduler.transports.remote.job import RemoteJob, assemble, check_size, exit_of
from millstream.scheduler.transports.remote.transport import RemoteTransport
from millstream.streams.engine.failure import summary
from millstream.streams.loop.blocking import in_thread
from millstream.streams.loop.bridge import Bridge

_LAUNCHERS_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_HERE, _OFF_GPUS, _EXITED = "here", "off GPUs", "exited"  # Keys in the store.

_CONNECTING = 1.0  # The seconds that one attempt to reach the store may take.

# These two are changed only by the holder of `_in_use`.
_runs_begun = 0
_joined: list[Sequence[Any]] = []  # The launcher's store, the rank and the size, once known.
_in_use = threading.Lock()


async def start(size: int | None, timeout: float, bridge: Bridge, device: str) -> RemoteJob:
    global _runs_begun
    if not _in_use.acquire(blocking=False):
        raise UsageError("A process can be in one run_ranks() over 'torch' at a time.")
    try:
        store, rank, processes = await _find_job(timeout, bridge)
        check_size(size, processes, "torch.distributed", "torchrun --nproc-per-node")
        run = _runs_begun + 1
        ours = dist.PrefixStore(f"run{run}", store)
        if not nccl.serves(device):
            ours.set(_OFF_GPUS, "")  # Then all ranks' data passes through the host.
        ours.add(_HERE, 1)
        all_here = functools.partial(_all_here, store, ours, processes)
        try:
            await assemble(all_here, rank, timeout, bridge)
        except BaseException:
            ours.add(_HERE, -1)  # Its next call is then for this same run.
            raise
        _runs_begun = run
        on_gpus = not ours.check([_OFF_GPUS])
        link = await in_thread(bridge, lambda: GlooLink(ours, rank, processes, run, timeout))
    except BaseException as error:
        _in_use.release()
        if isinstance(error, dist.DistError) or type(error) is RuntimeError:
            raise CollectiveError(
                f"Can't connect to the job's other processes: {summary(error)}\nOne of them may "
                "have exited. If not, set GLOO_SOCKET_IFNAME to an interface that joins them all."
            ) from error
        raise
    return TorchJob(link, timeout, bridge, nccl.Nccl(link, ours, timeout) if on_gpus else None)


async def _find_job(timeout: float, bridge: Bridge) -> tuple[Any, int, int]:
    """A store that only millstream writes in, this process's rank, and the number of them."""
    if dist.is_initialized():
        world = dist.group.WORLD
        store, rank, size = world.get_group_store(), world.rank(), world.size()
    else:
        store, rank, size = await _launchers_job(timeout, bridge)
    # The launcher's store outlives the processes when it starts them again.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"millstream{attempt}", store)
    atexit.unregister(_sign_off)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # Else it may be gone by then.
        atexit.register(_sign_off, store, rank, os.getpid())
    return store, rank, size


async def _launchers_job(timeout: float, bridge: Bridge) -> Sequence[Any]:
    if _joined:
        return _joined[0]
    if missing := [name for name in _LAUNCHERS_VARIABLES if not os.environ.get(name)]:
        raise UsageError(
            f"transport='torch' finds no job to join, for lack of {', '.join(missing)}. Start the "
            "program with `torchrun --nproc-per-node 2 train.py`, or call "
            "torch.distributed.init_process_group() first."
        )
    rank, start = os.environ["RANK"], time.monotonic()
    host, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    # PyTorch would go on trying for longer than it is told to, and can't be cancelled.
    while int(rank) and not await in_thread(bridge, lambda: _listens(host, port)):
        if (waited := time.monotonic() - start) > timeout:
            raise CollectiveError(
                f"Rank {rank} has waited {timeout:g} s for rank 0 to listen at {host}:{port}. "
                "Check that it has started, and that MASTER_ADDR and MASTER_PORT are right."
            )
        await bridge.sleep(min(waited / 8, 0.1))
    patience = datetime.timedelta(seconds=min(max(timeout, 1), 1e6))
    found = await in_thread(bridge, lambda: next(dist.rendezvous("env://", timeout=patience)))
    found[0].set_timeout(as_timeout(timeout))
    _joined.append(found)
    return _joined[0]


def _listens(host: str, port: str) -> bool:
    try:
        socket.create_connection((host, int(port)), _CONNECTING).close()
    except OSError:
        return False
    return True


def _all_here(store: Any, ours: Any, processes: int) -> bool:
    if store.check([_EXITED]):
        raise exit_of(int(store.get(_EXITED)))
    return bool(ours.add(_HERE, 0) == processes)


def _sign_off(store: Any, rank: int, pid: int) -> None:
    """So that a process that goes on to another run doesn't wait for this one."""
    if os.getpid() == pid:
        with contextlib.suppress(RuntimeError):
            store.compare_set(_EXITED, "", str(rank))


class TorchJob(RemoteJob):
    def __init__(
        self, link: GlooLink, timeout: float, bridge: Bridge, fabric: nccl.Nccl | None
    ) -> None:
        super().__init__(link, timeout, bridge, fabric)
        self._fabric = fabric
        link.listen()

    def attach(self, rank: int, device: Device) -> RemoteTransport:
        if self._fabric is not None:
            self._fabric.attach(device.context.allocator)
        return super().attach(rank, device)

    async def conclude(self, *, interrupted: bool) -> dict[int, BaseException]:
        try:
            return await super().conclude(interrupted=interrupted)
        finally:
            _in_use.release()
            if self._fabric is not None:
                self._fabric.close(cleanly=not self._crossings.open)
