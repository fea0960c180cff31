"""A report in a real browser, from its file and from `--watch`."""

import threading
from contextlib import contextmanager

from playwright.sync_api import expect

from harness_gym.evaluation.viewer.live import LiveReport
from harness_gym.evaluation.viewer.server import listening


@contextmanager
def watching(folder):
    with listening(LiveReport(folder, []), 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def open_episode(page, name, origin=""):
    row = page.locator("#list a", has=page.get_by_text(name, exact=True), has_text=origin)
    row.click()
    expect(row).to_have_attribute("aria-current", "true")
    expect(page.locator("#episode")).to_have_attribute("data-shown", row.get_attribute("data-key"))


def rows(page, selector):
    """The words in each row of a table."""
    return [" ".join(words.split()) for words in page.locator(f"{selector} tbody tr").all_inner_texts()]
