"""Every view of the report. A test that takes `url` or `publish` runs on the file and on `--watch`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

import harness_gym as hg
from harness_gym.episodes import save_episode
from harness_gym.episodes.chances import Chance, Chances
from harness_gym.evaluation.viewer import packs
from harness_gym.storage import header
from tests.episodes.scripted import bash, episode, picture
from tests.evaluation import runs
from tests.evaluation.browsing import open_episode, rows

MARKUP = "</script></pre><img src=x onerror=alert(1)><script>alert(2)</script><!-- &amp;\"'"
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return runs.write_run(tmp_path_factory.mktemp("runs") / "demo")


@pytest.fixture(scope="module")
def url(publish, run):
    return publish(run)


def saved(episodes, tmp_path):
    return hg.Report(episodes).save(tmp_path / "report.html").as_uri()


def listed(page, names):
    expect(page.locator("#list b")).to_have_text(names)


def test_the_first_screen_names_the_stages_and_gives_the_gain(page, url):
    page.goto(url)
    assert page.locator("#scores td a").all_inner_texts()[:3] == list(runs.STAGES)
    assert rows(page, "#scores")[1].startswith(
        "after SFT v12 · ReAct 1 (lean) · test tasks 50.0% [25.0, 75.0] +54.5 [+10.5, +81.8]"
    )
    assert page.inner_text(".headline") == (
        "+100.0 points of pass@1 from “at the start” to “after GRPO”. "
        "On 11 tasks, the 95% interval is +43.0 to +100.0."
    )
    for selector in ".headline", "#scores table", "#curves":
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    meanings = page.locator("#scores th small").all_inner_texts()
    assert len(meanings) == page.locator("#scores th").count() - 2 and all(meanings)

    assert page.locator("#curves .x").first.locator("span").all_inner_texts() == list(runs.STAGES)
    labels = page.locator("#curves .chart span")
    assert set(labels.evaluate_all("all => all.map(each => getComputedStyle(each).fontSize)")) == {"12px"}
    card, last = (page.locator(each).last.bounding_box() for each in ("#curves", "#curves .chart"))
    assert last["height"] > 0.7 * card["height"] and last["x"] + last["width"] > card["width"] - 20

    page.click("#scores >> text=after SFT")
    expect(page.locator("#count")).to_have_text("12 of 47 episodes")


def test_behaviour_has_counts_and_draws_only_what_has_enough_cases(page, url, publish, tmp_path):
    page.goto(url)
    assert "self-verification checked its last change 0% 0 of 10 100% 12 of 12" in rows(page, "#changes")
    assert "false success claims of failures with an answer 100% 10 of 10 1 of 1" in rows(page, "#changes")
    claims = page.locator("#changes tr", has_text="false success claims")
    assert (claims.locator("circle").count(), claims.locator(".line").count()) == (1, 0)

    save_episode(episode(answer="No.", score=0, version=0), tmp_path / "0")
    save_episode(episode(answer="Done.", score=0, version=1), tmp_path / "1")
    page.goto(publish(tmp_path))
    assert "false success claims of failures with an answer too few 0 of 1 1 of 1" in rows(page, "#changes")
    assert page.locator("#changes svg").count() == 0 and "may be chance" in page.inner_text(".headline")


def test_the_address_follows_a_filter_that_shows_another_episode(page, url):
    page.goto(f"{url}#episodes")
    open_episode(page, "test-1 #0", "at the start")
    page.select_option("#status", "invalid")
    expect(page.locator("#episode")).to_contain_text("The disk is full.")
    page.reload()
    expect(page.locator("#episode")).to_contain_text("The disk is full.")
    listed(page, ["test-11 #0", "fix #3"])
    page.select_option("#mark", "mistake found")
    expect(page.locator("#count")).to_have_text("0 of 47 episodes")
    expect(page.locator("#episode")).to_be_empty()
    assert "episode=" not in page.url


def test_an_address_outlives_the_growth_of_a_run(page, publish, tmp_path):
    save_episode(episode(task_id="m"), tmp_path)
    page.goto(publish(tmp_path) + "#episodes")
    open_episode(page, "m #0")
    address = page.url.partition("#")[2]
    save_episode(episode(task_id="a"), tmp_path)
    save_episode(episode(task_id="m", policy="earlier"), tmp_path / "earlier")
    page.goto(f"{publish(tmp_path)}#{address}")
    expect(page.locator("#episode header")).to_contain_text("m #0p · ReAct")


def test_back_goes_to_the_episode_before(page, url):
    page.goto(f"{url}#episodes")
    for number in 1, 2, 3:
        open_episode(page, f"test-{number} #0", "at the start")
    page.go_back()
    expect(page.locator("#episode h3")).to_contain_text("test-2")
    page.go_forward()
    expect(page.locator("#episode h3")).to_contain_text("test-3")
    for number in 4, 5:
        page.keyboard.press("ArrowDown")
        expect(page.locator("#episode h3")).to_contain_text(f"test-{number}")


def test_filters_and_list_agree_after_the_page_was_left(page, url):
    page.goto(f"{url}#episodes")
    page.select_option("#source", label="GRPO")
    page.select_option("#status", "failed")
    page.fill("#search", "fix")
    listed(page, ["fix #1", "fix #2", "fix #3"])
    page.goto("data:text/html,elsewhere")
    page.go_back()
    listed(page, ["fix #1", "fix #2", "fix #3"])
    assert [page.input_value(each) for each in ("#status", "#search")] == ["failed", "fix"]
    page.click("nav >> text=Tasks")
    page.click("nav >> text=Episodes")
    assert page.input_value("#status") == "failed"
    listed(page, ["fix #1", "fix #2", "fix #3"])


def test_a_search_finds_what_episodes_hold(page, url):
    page.goto(f"{url}#episodes")
    for words, found in {
        "LOOKUP_ticket": ["fix #2"],
        "Be useful": [],  # The system prompt, the tools on offer and our own markup are in every episode.
        'to make "all" <here>.': ["fix #1"],
        "quot": [],
        "did not start": ["fix #3"],
        "hg-episode": [],
        "the log was read": ["test-0 #0"],
        "(.*": [],
        "incomplete turn": ["test-0 #0"],
    }.items():
        page.fill("#search", words)
        expect(page.locator("#count")).to_have_text(f"{len(found)} of 47 episodes")
        listed(page, found)
    expect(page.locator("#episode").get_by_text("incomplete turn")).to_be_visible()
    assert page.evaluate("CSS.highlights.get('found').size") == 1


def spot(mark):
    """Where its centre is on its picture, in percent."""
    ring, image = mark.bounding_box(), mark.locator("xpath=../../img").bounding_box()
    sides = ("x", "width"), ("y", "height")
    return [round(100 * (ring[at] + ring[size] / 2 - image[at]) / image[size]) for at, size in sides]


def test_clicks_are_marked_on_screenshots_that_enlarge_and_step(page, url):
    page.goto(f"{url}#episodes?task=page")
    expect(page.locator("#episode img")).to_have_count(3)
    assert [spot(mark) for mark in page.locator("#episode .ring").all()] == [[25, 80], [10, 20]]
    small = page.locator("#episode img").first.bounding_box()["width"]
    page.locator("#episode .shot > div").first.click()
    large = page.locator("#lightbox img")
    assert large.bounding_box()["width"] > small and large.evaluate("image => image.naturalWidth") == 1000
    assert spot(page.locator("#lightbox .ring")) == [25, 80]
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#lightbox figcaption") == "drag at (100, 100) to (900, 250) in step 2"
    page.click("#next")
    page.click("#next")
    assert (page.inner_text("#position"), page.locator("#lightbox .ring").count()) == ("3 of 3", 0)
    page.keyboard.press("Escape")
    expect(page.locator("#lightbox")).to_be_hidden()


def test_tools_have_their_descriptions_and_parameters(page, url):
    page.goto(f"{url}#episodes?task=test-1")
    page.click("#episode >> text=3 tools")
    shown = page.inner_text("#episode details[open]")
    for tool in episode().calls[0].observation["tools"]:
        assert tool["function"]["description"] in shown
    assert "command string, required" in shown


def test_a_link_shows_its_row_and_an_unknown_one_says_so(page, url):
    page.goto(f"{url}#episodes?task=held-out")
    open_episode(page, "held-out #0", "after batch 2")
    id = page.get_attribute("#episode", "data-shown")
    page.goto("data:text/html,")
    page.goto(f"{url}#episodes?episode={id}")
    expect(page.locator("#list [aria-current]")).to_be_in_viewport(ratio=0.9)
    expect(page.locator("#list [aria-current]")).to_contain_text("validation after batch 2")
    page.goto(f"{url}#episodes?episode=nothing")
    expect(page.locator("#episode")).to_contain_text("There is no episode nothing in this report.")
    assert page.locator("#list [aria-current]").count() == 0
    page.goto(f"{url}#training?batch=9")
    expect(page.locator("#batch")).to_contain_text("This batch is not in the report.")


def test_a_reply_that_was_cut_off_is_named_as_the_cause(page, url):
    page.goto(f"{url}#episodes?mark=reply cut off")
    expect(page.locator("#episode .problem summary")).to_contain_text(
        "last reply was cut off at its token limit"
    )
    assert "status 500" not in page.inner_text("#episode")
    assert "status 500" in page.text_content("#episode .problem")


def test_a_compaction_is_set_aside(page, url):
    page.goto(f"{url}#episodes?task=test-0")
    open_episode(page, "test-0 #0", "after SFT")
    assert " ".join(page.inner_text("#episode .step.aside").split()) == "step 2 compaction The log was read."


def test_batches_show_their_groups_with_rewards_and_advantages(page, url):
    page.goto(url)
    assert rows(page, "#trainers") == [
        "GRPO 2 8 33% 1 of 3 75% 3 of 4 kept",
        "GRPO validation 2 2 0% 0 of 1 100% 1 of 1",
    ]
    page.click("nav >> text=Training")
    expect(page.locator("#batch .notice")).to_contain_text("4 of the 8 episodes")
    assert "3 of 4 solved" in page.inner_text("#batch")
    assert page.locator("#batches b").all_inner_texts() == ["validation", "batch 1", "batch 2", "validation"]
    page.click("#batches >> text=batch 1")
    expect(page.locator("#batch h2")).to_have_text("GRPO · batch 1")
    first, *others = rows(page, "#batch")
    assert first.startswith("fix 1 of 3 solved Best beside worst #0 passed 1 +1.15 6 bash ls → bash cat a.py")
    assert others == [
        "#1 failed 0 -0.58 3 bash ls → bash make → “Done.”",
        "#2 failed 0 -0.58 2 lookup_ticket T-1 → “Done.”",
        "#3 invalid - - 1 “Done.”",
    ]
    assert page.locator("#batch .notice").count() == 0
    page.click("text=Best beside worst")
    expect(page.locator("#panes h3")).to_have_text(["passed fix #0", "failed fix #2"])
    page.click("#group >> text=#3 invalid")
    expect(page.locator("#panes h3")).to_have_text(["invalid fix #3"])


def test_two_episodes_stand_side_by_side_across_versions_and_harnesses(page, url, publish, tmp_path):
    page.goto(f"{url}#episodes?task=test-1")
    page.select_option("#compare", label="#0 passed · after GRPO · test tasks · 3 steps")
    page.reload()
    expect(page.locator("#panes h3")).to_have_text(["failed test-1 #0", "passed test-1 #0"])
    expect(page.locator(".parting > b")).to_have_text(["step 2", "step 2"])
    left, right = (page.locator(pane).bounding_box() for pane in ("#episode", "#other"))
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    page.select_option("#compare", label="Stop comparing")
    expect(page.locator("#other")).to_be_hidden()

    for harness in "Codex", "OpenClaw":
        save_episode(runs.within(harness, episode()), tmp_path / harness)
    page.goto(publish(tmp_path) + "#episodes")
    page.select_option("#compare", index=1)
    expect(page.locator("#panes header")).to_contain_text(["Codex", "OpenClaw"])


def test_tasks_show_success_over_time_and_by_metadata(page, url):
    page.goto(f"{url}#tasks")
    assert page.locator("#matrix th").all_inner_texts() == ["", *runs.STAGES]
    assert rows(page, "#matrix")[0] == "all tasks 0% 11 tasks 50% 12 tasks 92% 12 tasks"
    assert rows(page, "#matrix")[7] == "test-6 0% 0/1 0% 0/1 100% 1/1"
    page.select_option("#order", "hardest")
    assert rows(page, "#matrix")[1] == "test-11 0% 0/1 0% 0/1"
    page.select_option("#by", "tags")
    assert [row.split()[0] for row in rows(page, "#matrix")[1:]] == ["tag1", "all", "tag0"]
    page.select_option("#by", "family")
    page.fill("#rows", "mov")
    assert rows(page, "#matrix")[1:] == ["move 0% 7 tasks 25% 8 tasks 88% 8 tasks"]
    page.click("#matrix >> text=25%")
    expect(page.locator("#count")).to_have_text("8 of 47 episodes")
    page.click("#chips >> text=family: move")
    expect(page.locator("#count")).to_have_text("12 of 47 episodes")

    page.goto(f"{url}#tasks")
    page.select_option("#series", label="GRPO: training")
    assert rows(page, "#matrix")[1] == "fix 33% 1/3 75% 3/4"  # Without the invalid one.
    page.select_option("#measure", "reward")
    assert rows(page, "#matrix")[1] == "fix 0.33 1/3 0.75 3/4"
    assert "only a sample" in page.inner_text("#matrix")


def test_the_batches_of_a_long_run_share_columns(page, tmp_path):
    episodes = [runs.trained(batch=n, score=n % 2, played=1) for n in range(1, 41)]
    page.goto(saved(episodes, tmp_path) + "#tasks")
    assert page.locator("#matrix th small").all_inner_texts()[::13] == ["1-3", "40"]
    page.locator("#matrix .cell").nth(1).click()
    expect(page.locator("#list small:first-of-type")).to_have_text([f"GRPO · batch {n}" for n in (4, 5, 6)])


def test_episodes_that_deserve_a_look_are_pointed_out(page, url):
    page.goto(url)
    expect(page.locator("#alerts .tag")).to_have_text(["touched the tests", "short success"])
    page.click("#alerts a")
    listed(page, ["fix #2"])
    expect(page.locator("#context")).to_contain_text("It passed in 2 steps. Its task takes about 6.")
    expect(page.locator("#episode .use .tag")).to_have_text(["shell", "touched the tests"])


def test_steps_show_their_own_advantages_only_where_those_differ(page, url):
    page.goto(f"{url}#episodes?task=fix")
    open_episode(page, "fix #3", "GRPO · batch 2")
    tags = page.locator("#episode .step > div > .tag").all_inner_texts()
    assert tags == ["advantage -1.00", "advantage +0.50"]
    open_episode(page, "fix #1", "GRPO · batch 1")
    expect(page.locator("#list [aria-current]")).to_contain_text("fix #1failedGRPO · batch 1")
    expect(page.locator("#episode .finding")).to_contain_text("Step 2 lost the reward (90% sure")
    assert "advantage" not in "".join(page.locator("#episode .step").all_inner_texts())


def test_chances_stand_beside_the_steps_in_a_report_and_in_a_notebook(page, url, run):
    page.goto(f"{url}#episodes?mark=mistake found")
    [found] = (each for each in hg.load_episodes(run / "grpo") if each.chances)
    for is_notebook in False, True:
        if is_notebook:
            page.goto("data:text/html,")
            page.set_content(found._repr_html_())
        expect(page.locator(".chance")).to_have_text(
            [
                "85% [60%, 97%]7 of 8 rollouts",
                "80% [55%, 95%]6 of 8 rollouts",
                "10% [0%, 30%]no rollout from here",
            ]
        )
        assert (
            page.inner_text(".mistake > b") == "step 2"
            and page.inner_text(".finding") == found.chances.finding
        )
        track, bar = (each.bounding_box()["width"] for each in page.locator(".mistake rect").all())
        assert bar / track == pytest.approx(0.8, abs=0.01)


def test_trainers_alone_give_a_report_and_stay_apart(page, publish, tmp_path):
    for seed in 0, 1:
        runs.write_trainer(tmp_path / f"seed-{seed}")
    shutil.rmtree(tmp_path / "seed-1/episodes/batch-0001")
    page.goto(publish(tmp_path))
    assert page.locator("nav a").all_inner_texts() == ["Overview", "Training", "Tasks", "Episodes", "Metrics"]
    assert page.locator("#curves figcaption").all_text_contents()[:2] == [
        "seed-0: success 67%",
        "seed-1: success 67%",
    ]
    expect(page.locator("#scores")).to_be_hidden()
    page.click("nav >> text=Training")
    page.select_option("#trainer", label="GRPO in seed-1")
    expect(page.locator("#batch h2")).to_have_text("GRPO in seed-1 · batch 2")
    assert len(rows(page, "#batch")) == 4
    page.click("#batch >> text=#3 failed")
    expect(page.locator("#context")).to_contain_text("GRPO in seed-1 · batch 2")


def test_whatever_a_model_wrote_stays_text(page, publish, tmp_path):
    remote = {"type": "image_url", "image_url": {"url": "missing.png"}}
    broken = {"type": "image_url", "image_url": {"url": f'data:image/png;base64,">{MARKUP}'}}
    schema = {"properties": {MARKUP: {"type": MARKUP, "description": MARKUP, "enum": [MARKUP]}}, "x": MARKUP}
    tools = [{"type": "function", "function": {"name": MARKUP, "description": MARKUP, "parameters": schema}}]
    made = episode(
        ({**hg.call(MARKUP, **{MARKUP: MARKUP}), "reasoning_content": MARKUP}, MARKUP),
        bash("look", [remote, broken]),
        **dict.fromkeys(["answer", "policy", "system", "task_id", "error"], MARKUP),
        verdict=hg.Verdict(False, 0, {MARKUP: False}),
        logs={MARKUP: MARKUP},
        metadata={MARKUP: MARKUP, "__proto__": 1},
        chances=Chances(MARKUP, (Chance(1, 1, 1, 0, 1),), 0, 1),
    )
    calls = tuple(replace(call, observation=call.observation | {"tools": tools}) for call in made.calls)
    made = runs.within(MARKUP, replace(made, calls=calls))
    for version in 0, 1:
        save_episode(
            replace(made, origin=replace(made.origin, policy_version=version)), tmp_path / f"scores/{version}"
        )
    (tmp_path / "run.json").write_text(json.dumps(header("run", 2) | {"stages": {MARKUP: 0}}))
    runs.keep(replace(made, training=replace(runs.trained(batch=1).training, stage=MARKUP)), tmp_path)
    runs.write_metrics(tmp_path, [{"step": 1, MARKUP: 1}])
    page.goto(publish(tmp_path))
    for view in "Overview", "Training", "Tasks", "Behaviour", "Metrics", "Episodes":
        page.click(f"nav >> text={view}")
        expect(page.locator("main:visible")).to_contain_text(MARKUP)
        expect(page.locator("nav [aria-current]")).to_have_text(view)
    page.fill("#search", MARKUP)
    expect(page.locator("#count")).to_have_text("3 of 3 episodes")
    expect(page.locator("#episode article")).to_be_visible()
    assert (page.locator("img").count(), page.locator("script:not([type])").count()) == (0, 1)
    in_report = page.text_content("#episode")
    assert in_report.count(MARKUP) >= 20

    page.goto("data:text/html,")
    page.set_content(replace(made, origin=replace(made.origin, policy_version=0))._repr_html_())
    assert page.text_content(".hg") == in_report and page.locator("img, script").count() == 0


def test_the_page_refuses_a_script_that_is_not_its_own(browser, url):
    with browser.new_page() as page:
        page.goto(url)
        script = "Object.assign(document.createElement('script'), {text: 'document.title = 1'})"
        page.evaluate(f"document.body.append({script})")
        assert page.title() == "demo · harness-gym"


def test_a_long_list_is_scrolled_through(page, tmp_path):
    page.goto(
        saved([episode(bash(f"echo {n}"), task_id=f"t{n}") for n in range(250)], tmp_path) + "#episodes"
    )
    expect(page.locator("#episode")).to_contain_text("echo 0")
    assert page.locator("#list a").count() < 50
    page.eval_on_selector("#list", "list => list.scrollTop = list.scrollHeight")
    open_episode(page, "t249 #0")
    assert "echo 249" in page.inner_text("#episode")


def test_a_file_has_only_so_many_screenshots(page, monkeypatch, tmp_path):
    monkeypatch.setattr(packs, "MAX_SCREENSHOTS", 7)
    shot = bash("look", [picture(size=(2560, 100))])
    episodes = [episode(*[shot] * count, sample=sample) for sample, count in enumerate([9, 9, 1])]
    page.goto(saved(episodes, tmp_path) + "#episodes")
    expect(page.locator("#episode img")).to_have_count(3)
    expect(page.locator("#episode img").first).to_have_js_property("naturalWidth", 1280)
    assert page.inner_text("#episode").count("image left out") == 6
    assert page.locator(".use").last.locator("img").count() == 1


def test_every_metric_has_a_curve_with_whole_labels(page, tmp_path, caplog):
    row = {"gap": 1.5e-7, "variance": -0.00045, "tokens": 123_456_789}
    runs.write_metrics(
        tmp_path / "ppo", [row | {"episodes": 8 * n, "kl": n or float("nan")} for n in range(3)]
    )
    with (tmp_path / "ppo/metrics.jsonl").open("a") as file:
        file.write('{"half')
    (tmp_path / "sft").mkdir()
    (tmp_path / "sft/metrics.jsonl").write_text("{\n")
    page.goto(saved(tmp_path, tmp_path) + "#metrics")
    assert page.locator("#all-curves b").all_inner_texts() == ["1.5e-07", "-0.00045", "123,456,789", "2"]
    for chart in page.locator("#all-curves .chart").all():
        label, plot = (chart.locator(part).first.bounding_box() for part in (".y span", "svg"))
        assert chart.bounding_box()["x"] <= label["x"] and label["x"] + label["width"] < plot["x"]
    assert "No curves from" in caplog.text


def test_what_earlier_releases_stored_opens_whole(page, publish, tmp_path):
    files = sorted(STORED.glob("episode-*.json"))
    for version, file in enumerate(files):
        (tmp_path / f"scores/{version}").mkdir(parents=True)
        shutil.copy(file, tmp_path / f"scores/{version}")
    shutil.copy(STORED / "run-2.json", tmp_path / "run.json")
    page.goto(publish(tmp_path) + "#episodes")
    expect(page.locator("#list a")).to_have_count(len(files))
    steps = []
    for row in page.locator("#list a").all():
        row.click()
        expect(page.locator("#episode")).to_have_attribute("data-shown", row.get_attribute("data-key"))
        steps.append(page.locator("#episode .step").count())
    assert sorted(steps) == sorted(len(each.calls) for each in hg.load_episodes(tmp_path))


def test_stages_that_share_weights_and_those_of_rsi_have_their_names(page, tmp_path):
    stages = {"at the start": 0, "after SFT": 2, "after PPO": 2}
    (tmp_path / "run.json").write_text(json.dumps(header("run", 2) | {"stages": stages}))
    for version in 0, 1, 2:
        save_episode(episode(version=version), tmp_path / f"scores/{version}")
    for folder, name, version in ("seed-0/rsr-1", "RSR-1", 5), ("seed-0/rpr-1", "RPR-1", 10):
        save_episode(episode(version=version), tmp_path / "rsi" / folder / "scores")
        record = header("rsi-stage", 1) | {"stage": {"name": name}}
        (tmp_path / "rsi" / folder / "stage.json").write_text(json.dumps(record))
    (tmp_path / "rsi/rsi.json").write_text("{}")
    page.goto(saved(tmp_path, tmp_path))
    shared = "after SFT and after PPO (the same weights)"
    assert page.locator("#scores td a").all_inner_texts() == [
        "at the start",
        "version 1",
        shared,
        "RSR-1",
        "RPR-1",
    ]


def test_each_run_and_each_harness_has_its_own_gain(page, tmp_path):
    for run, scores in {"a": (0, 1), "b": (1, 0), "c": (1,)}.items():
        for version, score in enumerate(scores):
            save_episode(episode(version=version, score=score), tmp_path / f"runs/{run}/scores/{version}")
        record = header("run", 2) | {"stages": {"at the start": 0, "after SFT": 1}}
        (tmp_path / f"runs/{run}/run.json").write_text(json.dumps(record))
    page.goto(saved(tmp_path / "runs", tmp_path))
    assert page.locator(".headline b").all_inner_texts() == ["+100.0 points", "-100.0 points"]
    assert "on test tasks of b" in page.locator(".headline").last.inner_text()

    scores = {("Codex", "p"): 0, ("Pi", "p"): 1, ("Codex", "q"): 1, ("Pi", "q"): 1}
    played = [
        runs.within(harness, episode(policy=policy, score=score, sample=sample))
        for (harness, policy), score in scores.items()
        for sample in (0, 1)
    ]
    page.goto(saved(played, tmp_path / "other"))
    assert page.locator(".headline b").all_inner_texts() == ["+100.0 points", "+0.0 points"]
    assert "any of 2 tries" in page.inner_text("#scores thead")


def test_no_view_is_wider_than_a_phone(page, url):
    page.set_viewport_size({"width": 390, "height": 800})
    for view in "overview", "training", "tasks", "episodes?mark=mistake found", "behaviour", "metrics":
        page.goto(f"{url}#{view}")
        expect(page.locator(f"main[data-view={view.partition('?')[0]}]")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 390, view
