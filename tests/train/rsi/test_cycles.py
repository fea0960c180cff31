"""Whole cycles of a tiny random model in the real ReAct-v0, with a scripted planner and auditor."""

import gc
import json
import shutil
import weakref
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch

import harness_gym as hg
from harness_gym.errors import UsageError
from harness_gym.policy.local import LocalPolicy
from harness_gym.train.checkpoints import read_checkpoint
from harness_gym.train.pipeline import stages
from harness_gym.train.pipeline.config import load_config
from harness_gym.train.ppo import PPO
from harness_gym.train.rsi import runbooks as roles
from harness_gym.train.rsi.records import Funnel, Stage, table
from harness_gym.train.sft import SFT
from tests.policy import tiny

RUNBOOK = "1. Think of a zebra.\nCheck: None is needed.\nResult: It is said."
SMALL = {
    "rsr": {"samples": 2, "replays": 2, "learning_rate": 1e-2},
    "rpr": {"episodes": 6, "batch_size": 1, "warmup_episodes": 2, "validate_every": 5, "learning_rate": 1e-2},
}


def verify(end):
    return {"said": end.answer == "Done.", "brief": True}


TRAIN, VALIDATION, TEST = (
    [hg.Task(id=id, instruction=f"Say {id}.", verify=verify) for id in ids] for ids in ("xyz", "v", "tu")
)


@pytest.fixture(scope="module", autouse=True)
def scripted():
    """A random model's one token decides what it says, and the roles' replies are fixed."""
    sample = LocalPolicy.__call__

    def say(self, observation):
        if not observation["tools"]:
            return RUNBOOK if observation["messages"][0]["content"] == roles._PLANNER else "VERDICT: PASS"
        reply = sample(self, observation)
        text = "Done." if reply.tokens.sampled[0] % 4 else "I give up."
        return replace(reply, message={"role": "assistant", "content": text}, finish_reason="stop")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalPolicy, "__call__", say)
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def rsi(base, sandboxes):
    """One env, so that the draws of sampling come in one order."""

    def rsi(out, **arguments):
        policy = hg.load_policy(base, lora=4, max_tokens=1, freeze_prompt=True, device="cpu")
        arguments = {"validation": VALIDATION, "test": TEST, **SMALL} | arguments
        return hg.train.RSI(policy, env, out=out, **arguments)

    with closing(gym.make("ReAct-v0", tasks=TRAIN)) as env:
        yield rsi


def flat(state):
    if isinstance(state, dict):
        return torch.cat([torch.zeros(0), *(flat(state[key]) for key in state if key != "version")])
    return state.detach().flatten().float() if isinstance(state, torch.Tensor) else torch.zeros(0)


def actor_in(folder, kind="ppo"):
    return flat(read_checkpoint(folder, kind)["actor"]["weights"])


def critic_in(folder):
    return flat(read_checkpoint(folder, "ppo")["state"]["critic"])


def record_updates(monkeypatch):
    """The actor and the critic, optimiser included, before and after each of PPO's updates."""
    updates, update, critics = [], PPO._update, weakref.WeakSet()

    def watched(self, episodes):
        critics.add(self._critic)
        assert len(critics) == 1, "An earlier trainer still takes memory."
        before = flat(self.learner.policy.model.trainable()), flat(self._critic.state())
        metrics = update(self, episodes)
        updates.append(
            SimpleNamespace(
                folder="/".join(self._checkpoints.folder.parts[-2:]),
                actors=(before[0], flat(self.learner.policy.model.trainable())),
                critics=(before[1], flat(self._critic.state())),
                rate=self.learner.learning_rate,
                episodes=episodes,
            )
        )
        return metrics

    monkeypatch.setattr(PPO, "_update", watched)
    return updates


@pytest.fixture(scope="module")
def run(rsi, tmp_path_factory):
    out = tmp_path_factory.mktemp("rsi")
    rpr = SMALL["rpr"] | {"later_learning_rate": 1e-3}
    with pytest.MonkeyPatch.context() as patch:
        updates = record_updates(patch)
        # The fifth batch, the first that moves the actor, is made to validate better than the last.
        patch.setattr(
            PPO,
            "_validate",
            lambda self, _: {"validation_success": len(self._history) == 4, "validation_reward": 0},
        )
        done = rsi(out, rpr=rpr).learn(cycles=2)
    return SimpleNamespace(
        out=out, root=out / "seed-0", stages=done, rpr=rpr, of=lambda f: [u for u in updates if u.folder == f]
    )


def test_the_critic_is_bit_identical_across_rsr(run):
    first = run.of("rpr-2/ppo")[0]
    assert torch.equal(first.critics[0], critic_in(run.root / "rpr-1/ppo/best"))
    assert not torch.equal(first.critics[0], critic_in(run.root / "rpr-1/ppo"))
    assert not torch.equal(first.actors[0], actor_in(run.root / "rpr-1/ppo/best"))


def test_the_critic_is_warmed_up_once(run):
    assert torch.equal(run.of("rpr-1/ppo")[0].critics[0], run.of("rpr-1/warmup")[-1].critics[1])
    assert (len(run.of("rpr-1/warmup")), len(run.of("rpr-2/warmup"))) == (2, 0)


@pytest.mark.parametrize("cycle", [1, 2])
def test_the_actor_is_bit_identical_across_calibration(run, cycle):
    rewritten, updates = actor_in(run.root / f"rsr-{cycle}/sft", "sft"), run.of(f"rpr-{cycle}/ppo")
    for update in [*run.of(f"rpr-{cycle}/warmup"), *updates[:4]]:
        assert torch.equal(update.actors[1], rewritten)
        assert not torch.equal(*update.critics)
    assert not torch.equal(updates[4].actors[1], rewritten)


def test_the_best_checkpoint_goes_on(run):
    best, last = (
        read_checkpoint(run.root / f"rpr-1/{f}", "ppo")["actor"]["version"] for f in ("ppo/best", "ppo")
    )
    for folder in "rpr-1/scores", "rsr-2/discovered":
        assert {e.origin.policy_version for e in hg.load_episodes(run.root / folder)} == {best} != {last}
    final = hg.load_policy(run.out / "model", device="cpu")
    assert torch.equal(flat(final.model.trainable()), actor_in(run.root / "rpr-2/ppo/best"))


def test_each_cycle_has_its_reward_and_rate(run):
    # Of two checks, one always passes.
    for folder, rate, rewards in ("rpr-1/ppo", 1e-2, (1 / 2, 2 / 2)), ("rpr-2/ppo", 1e-3, (1 / 3, 1 + 2 / 4)):
        for update in run.of(folder):
            assert update.rate == rate
            assert all(e.reward == pytest.approx(rewards[e.verdict.success]) for e in update.episodes)


def test_no_runbook_is_in_the_training_data(run, base):
    assert "zebra" in next(run.root.glob("rsr-2/runbooks/*/*")).read_text()
    policy = hg.load_policy(base, lora=4, device="cpu")
    for cycle in 1, 2:
        kept = run.root / f"rsr-{cycle}/kept"
        assert all(call.reply.tokens is None for e in hg.load_episodes(kept) for call in e.calls)
        calls = [call.reply.tokens for example in SFT(policy, kept)._examples for call in example.calls]
        text = " ".join(policy.model.format.tokenizer.decode([*c.prompt, *c.sampled]) for c in calls)
        assert "Say " in text and "zebra" not in text and "runbook" not in text.lower()


def test_every_stage_has_a_funnel_and_a_score(run):
    assert [stage.name for stage in run.stages] == ["Base", "RSR-1", "RPR-1", "RSR-2", "RPR-2"]
    assert [stage.funnel.counts.get("tried") for stage in run.stages] == [None, 6, 8, 6, 6]
    for stage in run.stages[1:]:
        played = hg.load_episodes(run.root / stage.name.lower() / "scores")
        assert stage.solved == {e.task_id: e.verdict.success for e in played}
        assert stage.score.low <= stage.score.mean <= stage.score.high
    assert run.stages[1].funnel.counts["kept"] == len(hg.load_episodes(run.root / "rsr-1/kept"))


def test_a_finished_run_plays_nothing_again(run, rsi, monkeypatch, capsys):
    monkeypatch.setattr(LocalPolicy, "__call__", None)
    assert rsi(run.out, rpr=run.rpr | {"clip": 0.3}).learn(cycles=2) == run.stages
    assert "It was done with rpr.clip = 0.2" in capsys.readouterr().err
    with pytest.raises(UsageError, match="another set of test tasks"):
        rsi(run.out, test=VALIDATION).learn()
    assert "chooses by 1 of its test tasks" in capsys.readouterr().err


def test_after_an_edit_to_the_test_tasks_finished_stages_are_scored_anew(run, rsi, tmp_path, monkeypatch):
    shutil.copytree(run.out, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(PPO, "_update", None)
    edited = [
        replace(TEST[0], instruction="Go.", verify=lambda _: True),
        replace(TEST[1], verify=lambda _: False),
    ]
    done = rsi(tmp_path, rpr=run.rpr, test=edited).learn(cycles=1)
    assert [stage.solved for stage in done] == [{"t": True, "u": False}] * 3
    assert [stage.funnel for stage in done] == [stage.funnel for stage in run.stages[:3]]


def test_a_stage_cannot_be_deleted_from_under_a_later_one(run, rsi, tmp_path):
    shutil.copytree(run.out, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("rpr-1"))
    with pytest.raises(UsageError, match=r"rpr-1 is gone, so delete .*rsr-2"):
        rsi(tmp_path).learn()


def test_an_interrupted_run_ends_as_an_unbroken_one(run, rsi, tmp_path, monkeypatch):
    def interrupt(kind, method, at):
        original, count = getattr(kind, method), iter(range(1, 1000))

        def interrupted(*arguments):
            if next(count) in at:
                raise KeyboardInterrupt
            return original(*arguments)

        monkeypatch.setattr(kind, method, interrupted)

    updates = record_updates(monkeypatch)
    interrupt(SFT, "_minibatch", {1})
    interrupt(PPO, "_update", {2, 6})
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            rsi(tmp_path, rpr=run.rpr).learn(cycles=1)
        gc.collect()  # The traceback held the trainer.
    resumed = rsi(tmp_path, rpr=run.rpr).learn(cycles=1)
    assert [stage.funnel for stage in resumed] == [stage.funnel for stage in run.stages[:3]]
    # After a restart the prompts are not cached, so they round differently.
    actors = (actor_in(root / "rsr-1/sft", "sft") for root in (tmp_path / "seed-0", run.root))
    assert torch.allclose(*actors, atol=1e-5)
    # Adam magnifies that in a new critic, so PPO is checked by each update starting where the last one ended.
    assert len(updates) == 8
    for earlier, later in pairwise(updates):
        assert torch.equal(earlier.actors[1], later.actors[0])
        assert torch.equal(earlier.critics[1], later.critics[0])


def test_a_config_runs_several_seeds_and_the_control(base, sandboxes, tmp_path, monkeypatch):
    (config := tmp_path / "rsi.toml").write_text(f"""
        out = {json.dumps(str(tmp_path))}
        model = {{ name = {json.dumps(str(base))}, lora = 4, max_tokens = 1, freeze_prompt = true }}
        env = {{ id = "ReAct-v0", num_envs = 1 }}
        tasks.train = "{__name__}:TRAIN"
        tasks.validation = "{__name__}:VALIDATION"
        tasks.test = "{__name__}:TEST"
        [rsi]
        cycles = 1
        seeds = [0, 1]
        control = true
        rsr = {{ replays = 2 }}
        rpr = {{ episodes = 3, batch_size = 3, critic_warmup = 0 }}
    """)
    updates = record_updates(monkeypatch)
    scores = stages.run(load_config(config))
    names = [f"{name} #{seed}" for seed in (0, 1) for name in ("RSR-1", "RPR-1", "PPO alone")]
    assert [score.stage for score in scores[1:]] == names

    start, roots = (
        actor_in(tmp_path / "rsi/base/start", "start"),
        [tmp_path / f"rsi/seed-{i}" for i in (0, 1)],
    )
    assert sum(torch.equal(update.actors[0], start) for update in updates) >= 2
    assert not torch.equal(*(actor_in(root / "rpr-1/ppo") for root in roots))
    for root in roots:
        assert {e.origin.policy_version for e in hg.load_episodes(root / "rsr-1/discovered")} == {0}
        played = sum(len(hg.load_episodes(root / f"rsr-1/{part}")) for part in ("discovered", "replays"))
        rpr, alone = (
            json.loads((root / f"{name}/stage.json").read_text())["stage"]["funnel"]["episodes"]
            for name in ("rpr-1", "ppo-alone-1")
        )
        assert alone == played + rpr


def test_failures_of_the_discovery_are_played_in_rpr(rsi, make, tmp_path, monkeypatch):
    stumble = iter([hg.call("bash", command="false"), "I give up."])
    out = tmp_path / "seed-0/rsr-1/discovered"
    hg.rollout(make(tasks=TRAIN[0]), lambda _: next(stumble), out=out)
    updates = record_updates(monkeypatch)
    rpr = {"episodes": 2, "batch_size": 2, "warmup_episodes": 1, "critic_warmup": 0, "failures": 9}
    rsi(tmp_path, rpr=rpr)._refine(1, None, tmp_path / "seed-0/rpr-1", 0)
    assert [sorted("@" in e.task_id for e in update.episodes) for update in updates] == [
        [False],
        [False, True],
    ]


def test_seeds_are_averaged_by_task():
    def stage(seed, *solved):
        return Stage(
            name="RSR-1", seed=seed, funnel=Funnel(10), solved=dict(zip("abcd", solved, strict=False))
        )

    row = table([stage(0, True, True, False, False), stage(1, True, False, False)]).splitlines()[1].split()
    assert row[:3] + row[-2:] == ["RSR-1", "10", "38%", "50%", "33%"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rsr": {"rewrite": 1}}, "'rsr.rewrite'. Did you mean 'rsr.rewrites'"),
        ({"rpr": {"episodes": 128}}, "'rpr.episodes' is 128: should be above 128"),
        ({"seeds": []}, "'seeds'"),
        ({"discover_in": []}, "list of pools"),
        ({"discover_in": ["Codex-v0"]}, "one of our envs"),
        ({"auditor": "gpt"}, "must be policies"),
    ],
)
def test_bad_arguments_are_refused(rsi, tmp_path, arguments, message):
    with pytest.raises(UsageError, match=message):
        rsi(tmp_path, **arguments)


@pytest.mark.parametrize("name", ["rsi.toml", "rsi-paper.toml"])
def test_the_example_configs_are_valid(name):
    path = Path(__file__).parents[3] / "examples" / name
    assert load_config(path).rsi.rpr.critic_warmup == 4
    with pytest.raises(UsageError, match=r"Did you mean 'rsi.rpr.clip'"):
        load_config(path, ["rsi.rpr.clips=1"])
