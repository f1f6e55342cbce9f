"""The page's address, which keeps the view and the selection."""

from urllib.parse import quote

import pytest

from support.pages import (
    MIDDLE_OF,
    drag_on_axis,
    is_on_screen,
    picture,
    reload,
    rows,
    selected,
    window,
)
from support.traces import Script, eventful


def state(tab):
    tab.mouse.move(0, 0)
    panels = tab.inner_text("footer"), tab.input_value("#search")
    return [round(time) for time in window(tab)], tab.evaluate("page.lanes.scrollTop"), panels


def test_a_reload_shows_the_same(show):
    tab = show(eventful(), size=(1200, 480))
    drag_on_axis(tab, 100, 650)
    tab.fill("#search", "all_reduce")
    tab.locator("#found").get_by_role("link", name="by duration").click()
    tab.focus("#lanes")
    for key in ("Enter", "Enter", "w", "w", "c"):
        tab.keyboard.press(key)
    before = state(tab)
    assert before[1] > 0
    reload(tab)
    assert state(tab) == before
    assert tab.get_attribute("#critical", "aria-pressed") == "false"
    assert tab.evaluate("page.view.range") == pytest.approx([100_000, 650_000], abs=1000)


def test_a_view_of_everything_is_kept_though_its_task_is_too_small_to_see(show):
    script = Script()
    stream = script.stream("main")
    script.task(stream, "tiny", 0, 1)
    script.task(stream, "long", 1, 100_000)
    tab = show(script.trace)
    tab.keyboard.press("]")
    assert window(tab)[1] < 100_000
    tab.keyboard.press("0")
    reload(tab)
    assert (selected(tab), window(tab)) == ("tiny", [0, 100_000_000])


def test_an_address_from_a_taller_window_shows_its_selection(show):
    script = Script()
    for number in range(20):
        script.task(script.stream(f"stream {number}"), f"task {number}", 0, 10)
    tab = show(script.trace, size=(1200, 1200))
    tab.mouse.click(*tab.evaluate(MIDDLE_OF, "task 19"))
    tab.set_viewport_size({"width": 1200, "height": 600})
    reload(tab)
    assert is_on_screen(tab, tab.evaluate(MIDDLE_OF, "task 19"))

    # In the same window, a selection that was scrolled away from stays away.
    tab.evaluate("page.act(() => page.lanes.scrollTop = 0)")
    reload(tab)
    assert tab.evaluate("page.lanes.scrollTop") == 0


def test_the_wheel_and_a_folded_device_reach_the_address(show):
    tab = show(eventful())
    top = tab.locator("#canvas").bounding_box()["y"]
    tab.mouse.click(60, top + 36)
    tab.mouse.move(600, top + 60)
    tab.mouse.wheel(0, -500)
    tab.wait_for_function("!/view=0,/.test(location.hash)")
    before = window(tab)
    reload(tab)
    assert window(tab) == pytest.approx(before, abs=1)
    assert tab.evaluate("page.view.groups.map(group => group.open)") == [False, True]


def test_back_undoes_a_link(show):
    tab = show(eventful())
    tab.mouse.click(*tab.evaluate(MIDDLE_OF, "matmul"))
    tab.get_by_text("upload on copy (data)").click()
    assert selected(tab) == "upload"
    tab.go_back()
    tab.wait_for_function("document.querySelector('#details h3').textContent === 'matmul'")


def test_a_link_opened_on_its_own_leads_to_the_same_task(show):
    tab = show(eventful())
    tab.mouse.click(*tab.evaluate(MIDDLE_OF, "matmul"))
    tab.goto(tab.get_by_role("link", name="upload on copy").evaluate("link => link.href"))
    reload(tab)
    assert selected(tab) == "upload"


@pytest.mark.parametrize(
    "nonsense",
    [
        "task=999&band=-1&view=9,1&range=NaN,1&scroll=x&bar=7&unfolded=9",
        "tab=constructor&by=__proto__&order=toString&folded=a,,&task=1.5&%=%",
    ],
)
def test_an_address_that_makes_no_sense_is_ignored(show, nonsense):
    tab = show(eventful())
    before = state(tab), picture(tab)
    tab.goto(f"{tab.url}#{nonsense}")
    reload(tab)
    assert (state(tab), picture(tab)) == before


def test_a_name_stays_text_on_its_way_through_the_address(show):
    name = "\"><img src=x onerror='window.broken=1'>&task=1#%41 \\ (\n\ud800"
    script = Script()
    script.task(script.stream("main"), name, 0, 10, span=f"{name}/{name}")
    script.task(script.stream("other"), f"{name} too", 0, 5)
    tab = show(script.trace)
    tab.get_by_role("link", name="Kernels").click()
    tab.locator("#kernels tbody a").first.click()
    assert not set(tab.url) & set("<>\"' \n")
    reload(tab)
    assert [row[1] for row in rows(tab, "found")] == ["main"]

    tab.goto(f"{tab.url.partition('#')[0]}#q={quote(name[:-2])}")
    reload(tab)
    assert tab.input_value("#search") == name[:-2]
    assert tab.evaluate("[document.images.length, window.broken]") == [0, None]
