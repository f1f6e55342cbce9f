"""The "torch" kinds of device. Importing this package doesn't import PyTorch; its modules do."""

import importlib

from millstream.base.errors import DeviceError
from millstream.scheduler.backends.kinds import Backend
from millstream.scheduler.options import Options


def open_backend(options: Options) -> Backend:
    try:
        importlib.import_module("torch")
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"The device {options.kind!r} needs PyTorch, which can't be imported ({error}). "
            "Install it with: pip install 'millstream[torch]'"
        ) from error
    from millstream.scheduler.backends.pytorch.backend import backend_on
    from millstream.scheduler.backends.pytorch.drivers import open_driver

    return backend_on(open_driver(options.kind), options)
