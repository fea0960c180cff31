import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

import harness_gym as hg
from tests.evaluation.browsing import watching
from tests.support import require


@pytest.fixture(scope="module")
def browser():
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
