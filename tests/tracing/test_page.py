"""The page, in real Chromium. `page` in a script is the viewer's own object."""

import shutil

import pytest

import millstream as ms
from support.traces import Script, eventful, kernel, write_events

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

MIDDLE_OF = """name => {
    const task = page.model.search(name).next(0);
    const time = (page.model.start[task] + page.model.end[task]) / 2;
    return [page.view.x(time), page.canvas.getBoundingClientRect().top + page.painter.middle(task)];
}"""


@pytest.fixture(scope="module")
def browser_tab():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": 1200, "height": 800}, offline=True)


@pytest.fixture
def show(browser_tab, tmp_path):
    """Opens a trace, and checks at the end that the page raised nothing and fetched nothing."""
    errors, requests = [], []
    listeners = {"pageerror": lambda e: errors.append(e), "request": lambda r: requests.append(r)}

    def show(trace, name="trace.html", scheme="light"):
        browser_tab.emulate_media(color_scheme=scheme)
        browser_tab.goto(trace.save(tmp_path / name)[0].as_uri())
        browser_tab.wait_for_selector("body[data-ready]")
        return browser_tab

    for name, listener in listeners.items():
        browser_tab.on(name, listener)
    yield show
    for name, listener in listeners.items():
        browser_tab.remove_listener(name, listener)
    assert errors == []
    assert all(request.is_navigation_request() for request in requests)


def window(tab):
    return tab.evaluate("[page.view.from, page.view.to]")


def picture(tab):
    return tab.evaluate("page.draw(), page.canvas.toDataURL()")


def pixel(tab, x, y):
    script = """([x, y]) => {
        page.draw();
        y -= page.canvas.getBoundingClientRect().top;
        return [...page.painter.context.getImageData(x, y, 1, 1).data.slice(0, 3)];
    }"""
    return tab.evaluate(script, [x, y])


def test_the_summary_is_there_and_tasks_are_drawn_in_their_place(show):
    tab = show(eventful())
    assert "1 failed" in tab.inner_text("#figures") and "2 unfinished" in tab.inner_text("#figures")
    assert "kept the others waiting 200 µs" in tab.inner_text("#streams")
    assert "waiting on copy is queued, waiting: data" in tab.inner_text("#details")
    assert pixel(tab, *tab.evaluate(MIDDLE_OF, "matmul")) == [0x72, 0xB4, 0xE8]
    assert pixel(tab, *tab.evaluate(MIDDLE_OF, "parse")) == [0xF5, 0x9A, 0x66]


def test_hovering_and_clicking_tell_what_a_task_waited_for(show):
    tab = show(eventful())
    place = tab.evaluate(MIDDLE_OF, "matmul")
    tab.mouse.move(*place)
    assert "data 100 µs" in tab.inner_text("#tooltip")
    tab.mouse.click(*place)
    assert "step 1" in tab.inner_text("#details")

    with_arrows = picture(tab)
    tab.evaluate("page.model.causes = () => []")
    assert picture(tab) != with_arrows
    tab.get_by_text("upload on copy (data)").click()
    assert tab.inner_text("#details h3") == "upload"


def test_the_mouse_and_the_keys_zoom_and_pan(show):
    tab = show(eventful())
    whole, (x, y) = window(tab), tab.evaluate(MIDDLE_OF, "matmul")
    tab.mouse.move(x, y)
    tab.mouse.wheel(0, -500)
    tab.wait_for_function("page.view.from > 0")
    assert tab.evaluate(MIDDLE_OF, "matmul")[0] == pytest.approx(x, abs=2)
    tab.mouse.down()
    tab.mouse.move(x - 100, y)
    tab.mouse.up()
    assert tab.evaluate(MIDDLE_OF, "matmul")[0] == pytest.approx(x - 100, abs=2)

    tab.keyboard.press("0")
    assert window(tab) == whole
    tab.keyboard.press("w")
    start, end = window(tab)
    assert end - start < whole[1]
    tab.keyboard.press("ArrowRight")
    assert window(tab)[0] > start


def test_search_counts_and_steps_through_its_matches(show):
    tab = show(eventful())
    tab.keyboard.press("/")
    tab.keyboard.type("ALL_red")
    assert tab.inner_text("#matches") == "2 found"
    for rank in (0, 1, 0):
        tab.keyboard.press("Enter")
        assert f"rank {rank}" in tab.inner_text("#details > div")
    tab.fill("#search", "failed")
    tab.keyboard.press("Enter")
    assert "KeyError: 'é'" in tab.inner_text("#details")


def test_the_critical_path_and_the_theme_can_be_switched(show):
    tab = show(eventful(), scheme="dark")
    marked = picture(tab)
    tab.keyboard.press("c")
    assert picture(tab) != marked
    assert max(pixel(tab, 2, 60)) < 60
    tab.click("#theme")
    assert min(pixel(tab, 2, 60)) > 200


def test_names_stay_text(show):
    name = "</script><!--<img src=x onerror='window.broken=1'> $title \ud800"
    script = Script()
    script.task(script.stream(name), name, 0, 10, span=name, error=name, state="failed")
    tab = show(script.trace, "<b>$script.html")
    tab.mouse.click(*tab.evaluate(MIDDLE_OF, "script"))
    assert tab.inner_text("#details h3").startswith(name[:-1])
    assert "<b>$script" in tab.inner_text("h1")
    assert tab.evaluate("[document.images.length, window.broken]") == [0, None]


def test_a_frame_draws_by_the_pixel_however_many_tasks_there_are(show, tmp_path):
    events = [kernel("k", 2 * start, 1) for start in range(30_000)]
    tab = show(ms.load_trace(write_events(tmp_path / "many.json", events)))
    count_rectangles = """() => {
        let count = 0;
        page.painter.context.fillRect = () => count++;
        page.draw();
        return count;
    }"""
    assert 1000 < tab.evaluate(count_rectangles) < 3000


def test_an_empty_trace_says_so(show):
    tab = show(Script().trace)
    for key in ("w", "]", "f", "Enter"):
        tab.keyboard.press(key)
    assert "No task ran" in tab.inner_text("#details")


def test_a_notebook_gets_the_page_in_a_frame(show, browser_tab):
    browser_tab.set_content(eventful()._repr_html_())
    frame = browser_tab.frame_locator("iframe")
    frame.locator("body[data-ready]").wait_for()
    assert "matmul" in frame.locator("#kernels").inner_text()
