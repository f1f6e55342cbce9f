"""A back end on PyTorch's CPU, or on one of its accelerators."""

import torch

from millstream.scheduler import blas
from millstream.scheduler.backends import Backend
from millstream.scheduler.options import Options
from millstream.scheduler.pytorch.allocator import SharedAllocator, StagingAllocator
from millstream.scheduler.pytorch.drivers import Accelerator
from millstream.scheduler.pytorch.executor import Issuer
from millstream.scheduler.pytorch.native_streams import NativeStreams
from millstream.scheduler.pytorch.ops.defining import KIND
from millstream.scheduler.pytorch.staging import Staging
from millstream.scheduler.threads import Threads, default_workers


def backend_on(driver: Accelerator | None, options: Options) -> Backend:
    workers = options.workers or default_workers()
    if driver is None:  # An op on the CPU is complete when its call returns, as NumPy's is.
        blas.include(torch.get_num_threads, torch.set_num_threads)
        return Backend(Threads(workers), SharedAllocator(), (f"{KIND}:cpu", KIND), options)
    streams = NativeStreams(driver)
    allocator = StagingAllocator(driver, streams, Staging(driver, options.memory_limit))
    kinds = f"{KIND}:{driver.device.type}", KIND
    return Backend(Issuer(workers, driver, streams), allocator, kinds, options)
