"""The generated tasks, without running them."""

import hashlib
import re

import pytest

import harness_gym as hg
from harness_gym.benchmarks.seeded import Draw, vocabulary
from harness_gym.benchmarks.terminal import FAMILIES, bugfix, load
from harness_gym.benchmarks.terminal.routines import ROUTINES
from harness_gym.tasks import task_hash
from harness_gym.tasks.registry import SPLITS

WORDS = {word for split in SPLITS for word in vocabulary(split)}


def words_in(task):
    text = " ".join([task.instruction, task.setup, *task.files, *task.files.values()])
    return set(re.findall(r"[a-z0-9]+", text.lower())) & WORDS


@pytest.mark.parametrize(("split", "size"), [("train", 100), ("validation", 32), ("test", 32)])
def test_families_take_turns(split, size):
    expected = [f"terminal/{family}/{split}-{index:04}" for index in range(size) for family in FAMILIES]
    assert [task.id for task in hg.load_tasks(f"terminal:{split}")] == expected


def test_tasks_are_the_same_on_every_run():
    """A new digest means that stored episodes and published scores are of other tasks."""
    described = "".join(f"{task_hash(task)}{task.solution}" for split in SPLITS for task in load(split))
    assert hashlib.sha256(described.encode()).hexdigest()[:16] == "7016cd4210384cbd"


def test_no_task_occurs_twice():
    hashes = [task_hash(task) for split in SPLITS for task in load(split)]
    assert len(set(hashes)) == len(hashes)


@pytest.mark.parametrize("family", FAMILIES)
def test_splits_share_only_the_words_of_the_templates(family):
    used = {split: set().union(*map(words_in, load(split, (family,)))) for split in SPLITS}
    in_all = set.intersection(*used.values())
    assert len(in_all) <= 10
    for split, words in used.items():
        assert len(words) >= 50
        assert words - in_all <= set(vocabulary(split))


@pytest.mark.parametrize("family", FAMILIES)
def test_tasks_have_5_to_15_checks(family):
    assert all(5 <= len(FAMILIES[family](Draw("test", str(seed))).checks) <= 15 for seed in range(30))


def test_three_families_are_long():
    assert all(50 <= len(task.solution) <= 75 for task in load("train", ("trace", "upgrade", "rebase")))


@pytest.mark.parametrize("routine", ROUTINES, ids=lambda routine: routine.function.__name__)
def test_every_bug_shows_on_some_input(routine):
    for bug in routine.bugs:
        assert len(list(bugfix._telling_cases(Draw("test", "seed"), routine, bug))) >= 100, bug
