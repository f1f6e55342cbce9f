"""A back end over one driver."""

from millstream.scheduler.backends import Backend
from millstream.scheduler.options import Options
from millstream.scheduler.pytorch.allocator import SharedAllocator, StagingAllocator
from millstream.scheduler.pytorch.drivers import Driver
from millstream.scheduler.pytorch.executor import Issuer
from millstream.scheduler.pytorch.native_streams import NativeStreams
from millstream.scheduler.pytorch.ops.defining import KIND
from millstream.scheduler.threads import default_workers


def backend_on(driver: Driver, options: Options) -> Backend:
    streams = NativeStreams(driver)
    allocator = SharedAllocator(driver) if driver.is_host else StagingAllocator(driver, streams)
    executor = Issuer(options.workers or default_workers(), driver, streams)
    return Backend(executor, allocator, (f"{KIND}:{driver.device.type}", KIND), options)
