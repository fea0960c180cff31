import csv
import json
import shutil
from dataclasses import replace

import pytest

import harness_gym as hg
from harness_gym.episodes import save_episode
from harness_gym.errors import UsageError
from tests.episodes.scripted import bash, episode
from tests.evaluation.runs import write_run


def tries(results, **fields):
    """`results` gives each task's scores, with None for an invalid episode."""
    return [
        episode(bash("ls"), task_id=task, sample=sample, score=score or 0, **fields | invalid)
        for task, scores in results.items()
        for sample, score in enumerate(scores)
        for invalid in [{"outcome": "infra_error"} if score is None else {}]
    ]


def test_tasks_weigh_the_same_and_invalid_episodes_count_apart():
    report = hg.Report(tries({"a": [1, 1, 0], "b": [0.5, None, None], "c": [None], "d": [1, 1, 1]}), k=[2, 3])
    [row] = report.scores.rows
    expected = {"tasks": 3, "episodes": 7, "invalid": 3, "score": (2 / 3 + 0.5 + 1) / 3, "pass@1": 5 / 9}
    expected |= {"pass@2": 1, "pass^2": 2 / 3, "pass^3": 0.5}
    expected |= {"steps": 2, "prompt_tokens": 200, "completion_tokens": 20}
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    assert "no valid episode: 1" in str(report)
    assert "pass^3 for too few valid episodes: 1" in str(report)
    assert "ReAct 1 (lean)" in str(report)


def test_with_no_valid_episode_there_is_no_score(tmp_path):
    report = hg.Report(tries({"a": [None]}))
    assert report.scores.rows[0]["score"] is None
    for suffix in "html", "md", "csv", "json":
        assert report.save(tmp_path / f"r.{suffix}").stat().st_size


def test_differences_are_paired():
    before = tries({f"t{n}": [n / 50] for n in range(40)} | {"only": [1]}, version=0)
    after = tries({f"t{n}": [n / 50 + 0.1 + n % 2 / 50] for n in range(40)}, version=9)
    report = hg.Report(before + after)
    [row] = report.differences.rows
    assert (row["model"], row["baseline"], row["tasks"], row["better"]) == ("p v9", "p v0", 40, 40)
    assert 0 < row["score_low"] < row["score"] == pytest.approx(0.11)
    assert report.scores.rows[1]["score_low"] < report.scores.rows[0]["score_high"]


def test_a_changed_task_or_another_harness_is_not_paired():
    [first], [second] = tries({"a": [1]}), tries({"a": [0]}, policy="q")
    for change in {"task_hash": "1"}, {"profile": "stock"}:
        other = replace(second, origin=replace(second.origin, **change))
        assert hg.Report([first, other]).differences.rows == []


def test_unequal_settings_are_named():
    def played(policy, steps, sample=0):
        made = episode(policy=policy, sample=sample)
        return replace(made, origin=replace(made.origin, settings={"max_steps": steps, "time_limit": 60}))

    assert "its episodes differ in max_steps." in str(hg.Report([played("p", 5), played("p", 50, 1)]))
    assert "its baseline, p, had another max_steps." in str(hg.Report([played("p", 5), played("q", 50)]))
    assert "max_steps" not in str(hg.Report([played("p", 5), played("q", 5)]))


def test_an_earlier_version_is_the_baseline_whatever_its_folder_is_called(tmp_path):
    save_episode(episode(version=3, score=1.0), tmp_path / "after")
    save_episode(episode(version=0, score=0.0), tmp_path / "before")
    [row] = hg.Report(tmp_path).differences.rows
    assert (row["suite"], row["score"]) == ("after", 1)


def test_a_training_runs_stages_are_compared_in_order(tmp_path):
    for version in 0, 8, 16:
        save_episode(episode(version=version), tmp_path / "scores" / str(version))
    save_episode(episode(task_id="lesson", policy="solution"), tmp_path / "teacher")
    report = hg.Report(tmp_path)
    assert [row["suite"] for row in report.scores.rows] == ["scores"] * 3 + ["teacher"]
    assert [(row["baseline"], row["model"]) for row in report.differences.rows] == [
        ("p v0", "p v8"),
        ("p v0", "p v16"),
        ("p v8", "p v16"),
    ]


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", "@a", "\t=a", "a;=b", "\x1b[2J<b>a|[b](c)\n# \ud83d"])
def test_a_name_stays_text_in_every_form(name, tmp_path):
    report = hg.Report(tries({"a": [1]}, policy=name) + tries({"a": [0]}, policy="other"))
    report.save(tmp_path / "r.csv")
    for file in "r.csv", "r-differences.csv", "r-behaviour.csv", "r-tools.csv":
        rows = list(csv.DictReader((tmp_path / file).read_text().splitlines()))
        names = [
            part for row in rows for key in ("model", "baseline") for part in row.get(key, "").split(";")
        ]
        assert not any(part.strip().startswith(tuple("=+-@")) for part in names)
        assert float(rows[0].get("score", 0)) in (-1, 0, 1)
    markdown = report.save(tmp_path / "r.md").read_text()
    table = markdown.split("\n\n")[1].splitlines()
    assert len({line.replace("\\|", "").count("|") for line in table}) == 1
    assert not any(bad in text for bad in ("\x1b", "<b>") for text in (markdown, report._repr_html_()))
    assert "\x1b" not in str(report)
    assert json.loads(report.save(tmp_path / "r.json").read_text())["scores"][0]["model"] == name


def test_bad_input_is_explained(tmp_path):
    for source, options, message in [
        (tmp_path, {}, "no episodes in"),
        (tmp_path / "none", {}, "no file or folder"),
        (["runs/a"], {}, "or of one folder"),
        ([episode()], {"k": 0}, "k must be"),
    ]:
        with pytest.raises(UsageError, match=message):
            hg.Report(source, **options)
    with pytest.raises(UsageError, match="Unknown suffix"):
        hg.Report([episode()]).save(tmp_path / "r.xlsx")


def test_zeros_that_may_not_be_the_models_are_noted():
    broken = episode(score=0.0, error="verify raised AttributeError")
    unfit = replace(episode(score=0.0), sample=1, outcome="context_limit")
    notes = "\n".join(hg.Report([broken, unfit]).scores.notes)
    assert "1, as in 'verify raised AttributeError'" in notes and "filled the model's context: 1" in notes


def test_a_baseline_with_another_verifier_is_noted():
    played = [episode(policy=name) for name in "ab"]
    stamped = [replace(e, origin=replace(e.origin, digests={"verify": e.origin.policy})) for e in played]
    assert not hg.Report(played).differences.notes
    assert "another verifier: 1" in hg.Report(stamped).differences.notes[0]


def test_a_trainers_episodes_count_in_no_table(tmp_path):
    run = write_run(tmp_path / "run")
    kept = hg.Report(run), hg.Report(hg.load_episodes(run))
    alone = hg.Report(run / "grpo")
    assert alone.scores.rows == [] and "report.html" in str(alone) and "report.html" in alone._repr_html_()

    shutil.rmtree(run / "grpo")
    for with_them, without in zip(kept, (hg.Report(run), hg.Report(hg.load_episodes(run))), strict=True):
        assert with_them._tables == without._tables
