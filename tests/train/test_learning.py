"""Each algorithm and each critic learns a toy task with a tiny model."""

from contextlib import closing
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

import harness_gym as hg
from harness_gym.episodes.episode import Call, Origin
from harness_gym.messages import Tokens
from harness_gym.policy.model.layout import Layout
from tests.train.test_updates import TASK, base, env  # noqa: F401

HALF = 132  # Of the vocabulary.
COLD = 0.4  # A tiny model cannot make its logits large.


def ask(text):
    return {"messages": [{"role": "user", "content": text * 12}], "tools": []}


def next_token(policy, text):
    prompt = policy.model.encode(ask(text))[0]
    places = np.arange(len(prompt))
    with torch.no_grad():
        logits, _ = policy.model.forward(prompt, places, Layout(), places[-1:])
    return prompt, (logits[0] / COLD).log_softmax(-1)


def play(policy, random, count=32):
    """Task a wants a token from the lower half, and b from the upper. The next turn shows who was right."""
    origin = Origin(harness="", harness_version="", profile="", task_hash="", policy="")
    origin = replace(origin, policy_version=policy.version)
    choices = {text: next_token(policy, text) for text in "ab+-"}

    def call(text, reward):
        prompt, logprobs = choices[text]
        sampled = torch.multinomial(logprobs.exp(), 1, generator=random)
        tokens = Tokens(prompt, sampled.numpy(), logprobs[sampled].numpy(), COLD)
        return Call(ask(text), hg.Reply({"role": "assistant", "content": ""}, tokens=tokens), reward)

    episodes = []
    for task in "ab" * (count // 2):
        first = call(task, 0.0)
        right = bool(first.reply.tokens.sampled[0] < HALF) == (task == "a")
        calls = first, call("+" if right else "-", float(right))
        ended = {"outcome": "finished", "verdict": hg.Verdict(right, 0.0), "origin": origin}
        episodes.append(hg.Episode(task_id=task, sample=0, calls=calls, **ended))
    return episodes


def chance(policy):
    """Of success in the harder of the two tasks. To ignore the prompt gives at most a half."""
    low = [next_token(policy, task)[1][:HALF].exp().sum().item() for task in "ab"]
    return min(low[0], 1 - low[1])


# With gae_lambda=0 the reward reaches the choice that earned it only through the critic.
@pytest.mark.parametrize(
    ("lora", "stale", "settings"),
    [
        (8, False, {"critic": "head", "gae_lambda": 0}),
        (8, False, {"critic": "adapter", "gae_lambda": 0, "critic_learning_rate": 3e-3}),
        (None, False, {"critic": "model", "gae_lambda": 0, "critic_learning_rate": 3e-3}),
        (8, False, {"critic": "base", "gae_lambda": 0, "critic_learning_rate": 3e-3}),
        (8, True, {"critic": "head"}),
        (8, False, {"group_size": 16}),
        (None, True, {"group_size": 16}),
    ],
)
def test_it_learns_which_answer_each_prompt_wants(base, env, lora, stale, settings):  # noqa: F811
    policy, random = hg.load_policy(base, lora=lora, device="cpu"), torch.Generator().manual_seed(0)
    if settings.get("critic") == "base":
        settings = {**settings, "critic": base}
    kind = hg.train.PPO if "critic" in settings else hg.train.GRPO
    trainer = kind(policy, env, minibatch_size=32, learning_rate=1e-2 if lora else 3e-3, **settings)
    waiting = [play(policy, random)] if stale else []
    assert chance(policy) < 0.6
    for _ in range(20):
        waiting.append(play(policy, random))
        trainer.update(waiting.pop(0))
    assert chance(policy) > 0.85


@pytest.mark.parametrize(("algorithm", "wanted"), [("PPO", True), ("GRPO", False)])
def test_it_learns_in_a_real_env(base, algorithm, wanted):  # noqa: F811
    task = replace(TASK, verify=lambda end: end.answer.isascii() == wanted)
    policy = hg.load_policy(base, lora=8, freeze_prompt=True, max_tokens=1, temperature=COLD, device="cpu")
    with closing(gym.make("ReAct-v0", tasks=task)) as one:
        history = getattr(hg.train, algorithm)(
            policy, one, batch_size=16, epochs=2, learning_rate=1e-2
        ).learn(96)
    success = [batch["success"] for batch in history]
    assert np.mean(success[-2:]) > max(0.8, success[0])


def test_a_run_that_cannot_learn_says_why(base, capsys):  # noqa: F811
    policy = hg.load_policy(base, lora=8, freeze_prompt=True, max_tokens=1, device="cpu")
    with closing(gym.make("ReAct-v0", tasks=replace(TASK, verify=lambda _: False))) as one:
        hg.train.GRPO(policy, one, batch_size=16).learn(16)
    said = " ".join(capsys.readouterr().err.split())
    assert "do not vary within any task" in said and "were cut off. Raise max_tokens, which is 1" in said
