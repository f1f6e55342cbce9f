"""Signal handlers on the explored asyncio loop."""

import asyncio
import signal

import pytest
import trio

import millstream as ms
from support.exploring import outcomes_of

HARMLESS = signal.SIGWINCH


async def handles_a_signal():
    loop, log, stop = asyncio.get_running_loop(), [], asyncio.Event()
    loop.add_signal_handler(HARMLESS, log.append, "replaced")
    loop.add_signal_handler(HARMLESS, lambda word: (log.append(word), stop.set()), "handled")
    signal.raise_signal(HARMLESS)
    while not stop.is_set():
        log.append("round")
        await asyncio.sleep(0)
    return *log, loop.remove_signal_handler(HARMLESS), loop.remove_signal_handler(HARMLESS)


def test_a_handler_runs_in_the_round_that_it_would_on_asyncios_own_loop():
    expected = asyncio.run(handles_a_signal())
    assert outcomes_of(handles_a_signal, loop="asyncio", runs=3)[1] == {expected}


def test_a_signal_wakes_the_program_and_the_old_handler_comes_back():
    async def program():
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(HARMLESS, stop.set)
        signal.raise_signal(HARMLESS)
        await stop.wait()

    before = signal.signal(HARMLESS, signal.SIG_IGN)
    try:
        ms.testing.explore(program, loop="asyncio", runs=2)
    finally:
        assert signal.signal(HARMLESS, before) is signal.SIG_IGN


@pytest.mark.parametrize(
    ("number", "handler", "error"),
    [(signal.SIGKILL, int, RuntimeError), (0, int, ValueError), (HARMLESS, trio.sleep, TypeError)],
)
def test_what_asyncio_refuses_is_refused(number, handler, error):
    async def program():
        with pytest.raises(error):
            asyncio.get_running_loop().add_signal_handler(number, handler)

    asyncio.run(program())
    ms.testing.simulate(program, loop="asyncio")


async def test_a_run_off_the_main_thread_says_why_it_has_no_signals():
    with pytest.raises(ms.UsageError, match="Only the main thread"):
        ms.testing.explore(handles_a_signal, loop="asyncio")
