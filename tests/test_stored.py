"""What earlier releases stored still opens. The files are named by format and version, and never change."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import harness_gym as hg
from harness_gym.evaluation.eval_json import read_cell
from harness_gym.evaluation.viewer.curves import read_curves
from harness_gym.tasks import task_hash
from harness_gym.train.pipeline.config import check_same_run, load_config
from harness_gym.train.rsi.records import Funnel, Stage, read_record
from harness_gym.train.rsi.runbooks import Draft
from tests.policy import tiny
from tests.support import task
from tests.train.test_updates import identical

STORED = Path(__file__).with_name("stored")


def copy_checkpoint(name, out):
    """A checkpoint names its model's folder, which is elsewhere on each machine."""
    out.mkdir(exist_ok=True)
    if (path := STORED / name).is_dir():
        path = shutil.copytree(path, out, dirs_exist_ok=True) / "checkpoint.pt"
    record = torch.load(path)
    record["model"]["base"] = str((STORED / "model-1").resolve())
    torch.save(record, out / "checkpoint.pt")
    return record


def test_an_episode():
    [episode] = hg.load_episodes(STORED / "episode-1.episode.json")
    assert (episode.task_id, episode.reward, len(episode.calls)) == ("greet", 1.0, 2)
    assert episode.calls[1].reply.tokens.prompt.tolist() == [1, 2, 3, 4, 5]
    assert episode.calls[1].observation["messages"][2] == episode.calls[0].reply.message


@pytest.mark.parametrize("name", ["episode-2.episode.json", "atif-2.atif.json"])
def test_an_episode_with_digests(name):
    [episode] = hg.load_episodes(STORED / name)
    assert (episode.reward, len(episode.calls), episode.origin.digests) == (
        1.0,
        2,
        {"verify": "0123456789abcdef"},
    )


@pytest.mark.parametrize("name", ["episode-3.episode.json", "atif-3.atif.json"])
def test_an_episode_whose_calls_have_versions(name):
    [episode] = hg.load_episodes(STORED / name)
    assert [call.reply.tokens.version for call in episode.calls] == [3, 5]


@pytest.mark.parametrize("name", ["episode-4.episode.json", "atif-4.atif.json"])
def test_an_episode_that_a_trainer_kept(name):
    [episode], [older] = hg.load_episodes(STORED / name), hg.load_episodes(STORED / name.replace("4", "3"))
    assert episode.calls == older.calls
    assert (episode.metadata, episode.seed, episode.advantage) == ({"family": "greet"}, 7, 0.5)
    assert (episode.training.batch, episode.chances.steps[0].successes) == (2, 3)


def test_a_task_keeps_its_hash_so_that_its_episodes_resume():
    def take(food: str, jars: int = 1):
        """Take jars.

        They are on the shelf.
        """

    assert task_hash(task()) == "0b9bf82f81cc1aaf"
    place = {"image": "debian:12", "workdir": "/app", "network": True, "setup": "true", "time_limit": 60}
    gui = {"screen": (640, 480), "page": hg.Page("/", start="go()")}
    full = task(tools=[take], follow_ups=["More."], files={"a": b"\xff"}, **place, **gui)
    assert task_hash(full) == "b93d780435bc9745"


def test_a_tasks_hash_does_not_depend_on_how_it_is_spelled():
    assert task_hash(task(time_limit=60, files={"a": "é"})) == task_hash(
        task(time_limit=60.0, files={"a": "é".encode()})
    )
    assert task_hash(task(page="/")) == task_hash(task(page=hg.Page("/")))
    assert task_hash(task(files={"a": b"\xfe"})) != task_hash(task(files={"a": b"\xff"}))


def test_an_episode_in_atif():
    [episode] = hg.load_episodes(STORED / "atif-1.atif.json")
    assert (episode.task_id, episode.reward, len(episode.calls)) == ("files/copy/train-0197", 1.0, 2)
    assert episode.verdict.checks == {"copied": True, "source_kept": True, "others_intact": True}


def test_an_evaluation(tmp_path):
    shutil.copy(STORED / "eval-1.json", tmp_path / "eval.json")
    cell = read_cell(tmp_path)
    assert (cell.model, cell.suite, cell.planned) == ("solution", "files/copy", 1)


def test_metrics(tmp_path):
    shutil.copy(STORED / "metrics-1.jsonl", tmp_path / "metrics.jsonl")
    [curve] = (curve for curve in read_curves(tmp_path) if curve.title.endswith(": success"))
    assert list(curve.points) == [(3, 1.0), (4, 1.0)]


def test_a_model():
    policy = hg.load_policy(STORED / "model-1")
    assert (policy.version, policy.model.trained_in[0]["harness"]) == (3, "ReAct")


@pytest.mark.parametrize("name", ["model-1-adapter", "model-2-adapter"])
def test_a_freeze_prompt_adapter(name, monkeypatch):
    monkeypatch.chdir(STORED)  # They name their base by a relative path.
    policy = hg.load_policy(name, device="cpu")
    prompt = policy.model.encode({"messages": [{"role": "user", "content": "Hi."}], "tools": []})[0]
    said = hg.Tokens(prompt, np.array([5, 6], np.int32), np.zeros(2, np.float32))
    logprobs = tiny.logprobs(policy, [said])
    assert logprobs.tolist() == pytest.approx([-5.4315, -4.9752], abs=1e-3)  # The base gives -5.68, -6.30.
    assert policy.version == 4 and policy.model.invocation


def test_a_run_is_resumed_only_with_its_settings(tmp_path):
    shutil.copy(STORED / "run-2.json", tmp_path / "run.json")
    for name in "scores/0", "ppo":
        (tmp_path / name).mkdir(parents=True)
    shutil.copy(STORED / "episode-1.episode.json", tmp_path / "scores/0")
    shutil.copy(STORED / "ppo-checkpoint-2.pt", tmp_path / "ppo/checkpoint.pt")
    resumed = check_same_run(tmp_path, load_config(STORED / "run.toml"))
    assert (resumed.sft.learning_rate, resumed.ppo.learning_rate) == (5e-4, 2e-5)
    with pytest.raises(hg.HarnessGymError, match="batch_size = 4, not 8"):
        check_same_run(tmp_path, load_config(STORED / "run.toml", ["ppo.batch_size=8"]))


def test_the_records_of_self_improvement():
    assert read_record(STORED / "rsi-run-1.json", "run", dict[str, str])["target harness"] == "ReAct-lean"
    stage = read_record(STORED / "rsi-stage-1.json", "stage", Stage)
    assert (stage.name, stage.solved, stage.funnel.counts["kept"]) == ("RSR-1", {"t": True, "u": True}, 6)
    assert read_record(STORED / "rsi-funnel-1.json", "funnel", Funnel) == stage.funnel
    [draft] = read_record(STORED / "rsi-drafts-1.json", "drafts", list[Draft])
    assert draft.text.startswith("1. Think of a zebra.") and draft.fault is None


@pytest.mark.parametrize("kind", ["sft", "ppo", "grpo"])
def test_a_checkpoint_resumes(kind, make, tmp_path):
    policy = hg.load_policy(STORED / "model-1", max_tokens=1)
    record = copy_checkpoint(f"{kind}-checkpoint-2.pt", tmp_path)
    env = make(tasks=[task(id=w, instruction=f"Say {w}.", solution=[hg.Answer(w)]) for w in ("no", "hi")])
    if kind == "sft":
        trainer, more = hg.train.SFT(policy, hg.rollout(env, "solution"), out=tmp_path), 2
    else:
        trainer, more = getattr(hg.train, kind.upper())(policy, env, out=tmp_path), 16
    assert identical(trainer.learner.trainable.state(), record["actor"])
    before, after = record["state"]["history"], trainer.learn(more)
    assert len(after) > len(before) and after[: len(before)] == before


def test_a_critic_of_version_2_gives_the_values_that_it_gave(make, tmp_path):
    policy = hg.load_policy(STORED / "model-1", max_tokens=2)
    record = copy_checkpoint("ppo-checkpoint-2.pt", tmp_path)
    head = record["state"]["critic"]["head"]
    head["weight"] += torch.tensor([1.0, -2, 3, 0.5])  # In that run the rewards tied.
    torch.save(record, tmp_path / "checkpoint.pt")
    trainer = hg.train.PPO(policy, env := make(tasks=task()), critic_from=tmp_path)
    [episode], trainable = hg.rollout(env, policy), trainer.learner.trainable
    [(indices, hidden)] = trainable.hidden(trainable.trees([call.reply.tokens for call in episode.calls]))
    [values], *_ = trainer._critic.evaluate([episode], with_logprobs=False)
    expected = hidden / hidden.norm(dim=1, keepdim=True) / 2 @ head["weight"] + head["bias"]
    torch.testing.assert_close(values[indices], expected)


def test_a_learners_checkpoint_resumes(tmp_path):
    policy = hg.load_policy(STORED / "model-1")
    record = copy_checkpoint("learner-checkpoint-2.pt", tmp_path)
    learner = hg.train.Learner(policy, out=tmp_path)
    assert identical(learner.trainable.state(), record["actor"])
    assert (learner.saved, policy.version) == ({"steps": 1}, 4)


def test_a_checkpoint_that_two_processes_wrote_in_shards_resumes_in_one(tmp_path):
    """It is that of version 2, saved again with the weights as a reference."""
    copy_checkpoint("learner-checkpoint-3", tmp_path)
    actor = torch.load(STORED / "learner-checkpoint-2.pt")["actor"]
    learner = hg.train.Learner(hg.load_policy(STORED / "model-1"), out=tmp_path)
    assert identical(learner.trainable.state(), actor | {"reference": actor["weights"]})
    assert learner.saved == {"steps": 1}
    learner.save()
    assert not list(tmp_path.glob("shards-*"))


class _RunsCode:
    def __reduce__(self):
        return pytest.fail, ("The index of the shards ran code.",)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__1_0.distcp", Path.unlink),
        ("__0_0.distcp", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("__0_0.distcp", lambda path: path.write_bytes(bytes(path.stat().st_size))),
        (".metadata", lambda path: path.write_text("text")),
        (".metadata", lambda path: path.write_bytes(pickle.dumps(_RunsCode()))),
    ],
)
def test_damaged_shards_are_named(name, damage, tmp_path):
    damage(tmp_path / copy_checkpoint("learner-checkpoint-3", tmp_path)["shards"]["folder"] / name)
    with pytest.raises(hg.HarnessGymError, match=r"shards-.* damaged"):
        hg.train.Learner(hg.load_policy(STORED / "model-1"), out=tmp_path)
