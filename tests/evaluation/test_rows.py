import datetime
import json
import random
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import harness_gym as hg
from harness_gym.episodes import Training, save_episode
from harness_gym.errors import UsageError
from tests.episodes.scripted import bash, episode
from tests.support import task

VALUES = None, True, 1, 2.5, 2**70, "a", "\ud83d", [], ["a"], [1, "a"], {}, {"a": [1]}


def through_every_reader(rows, folder):
    pq.write_table(pa.Table.from_pylist(rows), folder / "arrow.parquet")
    assert pq.read_table(folder / "arrow.parquet").to_pylist() == rows
    assert datasets.Dataset.from_list(rows).to_list() == rows
    pd.DataFrame(rows).to_parquet(folder / "pandas.parquet")
    assert pd.read_parquet(folder / "pandas.parquet").shape == (len(rows), len(rows[0]))


def test_a_row_for_each_episode_and_each_step(tmp_path):
    place = Training(stage="GRPO", batch=2, played=8, advantages=(None, 0.5, -1.5))
    failed = episode(
        bash("ls", "a.txt"),
        bash("cat b", "No such file\n[exit code 1]"),
        answer="Gone \ud83d",
        version=4,
        verdict=hg.Verdict(False, 0.5, {"read": False, "kept": True}),
        metadata={"family": "cat"},
        training=place,
    )
    invalid = episode(task_id="u", outcome="infra_error", error="The pod is gone.", score=0.0)
    files = [save_episode(each, tmp_path / "run") for each in (failed, invalid)]

    first, second = rows = hg.episode_rows(tmp_path / "run")
    expected = {
        "stage": "GRPO",
        "batch": 2,
        "policy_version": 4,
        "success": False,
        "advantage": -0.5,
        "steps": 3,
    }
    expected |= {
        "failed_checks": ["read"],
        "answer": "Gone ?",
        "prompt_tokens": 300,
        "metadata.family": "cat",
    }
    assert first.items() >= (expected | {"file": str(files[0])}).items()
    assert (second["valid"], second["success"], second["reward"], second["stage"]) == (
        False,
        None,
        None,
        None,
    )
    assert pd.DataFrame(rows).score.mean() == 0.5  # An invalid episode is no 0.
    through_every_reader(rows, tmp_path)

    steps = hg.step_rows(tmp_path / "run")
    assert [(row["episode"], row["step"], row["advantage"]) for row in steps] == [
        (0, 0, None),
        (0, 1, 0.5),
        (0, 2, -1.5),
        (1, 0, None),
    ]
    assert (steps[0]["tools"], steps[0]["arguments"], steps[0]["results"]) == (
        ["bash"],
        ['{"command": "ls"}'],
        ["a.txt"],
    )
    assert [row["failed_calls"] for row in steps] == [0, 1, 0, 0]
    assert steps == hg.step_rows([failed, invalid])
    through_every_reader(steps, tmp_path)


@pytest.mark.parametrize("seed", range(20))
def test_any_metadata_gives_columns_of_one_type(seed, tmp_path):
    draw = random.Random(seed)
    kinds = {key: draw.sample(VALUES, draw.randint(1, 3)) for key in ("a", "b", "c", "\ud83d")}
    given = [{key: draw.choice(kinds[key]) for key in kinds if draw.random() < 0.7} for _ in range(6)]
    rows = hg.episode_rows([episode(metadata=each) for each in given])
    through_every_reader(rows, tmp_path)
    for row, metadata in zip(rows, given, strict=True):
        if (value := metadata.get("a")) != "\ud83d":
            assert row.get("metadata.a") in (value, json.dumps(value))


def test_a_rollout_keeps_the_metadata_as_it_is_now(make, tmp_path):
    odd = {
        "n": np.int64(3),
        "day": datetime.date(2027, 1, 2),
        "path": Path("a"),
        "gap": float("nan"),
        1: {(1,): 2},
    }
    env = make(tasks=task(metadata=odd))
    [played] = hg.rollout(env, "solution", out=tmp_path)
    assert played.metadata == {"n": 3, "day": "2027-01-02", "path": "a", "gap": None, "1": "{(1,): 2}"}
    assert hg.load_episodes(tmp_path) == [played]
    relabelled = hg.rollout(env, "solution", tasks=task(metadata={"level": "easy"}), out=tmp_path)
    assert relabelled == hg.load_episodes(tmp_path) == [replace(played, metadata={"level": "easy"})]


def test_what_is_no_episode_is_refused(tmp_path):
    assert hg.episode_rows([]) == hg.step_rows(tmp_path) == []
    with pytest.raises(UsageError, match="not a dict"):
        hg.episode_rows([{}])
    with pytest.raises(UsageError, match="no file or folder"):
        hg.step_rows(tmp_path / "none")
