"""The page of a service, whose requests overlap."""

from support.pages import (
    MIDDLE_OF,
    band_point,
    details,
    is_on_screen,
    pixel,
    rectangles,
    reload,
    rows,
    selected,
    window,
)
from support.traces import Script

GREEN = [0x58, 0xC6, 0xA4]


def crowd(requests, at_once):
    """Request n comes at 10n us. It is parsed on a queue, and then answered on a stream."""
    script = Script()
    parsing, answering = script.stream("parsing", concurrent=True), script.stream("answering")
    for number in range(requests):
        span, start = f"request {number}", 10 * number
        parsed = start + 10 * at_once - 10
        script.task(
            parsing, "parse", start, parsed, submitted=start, span=span, category="function"
        )
        script.task(answering, "answer", parsed, parsed + 5, submitted=parsed, span=span)
    return script.trace


def test_each_of_forty_requests_can_be_clicked_and_the_streams_stay_in_view(show):
    tab = show(crowd(40, 40), size=(1280, 720))
    assert is_on_screen(tab, tab.evaluate(MIDDLE_OF, "answer"))
    script = "([x, y]) => page.view.bandAt(x, y - page.canvas.getBoundingClientRect().top).name"
    names = [f"request {number}" for number in range(40)]
    assert [tab.evaluate(script, band_point(tab, name)) for name in names] == names


def test_a_click_fits_a_request_and_its_tasks_stand_out(show):
    tab = show(crowd(100, 40), size=(1280, 720))
    tab.mouse.click(*band_point(tab, "request 57"))
    assert (selected(tab), window(tab)) == ("request 57", [570_000, 965_000])
    own, other = (tab.evaluate(MIDDLE_OF, f"parse request {number}") for number in (57, 50))
    assert is_on_screen(tab, own) and is_on_screen(tab, tab.evaluate(MIDDLE_OF, "answer"))
    assert pixel(tab, own[0], own[1] + 6) == GREEN != pixel(tab, *other)
    tab.mouse.click(*own)
    assert details(tab)["step"] == "request 57"


def test_rows_grow_where_few_requests_are_in_view(show):
    script = Script()
    queue = script.stream("queue", concurrent=True)
    for number in range(300):
        script.task(queue, "serve", 0, 100, span=f"burst {number}")
    script.task(queue, "serve", 900, 1000, submitted=900, span="alone")
    tab = show(script.trace)
    heights = "[page.model.bands[0].row.height, page.view.extent]"
    thin, extent = tab.evaluate(heights)
    tab.evaluate("page.view.show(800_000, 1_000_000), page.draw()")
    assert thin == 1 and tab.evaluate(heights) == [16, extent]


def test_a_click_on_its_name_unfolds_a_crowded_strip(show):
    tab = show(crowd(300, 300))
    tab.mouse.click(60, band_point(tab, "request 100")[1])
    reload(tab)
    tab.evaluate("page.lanes.scrollTop = 5000, page.draw()")
    tab.mouse.click(*band_point(tab, "request 255"))
    assert selected(tab) == "request 255"


def test_a_frame_of_many_requests_draws_by_the_pixel(show):
    tab = show(crowd(10_000, 3), size=(700, 720))
    assert rectangles(tab) < 10_000  # Of 30,000 requests and tasks.
    assert len(rows(tab, "steps")) == 100


def test_the_table_of_steps_goes_to_the_selected_one(show):
    tab = show(crowd(350, 3))
    tab.mouse.click(*band_point(tab, "request 234"))
    assert tab.inner_text("#steps .selected a") == selected(tab) == "request 234"
    tab.get_by_role("button", name="200 before these").click()
    assert [row[0] for row in rows(tab, "steps")] == [f"request {n}" for n in range(100, 300)]
