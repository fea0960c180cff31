"""How long a report of 5,000 episodes of 20 steps takes to open in Chromium, and to search.

The first screen is open when its tables are painted, and a link to the last episode when that and the list
are. The search is for words that only one episode holds, so it reads them all. The peer is the same episodes
as plain HTML. That is too slow to wait for in full, so it holds only a twentieth of them.

Then what `--watch` costs on the same episodes as files.
"""

import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import harness_gym as hg
from harness_gym.episodes import save_episode
from harness_gym.episodes.display import STYLE, fragments
from harness_gym.evaluation.viewer.live import LiveReport

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.episodes.scripted import bash, episode

EPISODES, STEPS, ROUNDS = 5000, 20, 5
WORDS = (Path(__file__).parents[2] / "benchmarks/words.txt").read_text().split()
NEEDLE = "Segmentation fault (core dumped)"
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def made_up(number, rng):
    """Results are about 500 characters of random words, which pack worse than real output."""
    moves = [
        bash(f"cat {rng.choice(WORDS)}.txt > out{step}", " ".join(rng.choices(WORDS, k=70)))
        for step in range(STEPS - 1)
    ]
    if number == EPISODES - 1:
        moves[-1] = bash("make", NEEDLE)
    task, rest = divmod(number, 10)
    fields = {"task_id": f"task-{task}", "sample": rest // 2, "version": rest % 2}
    return episode(*moves, score=rng.randrange(2), **fields)


def seconds(page, action, selector):
    started = time.perf_counter()
    action()
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector, timeout=0)
    page.evaluate(PAINTED)
    return time.perf_counter() - started


def seconds_to_open(browser, url, selector):
    with browser.new_page(offline=True) as page:
        return seconds(page, lambda: page.goto(url, timeout=0), selector)


def seconds_to_search(browser, url):
    """And the address of what it found."""
    with browser.new_page(offline=True) as page:
        seconds(page, lambda: page.goto(f"{url}#episodes"), "#episode article")
        taken = seconds(page, lambda: page.fill("#search", NEEDLE), "#list a:only-child")
        assert page.inner_text("#count") == f"1 of {EPISODES:,} episodes"
        page.fill("#search", "")
        return taken, page.url


def watch(episodes, run):
    def look(what):
        started = time.process_time()
        report.data()
        print(f"--watch, {what}: {time.process_time() - started:.2f} CPU s")

    report = LiveReport(run, [])
    for each in episodes[:-1]:
        save_episode(each, run / str(each.origin.policy_version))
    look("the first look")
    look("with nothing new")
    save_episode(episodes[-1], run / str(episodes[-1].origin.policy_version))
    look("with a new episode")


def main():
    rng = random.Random(0)
    episodes = [made_up(number, rng) for number in range(EPISODES)]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        started = time.process_time()
        ours = hg.Report(episodes).save(Path(folder) / "report.html")
        print(f"Written in {time.process_time() - started:.1f} CPU s: {ours.stat().st_size / 1e6:.1f} MB")
        plain = Path(folder) / "plain.html"
        body = "".join(piece for e in episodes[: EPISODES // 20] for piece in fragments(e))
        plain.write_text(
            f'<!doctype html><meta charset="utf-8"><style>{STYLE}</style><body class="hg">{body}'
        )

        browser = playwright.chromium.launch(executable_path=shutil.which("chromium-headless-shell"))
        times = {"first screen": [], "link to the last episode": [], "search": [], "plain HTML": []}
        for _ in range(ROUNDS):
            taken, link = seconds_to_search(browser, ours.as_uri())
            times["search"].append(taken)
            times["first screen"].append(seconds_to_open(browser, ours.as_uri(), "#scores table"))
            times["link to the last episode"].append(seconds_to_open(browser, link, "#episode article"))
            times["plain HTML"].append(seconds_to_open(browser, plain.as_uri(), "article"))
        print(f"Medians of {ROUNDS} at load {os.getloadavg()[0]:.1f}. Targets: 1 s to open, 2 to search.")
        for name, each in times.items():
            print(f"{name}: {statistics.median(each):.2f} s ({min(each):.2f} to {max(each):.2f})")
        watch(episodes, Path(folder) / "run")


if __name__ == "__main__":
    main()
