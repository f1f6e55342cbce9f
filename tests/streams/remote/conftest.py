import pytest

from support.processes import leaving_no_process

no_process_is_left = pytest.fixture(leaving_no_process, autouse=True, name="no_process_is_left")
