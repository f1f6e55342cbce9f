"""Why was this request slow? Times are chosen, in microseconds, or those of a simulation."""

import asyncio

import pytest

import millstream as ms
from support.traces import Script, by_name, findings, service, steps_of


def parse():
    pass


def render():
    pass


def causes(trace):
    return {step.name: step.causes_us for step in steps_of(trace)}


def with_usual_requests(script, stream, first=10_000):
    for number in range(3):
        opened = first + 100 * number
        span = script.span(f"request {number}", opened, opened + 12)
        script.task(stream, "work", opened + 1, opened + 11, submitted=opened + 1, span=span)
    return script.trace


def test_a_requests_time_has_five_causes_and_nothing_else():
    assert causes(service())["request 9"] == {
        "awaits": 15_000,
        "batch": 20_000,
        "queue": 5_000,
        "work": 800_000,
        "loop_blocked": 60_000,
    }


def test_a_request_lasts_from_its_opening_whatever_it_waits_behind():
    script = Script()
    stream = script.stream("model")
    for number in range(3):
        span = script.span(f"request {number}", number, 100 * number + 105)
        script.task(stream, "work", 100 * number, 100 * number + 100, submitted=number, span=span)
    assert [(step.start_us, step.duration_us, step.pace_us) for step in steps_of(script.trace)] == [
        (0, 105, 105),
        (1, 204, 204),
        (2, 303, 303),
    ]


def test_a_request_lasts_until_its_work_is_done_but_not_until_a_dropped_tasks_turn():
    script = Script()
    stream = script.stream("model")
    script.task(stream, "abandoned", 0, 500, span=script.span("left 1", 0, 100))
    timed_out = script.span("left 2", 10, 110)
    script.task(stream, "dropped", None, 110, submitted=10, state="cancelled", span=timed_out)
    assert causes(script.trace) == {"left 1": {"work": 500}, "left 2": {"queue": 100}}


def test_a_request_without_a_task_or_an_end_is_a_step_too():
    script = Script()
    script.span("request 1", 0, 30)
    script.span("request 2", 20)
    script.span("request 3", 40, 100)
    assert [(step.duration_us, step.tasks, step.partial) for step in steps_of(script.trace)] == [
        (30, 0, False),
        (80, 0, True),
        (60, 0, False),
    ]
    assert "request 2 stands out: it took at least 80.0 us" in str(script.trace.summary())


def test_a_slow_request_is_blamed_on_the_task_that_grew():
    script = Script()
    stream, span = script.stream("model"), script.span("request 9", 0, 520)
    script.task(stream, "work", 0, 10, span=span)
    script.task(stream, "lookup", 10, 510, category="function", span=span)
    trace = with_usual_requests(script, stream)
    first = trace.summary().findings[0]
    assert first.text == (
        "request 9 stands out: it took 520.0 us, 43.3 times the median of 12.0 us, "
        "with 500.0 us more of its own work, above all in lookup on model."
    )
    assert (first.step, first.task) == (steps_of(trace)[0].id, by_name(trace)["lookup"].id)


@pytest.mark.parametrize(
    ("ahead", "words", "blamed"),
    [
        ([900], "behind job on model.", "job"),
        ([300] * 3, "behind 3 tasks, for mine on model.", "mine"),
    ],
)
def test_a_request_that_stood_in_line_names_what_was_before_it(ahead, words, blamed):
    script = Script()
    stream = script.stream("model")
    for number, length in enumerate(ahead):
        script.task(stream, "job", number * length, (number + 1) * length)
    script.task(stream, "mine", 900, 910, span=script.span("request 9", 0, 912))
    trace = with_usual_requests(script, stream)
    finding = findings(trace)["slow_step"]
    assert finding.text.endswith(f"900.0 us more of waiting in a queue, {words}")
    assert finding.task == by_name(trace)[blamed].id


def test_a_wait_behind_the_requests_own_task_is_not_the_one_to_blame():
    script = Script()
    stream, span = script.stream("model"), script.span("request 9", 0, 1000)
    script.task(stream, "first", 600, 900, span=span)
    script.task(stream, "second", 900, 1000, span=span)
    finding = findings(with_usual_requests(script, stream))["slow_step"]
    assert "waiting in a queue, until a worker was up or free for first on model" in finding.text


def test_a_slow_batch_is_the_first_finding_and_a_lesser_stall_the_second():
    trace = service()
    slow, blocked, failed = trace.summary().findings
    assert "799.00 ms more of its own work, above all in embed on model (a batch of 2)" in slow.text
    assert [item.step for item in trace.tasks()[slow.task].items] == ["request 9", "request 10"]
    assert (blocked.kind, failed.task) == ("loop_blocked", slow.task)
    assert failed.text == "An item of embed on model failed: ValueError: empty."


def test_all_that_a_batchs_function_submits_is_the_work_of_its_items_spans():
    script = Script()
    batches, model = script.stream("batches", concurrent=True), script.stream("model")
    spans = [script.span(f"request {number}", 0, 100) for number in range(2)]
    items = [script.item(span, 0) for span in (*spans, spans[0])]
    batch = script.batch(batches, "gather", 0, 100, items, on_loop=True)
    script.task(model, "other", 0, 40)
    script.task(model, "matmul", 40, 90, submitted=10, span=batch)
    assert [(step.tasks, step.causes_us) for step in steps_of(script.trace)] == [
        (2, {"work": 70, "queue": 30})
    ] * 2


def test_a_stall_counts_only_where_it_held_the_request_up():
    script = Script()
    threads, loop = script.stream("threads"), script.stream("loop")
    script.task(threads, "long", 0, 300, span=script.span("on a worker", 0, 300))
    script.task(threads, "next", 300, 310, span=script.span("in line", 0, 310))
    script.task(loop, "fetch", 0, 300, on_loop=True, span=script.span("async", 0, 300))
    script.span("awaiting", 150, 300)
    script.span("before", 0, 100)
    script.stall(100, 200)
    script.stall(0, 300, thread=1)  # Another loop's.
    assert causes(script.trace) == {
        "on a worker": {"work": 300},
        "in line": {"queue": 300, "work": 10},
        "async": {"work": 200, "loop_blocked": 100},
        "awaiting": {"loop_blocked": 50, "awaits": 100},
        "before": {"awaits": 100},
    }


def test_a_stall_comes_first_with_its_length_and_line_and_is_summed_by_line():
    script = Script()
    span = script.span("request 9", 0, 310_000)
    script.stall(0, 300_000, parse, parse, render, span=span)
    script.stall(400_000, 550_000, render)
    summary = with_usual_requests(script, script.stream("model"), 600_000).summary()
    blocked, slow = summary.findings
    line = f"test_requests.py:{parse.__code__.co_firstlineno}  def parse():"
    assert blocked.text == (
        f"The event loop was blocked for 300.00 ms, 200.00 ms of that by request 9, at {line}. "
        "That is the longest of 2 stalls, which took 450.00 ms in all."
    )
    assert slow.text.endswith(f"more of a blocked loop, held longest by request 9, at {line}.")
    by_render, by_parse = summary.ranks[0].stalls
    assert (by_render.stalls, by_render.total_us, by_render.max_us) == (2, 250_000, 150_000)
    assert (by_parse.stack, by_parse.longest, slow.stall) == ([line], blocked.stall, blocked.stall)


def test_names_that_differ_in_their_last_word_are_compared_beside_other_series():
    script = Script()
    for name, length in ("ann", 10), ("bob", 10), ("eve", 400):
        script.span(f"GET /users/{name}", 0, length)
        script.span("GET /health", 0, 5)
    assert findings(script.trace)["slow_step"].text.startswith("GET /users/eve stands out")


@pytest.mark.parametrize(
    "name", ["GET /users/{}", "job {:032x}", "{:08x}-e29b-41d4-a716-446655440000 embed"]
)
def test_many_requests_get_a_count_a_median_a_p99_and_a_maximum(name):
    script = Script()
    for length in range(1, 202):
        script.span(name.format(length * 0xABC), 0, length)
    script.span("start-up", 0, 5000)
    [series] = script.trace.summary().ranks[0].series
    assert (series.count, series.median_us, series.p99_us, series.max_us) == (201, 101, 199, 201)


def test_requests_that_the_window_cuts_short_do_not_lower_the_median():
    script = Script()
    for number in range(9):
        script.span(f"request {number}", 10 * number, 10 * number + 50)
    [series] = script.trace.crop(25, 105).summary().ranks[0].series
    assert (series.count, series.median_us) == (3, 50)


def test_inner_spans_keep_their_times_as_steps(tmp_path):
    script = Script()
    outer = script.span("serve", 0, 1000)
    for opened in (100, 500):
        script.span("request", opened, opened + 50, outer)
    for trace in script.trace, ms.load_trace(*script.trace.save(tmp_path / "t.json")):
        steps = steps_of(trace.with_steps("request"))
        assert [(step.start_us, step.duration_us) for step in steps] == [(100, 50), (500, 50)]


def test_a_ring_keeps_a_slow_request_whose_tasks_it_has_lost_and_does_not_guess_at_them():
    script = Script(last=3)
    queue = script.stream("pool", concurrent=True)
    script.task(queue, "slow", 0, 900, span=script.span("request 9", 0, 900))
    for number, start in enumerate([100, 300, 500, 700]):
        span = script.span(f"request {number}", start, start + 10)
        script.task(queue, "work", start, start + 10, submitted=start, span=span)
    assert causes(script.trace)["request 9"] == {"unrecorded": 600}
    finding = findings(script.trace)["slow_step"]
    assert finding.text.startswith("request 9 stands out: it took at least 600.0 us")


def test_a_ring_of_spans_without_tasks_covers_the_time_of_those_that_it_keeps():
    script = Script(last=1)
    for number in range(10):
        script.span(f"request {number}", 10 * number, 10 * number + 5)
    summary = script.trace.summary()
    assert (summary.duration_us, summary.ranks[0].series[0].count) == (30, 3)
    assert any("dropped" in note for note in summary.notes)


def double(numbers):
    return [ValueError("odd") if number % 2 else 2 * number for number in numbers]


@pytest.fixture(scope="module")
def simulated():
    """Two requests fill a batch, a third waits for the timer, and a fourth gives up."""

    async def program():
        async with ms.open_device() as device:
            with ms.span("start-up"):
                batcher = device.stream("model").batched(double, max_size=2, max_wait=5)

            async def request(number, arrival, patience=None):
                await asyncio.sleep(arrival)
                with ms.span(f"request {number}"):
                    await asyncio.wait_for(batcher(number), patience)

            requests = request(0, 0), request(1, 1), request(2, 2), request(4, 30, 3)
            await asyncio.gather(*requests, return_exceptions=True)

    return ms.testing.simulate(program, cost=lambda task: 10, loop="asyncio").trace


def test_a_batch_is_the_work_of_every_span_with_an_item_in_it(simulated):
    assert causes(simulated) == {
        "request 0": {"batch": 1e6, "work": 10e6},
        "request 1": {"work": 10e6},
        "request 2": {"batch": 5e6, "queue": 4e6, "work": 10e6},
        "request 4": {"batch": 3e6},
    }


def test_a_batch_shows_its_size_and_each_items_error(simulated):
    first, second = simulated.tasks()
    assert [(item.step, item.state, item.error) for item in first.items] == [
        ("request 0", "ok", ""),
        ("request 1", "failed", "ValueError: odd"),
    ]
    assert (first.state, first.span, len(second.items)) == ("ok", "", 1)


def test_a_prediction_moves_requests_with_their_batches(simulated):
    predicted = causes(simulated.what_if({"double": 2}))
    assert predicted["request 0"] == {"batch": 1e6, "work": 20e6}
    assert predicted["request 2"] == {"batch": 5e6, "queue": 14e6, "work": 20e6}


def simulation(program, **seconds):
    def cost(task):
        return seconds.get(task.name, 0)

    async def with_device():
        async with ms.open_device() as device:
            await program(device)

    return ms.testing.simulate(with_device, cost=cost, loop="asyncio").trace


async def arriving(device):
    """Requests come at fixed times, and each also awaits something else."""
    parsing, batcher = device.queue(concurrency=2), device.stream().batched(list, max_size=1)

    async def request(number):
        await asyncio.sleep(2 * number)
        with ms.span(f"request {number}"):
            if number != 3:
                await parsing.run(parse)
                await batcher(number)
            await asyncio.sleep(3)

    await asyncio.gather(*map(request, range(6)))


async def in_turn(device):
    """Each of two clients sends its next request once it has an answer."""
    parsing = device.queue(concurrency=2)

    async def client(pause):
        for _ in range(3):
            with ms.span("request"):
                await parsing.run(parse)
                await asyncio.sleep(pause)

    await asyncio.gather(client(1.5), client(2.25))


@pytest.mark.parametrize("program", [arriving, in_turn])
@pytest.mark.parametrize("factor", [0.25, 1, 1.25])
def test_a_prediction_moves_each_request_by_its_own_awaits(program, factor):
    def extents(trace):
        return sorted((step.start_us, step.duration_us) for step in steps_of(trace))

    predicted = simulation(program, parse=3, list=1).what_if({"parse": factor})
    assert extents(predicted) == extents(simulation(program, parse=3 * factor, list=1))


def test_a_prediction_keeps_the_length_of_a_stall():
    [stall] = service().what_if({"embed": 0.01}).summary().ranks[0].stalls
    assert stall.total_us == 60_000


def test_a_span_that_opens_after_the_one_around_it_has_closed_is_a_request_of_its_own():
    async def program(device):
        async def job(number):
            with ms.span(f"job {number}"):
                await asyncio.sleep(1)
                following = asyncio.create_task(job(number + 1)) if number < 3 else None
            await (following or asyncio.sleep(0))

        await job(0)

    steps = steps_of(simulation(program))
    assert [(step.name, step.duration_us) for step in steps] == [
        (f"job {n}", 1e6) for n in range(4)
    ]


def test_a_request_that_gives_up_in_a_streams_line_ends_then():
    async def program(device):
        (stream := device.stream()).submit(parse)
        with ms.span("request"), pytest.raises(TimeoutError):
            await asyncio.wait_for(stream.run(render), 1)
        await device.synchronize()

    assert causes(simulation(program, parse=10)) == {"request": {"queue": 1e6}}


def test_an_async_task_that_waits_for_a_batch_to_fill_is_not_working():
    async def program(device):
        batcher = device.stream().batched(list, max_size=2, max_wait=5)

        async def handle():
            await batcher(1)

        with ms.span("request"):
            await device.queue(concurrency=1).run(handle)

    assert causes(simulation(program, list=1)) == {"request": {"batch": 5e6, "work": 1e6}}


def test_requests_that_each_leave_a_little_work_behind_are_no_training_loop():
    async def program(device):
        log = device.stream()
        for number in range(5):
            with ms.span(f"request {number}"):
                await asyncio.sleep(10)
                log.submit(parse)

    assert [step.pace_us for step in steps_of(simulation(program, parse=1))] == [11e6] * 5


def test_a_ring_keeps_the_old_task_that_is_holding_others_up():
    traces = []

    async def program(device):
        slow, quick = device.stream("db"), device.stream()
        with ms.trace(last=6) as ring:
            with ms.span("request 99"):
                held = slow.submit(render)
            for number in range(20):
                with ms.span(f"request {number}"):
                    await quick.run(parse)
            with ms.span("request 88"):
                await slow.run(parse)
        traces.append(ring)
        await held

    simulation(program, render=100, parse=1)
    [ring] = traces
    assert [task.name for task in ring.tasks()] == ["render", *["parse"] * 5]
    assert causes(ring)["request 88"] == {"queue": 80e6, "work": 1e6}
    assert ring.summary().duration_us == 85e6


def test_a_request_that_happens_to_arrive_as_another_closes_keeps_its_arrival():
    async def program(device):
        queue = device.queue(concurrency=9)

        async def request(name, arrival):
            await asyncio.sleep(arrival)
            with ms.span(name):
                await queue.run(parse)

        arrivals = {"get 1": 0, "get 2": 1, "get 3": 4, "get 4": 10, "rare 1": 20, "rare 2": 30}
        await asyncio.gather(*(request(*each) for each in arrivals.items()))

    predicted = simulation(program, parse=4).what_if({"parse": 0.5})
    assert [step.start_us / 1e6 for step in steps_of(predicted)] == [0, 1, 4, 10, 20, 30]
