"""The page's drawing, mouse and keys, in real Chromium."""

import pytest

import millstream as ms
from support.pages import MIDDLE_OF, details, picture, pixel, rectangles, rows, selected, window
from support.traces import Script, eventful, kernel, write_events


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
    assert max(pixel(tab, 2, 140)) < 60
    tab.click("#theme")
    assert min(pixel(tab, 2, 140)) > 200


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
    assert 1000 < rectangles(tab) < 3000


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


def test_a_notebook_without_a_charset_gets_the_same_page(show, browser_tab, tmp_path):
    script = Script()
    script.task(script.stream("é"), "a long name, " * 30, 0, 10)
    notebook = tmp_path / "notebook.html"
    notebook.write_bytes(script.trace._repr_html_().encode("ascii"))
    browser_tab.goto(notebook.as_uri())
    frame = browser_tab.frame_locator("iframe")
    frame.locator("body[data-ready]").wait_for()
    assert "10.0 µs" in frame.locator("#figures").inner_text()
    frame.get_by_role("link", name="Path").click()  # A frame has no address to write to.
    frame.get_by_role("link", name="its end").click()
    assert frame.locator("#details > div").inner_text() == "kernel on é"


def failure_and_its_victims():
    script = Script()
    main, other = script.stream("main"), script.stream("other")
    script.task(main, "before", 0, 499)
    error = "ValueError: " + "x" * 900 + "\nsecond line"
    script.task(main, "broken", 499, 500, state="failed", error=error)
    victim = script.task(main, "victim", 500, 500, state="skipped")
    script.task(main, "after", 500, 1000)
    script.task(other, "far victim", 500, 500, after=[(victim, "data")], state="skipped")
    return script.trace


def test_each_round_mark_selects_its_own_task_and_is_in_the_legend(show):
    tab = show(failure_and_its_victims())
    top = tab.locator("#canvas").bounding_box()["y"]
    names = []
    for mark in tab.evaluate("page.view.marks"):
        tab.mouse.click(mark["x"] + 5, top + mark["y"])
        names.append(selected(tab))
    assert names == ["broken", "victim", "far victim"]
    assert "✕failed" in tab.text_content("#legend") and "skipped" in tab.inner_text("#legend")


def test_a_failure_and_the_tasks_that_it_spoilt_link_to_each_other(show):
    tab = show(failure_and_its_victims())
    tab.locator("#figures").get_by_role("link", name="1 failed").click()
    tab.locator("#found").get_by_role("link", name="broken").click()
    assert tab.inner_text("#details .error") == "ValueError: " + "x" * 900 + "\nsecond line"
    for name in ("victim", "far victim", "broken"):
        tab.locator("#details dd").get_by_role("link", name=name).first.click()
        assert selected(tab) == name


@pytest.mark.parametrize("error", ["x" * 3000, "a line\n" * 100], ids=["wide", "tall"])
def test_a_long_error_leaves_the_wait_and_the_line_in_sight(show, error):
    script = Script()
    upload = script.task(script.stream("copy"), "upload", 0, 10)
    more = {"after": [(upload, "data")], "state": "failed", "error": f"ValueError: {error}"}
    script.task(script.stream("main"), "broken", 10, 20, **more)
    tab = show(script.trace, size=(1280, 720))
    tab.evaluate("page.lanes.style.height = '100vh'")  # As with many streams.
    tab.locator("#findings a").first.click()
    for term in ("error", "waited", "source", "after"):
        box = tab.locator(f"#details dt:text-is('{term}')").bounding_box()
        assert box["y"] + box["height"] <= 720


def test_the_unfinished_count_lists_those_tasks(show):
    tab = show(eventful())
    tab.locator("#figures").get_by_role("link", name="2 unfinished").click()
    assert [row[0] for row in rows(tab, "found")] == ["stuck", "waiting"]


def test_brackets_step_after_a_search_and_with_altgr(show):
    tab = show(eventful())
    tab.fill("#search", "replay")
    tab.keyboard.press("Enter")
    tab.keyboard.press("[")
    assert (selected(tab), tab.input_value("#search")) == ("matmul", "replay")
    tab.dispatch_event("#lanes", "keydown", {"key": "]", "ctrlKey": True, "altKey": True})
    assert selected(tab) == "replay"
    tab.dispatch_event("#lanes", "keydown", {"key": "]", "ctrlKey": True})
    assert selected(tab) == "replay"


def test_arrow_keys_scroll_whatever_has_the_focus(show):
    tab = show(eventful(), size=(1200, 400))
    tab.focus("#details")
    tab.keyboard.press("ArrowDown")
    assert tab.evaluate("page.lanes.scrollTop") == 0
    tab.focus("#lanes")
    tab.keyboard.press("ArrowDown")
    assert tab.evaluate("page.lanes.scrollTop") > 0


def test_at_700_pixels_the_details_are_in_view_and_the_search_box_stays_put(show):
    tab = show(eventful(), size=(700, 720))
    box = tab.locator("#search").bounding_box()
    tab.fill("#search", "a")
    assert tab.locator("#search").bounding_box() == box
    tab.mouse.click(*tab.evaluate(MIDDLE_OF, "matmul"))
    heading = tab.locator("#details h3").bounding_box()
    assert selected(tab) == "matmul" and heading["y"] + heading["height"] < 720
    assert tab.evaluate("document.documentElement.scrollWidth") == 700


def test_cpp_kernels_are_named_by_what_tells_them_apart(show, tmp_path):
    names = [
        "void lib::(anonymous namespace)::scale<lib::Half, 4>(int, lib::Half*)",
        "void lib::fill<float>(float*, int)",
        "void lib::fill<float>(float*, long)",
    ]
    events = [kernel(name, 10 * n, 9 - n) for n, name in enumerate(names)]
    tab = show(ms.load_trace(write_events(tmp_path / "cpp.json", events)))
    tab.get_by_role("link", name="Kernels").click()
    briefs = ["scale<Half, 4>", "fill<float>(float*, int)", "fill<float>(float*, long)"]
    assert [row[0] for row in rows(tab, "kernels")] == briefs
    tab.mouse.click(*tab.evaluate(MIDDLE_OF, "scale"))
    assert details(tab)["full name"] == names[0]
    assert tab.evaluate("shorten('a'.repeat(90) + '_nt', 20)").endswith("_nt")


def test_a_stream_is_said_to_wait_for_its_largest_reason(show):
    script = Script()
    main = script.stream("main")
    script.task(main, "first", 9, 10)
    script.task(main, "second", 76, 77, submitted=76)
    assert rows(show(script.trace), "streams")[-1][-1] == "nothing submitted 66.0 µs"


def test_the_figures_count_what_is_drawn(show, tmp_path):
    events = [{"ph": "X", "name": "paint", "pid": 1, "tid": 1, "ts": ts, "dur": 1} for ts in (0, 2)]
    tab = show(ms.load_trace(write_events(tmp_path / "plain.json", events)))
    assert tab.inner_text("#figures").split("\n") == ["3.00 µs", "2 slices", "1 thread"]
    assert [row[2:4] for row in rows(tab, "streams")] == [["2", "2.00 µs"]]
    tab = show(ms.load_trace(write_events(tmp_path / "one.json", [kernel("k", 0, 1)])))
    assert tab.inner_text("#figures").split("\n") == ["1.00 µs", "1 task", "1 stream"]
