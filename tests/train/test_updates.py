"""What PPO and GRPO do with a batch, on a tiny model."""

from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import harness_gym as hg
from harness_gym.episodes.episode import Call, Origin
from harness_gym.errors import UsageError
from harness_gym.policy.model.model import Model
from harness_gym.policy.model.saving import save_model
from tests.policy import tiny

TASK = hg.Task(id="ok", instruction="Say ok.", verify=lambda end: end.answer.isascii())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def env():
    with closing(gym.make("ReAct-v0", tasks=TASK)) as env:
        yield env


def load(base, **options):
    return tiny.load(base, **{"max_tokens": 3, **options})


def play(policy, rewards=(1, 0, 0, 0.5), tasks="aabb", kinds=("main", "compaction", "main")):
    origin = Origin(harness="", harness_version="", profile="", task_hash="", policy="")
    origin, episodes = replace(origin, policy_version=policy.version), []
    for i, (task, reward) in enumerate(zip(tasks, rewards, strict=True)):
        asked = [tiny.ask(task, "Hm.", f"{i} {turn}", tools=[]) for turn in range(len(kinds))]
        calls = [Call(each, policy(each), 0.0, kind) for each, kind in zip(asked, kinds, strict=True)]
        calls[-1] = replace(calls[-1], reward=reward)
        ended = {"outcome": "finished", "verdict": hg.Verdict(reward == 1, 0.0), "origin": origin}
        episodes.append(hg.Episode(task_id=task, sample=i, calls=tuple(calls), **ended))
    return episodes


def snapshot(trainer):
    critic = trainer._critic.state()
    del critic["kind"]
    return deepcopy({"actor": trainer.learner.trainable.state(), "critic": critic})


def identical(a, b):
    try:
        torch.testing.assert_close(a, b, rtol=0, atol=0)
    except AssertionError:
        return False
    return True


def record_steps(learner):
    """The weights and the gradient at each step of the optimiser."""
    steps = []

    def record(*_):
        steps.append([(weight.detach().clone(), weight.grad.clone()) for weight in learner.weights.values()])

    learner.optimizer.register_step_pre_hook(record)
    return steps


def plain_pass(model, episodes):
    """The log-probability, entropy and hidden state of each sampled token, one call at a time."""
    parts = []
    for tokens in (call.reply.tokens for episode in episodes for call in episode.calls):
        ids = torch.tensor(np.concatenate([tokens.prompt, tokens.sampled])).long()
        output, rows = model(ids[None], output_hidden_states=True), slice(len(tokens.prompt) - 1, -1)
        choice = torch.distributions.Categorical(logits=output.logits[0, rows] / tokens.temperature)
        parts.append(
            (choice.log_prob(ids[rows.start + 1 :]), choice.entropy(), output.hidden_states[-1][0, rows])
        )
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def assert_gradients(steps, model, loss):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for step in steps:
        for weight, (value, _) in zip(weights, step, strict=True):
            weight.data = value
        expected = torch.cat([each.flatten() for each in torch.autograd.grad(loss(), weights)])
        found = torch.cat([gradient.flatten() for _, gradient in step])
        assert (found - expected).norm() < 1e-3 * expected.norm()


def per_token(episodes, numbers):
    sizes = [sum(len(call.reply.tokens.sampled) for call in episode.calls) for episode in episodes]
    return torch.tensor(np.repeat(numbers, sizes), dtype=torch.float32)


@pytest.mark.parametrize("algorithm", ["head", "adapter", "grpo"])
def test_every_step_on_stale_episodes_has_the_gradient_of_the_formula(base, env, algorithm, tmp_path):
    policy = load(base, temperature=0.8)
    terms = {"clip": 0.1, "clip_high": 0.3, "kl_coef": 0.3, "entropy_coef": 0.1, "max_importance": 1.2}
    settings = {**terms, "epochs": 2, "learning_rate": 1e-2, "max_grad_norm": 1e6, "token_budget": 100}
    is_ppo = algorithm != "grpo"
    critic = {"critic": algorithm, "value_clip": 0.02, "critic_learning_rate": 1e-3}
    trainer = (
        hg.train.PPO(policy, env, **settings, **critic) if is_ppo else hg.train.GRPO(policy, env, **settings)
    )
    episodes = play(policy)
    first = tiny.plain_peft(policy, base, tmp_path / "first")
    trainer.update(episodes)
    plain = tiny.plain_peft(policy, base, tmp_path / "second")

    with torch.no_grad():
        behaviour, proximal = plain_pass(first, episodes)[0], plain_pass(plain, episodes)[0]
        advantages = per_token(episodes, [1, -1, -1, 1])
        if is_ppo:
            returns = per_token(episodes, [1, 0, 0, 0.5])
            if algorithm == "adapter":
                save_model(trainer._critic.body.model, tmp_path / "critic")
                first.load_adapter(tmp_path / "critic", "default", is_trainable=True)
            states = normalize(plain_pass(first if algorithm == "adapter" else plain, episodes)[2])
            calls = states.split([call.token_count for episode in episodes for call in episode.calls])
            firsts, head = torch.cat([each[:1].expand_as(each) for each in calls]), trainer._critic.head
            old = states @ head.token + firsts @ head.call + head.bias
            advantages = (returns - old - (returns - old).mean()) / (returns - old).std(correction=0)
    importance = (proximal - behaviour).exp()
    assert importance.min() < 0.9 < 1.2 < importance.max()

    def actor_loss():
        logprobs, entropy, _ = plain_pass(plain, episodes)
        ratio, to_reference = (logprobs - proximal).exp(), (behaviour - logprobs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.9, 1.3) * advantages)
        kl = ratio * (to_reference - 1 - to_reference.log())
        return (importance.clamp(max=1.2) * (0.3 * kl - gain) - 0.1 * entropy).mean()

    def critic_loss():
        fitted = trainer._critic.head
        values = normalize(plain_pass(first, episodes)[2]) @ fitted.token + firsts @ fitted.call + fitted.bias
        clipped = old + (values - old).clamp(-0.02, 0.02)
        return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean()

    actor_steps = record_steps(trainer.learner.trainable)
    critic_steps = record_steps(trainer._critic.body) if algorithm == "adapter" else []
    assert trainer.update(episodes)["clipped"] > 0
    assert len(actor_steps) == 2
    assert_gradients(actor_steps, plain, actor_loss)
    assert_gradients(critic_steps, first, critic_loss)


@pytest.mark.parametrize(
    ("algorithm", "settings", "stale", "passes"),
    [
        ("GRPO", {"minibatch_size": 2}, False, 2),
        ("GRPO", {}, True, 1),
        ("GRPO", {"minibatch_size": 2}, True, 3),
        ("GRPO", {"kl_coef": 0.1}, False, 2),
        ("PPO", {"minibatch_size": 2}, True, 3),
        ("PPO", {"critic_warmup": 1}, False, 1),
        ("PPO", {"critic": "adapter"}, True, 3),
        ("PPO", {"critic": "adapter", "critic_warmup": 1}, False, 2),
    ],
)
def test_no_pass_is_made_that_the_settings_do_not_need(
    base, env, monkeypatch, algorithm, settings, stale, passes
):
    policy, made, hidden = load(base), [], Model.hidden
    episodes, trainer = play(policy, kinds=["main"]), getattr(hg.train, algorithm)(policy, env, **settings)
    if stale:
        tiny.perturb(policy)
    monkeypatch.setattr(Model, "hidden", lambda *arguments: made.append(1) or hidden(*arguments))
    trainer.update(episodes)
    assert len(made) == passes


@pytest.mark.parametrize("algorithm", ["PPO", "GRPO"])
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"loss": "cispo", "clip_high": 0.01}, {"clip_high": 0.01}),
        ({"loss": "gspo"}, {"clip": 3e-4, "clip_high": 4e-4, "mean_over": "episodes"}),
        ({"mean_over": "episodes"}, {"clip": 0.2, "mean_over": "episodes"}),
    ],
    ids=str,
)
def test_a_trainer_takes_the_steps_of_a_loop_with_its_loss(base, env, algorithm, settings, options):
    episodes = [*play(load(base), [1, 0], "aa"), *play(load(base), [1, 0], "bb", ["main"])]
    advantages, common = [2, -1, 0.5, 1], {"learning_rate": 0.01, "token_budget": 100}
    trainer = getattr(hg.train, algorithm)(
        load(base), env, advantages=lambda _: advantages, epochs=3, **common, **settings
    )
    assert trainer.update(episodes)["clipped"] > 0
    learner = hg.train.Learner(load(base), **common)
    loss = partial(getattr(hg.train, settings.get("loss", "clipped")), **options)
    for _ in range(3):
        learner.step(episodes, loss, advantages=advantages)
    ours, expected = (np.concatenate(each.policy.logprobs(episodes)) for each in (trainer.learner, learner))
    np.testing.assert_allclose(ours, expected, atol=2e-3)


def test_a_loss_asks_for_its_inputs_and_cannot_overwrite_the_trainers_metrics(base, env):
    def loss(inputs):
        inputs.record(spread=inputs.entropy, moved=(inputs.logprobs - inputs.reference_logprobs).abs())
        return inputs.logprobs

    episodes = play(policy := load(base), kinds=["main"])
    with pytest.raises(UsageError, match="loss_needs"):
        hg.train.GRPO(policy, env, loss=loss, loss_needs="entropy").update(episodes)
    metrics = hg.train.GRPO(policy, env, loss=loss, loss_needs=["entropy", "reference_logprobs"]).update(
        episodes
    )
    assert metrics["spread"] > 1 and metrics["moved"] < 1e-5
    for name in metrics.keys() - {"spread", "moved", "grad_norm"}:
        with pytest.raises(UsageError, match=f"records '{name}'"):
            hg.train.GRPO(policy, env, loss=lambda x, n=name: x.record(**{n: 1}) or x.logprobs).update(
                episodes
            )


def test_grpo_leaves_out_groups_that_tie(base, env):
    policies = load(base), load(base)
    episodes = play(policies[0], rewards=(1, 1, 0, 1))
    whole, part = (hg.train.GRPO(policy, env) for policy in policies)
    assert whole.update(episodes[:2]) == {"tied_groups": 1}
    assert whole.update(episodes)["tied_groups"] == 0.5
    part.update(episodes[2:])
    assert identical(whole.learner.trainable.state(), part.learner.trainable.state())


def test_ppo_does_not_magnify_the_critics_error_when_rewards_tie(base, env):
    trainer = hg.train.PPO(policy := load(base), env)
    steps = record_steps(trainer.learner.trainable)
    trainer.update(play(policy, rewards=[0.3] * 4))
    assert all(gradient.abs().max() < 1e-6 for _, gradient in steps[0])


@pytest.mark.parametrize("critic", ["head", "adapter", "model"])
def test_warm_up_trains_the_critic_alone_and_another_run_can_take_it(base, env, critic, tmp_path):
    settings = {"critic": critic, "batch_size": 4}
    trainer = hg.train.PPO(load(base), env, out=tmp_path, critic_warmup=2, weight_decay=0.1, **settings)
    before = snapshot(trainer)
    assert "policy_loss" not in trainer.learn(8)[-1]
    warm = snapshot(trainer)
    assert identical(warm["actor"], before["actor"])
    assert not identical(warm["critic"], before["critic"])

    heir = hg.train.PPO(load(base, seed=1), env, seed=1, critic_from=tmp_path, **settings)
    assert identical(snapshot(heir)["critic"], warm["critic"])
    trainer.learn(12)
    assert snapshot(trainer)["actor"]["version"] == before["actor"]["version"] + 1
    resumed = hg.train.PPO(load(base), env, out=tmp_path, critic_from=tmp_path / "gone", **settings)
    assert identical(snapshot(resumed), snapshot(trainer))
    with pytest.raises(UsageError, match="The stored critic is"):
        hg.train.PPO(load(base), env, critic_from=tmp_path, critic="model" if critic == "head" else "head")


@pytest.mark.parametrize("critic", ["head", "adapter"])
def test_what_is_not_finite_changes_neither_actor_nor_critic(base, env, critic):
    policy = load(base)
    trainer = hg.train.PPO(policy, env, critic=critic)
    trainer.update(play(policy, kinds=["main"]))
    before, episodes = snapshot(trainer), play(policy, kinds=["main"])

    def refused(match, reward=1.0):
        first = replace(episodes[0], calls=(replace(episodes[0].calls[0], reward=reward),))
        with pytest.raises(hg.HarnessGymError, match=match):
            trainer.update([first, *episodes[1:]])
        assert identical(snapshot(trainer), before)

    refused("value loss is inf, not finite", 1e30)
    for learner in filter(None, [trainer.learner.trainable, trainer._critic.body]):
        with next(iter(learner.weights.values())).register_hook(lambda gradient: gradient * torch.nan):
            refused("not finite")
    assert np.isfinite(list(trainer.update(episodes).values())).all()


@pytest.mark.parametrize("algorithm", ["PPO", "GRPO"])
def test_fresh_episodes_must_have_the_trainers_logprobs(base, env, algorithm):
    policy = load(base, temperature=0.6)
    trainer = getattr(hg.train, algorithm)(policy, env)
    assert trainer.update(play(policy, kinds=["main"]))["logprob_gap"] < 1e-4

    episodes, version = play(policy, kinds=["main"]), policy.version
    for episode in episodes:
        episode.calls[0].reply.tokens.logprobs[:] -= 0.02
    with pytest.raises(hg.HarnessGymError, match=r"differ from the sampler's by 0\.02"):
        trainer.update(episodes)
    assert policy.version == version


def test_a_reply_that_is_cut_by_length_is_scored_and_learned_as_it_was_sampled(base, env):
    policy = load(base)
    policy.model.format.stop_ids, batches = [-1], []
    trainer = hg.train.PPO(policy, env, batch_size=2, callbacks=[lambda _, batch: batches.append(batch)])
    [metrics] = trainer.learn(2)
    assert (metrics["cut_off"], metrics["invalid"], metrics["sampled_tokens"]) == (1, 0, 3 * metrics["calls"])
    for episode, logprobs in zip(batches[0], policy.logprobs(batches[0]), strict=True):
        assert {call.reply.finish_reason for call in episode.calls} == {"length"}
        assert (len(logprobs), episode.reward) == (3 * len(episode.calls), float(episode.verdict.success))
    assert metrics["logprob_gap"] < 1e-4


def test_a_base_that_has_moved_is_named_and_a_link_leads_to_it(env, tmp_path):
    old, new, out = tiny.make_model(tmp_path / "old"), tmp_path / "new", tmp_path / "run"
    first = hg.train.PPO(load(old), env, out=out, critic="adapter")
    first.learn(2)
    old.rename(new)
    gone = f"which is gone.*ln -s NEW_FOLDER {old}"
    with pytest.raises(UsageError, match=gone):
        hg.load_policy(out / "model")
    for resuming in {"out": out}, {"critic_from": out}:
        with pytest.raises(UsageError, match=gone):
            hg.train.PPO(load(new), env, critic="adapter", **resuming)

    old.symlink_to(new)
    assert identical(snapshot(hg.train.PPO(load(new), env, out=out, critic="adapter")), snapshot(first))
    hg.load_policy(out / "model").save(tmp_path / "again")
    old.unlink()
    assert hg.load_policy(tmp_path / "again").version == first.learner.policy.version


def test_ppo_goes_past_a_task_that_fills_the_context(base):
    huge, policy = replace(TASK, id="huge", instruction="Say " * 2500), load(base, max_tokens=1)
    with closing(gym.make("ReAct-v0", tasks=[TASK, huge])) as env:
        history = hg.train.PPO(policy, env, batch_size=1).learn(3)
    assert ["policy_loss" in batch for batch in history] == [True, False, True]
    with closing(gym.make("ReAct-v0", tasks=huge)) as env, pytest.raises(UsageError, match="fills"):
        hg.train.PPO(policy, env).learn(1)


def test_mistakes_are_named(base, env, tmp_path):
    policy = load(base)
    short = tiny.make_model(tmp_path / "short", max_position_embeddings=64)
    foreign = tiny.make_model(tmp_path / "foreign")
    (tokenizer := tiny.make_tokenizer()).add_tokens(["<new>"])
    tokenizer.save_pretrained(foreign)
    for settings, message in [
        ({"critic": "adaptor"}, "Did you mean 'adapter'"),
        ({"critic": tmp_path / "gone"}, "no folder"),
        ({"critic": short}, "64 tokens of context"),
        ({"critic": foreign}, "another tokenizer"),
        ({"critic_from": tmp_path}, "checkpoint"),
        ({"loss": lambda inputs: 0, "clip": 0.1}, "'clip' would have no effect"),
        ({"advantages": lambda episodes: 0, "normalize_advantages": False}, "would have no effect"),
        ({"advantages": "group_relative"}, "Choose from: gae"),
        ({"max_importance": 0.5}, "'max_importance' is 0.5"),
    ]:
        with pytest.raises(UsageError, match=message):
            hg.train.PPO(policy, env, **settings)
    with pytest.raises(UsageError, match="critic='model'"):
        hg.train.PPO(load(base, lora=None), env, critic="adapter")
    with pytest.raises(UsageError, match="'group_size' is 8: should divide batch_size, which is 12"):
        hg.train.GRPO(policy, env, batch_size=12)
    with pytest.raises(UsageError, match="'group_size' is 1"):
        hg.train.GRPO(policy, env, group_size=1)
