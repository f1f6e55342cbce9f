"""What is known of a test: whether it is explored, and which async plugin would run it."""

import sys
from typing import Any

import pytest

PROGRAM = pytest.StashKey[Any]()
"""Only an explored test has this, its `TestProgram`."""

TIMEOUT = pytest.StashKey[object]()
"""The settings with which pytest-timeout has started its timer."""


def asyncio_loop_scope(item: pytest.Item) -> str | None:
    """That of the loop on which pytest-asyncio is to run the test, if it is to."""
    pytest_asyncio, marker = sys.modules.get("pytest_asyncio"), item.get_closest_marker("asyncio")
    if pytest_asyncio is None or marker is None or not pytest_asyncio.is_async_test(item):
        return None
    given = marker.kwargs.get("loop_scope") or marker.kwargs.get("scope")
    return str(given or item.config.getini("asyncio_default_test_loop_scope"))
