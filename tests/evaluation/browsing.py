"""A report in a real browser, from its file and from `--watch`."""

import shutil
import threading
from contextlib import ExitStack, contextmanager

import pytest

import harness_gym as hg
from harness_gym.evaluation.viewer.live import LiveReport
from harness_gym.evaluation.viewer.server import listening
from tests.support import require


@contextmanager
def watching(folder):
    with listening(LiveReport(folder, []), 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    require(program, "This test needs Chromium on the PATH.")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """It must ask nothing of other hosts, and complain of nothing but a server that has stopped."""
    own = "file:", "data:", "http://127.0.0.1:"
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("console", lambda said: "net::ERR_CONNECTION" in said.text or problems.append(said.text))
    page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
    yield page
    page.close()
    assert problems == []


@pytest.fixture(scope="module", params=["file", "watch"])
def publish(request, tmp_path_factory):
    """Gives the address of a folder's report."""
    with ExitStack() as servers:

        def publish(folder):
            if request.param == "watch":
                return servers.enter_context(watching(folder))
            return hg.Report(folder).save(tmp_path_factory.mktemp("report") / "report.html").as_uri()

        yield publish


def open_episode(page, name, origin=""):
    from playwright.sync_api import expect

    row = page.locator("#list a", has=page.get_by_text(name, exact=True), has_text=origin)
    row.click()
    expect(row).to_have_attribute("aria-current", "true")
    expect(page.locator("#episode")).to_have_attribute("data-shown", row.get_attribute("data-key"))


def rows(page, selector):
    """The words in each row of a table."""
    return [" ".join(words.split()) for words in page.locator(f"{selector} tbody tr").all_inner_texts()]
