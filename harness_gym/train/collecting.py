"""Which tasks a trainer plays next."""

from typing import Any

import numpy as np

from harness_gym.episodes.episode import Episode
from harness_gym.errors import UsageError
from harness_gym.messages import Policy
from harness_gym.rollouts import rollout


class Collector:
    """Goes round the tasks in one shuffled order, so the count of episodes played is all its state."""

    def __init__(self, pool: Any, policy: Policy, seed: int) -> None:
        tasks = getattr(getattr(pool, "unwrapped", None), "tasks", None)
        if not tasks:
            raise UsageError(
                f"{pool!r} has no tasks. Pass what gym.make_vec or gym.make gave for one of our envs."
            )
        self._pool = pool
        self._policy = policy
        self._seed = seed
        self._tasks = [tasks[i] for i in np.random.default_rng(seed).permutation(len(tasks))]

    def collect(self, played: int, count: int) -> list[Episode]:
        """The next `count` episodes. If tasks are fewer than that, as many whole rounds of them as fit."""
        size = len(self._tasks)
        tasks = [self._tasks[(played + i) % size] for i in range(min(count, size))]
        samples = count // len(tasks)
        return rollout(
            self._pool,
            self._policy,
            tasks=tasks,
            samples=samples,
            seed=self._seed + played,
            title="PPO episodes",
        )
