"""Every harness and profile on a task of every family: solutions must score 1, and doing nothing 0.

python tests/envs/matrix.py [ENV_ID ...] [SUITE ...]
"""

import itertools
import sys

import gymnasium as gym

import harness_gym as hg
from harness_gym.registration import ENVS
from harness_gym.tasks.registry import SUITES


def one_of_each_family(suite):
    return list({task.metadata["family"]: task for task in hg.load_tasks(f"{suite}:validation")}.values())


def surprises(pool):
    return [
        episode
        for policy, reward in [("solution", 1), (lambda _: "Done.", 0)]
        for episode in hg.rollout(pool, policy)
        if (episode.outcome, episode.reward) != ("finished", reward)
    ]


if __name__ == "__main__":
    failed = False
    env_ids, suites = ([name for name in sys.argv if name in known] or known for known in (ENVS, SUITES))
    for env_id, profile, suite in itertools.product(env_ids, ["lean", "stock"], suites):
        with gym.make_vec(env_id, num_envs=2, profile=profile, tasks=one_of_each_family(suite)) as pool:
            found = surprises(pool)
        print(f"{env_id} {profile} {suite}: {len(pool.tasks)} families, {found or 'as expected'}", flush=True)
        failed |= bool(found)
    sys.exit(failed)
