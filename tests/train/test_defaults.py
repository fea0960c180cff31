"""What a trainer does when it is told nothing: its rate, its examples and its best model."""

import gc
import json
import threading
import weakref
from dataclasses import replace

import pytest
import torch

import harness_gym as hg
from harness_gym.errors import UsageError
from harness_gym.evaluation.viewer.curves import read_curves
from harness_gym.verdict import FAILED
from tests.train import test_trainers
from tests.train.test_trainers import Stepper, new_policy, weights

base, pool, taught = test_trainers.base, test_trainers.pool, test_trainers.taught


@pytest.mark.parametrize(("lora", "rates"), [(8, [5e-4, 2e-5, 2e-5, 0.5]), (None, [1e-5, 1e-6, 1e-6, 0.5])])
def test_the_default_rate_follows_what_is_trained(base, pool, taught, lora, rates):
    policy = new_policy(base, lora=lora, freeze_prompt=False)
    sft = hg.train.SFT(policy, taught)
    sft.learn()
    others = hg.train.PPO(policy, pool), hg.train.GRPO(policy, pool)
    trainers = sft, *others, hg.train.GRPO(policy, pool, learning_rate=0.5)
    assert [trainer.learner.learning_rate for trainer in trainers] == rates


@pytest.mark.parametrize(
    "use",
    [
        lambda policy, pool: hg.rollout(pool, policy),
        lambda policy, pool: hg.train.PPO(policy, pool, batch_size=2, critic="adapter").learn(2),
        lambda policy, pool: hg.train.GRPO(policy, pool, batch_size=4, group_size=2).learn(4),
    ],
)
def test_a_policy_that_is_dropped_frees_its_memory_at_once(use, base, pool):
    policy, freed = new_policy(base), threading.Event()
    weakref.finalize(policy.model.network, freed.set)
    gc.disable()
    try:
        use(policy, pool)
        del policy
        assert freed.wait(20)  # Threads may still be on their way out.
    finally:
        gc.enable()


def learned(trainer):
    decode = trainer.learner.policy.model.format.tokenizer.decode
    return [decode(each.calls[0].reply.tokens.sampled)[:2] for each in trainer._examples]


@pytest.mark.parametrize("form", [lambda episodes, path: episodes, hg.save_chat])
def test_sft_learns_failures_only_when_asked(form, base, taught, tmp_path, capsys):
    policy, failed = new_policy(base), replace(taught[1], verdict=FAILED)
    mixed = form([taught[0], failed, taught[2]], tmp_path / "mixed.jsonl")
    assert learned(hg.train.SFT(policy, mixed)) == ["ok", "hi"]
    assert "leaves out 1 episodes that failed" in capsys.readouterr().err
    assert learned(hg.train.SFT(policy, mixed, include_failures=True)) == ["ok", "no", "hi"]
    with pytest.raises(UsageError, match="None of the 1 episodes succeeded"):
        hg.train.SFT(policy, form([failed], tmp_path / "failed.jsonl"))


def test_sft_learns_a_trajectory_that_has_no_verdict(base, taught, tmp_path):
    path = hg.save_atif(taught[1], tmp_path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"extra": None}))
    assert learned(hg.train.SFT(new_policy(base), path)) == ["no"]


def test_an_earlier_releases_sft_goes_on_with_its_failures(base, taught, tmp_path):
    mixed = [taught[0], replace(taught[1], verdict=FAILED)]
    hg.train.SFT(new_policy(base), mixed, out=tmp_path, include_failures=True).learn()
    record = torch.load(tmp_path / "checkpoint.pt")
    record["state"] = {key: record["state"][key] for key in ("order", "history")}
    torch.save(record, tmp_path / "checkpoint.pt")
    for epochs in 2, 3:
        trainer = hg.train.SFT(new_policy(base), mixed, out=tmp_path)
        assert (learned(trainer), len(trainer.learn(epochs))) == (["ok", "no"], epochs)


def test_the_start_is_best_when_training_only_harms(base, pool, tmp_path):
    policy = new_policy(base)
    start, task = weights(policy), hg.Task(id="v", instruction="Hi.", verify=lambda _: policy.version == 0)
    history = Stepper(policy, pool, tmp_path, task, batch_size=1, validate_every=1).learn(2)
    assert [batch["validation_success"] for batch in history] == [0, 0]
    curves = {curve.title.partition(": ")[2]: curve.points for curve in read_curves(tmp_path)}
    assert curves["validation success"] == [(0, 1), (1, 0), (2, 0)]
    assert not any("start" in title for title in curves)
    assert torch.equal(weights(hg.load_policy(tmp_path / "best", device="cpu")), start)
    best = Stepper(resumed := new_policy(base), pool, tmp_path, task).load_best()
    assert (best["episodes"], best["validation_success"], resumed.version) == (0, 1, 0)
    assert torch.equal(weights(resumed), start)


def test_after_an_edit_to_validation_the_best_and_the_latest_are_measured_anew(base, pool, tmp_path):
    def train(*good):
        policy = new_policy(base)
        task = hg.Task(id="v", instruction="Hi.", verify=lambda _: policy.version in good)
        trainer = Stepper(policy, pool, tmp_path, task, batch_size=1, validate_every=1)
        scores = [batch.get("validation_success") for batch in trainer.learn(3)]
        return scores, policy.version, trainer.load_best()["episodes"]

    assert train(1) == train(1) == ([1, 0, 0], 3, 1)
    assert train(0, 1) == ([1, None, 0], 3, 1)
    assert train(3) == ([0, None, 1], 3, 3)
    assert hg.load_policy(tmp_path / "best", device="cpu").version == 3


@pytest.mark.parametrize("form", [lambda episodes, path: episodes, hg.save_chat])
def test_sft_learns_no_reply_to_a_call_that_a_command_made(form, base, taught, tmp_path):
    posted = replace(taught[1].calls[0], kind="outside")
    episodes = form([replace(taught[0], calls=(posted, *taught[0].calls))], tmp_path / "chat.jsonl")
    trainer = hg.train.SFT(new_policy(base), episodes)
    assert learned(trainer) == ["ok"] and len(trainer._examples[0].calls) == len(taught[0].calls)
