"""A back end on PyTorch's CPU, or on one of its accelerators."""

import torch

from millstream.scheduler.backends import blas
from millstream.scheduler.backends.kinds import Backend
from millstream.scheduler.backends.pytorch.allocator import SharedAllocator, StagingAllocator
from millstream.scheduler.backends.pytorch.drivers import Accelerator
from millstream.scheduler.backends.pytorch.executor import Issuer
from millstream.scheduler.backends.pytorch.native_streams import NativeStreams
from millstream.scheduler.backends.pytorch.ops.builders import KIND
from millstream.scheduler.backends.pytorch.staging import Staging
from millstream.scheduler.backends.threads import Threads
from millstream.scheduler.options import Options


def backend_on(driver: Accelerator | None, options: Options) -> Backend:
    if driver is None:  # An op on the CPU is complete when its call returns, as NumPy's is.
        blas.include(torch.get_num_threads, torch.set_num_threads)
        threads = Threads(options.workers, blas_threads=options.blas_threads)
        return Backend(threads, SharedAllocator(), (f"{KIND}:cpu", KIND), options)
    streams = NativeStreams(driver)
    allocator = StagingAllocator(driver, streams, Staging(driver, options.memory_limit))
    kinds = f"{KIND}:{driver.device.type}", KIND
    return Backend(Issuer(options, driver, streams), allocator, kinds, options)
