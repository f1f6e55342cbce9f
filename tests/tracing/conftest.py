"""Opens pages in real Chromium."""

import shutil

import pytest


@pytest.fixture(scope="module")
def browser_tab():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(offline=True)
        tab.set_default_timeout(10_000)
        yield tab


@pytest.fixture
def show(browser_tab, tmp_path):
    """Opens a trace, and checks at the end that the page raised nothing and fetched nothing."""
    errors, requests = [], []
    listeners = {"pageerror": lambda e: errors.append(e), "request": lambda r: requests.append(r)}

    def show(trace, name="trace.html", scheme="light", size=(1200, 800)):
        browser_tab.set_viewport_size({"width": size[0], "height": size[1]})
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
