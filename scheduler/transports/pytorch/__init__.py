"""Ranks as the processes of a `torch.distributed` job: Gloo for host memory, NCCL for a GPU's.

Importing this package doesn't import PyTorch; its modules do.
"""

import importlib

from millstream.base.errors import DeviceError
from millstream.scheduler.transports.remote.job import RemoteJob
from millstream.streams.loop.bridge import Bridge


async def connect(size: int | None, timeout: float, bridge: Bridge, device: str) -> RemoteJob:
    try:
        distributed = importlib.import_module("torch").distributed
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"transport='torch' needs PyTorch, which can't be imported ({error}). "
            "Install it with: pip install 'millstream[torch]'"
        ) from error
    if not (distributed.is_available() and distributed.is_gloo_available()):
        raise DeviceError(
            "transport='torch' needs a build of PyTorch that has torch.distributed and Gloo. "
            "Install one, or use transport='mpi'."
        )
    from millstream.scheduler.transports.pytorch.job import start

    return await start(size, timeout, bridge, device)
