"""The page in a stock Firefox, which Playwright can't drive."""

import shutil

import pytest

from support.pages import MIDDLE_OF, pixel, window
from support.traces import eventful

# The driver imports deprecated modules, and drops a socket each time it finds Firefox not yet up.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")

# Firefox looks up no name, and so can fetch nothing for itself.
NO_NETWORK = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
}


class Tab:
    """As much of Playwright's page as the helpers in `support.pages` use."""

    def __init__(self, driver):
        self.driver = driver

    def evaluate(self, script, argument=None):
        body = "const it = window.eval(arguments[0]); return it?.call ? it(arguments[1]) : it;"
        return self.driver.execute_script(body, [script, argument], sandbox=None)

    def inner_text(self, selector):
        return self.evaluate("selector => document.querySelector(selector).innerText", selector)

    def click(self, x, y):
        mouse = self.driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.pointer_move(round(x), round(y)).click().perform()

    def type(self, text):
        self.driver.actions.sequence("key", "keyboard").send_keys(text).perform()


@pytest.fixture
def firefox(tmp_path, monkeypatch):
    binary = shutil.which("firefox-esr") or shutil.which("firefox")
    if not binary:
        pytest.skip("needs firefox-esr or firefox on PATH")
    marionette = pytest.importorskip("marionette_driver.marionette")
    monkeypatch.setenv("HOME", str(tmp_path))
    driver = marionette.Marionette(
        port=0,
        bin=binary,
        app="fxdesktop",
        headless=True,
        prefs=NO_NETWORK,
        workspace=str(tmp_path),
        gecko_log=str(tmp_path),
    )
    try:
        driver.start_session()
        driver.timeout.implicit = 10
        driver.set_window_rect(width=1200, height=900)
        yield driver
    finally:
        driver.cleanup()


def test_the_page_draws_and_answers_the_mouse_and_the_keys(firefox, tmp_path):
    firefox.navigate(eventful().save(tmp_path / "trace.html")[0].as_uri())
    firefox.find_element("css selector", "body[data-ready]")
    tab = Tab(firefox)
    tab.evaluate("window.errors = [], addEventListener('error', e => errors.push(e.message))")
    assert "1 failed" in tab.inner_text("#figures")
    assert pixel(tab, *tab.evaluate(MIDDLE_OF, "parse")) == [0xF5, 0x9A, 0x66]

    tab.click(*tab.evaluate(MIDDLE_OF, "matmul"))
    assert "data 100 µs" in tab.inner_text("#details")
    whole = window(tab)
    tab.type("w")
    zoomed = window(tab)
    assert zoomed != whole
    tab.type("/all-reduce")
    assert tab.inner_text("#matches") == "2 found"
    assert tab.evaluate("errors") == []

    firefox.refresh()
    firefox.find_element("css selector", "body[data-ready]")
    assert tab.inner_text("#details h3") == "matmul"
    assert window(tab) == pytest.approx(zoomed, abs=1)
