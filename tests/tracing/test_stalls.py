"""What is blocking my loop? A test's loop is held until the stall has been seen, not for a time."""

import asyncio
import contextlib
import ctypes
import gc
import os
import subprocess
import sys
import threading
import time

import pytest
import trio
import trio.testing

import millstream as ms
from millstream.base.native import thread_frames
from millstream.streams.loop import asyncio_bridge
from millstream.streams.loop.current import current_bridge
from millstream.tracing.record import records, watch
from millstream.tracing.record.stacks import before_handover
from support import LOOPS, Blocker, checkpoint, eventually, on_each_loop
from support.control import PATIENCE
from support.traces import by_name, findings, steps_of

LONG = 2 * records.BLOCKED


@contextlib.contextmanager
def gate():
    """Opens once the loop's thread has been seen waiting at it, in a long stall."""
    opened, since = threading.Event(), time.perf_counter_ns()

    def is_seen():
        looks = [look for stall in records.present_stalls() for look in stall.looks]
        return sum(look.time > since + LONG for look in looks) > 4

    def keep():
        deadline = time.monotonic() + PATIENCE
        while not (opened.wait(0.001) or is_seen() or time.monotonic() > deadline):
            pass
        opened.set()

    (keeper := threading.Thread(target=keep)).start()
    yield opened
    keeper.join()


def block():
    with gate() as opened:
        opened.wait()


def lines(trace):
    return {line.source.partition("  ")[2]: line for line in trace.summary().ranks[0].stalls}


@on_each_loop
async def test_a_stall_has_its_line_its_stack_and_the_request_that_caused_it():
    with ms.trace() as trace, ms.span("request 1"):
        block()

    stall, [step] = lines(trace)["opened.wait()"], steps_of(trace)
    assert [frame.partition("  ")[2] for frame in stall.stack[:2]] == ["block()", "opened.wait()"]
    assert stall.max_us >= LONG / 1000 <= step.causes_us["loop_blocked"]
    finding = trace.summary().findings[0]
    assert (finding.kind, finding.step, finding.stall) == ("loop_blocked", step.id, stall.longest)
    assert f"by request 1, at {stall.source}" in finding.text


@on_each_loop
async def test_a_span_that_a_helper_opens_is_found_too():
    @contextlib.asynccontextmanager
    async def middleware():
        with ms.span("request"):
            yield

    with ms.trace() as trace:
        async with middleware():
            block()
    assert " by request, at " in findings(trace)["loop_blocked"].text


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("around", [ms.open_device, None], ids=["device", "span"])
def test_a_loop_that_starts_inside_the_trace_is_watched_until_it_ends(loop, around):
    async def main():
        async with contextlib.AsyncExitStack() as stack:
            if around is None:
                stack.enter_context(ms.span("request"))
            else:
                await stack.enter_async_context(around())
            block()

    with ms.trace() as trace:
        LOOPS[loop](main)
        trio.run(eventually, lambda: not records.watches)
    assert "opened.wait()" in lines(trace)


@on_each_loop
async def test_another_thread_can_trace_a_loop_that_is_stuck():
    stuck, found = threading.Event(), []

    def diagnose():
        with ms.trace() as trace:
            deadline = time.monotonic() + PATIENCE
            while "stuck.wait()" not in lines(trace) and time.monotonic() < deadline:
                time.sleep(0)
            found.extend(findings(trace))
        stuck.set()

    async with ms.open_device():
        (thread := threading.Thread(target=diagnose)).start()
        stuck.wait()
    thread.join()
    assert found == ["loop_blocked"]


@on_each_loop
async def test_a_process_ends_its_task_when_it_returns_and_not_when_the_loop_hears():
    async with ms.open_device() as device:
        queue = device.queue(concurrency=1, executor="process")
        await queue.run(time.perf_counter_ns)
        with ms.trace() as trace, ms.span("request"):
            task = queue.submit(time.perf_counter_ns)
            await eventually(lambda: by_name(trace)["perf_counter_ns"].start_us is not None)
            block()
            returned, heard = await task, time.perf_counter_ns()

    [step], ran = steps_of(trace), by_name(trace)["perf_counter_ns"]
    unheard_us = step.start_us + step.duration_us - ran.end_us
    assert unheard_us > (heard - returned) / 1000 / 2


@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="needs a GIL")
@pytest.mark.skipif(os.name != "posix", reason="needs libc")
@on_each_loop
async def test_a_call_that_keeps_the_gil_is_blamed_as_it_returns():
    hold_gil = ctypes.PyDLL(None).usleep
    with ms.trace() as trace:
        await checkpoint()
        hold_gil(LONG // 1000)
        await checkpoint()
    assert "hold_gil(LONG // 1000)" in lines(trace)


def test_a_frame_that_has_only_just_begun_is_not_the_one_that_kept_the_gil():
    blamed = {}

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("called", "resumed"):
            blamed[frame.f_code.co_name] = before_handover(frame)

    def called():
        pass

    async def resumed():
        pass

    sys.setprofile(note)
    called()
    with contextlib.suppress(StopIteration):
        resumed().send(None)
    sys.setprofile(None)
    assert blamed == {"called": sys._getframe(), "resumed": None}
    assert before_handover(sys._getframe()) is sys._getframe()


class Clocks:
    """Stands in for the clocks of a watch, which then needs no thread. Times are milliseconds."""

    def __init__(self, monkeypatch):
        self.now = self.by_loop = self.by_others = 1
        monkeypatch.setattr(watch, "perf_counter_ns", lambda: self.now * 10**6)
        monkeypatch.setattr(watch, "thread_time_ns", lambda: self.by_loop * 10**6)
        monkeypatch.setattr(
            watch, "process_time_ns", lambda: (self.by_loop + self.by_others) * 10**6
        )
        monkeypatch.setattr(watch, "_HAS_GIL", True)
        self.watch = watch.Watch(None, threading.get_ident())

    def stall(self):
        return self.watch.stall(self.now * 10**6)


@pytest.mark.parametrize(("gap", "is_stall"), [(49, False), (50, True)])
def test_a_stall_is_50_ms_without_a_turn(monkeypatch, gap, is_stall):
    clocks = Clocks(monkeypatch)
    clocks.now += 40
    clocks.watch.turn()
    clocks.now += gap
    assert (clocks.stall() is not None) == is_stall


@pytest.mark.parametrize(
    ("by_loop", "by_others", "lacks_gil"), [(0, 90, True), (90, 90, False), (0, 0, False)]
)
def test_a_loop_is_not_blamed_for_another_threads_gil(monkeypatch, by_loop, by_others, lacks_gil):
    clocks = Clocks(monkeypatch)
    clocks.now += 10
    clocks.watch.turn()
    clocks.now += 100
    clocks.by_loop += by_loop
    clocks.by_others += by_others
    assert (clocks.stall().note == records.NO_GIL) == lacks_gil


def test_a_stall_with_a_full_collection_says_so(monkeypatch):
    clocks = Clocks(monkeypatch)
    clocks.now += 10
    clocks.watch.turn()
    gc.collect()
    clocks.now += 100
    assert clocks.stall().note == records.COLLECTING


def test_a_look_at_the_threads_does_not_hang_on_garbage_that_needs_their_lock(tmp_path):
    script = """if True:
        import gc, threading
        from millstream.base.native import thread_frames

        def look():  # Its frame has no object yet, so the look has to make one.
            return thread_frames()

        for threshold in range(1, 30):
            gc.collect()
            gc.set_threshold(threshold)
            cycle = [threading.local()]
            cycle.append(cycle)
            del cycle
            for _ in range(30):
                assert threading.get_ident() in look() and gc.isenabled()
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=PATIENCE, cwd=tmp_path)


def test_an_asyncio_loop_with_a_virtual_clock_gets_no_timer():
    class Loop(asyncio.SelectorEventLoop):
        def time(self):
            return 0

    async def main():
        with ms.trace():
            return dict(records.watches)

    with asyncio.Runner(loop_factory=Loop) as runner:
        assert runner.run(main()) == {}


def test_a_prompt_is_answered_before_the_next_turns_own_work():
    order = []

    class Watch:
        def turn(self):
            order.append("turn")

    async def main():
        current_bridge().prompt(Watch())
        await asyncio.sleep(0)
        order.append("next slow step")

    asyncio.run(main())
    assert order == ["turn", "next slow step"]


def test_each_of_asyncios_turns_is_reported_while_they_are_slow(monkeypatch):
    turns = []

    class Watch:
        is_on = True

        def turn(self):
            turns.append(None)

    async def main():
        current_bridge().report_turns(Watch())
        await eventually(lambda: len(turns) > 1)
        before = len(turns)
        for _ in range(5):
            await asyncio.sleep(0)
        return len(turns) - before

    monkeypatch.setattr(asyncio_bridge, "SLOW_TURN", -1)
    assert asyncio.run(main()) == 5


def test_a_loop_that_is_not_running_is_not_blocked():
    async def main():
        with ms.span("request"):
            pass

    with asyncio.Runner() as runner, ms.trace():
        runner.run(main())
        [watching], since = records.watches.values(), time.perf_counter_ns()
        trio.run(eventually, lambda: time.perf_counter_ns() > since + LONG)
        trio.run(eventually, lambda: watching.stall(time.perf_counter_ns()) is None)
        assert not [stall for stall in records.active[0].stalls if stall.until > since + LONG]


async def many_quick_turns():
    for _ in range(100):
        await checkpoint()


@on_each_loop
async def test_a_stall_after_many_quick_turns_is_seen():
    with ms.trace() as trace:
        await many_quick_turns()
        block()
        await many_quick_turns()
    assert lines(trace)["opened.wait()"].max_us >= LONG / 1000


@pytest.mark.parametrize("threshold", [None, 0])
def test_a_watched_trio_run_still_falls_idle_and_its_virtual_clock_stays(threshold):
    async def main():
        with ms.trace():
            await many_quick_turns()
            await trio.testing.wait_all_tasks_blocked(cushion=0.02)
        return trio.current_time()

    clock = None if threshold is None else trio.testing.MockClock(autojump_threshold=threshold)
    assert (trio.run(main, clock=clock) == 0) == (clock is not None)


@on_each_loop
async def test_nothing_watches_a_loop_while_no_trace_is_on():
    def watchers():
        return [it for it in thread_frames().values() if it.f_code.co_name == "_keep_watch"]

    async with ms.open_device() as device:
        with ms.trace():
            await eventually(watchers)
        await eventually(lambda: not watchers())
        with ms.span("request"):
            task = device.stream().submit(blocker := Blocker())
            await blocker.started()
            assert not watchers() and not records.watches
        blocker.release()
        await task


def test_a_simulation_has_no_stalls_of_the_loop_that_it_is_called_from():
    async def program():
        async with ms.open_device() as device:
            with ms.span("request"):
                await device.stream().submit(abs, 1)

    async def main():
        async with ms.open_device():
            with ms.trace() as trace:
                block()
                ms.testing.simulate(program, cost=lambda task: 2)
        return trace.summary()

    summary = asyncio.run(main())
    assert (summary.duration_us, summary.ranks[0].stalls) == (2e6, [])
