import itertools
import math
import random

import gymnasium as gym
import pytest

import harness_gym as hg
from harness_gym.errors import UsageError
from harness_gym.wrappers import FamilyDenseReward, StepPenalty, SuccessFirstReward, typical_checks
from tests.support import task


def checked(passed, failed, **fields):
    return task(verify=lambda end: {f"c{i}": i < passed for i in range(passed + failed)}, **fields)


def total(env, chosen, steps=1):
    actions = iter([hg.call("read", path="name.txt")] * (steps - 1) + ["Done."])
    [episode] = hg.rollout(env, lambda _: next(actions), tasks=chosen)
    return episode.reward


@pytest.mark.parametrize(
    ("wrapper", "chosen", "reward"),
    [
        (SuccessFirstReward, checked(4, 0), 1 + 4 / 86),
        (SuccessFirstReward, checked(3, 1), 3 / 85),
        (FamilyDenseReward, checked(4, 0), 4 / 82),
        (FamilyDenseReward, checked(0, 4), 0),
        (FamilyDenseReward, task(verify=lambda end: True), 1),
        (SuccessFirstReward, task(verify=lambda end: 0.5), 0),
    ],
)
def test_the_formulas(make, wrapper, chosen, reward):
    assert total(wrapper(make()), chosen) == pytest.approx(reward)


def test_each_family_has_its_own_count(make):
    tasks = [checked(1, n, id=f"t{n}", metadata={"family": "long"}) for n in range(11)]
    typical = typical_checks(tasks, hg.rollout(make(), lambda _: "Done.", tasks=tasks))
    assert typical == {"long": 10}
    env = FamilyDenseReward(make(), typical)
    assert (total(env, tasks[3]), total(env, checked(1, 1))) == pytest.approx((1 / 10, 1 / 82))


def test_giving_up_early_saves_no_penalty(make):
    env = StepPenalty(make(max_steps=10), 0.02)
    assert total(env, checked(1, 0), steps=3) == pytest.approx(0.94)
    assert [total(env, checked(0, 1), steps) for steps in (1, 4, 20)] == pytest.approx([-0.2] * 3)


@pytest.mark.parametrize("seed", range(6))
def test_no_failure_outranks_a_success(make, seed):
    rng = random.Random(seed)
    wrappers = [
        lambda env: SuccessFirstReward(env, rng.choice([1, 5, 82, 1000])),
        lambda env: StepPenalty(env, rng.choice([0, 0.01, 0.3, 5])),
    ]
    env = make(max_steps=6)
    for wrap in rng.sample(wrappers, 2):
        env = wrap(env)
    successes, failures = (
        [total(env, checked(passed, failed), steps) for passed, steps in itertools.product(counts, [1, 7])]
        for counts, failed in [((1, rng.randrange(2, 300)), 0), ((rng.randrange(300), 5000), 1)]
    )
    assert max(failures) < min(successes)


@pytest.mark.parametrize("inside", [True, False])
def test_an_episode_that_a_wrapper_truncates_is_shaped_too(make, inside):
    limit = lambda env: gym.wrappers.TimeLimit(env, 2)  # noqa: E731
    shape = lambda env: StepPenalty(SuccessFirstReward(env, 1), 0.1)  # noqa: E731
    env = shape(limit(make())) if inside else limit(shape(make()))
    assert total(env, checked(1, 0), steps=5) == pytest.approx(1.5 - 0.2)


def test_the_spec_makes_its_like(make):
    with gym.make(StepPenalty(make(), 0.25).spec) as again:
        assert total(again, checked(1, 0)) == 0.75


def test_other_wrappers_do_not_resume_from_stored_episodes(make, tmp_path):
    hg.rollout(make(), "solution", out=tmp_path)
    with pytest.raises(UsageError, match=r"another run.*StepPenalty"):
        hg.rollout(StepPenalty(make()), "solution", out=tmp_path)


def test_bad_arguments_are_explained(make):
    for wrap, message in [
        (lambda: StepPenalty(make(), -1), "cost must be"),
        (lambda: StepPenalty(make(max_steps=math.inf)), "finite max_steps"),
        (lambda: FamilyDenseReward(make(), {"a": 0}), "typical must be"),
        (lambda: SuccessFirstReward(gym.make("CartPole-v1")), "needs one of our envs"),
        (lambda: SuccessFirstReward(make(num_envs=1)), "env_wrappers"),
    ]:
        with pytest.raises(UsageError, match=message):
            wrap()
