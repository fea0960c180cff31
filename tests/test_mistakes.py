import random
import shutil
from dataclasses import replace

import numpy as np
import pytest

import harness_gym as hg
from harness_gym.episodes import save_episode
from harness_gym.errors import UsageError
from harness_gym.rollouts.chances import Posterior
from tests.policy.provider import completion, provider
from tests.support import cli, shell, task


def searched(true_chances, seed, at_once=1, most=128):
    draw, (tries, successes) = random.Random(seed), np.zeros((2, len(true_chances)), np.int64)
    while (
        found := (posterior := Posterior(tries, successes)).chances("p", "")
    ).confidence < 0.95 and tries.sum() < most:
        for step in posterior.most_telling(at_once):
            tries[step] += 1
            successes[step] += draw.random() < true_chances[step]
    return found


def test_the_step_is_found_with_few_rollouts_and_the_intervals_hold_the_truth():
    right, rollouts, covered = [], [], []
    for seed in range(12):
        mistake = random.Random(seed).randrange(20)
        truth = [0.7] * (mistake + 1) + [0.0] * (19 - mistake)
        found = searched(truth, seed)
        right.append(found.mistake == mistake)
        rollouts.append(sum(step.tries for step in found.steps))
        covered += [step.low <= chance <= step.high for step, chance in zip(found.steps, truth, strict=True)]
    assert sum(right) >= 11
    assert np.mean(rollouts) < 25  # Hardly more than one for each step.
    assert np.mean(covered) >= 0.95


def test_a_policy_that_never_succeeds_has_no_step_to_blame():
    found = searched([0.0] * 4, 0, at_once=4)
    assert found.mistake is None
    assert "No step lost the reward" in str(found)


STEPS = "touch a", "touch b", "cat name.txt", "cp name.txt hello.txt", "touch c"


class Careless:
    """At its third step, it deletes what it should read, one time in five."""

    def __init__(self, env, slips=0.2, calls=None):
        self.env, self.slips, self.calls = env, slips, calls

    def __call__(self, observation):
        step = sum(message["role"] == "assistant" for message in observation["messages"])
        if step == len(STEPS):
            return "Done."
        return shell(self.env, "rm name.txt" if step == 2 and random.random() < self.slips else STEPS[step])


@pytest.fixture
def failure(make):
    random.seed(0)
    env = make()
    return hg.rollout(env, Careless(env, slips=1))[0]


def test_the_step_that_lost_the_reward_is_found_in_a_harness(make, failure):
    env = make()
    found = hg.find_mistake(env, failure, Careless(env))
    assert replace(found, chances=None) == failure
    assert (found.chances.mistake, found.chances.confidence >= 0.95) == (2, True)
    for step, truth in zip(found.chances.steps, [0.8, 0.8, 0.8, 0, 0, 0], strict=True):
        assert step.low <= truth <= step.high
    assert sum(step.tries for step in found.chances.steps) < 24
    assert "Step 3 lost the reward" in str(found.chances)


def test_it_goes_on_from_the_rollouts_of_the_same_policy_only(make, failure, tmp_path, caplog):
    pool = make(num_envs=2)
    save_episode(failure, tmp_path / "episodes/batch-0001")

    def careful(observation):
        step = sum(message["role"] == "assistant" for message in observation["messages"])
        return hg.call("bash", command=STEPS[step]) if step < len(STEPS) else "Done."

    def tries(policy, most):
        found = hg.find_mistake(pool, failure, policy, confidence=1, max_rollouts=most, out=tmp_path)
        assert hg.load_episodes(tmp_path) == [found]
        return sum(step.tries for step in found.chances.steps)

    assert [tries(careful, 3), tries(careful, 2), tries(careful, 5), tries(lambda _: "Done.", 2)] == [
        3,
        3,
        5,
        2,
    ]
    assert pool.stats().finished == 7
    assert (caplog.text.count("This replaces"), caplog.text.count("raise max_rollouts")) == (1, 4)
    shutil.rmtree(tmp_path / "episodes")
    save_episode(replace(failure, seconds=9.0), tmp_path)
    with pytest.raises(UsageError, match="another episode"):
        tries(careful, 1)


def test_mistakes_in_use_are_named(make, failure):
    env = make()
    for arguments, message in [
        ({"episode": hg.rollout(env, "solution")[0]}, "no failure"),
        ({"episode": "run/a.episode.json.gz"}, "load_episodes"),
        ({"policy": "a/model"}, "load_policy"),
        ({"confidence": 95}, "at most 1"),
        ({"env_or_pool": make("Terminal-v0")}, "ran in ReAct"),
        ({"tasks": task(instruction="Another.")}, "as it is now"),
    ]:
        with pytest.raises(UsageError, match=message):
            hg.find_mistake(**{"env_or_pool": env, "episode": failure, "policy": Careless(env)} | arguments)


def test_an_episode_that_does_not_replay_is_refused_soon(make):
    env, actions = (
        make(),
        iter(
            [
                hg.call("bash", command="cat /proc/sys/kernel/random/uuid"),
                hg.call("bash", command="true"),
                "Done.",
            ]
        ),
    )
    [episode] = hg.rollout(env, lambda _: next(actions))
    with pytest.raises(hg.InfraError, match=r"3 forks .* failed.*ignore="):
        hg.find_mistake(env, episode, lambda _: "Done.")
    assert hg.find_mistake(env, episode, lambda _: "Done.", ignore=r"\S+-\S+", max_rollouts=4).chances


def test_the_command_prints_the_chances_and_keeps_them_for_the_viewer(make, tmp_path):
    chore = hg.load_tasks("files/copy:test")[0]
    env = make(tasks=chore)
    source = chore.solution[0].command.split()[-2]
    actions = iter([shell(env, "ls"), shell(env, f"rm {source}"), shell(env, "ls"), "Done."])
    [episode] = hg.rollout(env, lambda _: next(actions), out=tmp_path)
    [path] = tmp_path.glob("*.gz")

    def answer(request):
        has_copied = "cp " in str(request["messages"])
        return completion({"content": "Done."} if has_copied else shell(env, chore.solution[0].command))

    with provider() as server:
        server.answers = [answer]
        result = cli("find-mistake", path, "--model", "m", "--base-url", server.url)
    assert result.returncode == 0, result.stderr
    assert "Before step 4: " in result.stdout
    assert "Step 2 lost the reward" in result.stdout
    [kept] = hg.load_episodes(tmp_path)
    assert (replace(kept, chances=None), kept.chances.mistake) == (episode, 1)
    assert "is no file" in cli("find-mistake", tmp_path, "--model", "m").stderr
