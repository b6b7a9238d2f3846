import re

import pytest
from playwright.sync_api import expect

from harness.browser import DESKTOP, Proxy, chromium

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a dialog, a CSP violation or a request that strays."""
    page, faults = browser.new_page(viewport=DESKTOP), []
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda m: m.type == "error" and "502" not in m.text and faults.append(m))
    own = re.compile(rf"http://127\.0\.0\.1:\d+{Proxy.PREFIX}/.*")
    page.on("request", lambda request: own.fullmatch(request.url) or faults.append(request))
    yield page
    page.close()
    assert faults == []
