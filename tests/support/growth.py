"""Tells linear work from quadratic by counting the lines that run, which no load can disturb."""

import sys


async def lines_run(program, size):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    usual = sys.gettrace()
    sys.settrace(trace)
    try:
        await program(size)
    finally:
        sys.settrace(usual)
    return count


async def assert_linear(program, size):
    """`await program(n)` does work in proportion to `n`, as far as the loop's thread shows."""
    await program(size)  # Fills the caches.
    small, large = await lines_run(program, size), await lines_run(program, 4 * size)
    # Linear work gives 4, a search of a tree for each item 5, and quadratic work 16.
    assert large < 7 * small
