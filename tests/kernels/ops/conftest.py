import os
import zlib

import pytest

import millstream as ms
from support.arrays import Cases


@pytest.fixture
async def cases(request):
    """Seeded by the test's name. Set MILLSTREAM_TEST_SEED to draw other cases."""
    seed = zlib.crc32(request.node.name.encode()), int(os.environ.get("MILLSTREAM_TEST_SEED", 0))
    async with ms.open_device() as device:
        yield Cases(device, seed)
