"""What the page tells a service's author: why a request was slow, and what blocks the loop."""

import pytest

from millstream.tracing.record import records
from millstream.tracing.record.stacks import Stack
from support.pages import (
    MIDDLE_OF,
    band_point,
    details,
    is_on_screen,
    pixel,
    reload,
    rows,
    selected,
    window,
)
from support.traces import Script

BLUE, RED = [0x72, 0xB4, 0xE8], [0xF0, 0x80, 0x6C]
MARKUP = "<img src=x onerror='window.broken=1'>"


def batched():
    """Request n comes at n ms. Each has a batch to itself, but 7 shares a slow one with 8."""
    script = Script()
    batches, model = script.stream("batches", concurrent=True), script.stream("model")

    def serve(numbers, start, end):
        spans = [script.span(f"request {n}", 1000 * n, end + 10) for n in numbers]
        errors = {8: f"ValueError: {MARKUP}"}
        items = [
            script.item(span, 1000 * n, start, errors.get(n, ""))
            for n, span in zip(numbers, spans, strict=True)
        ]
        batch = script.batch(batches, "gather", start, end, items, on_loop=True)
        script.task(model, "embed", start, end, submitted=start, span=batch)

    for number in (*range(7), *range(12, 24)):
        serve([number], 1000 * number + 20, 1000 * number + 90)
    serve([7, 8], 8020, 11_990)
    return script.trace


def read_config():
    pass


def audit():
    pass


def stalled():
    """Request 2 holds the loop for 200 ms, and another line holds it twice for 60 ms."""
    script = Script()
    queue = script.stream("queue", concurrent=True)
    for number in range(5):
        start = 300_000 * number
        span = script.span(f"request {number}", start, start + (210_000 if number == 2 else 10_000))
        script.task(queue, "serve", start, start + 10_000, submitted=start, span=span)
        if number == 2:
            script.stall(start + 10_000, start + 210_000, read_config, span=span)
        elif number < 2:
            script.stall(start + 100_000, start + 160_000, audit)
    return script.trace


def causes(tab):
    return rows(tab, "details")


def test_the_slowest_request_is_explained_beside_a_typical_one(show):
    tab = show(batched())
    expected = [
        ["its own work", "3.97 ms", "70.0 µs"],
        ["waiting for a batch to fill", "1.02 ms", "20.0 µs"],
        ["other awaits", "10.0 µs", "10.0 µs"],
    ]
    assert causes(tab) == expected  # Before any click.
    tab.locator("#findings").get_by_role("link", name="request 7 stands out").click()
    assert (selected(tab), window(tab)) == ("request 7", [7_000_000, 12_000_000])
    assert (details(tab)["took"], details(tab)["typical"]) == ("5.00 ms", "100 µs")
    assert causes(tab) == expected
    tab.locator("#details").get_by_role("link", name="waiting for a batch to fill").click()
    assert tab.inner_text("#details > div") == "batch of 2 on batches"


def test_a_wait_beside_the_requests_own_work_is_not_the_one_to_blame(show):
    script = Script()
    main, request = script.stream("main"), script.span("request", 0, 1000)
    script.task(main, "of another request", 0, 100)
    script.task(main, "first", 100, 900, span=request)
    script.task(main, "second", 900, 1000, span=request)
    tab = show(script.trace)
    tab.mouse.click(*band_point(tab, "request"))
    tab.locator("#details").get_by_role("link", name="waiting in a queue").click()
    assert selected(tab) == "first"


def test_a_finding_links_to_what_it_blames_within_the_request(show):
    tab = show(batched())
    tab.locator("#findings").get_by_role("link", name="Show the task").click()
    assert (selected(tab), window(tab)) == ("embed", [7_000_000, 12_000_000])
    assert details(tab)["in batch"] == "gather"


def test_a_batch_lists_its_items_with_their_errors(show):
    tab = show(batched())
    tab.fill("#search", "ValueError")
    tab.keyboard.press("Enter")
    assert details(tab)["items"] == f"request 8 ValueError: {MARKUP} request 7"
    assert tab.evaluate("[document.images.length, window.broken]") == [0, None]
    tab.locator("#details").get_by_role("link", name="request 8").click()
    assert selected(tab) == "request 8"


@pytest.mark.parametrize("name", ["request 7", "request 8"])
def test_a_batch_is_the_work_of_each_of_its_requests(show, name):
    tab = show(batched())
    tab.mouse.click(*band_point(tab, name))
    tab.keyboard.press("0")
    assert pixel(tab, *tab.evaluate(MIDDLE_OF, f"name:embed {name}")) == BLUE
    assert pixel(tab, *tab.evaluate(MIDDLE_OF, "name:embed request 3")) != BLUE
    tab.get_by_role("link", name="Kernels").click()
    assert sorted(row[:2] for row in rows(tab, "kernels")) == [["embed", "1"], ["gather", "1"]]


def test_a_span_that_only_awaits_is_a_band_as_long_as_it_was_open(show):
    script = Script()
    request = script.span("request", 0, 100)
    script.span("ask the database", 10, 60, request)
    scoring = script.span("score", 20, 90, request)
    script.task(script.stream("main"), "matmul", 70, 80, submitted=70, span=scoring)
    tab = show(script.trace)
    for name, extent in [("ask the database", [10_000, 60_000]), ("score", [20_000, 90_000])]:
        tab.keyboard.press("0")
        tab.mouse.click(*band_point(tab, name))
        assert (selected(tab), window(tab)) == (name, extent)
    assert tab.evaluate("page.model.lanes.map(lane => lane.name)") == ["main"]


def test_a_bar_of_the_histogram_lists_its_requests(show):
    tab = show(batched())
    figures = " ".join(tab.inner_text(".series").split())
    assert figures.startswith("21 × request # median 100 µs p99 5.00 ms max 5.00 ms")  # noqa: RUF001
    tab.get_by_role("link", name="1 took 4.00 ms").click()
    reload(tab)
    assert [row[0] for row in rows(tab, "steps")] == ["request 8"]
    tab.get_by_role("link", name="Show all").click()
    assert len(rows(tab, "steps")) == 21


def test_stalls_are_drawn_at_the_top_with_their_stacks(show):
    tab = show(stalled(), size=(700, 720))
    stall = tab.evaluate(MIDDLE_OF, "stall request 2")
    assert is_on_screen(tab, stall) and stall[1] < band_point(tab, "request 2")[1]
    assert pixel(tab, stall[0], stall[1] + 7) == RED
    tab.locator("#findings").get_by_role("link", name="The event loop was blocked").click()
    assert details(tab)["held by"] == "request 2"
    assert "read_config" in tab.inner_text("#details .stack")

    tab.locator("#details").get_by_role("link", name="request 2").click()
    assert causes(tab)[0] == ["a blocked loop", "200 ms", "0"]
    tab.locator("#details").get_by_role("link", name="a blocked loop").click()
    assert selected(tab) == "loop blocked"


def test_stalls_are_summed_by_line(show):
    tab = show(stalled())
    tab.locator("#figures").get_by_role("link", name="3 stalls").click()
    lines = rows(tab, "stalls")
    assert [row[1:] for row in lines] == [["1", "200 ms", "200 ms"], ["2", "120 ms", "60.0 ms"]]
    assert "audit" in lines[1][0]
    tab.locator("#stalls").get_by_role("link", name="2", exact=True).click()
    assert [row[-1] for row in rows(tab, "found")] == ["60.0 ms"] * 2
    assert show(batched()).get_by_role("link", name="Stalls").count() == 0


def test_requests_without_any_task_are_drawn(show):
    script = Script()
    script.span("request 1", 0, 100)
    script.span("request 2", 50, 400)
    tab = show(script.trace)
    assert "2 steps" in tab.inner_text("#figures")
    tab.mouse.click(*band_point(tab, "request 2"))
    assert causes(tab) == [["other awaits", "350 µs", "100 µs"]]


def test_the_error_that_ended_the_script_is_a_link_to_its_stack(show):
    script = Script()
    script.task(script.stream("main"), "matmul", 0, 10)
    site = audit.__code__, 0
    crash = records.Crash("script", None, 20_000, "KeyError: 'x'", Stack((site,), site))
    script._log.crashes.append(crash)
    tab = show(script.trace)
    tab.locator("#findings").get_by_role("link", name="The script failed").click()
    assert details(tab)["error"] == "KeyError: 'x'" and "audit" in tab.inner_text(".stack")
