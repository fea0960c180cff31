"""A task of three turns, whose true values are known.

The first turn changes nothing. An episode succeeds if its second turn is "good", which has a chance of 0.4,
and so is its third, which has one of 0.75.
"""

import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import harness_gym as hg
from harness_gym.episodes import Branch, Call, Training
from harness_gym.errors import UsageError
from harness_gym.rollouts.jobs import Fork
from harness_gym.train.branching import counterparts, plan_forks, round_sizes, tree_relative
from harness_gym.train.groups import group_relative
from harness_gym.train.settings import GRPOSettings
from tests.episodes import scripted
from tests.policy import tiny
from tests.support import task

GOOD = 0.5, 0.4, 0.75


def true_value(words):
    return math.prod(words[turn] == "good" if turn < len(words) else GOOD[turn] for turn in (1, 2))


def reply(word, chance):
    tokens = hg.Tokens(np.int32([1]), np.int32([2, 3]), np.log(np.float32([chance, 1])))
    return hg.Reply(hg.call("bash", command=f"echo {word} >> log"), tokens=tokens)


def sampled(draw, turn):
    is_good = draw.random() < GOOD[turn]
    return reply("good" if is_good else "bad", GOOD[turn] if is_good else 1 - GOOD[turn])


def words_of(episode):
    return [
        call.reply.message["tool_calls"][0]["function"]["arguments"].split()[2] for call in episode.calls[:3]
    ]


def made(replies, reward=None, results=("",) * 9, step=None, **fields):
    calls = [
        Call(
            {"messages": [{"role": "tool", "content": results[i]}], "tools": []},
            replace(each, tokens=None) if i < (step or 0) else each,
        )
        for i, each in enumerate(replies)
    ]
    episode = replace(
        scripted.episode(**fields), calls=tuple(calls), branch=None if step is None else Branch(step, 0)
    )
    reward = true_value(words_of(episode)) if reward is None else reward
    calls[-1] = replace(calls[-1], reward=reward)
    return replace(episode, calls=tuple(calls), verdict=hg.Verdict(reward == 1, float(reward == 1)))


def played(draw, fork=None):
    before = [call.reply for call in fork.episode.calls[: fork.step]] if fork else []
    return made([*before, *(sampled(draw, turn) for turn in range(len(before), 3))], step=fork and fork.step)


def errors(episodes, by_episode):
    """Of each turn that is trained on, from its true advantage."""
    found = []
    for episode, tokens in zip(episodes, by_episode, strict=True):
        words, own = words_of(episode), range(episode.branch.step if episode.branch else 0, 3)
        for turn, given in zip(own, np.broadcast_to(tokens, 2 * len(own))[::2], strict=True):
            found.append(given - (true_value(words[: turn + 1]) - true_value(words[:turn])))
    return np.array(found)


def with_branches(draw, roots, branches):
    episodes = [played(draw) for _ in range(roots)]
    for size in round_sizes(branches):
        episodes += [played(draw, fork) for fork in plan_forks(episodes, {}, size)]
    return episodes


@pytest.mark.parametrize("seed", range(3))
def test_the_advantages_are_the_true_ones(seed):
    episodes = with_branches(random.Random(seed), 600, 1200)
    assert {episode.branch.step for episode in episodes if episode.branch} >= {1, 2}
    assert np.abs(errors(episodes, tree_relative(episodes, normalize_advantages=False))).max() < 0.06


def test_with_few_episodes_they_are_nearer_the_truth_than_a_groups():
    draw, tree, flat = random.Random(0), [], []
    for _ in range(200):
        episodes, group = with_branches(draw, 4, 4), [played(draw) for _ in range(8)]
        tree.append(np.mean(errors(episodes, tree_relative(episodes, False)) ** 2))
        flat.append(np.mean(errors(group, group_relative(group, False)) ** 2))
    assert np.mean(tree) < 0.7 * np.mean(flat)


@pytest.mark.parametrize("seed", range(10))
def test_episodes_that_share_no_turn_get_the_advantages_of_their_group(seed):
    draw = random.Random(seed)
    episodes = [
        made(
            [reply(f"{n}-{turn}", 0.5) for turn in range(draw.randint(1, 4))],
            draw.choice([0, 0.5, 1]),
            task_id=f"t{n % 3}",
        )
        for n in range(12)
    ]
    episodes[0] = replace(episodes[0], outcome="infra_error")
    for tokens, expected in zip(tree_relative(episodes), group_relative(episodes), strict=True):
        assert tokens == pytest.approx(expected, abs=1e-6)


def test_a_state_that_is_forked_from_often_weighs_no_more_for_it():
    good, bad = reply("good", 0.5), reply("bad", 0.5)
    episodes = [made([good, good], 1), made([bad, good], 0), *[made([good, good], 1, step=1)] * 9]
    first, second, *branches = tree_relative(episodes, normalize_advantages=False)
    assert (first.tolist(), second.tolist()) == ([0.5, 0.5, 0, 0], [-0.5] * 4)
    assert all(each.tolist() == [0, 0] for each in branches)


def test_one_reply_in_two_states_is_judged_in_each():
    look, heads, tails = (reply(word, 0.5) for word in ("look", "heads", "tails"))
    episodes = [
        made([look, said], float(said is right), results=["", f"{coin} after {n}.5 s"])
        for coin, right in [("heads", heads), ("tails", tails)]
        for n, said in enumerate([heads, tails])
    ]
    assert [each[-1] for each in tree_relative(episodes, False)] == [0.5, -0.5, -0.5, 0.5]


def with_chances(chances, reward, name="", **fields):
    replies = [reply(f"{name * (p < 1)}{turn}", p) for turn, p in enumerate(chances)]
    return made(replies, reward, **fields)


def places(episodes, count):
    return [(fork.episode.task_id, fork.step) for fork in plan_forks(episodes, {}, count)]


def test_forks_go_first_where_outcomes_part_and_never_to_a_certain_turn():
    tied = [with_chances([1, 1, 0.1, 1], 1, name, task_id="tied") for name in "ab"]
    mixed = [with_chances([1, 1, 0.1, 1], reward, name) for name, reward in [("a", 1), ("b", 0)]]
    assert places(tied + mixed, 1) == [("t", 2)]
    assert {*places(tied + mixed, 9)} == {("t", 2), ("tied", 2)}


def test_no_fork_goes_to_a_state_whose_replies_have_all_been_seen():
    episodes = [with_chances([0.5, 0.9], reward, name) for name, reward in [("a", 1), ("b", 0)]]
    assert plan_forks(episodes, {}, 3) == [Fork(episodes[0], 1)] * 3


@pytest.mark.parametrize(("reward", "step"), [(0, 1), (1, 3)])
def test_a_failure_forks_at_its_first_unlikely_turn_and_a_success_at_its_cheapest(reward, step):
    assert places([with_chances([1, 0.2, 0.2, 0.2, 1], reward)], 1) == [("t", step)]


def test_the_only_task_that_has_succeeded_does_not_get_all_forks():
    episodes = [with_chances([0.1], float(n == 0), f"{n}", task_id=f"t{n // 4}") for n in range(16)]
    counts = Counter(task_id for task_id, _ in places(episodes, 16))
    assert (len(counts), max(counts, key=counts.get)) == (4, "t0")
    assert counts["t0"] <= 8


@pytest.mark.parametrize("seed", range(20))
def test_any_batch_gets_as_many_forks_as_were_asked_for_each_before_one_of_its_calls(seed):
    draw = random.Random(seed)
    episodes = [
        with_chances(
            draw.choices([1, 0.5, 1e-30], k=draw.randint(1, 5)),
            draw.choice([0, 0.5, 1]),
            draw.choice("ab"),
            task_id=draw.choice("xyz"),
        )
        for _ in range(draw.randint(1, 9))
    ]
    forks = plan_forks(episodes, {}, count := draw.randint(1, 40))
    assert len(forks) == count
    assert all(0 <= fork.step < len(fork.episode.calls) for fork in forks)


def test_a_group_that_ties_forks_from_a_stored_episode_with_another_reward():
    tied = [made([reply(f"{n}-{turn}", 0.5 if turn == 0 else 1) for turn in range(4)], 0) for n in range(2)]
    success = made([reply(f"old-{turn}", chance) for turn, chance in enumerate([1, 0.9, 0.1, 1])], 1)
    edited = replace(success, origin=replace(success.origin, task_hash="other"))
    stored = counterparts(
        tied, lambda _: iter([tied[0], edited, replace(success, branch=Branch(1, 0)), success])
    )
    assert stored["t"] is success
    assert plan_forks(tied, stored, 2) == [Fork(success, 2)] * 2
    solved = [made([call.reply for call in episode.calls], 1) for episode in tied]
    failure = made([reply(f"old-{turn}", chance) for turn, chance in enumerate([0.9, 0.4, 0.8])], 0)
    assert plan_forks(solved, {"t": failure}, 2) == [Fork(failure, 1)] * 2

    old = [call.reply for call in success.calls[:2]]
    branches = [made([*old, reply(word, 0.5)], reward, step=2) for word, reward in [("a", 1), ("b", 0)]]
    found = tree_relative(tied + branches, normalize_advantages=False)
    assert [each.tolist() for each in found] == [[0] * 8, [0] * 8, [0.5] * 2, [-0.5] * 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"branches": 32}, "below batch_size"),
        ({"branches": 4}, "less branches, which is 28"),
        ({"branches": -1}, "greater"),
        ({"group_size": 1}, "at least 2, unless there are branches"),
        ({"group_size": 1, "branches": 4, "max_refills": 1}, "no refills"),
    ],
)
def test_settings_that_do_not_add_up_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        GRPOSettings.checked(settings)


@pytest.fixture
def policy(tmp_path):
    return tiny.load(tiny.make_model(tmp_path / "model"))


def talk(verify=lambda end: len(end.answer) % 2 == 0, follow_ups=("More.", "Go on."), **fields):
    """A random model calls no tool, so the user makes it take three turns."""
    return task(follow_ups=follow_ups, verify=verify, solution=None, **fields)


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_grpo_trains_each_sampled_turn_once_and_resumes(max_staleness, make, policy, tmp_path):
    trained, batches = [], []

    def loss(inputs):
        trained.extend(
            (id(inputs.episodes[i]), call)
            for i, call in {*zip(inputs.episode.tolist(), inputs.call.tolist(), strict=True)}
        )
        return -(inputs.logprobs * inputs.advantages).mean()

    pool = make(tasks=[talk(id=f"t{n}") for n in range(6)], num_envs=4)
    settings = {
        "batch_size": 14,
        "group_size": 4,
        "branches": 6,
        "max_staleness": max_staleness,
        "loss": loss,
    }
    for episodes in 14, 38:
        trainer = hg.train.GRPO(
            policy, pool, out=tmp_path / "run", callbacks=[lambda _, e: batches.append(e)], **settings
        )
        history = trainer.learn(episodes)
    assert [(m["episodes"], m["branches"], m["invalid"]) for m in history] == [
        (14, 6, 0),
        (28, 6, 0),
        (38, 2, 0),
    ]
    assert len({episode.task_id for batch in batches for episode in batch}) == 6

    own = [(id(e), i) for batch in batches for e in batch for i in range(e.branch.step if e.branch else 0, 3)]
    assert sorted(trained) == sorted(own)
    assert len(own) < 3 * 38
    for metrics, batch in zip(history, batches, strict=True):
        assert metrics["success"] == np.mean([episode.reward for episode in batch if not episode.branch])
    kept = {(e.training.batch, e.task_id, e.sample): e for e in hg.load_episodes(tmp_path / "run")}
    assert len(kept) == 38
    for (number, task_id, _), episode in kept.items():
        if branch := episode.branch:
            parent = kept[number, task_id, branch.sample]
            assert [c.reply.message for c in episode.calls[: branch.step]] == [
                c.reply.message for c in parent.calls[: branch.step]
            ]
            assert episode.training.advantages[: branch.step] == (None,) * branch.step


def test_with_branches_a_task_needs_only_one_whole_episode(make, policy):
    rewards, played = iter([True, True, False, False, False, False]), []
    pool = make(tasks=[talk(verify=lambda _: next(rewards), id=f"t{n}") for n in range(2)])
    settings = {"batch_size": 6, "group_size": 1, "branches": 4}
    [metrics] = hg.train.GRPO(policy, pool, callbacks=[lambda _, e: played.extend(e)], **settings).learn(6)
    assert Counter((e.task_id, bool(e.branch)) for e in played) == {
        (id, is_branch): 1 + is_branch for id in ("t0", "t1") for is_branch in (False, True)
    }
    assert (metrics["success"], metrics["tied_groups"]) == (1, 0)
    assert metrics["grad_norm"] > 0


def test_a_fork_that_fails_costs_only_its_branch(make, policy, caplog):
    rewards = iter([True, False] * 99)
    never_alike = talk(
        verify=lambda _: next(rewards), follow_ups=lambda *_: str(random.random()), max_steps=3
    )
    version = policy.version
    [metrics] = hg.train.GRPO(
        policy, make(tasks=never_alike), batch_size=16, group_size=4, branches=12
    ).learn(16)
    # A fork from the very start has nothing to replay.
    assert metrics["invalid"] == 12 - metrics["branches"] > 6
    assert metrics["success"] == 0.5
    assert policy.version == version + 1
    assert "the user said something else" in caplog.text
    assert "played again" not in caplog.text


def test_a_tied_group_forks_from_an_earlier_batch_that_the_run_kept(make, policy, tmp_path):
    rewards = iter([True, False] + [False] * 99)
    env, settings = (
        make(tasks=talk(verify=lambda _: next(rewards))),
        {"batch_size": 4, "group_size": 2, "branches": 2},
    )
    for episodes in 4, 8:
        hg.train.GRPO(policy, env, out=tmp_path / "run", **settings).learn(episodes)
    last = hg.load_episodes(tmp_path / "run/episodes/batch-0002")[-1]
    assert (last.branch.batch, last.branch.sample, last.branch.step > 0) == (1, 0, True)
    assert last.training == Training(stage="GRPO", batch=2, played=4, advantages=last.training.advantages)
