"""The tasks, played in a real sandbox."""

import gymnasium as gym
import pytest

import harness_gym as hg
from harness_gym.benchmarks.office import FAMILIES, load


@pytest.fixture(scope="module")
def env(sandboxes):
    with gym.make("ReAct-v0", tasks="office:test") as env:
        yield env


@pytest.mark.parametrize("family", FAMILIES)
def test_the_solution_passes_and_then_doing_nothing_fails(env, family):
    task = load("test", (family,))[0]
    [solved] = hg.rollout(env, "solution", tasks=task)
    assert (solved.outcome, solved.reward) == ("finished", 1), solved.render()
    assert len(solved.calls) == len(task.solution)
    [idle] = hg.rollout(env, lambda obs: "Done.", tasks=task)
    assert (idle.outcome, idle.reward, idle.error) == ("finished", 0, None)
    assert idle.verdict.checks.keys() == solved.verdict.checks.keys()
