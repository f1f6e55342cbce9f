import pytest

from support.fake_gpu import FakeGpu


@pytest.fixture
def gpu():
    with FakeGpu() as gpu:
        yield gpu
