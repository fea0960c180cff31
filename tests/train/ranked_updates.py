"""Whole updates of PPO and GRPO, which must come out the same in one process and in several."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import harness_gym as hg
from harness_gym import distributed
from tests.policy import tiny
from tests.train import formulas
from tests.train.test_updates import TASK, play

ALGORITHMS = {
    "head": ("PPO", {"critic_warmup": 1}),
    "adapter": ("PPO", {"critic": "adapter", "value_clip": 0.1, "entropy_coef": 0.1}),
    "model": ("PPO", {"critic": "model", "gae_lambda": 0.5}),
    "another model": ("PPO", {"critic": "FOLDER"}),
    "group": ("GRPO", {"kl_coef": 0.1}),
}


def joined(state):
    """A copy with whole tensors."""
    if isinstance(state, dict):
        return {key: joined(value) for key, value in state.items()}
    return distributed.whole(state).clone() if isinstance(state, torch.Tensor) else state


def tokens_of_a_step(learner, *arguments, **options):
    """Those that were this process's."""
    with patch.object(learner.trainable, "score", wraps=learner.trainable.score) as score:
        learner.step(*arguments, **options)
    return torch.cat([torch.tensor(tree.targets) for tree in score.call_args.args[1]])


def updates(base, fsdp):
    """For each algorithm, the metrics of two batches, the optimisers' mean gradients, and any head."""
    results, pool = {}, SimpleNamespace(unwrapped=SimpleNamespace(tasks=[TASK]))
    episodes = play(tiny.load(base, max_tokens=3), [1, 0, 0.2], "aaa", ["main", "main"])
    for name, (algorithm, settings) in ALGORITHMS.items():
        policy = tiny.load(base, fsdp=fsdp)
        settings = {key: str(base) if value == "FOLDER" else value for key, value in settings.items()}
        trainer = getattr(hg.train, algorithm)(policy, pool, minibatch_size=2, **settings)
        history = [trainer.update(episodes) for _ in range(2)]
        critic = trainer._state().get("critic", {})
        optimizers = [
            joined(state["optimizer"])
            for state in (trainer.learner.trainable.state(), critic.get("body"))
            if state
        ]
        if distributed.is_main():
            means = [torch.cat([each["exp_avg"].flatten() for each in kept.values()]) for kept in optimizers]
            head = [torch.hstack(list(critic["head"].values()))] if critic else []
            results[name] = history, means + head
    return results


def own_losses(base, fsdp):
    """The gradient of each bundled loss, and of processes that step on different episodes."""
    results, (episodes, columns) = {}, formulas.stale_batch(base)
    apart = episodes[1:] if distributed.is_main() else episodes[:1]
    cases = {name: (episodes, loss, columns) for name, (loss, _) in formulas.CASES.items()}
    for name, (given, loss, options) in (cases | {"apart": (apart, formulas.of_whole_episodes, {})}).items():
        learner = hg.train.Learner(formulas.moved_on(base), fsdp=fsdp, token_budget=100, max_grad_norm=1e9)
        tokens = distributed.gather([tokens_of_a_step(learner, given, loss, **options)])
        moments = joined(learner.trainable.state()["optimizer"])
        if distributed.is_main():
            results[name] = tokens, {name: 10 * each["exp_avg"] for name, each in moments.items()}
    return results


def assert_gradients_of_the_formulas(found, base, folder):
    episodes, columns = formulas.stale_batch(base)
    plain = tiny.plain_peft(formulas.moved_on(base), base, folder)
    owners = torch.cat([torch.full([len(each)], i) for i, each in enumerate(columns["old_logprobs"])])
    for name, (_, formula) in formulas.CASES.items():
        (first, second), gradient = found[name]
        assert set(owners[first].tolist()) & set(owners[second].tolist()), "No episode was split."
        formulas.assert_gradient(gradient, plain, formulas.value(formula, plain, episodes, columns))
    losses = [formulas.whole_episodes_formula(plain, part) for part in (episodes[1:], episodes[:1])]
    formulas.assert_gradient(found["apart"][1], plain, sum(losses) / 2)


def assert_same_updates(ours, expected):
    assert ours.keys() == ALGORITHMS.keys()
    for name, (history, means) in expected.items():
        assert ours[name][0] == [pytest.approx(metrics, abs=1e-4) for metrics in history], name
        for found, mean in zip(ours[name][1], means, strict=True):
            assert (found - mean).norm() < 1e-3 * mean.norm(), name
