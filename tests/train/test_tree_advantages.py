"""A task of three turns, whose true values are known.

The first turn changes nothing. An episode succeeds if its second turn is "good", which has a chance of 0.4,
and so is its third, which has one of 0.75.
"""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

import harness_gym as hg
from harness_gym.episodes import Call
from harness_gym.train.groups import group_relative
from harness_gym.train.tree_advantages import tree_relative
from tests.episodes import scripted
from tests.policy import tiny
from tests.support import task

GOOD = 0.5, 0.4, 0.75


def true_value(words):
    return math.prod(words[turn] == "good" if turn < len(words) else GOOD[turn] for turn in (1, 2))


def reply(word):
    tokens = hg.Tokens(np.int32([1]), np.int32([2, 3]), np.float32([-1, 0]))
    return hg.Reply(hg.call("bash", command=f"echo {word} >> log"), tokens=tokens)


def words_of(episode):
    return [
        call.reply.message["tool_calls"][0]["function"]["arguments"].split()[2] for call in episode.calls[:3]
    ]


def made(replies, reward=None, results=("",) * 9, **fields):
    calls = [
        Call({"messages": [{"role": "tool", "content": result}], "tools": []}, each)
        for each, result in zip(replies, results, strict=False)
    ]
    episode = replace(scripted.episode(**fields), calls=tuple(calls))
    reward = true_value(words_of(episode)) if reward is None else reward
    calls[-1] = replace(calls[-1], reward=reward)
    return replace(episode, calls=tuple(calls), verdict=hg.Verdict(reward == 1, float(reward == 1)))


def played(draw, count):
    return [made([reply("good" if draw.random() < p else "bad") for p in GOOD]) for _ in range(count)]


def errors(episodes, advantages):
    """Of each turn, from its true advantage."""
    found = []
    for episode, tokens in zip(episodes, advantages(episodes, normalize_advantages=False), strict=True):
        words = words_of(episode)
        for turn, given in enumerate(np.broadcast_to(tokens, 6)[::2]):
            found.append(given - (true_value(words[: turn + 1]) - true_value(words[:turn])))
    return np.array(found)


@pytest.mark.parametrize("seed", range(3))
def test_the_advantages_are_the_true_ones(seed):
    assert np.abs(errors(played(random.Random(seed), 3000), tree_relative)).max() < 0.06


def test_in_a_group_of_eight_they_are_nearer_the_truth_than_the_groups_own():
    draw = random.Random(0)
    groups = [played(draw, 8) for _ in range(200)]
    tree, flat = (np.mean([errors(g, each) ** 2 for g in groups]) for each in (tree_relative, group_relative))
    assert tree < 0.5 * flat


@pytest.mark.parametrize("seed", range(10))
def test_episodes_that_share_no_turn_get_the_advantages_of_their_group(seed):
    draw = random.Random(seed)
    episodes = [
        made(
            [reply(f"{n}-{turn}") for turn in range(draw.randint(1, 4))],
            draw.choice([0, 0.5, 1]),
            task_id=f"t{n % 3}",
        )
        for n in range(12)
    ]
    episodes[0] = replace(episodes[0], outcome="infra_error")
    for tokens, expected in zip(tree_relative(episodes), group_relative(episodes), strict=True):
        assert tokens == pytest.approx(expected, abs=1e-6)


def test_one_reply_in_two_states_is_judged_in_each():
    look, heads, tails = (reply(word) for word in ("look", "heads", "tails"))
    episodes = [
        made([look, said], float(said is right), results=["", f"{coin} after {n}.5 s"])
        for coin, right in [("heads", heads), ("tails", tails)]
        for n, said in enumerate([heads, tails])
    ]
    assert [each[-1] for each in tree_relative(episodes, False)] == [0.5, -0.5, -0.5, 0.5]


def test_grpo_gives_a_turn_that_all_share_no_credit(make, tmp_path):
    policy, rewards = tiny.load(tiny.make_model(tmp_path / "model")), iter([True, False])
    env = make(tasks=task(follow_ups=["More."], verify=lambda _: next(rewards), solution=None))
    first, second = hg.rollout(env, policy, samples=2)
    opening = first.calls[0], replace(second.calls[1], observation=first.calls[1].observation)
    seen = []

    def loss(inputs):
        seen.extend(
            zip(
                inputs.episode.tolist(), inputs.call.tolist(), inputs.advantages.round().tolist(), strict=True
            )
        )
        return -(inputs.logprobs * inputs.advantages).mean()

    trainer = hg.train.GRPO(policy, env, advantages="tree_relative", loss=loss)
    trainer.update([first, replace(second, calls=opening)])
    assert {*seen} == {(0, 0, 0), (0, 1, 1), (1, 0, 0), (1, 1, -1)}
