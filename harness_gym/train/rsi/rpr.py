"""Recursive policy-refine: PPO with a critic that is handed on from cycle to cycle."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness_gym import distributed
from harness_gym.console import console
from harness_gym.episodes import Episode
from harness_gym.policy.local import LocalPolicy
from harness_gym.pool import Env, Pool, envs_of, wrapped
from harness_gym.rollouts import from_failures
from harness_gym.tasks import Task
from harness_gym.train.metrics import Metrics
from harness_gym.train.ppo import PPO
from harness_gym.train.rsi.records import Funnel
from harness_gym.train.rsi.settings import RPRSettings
from harness_gym.train.settings import PPOSettings
from harness_gym.wrappers import FamilyDenseReward, SuccessFirstReward


@dataclass(frozen=True)
class RPR:
    """Each method leaves its best checkpoint in `out/ppo/best`. `typical` counts checks by family."""

    name: str
    policy: LocalPolicy
    target: Env | Pool
    tasks: Sequence[Task]
    validation: Sequence[Task]
    typical: dict[str, float]
    settings: RPRSettings
    out: Path
    seed: int
    recoveries: Sequence[Task] = ()

    def first(self) -> Funnel:
        """A new critic gets a run of its own, in which the actor only plays."""
        pool, warmup = self._pool(FamilyDenseReward, self.tasks), self.out / "warmup"
        episodes = self.settings.warmup_episodes or len(self.tasks)
        console.print(f"Warming up the critic on {episodes} episodes")
        warmed = self._ppo(pool, episodes, out=warmup, seed=self.seed + 1, critic_warmup=episodes)
        pool = self._pool(FamilyDenseReward, self._mixed())
        return _funnel(warmed, self._refine(pool, self.settings.episodes, critic_from=warmup))

    def later(self, critic_from: Path) -> Funnel:
        rate = self.settings.later_learning_rate or self.settings.learning_rate
        pool, episodes = self._pool(SuccessFirstReward, self._mixed()), self.settings.episodes
        return _funnel(self._refine(pool, episodes, critic_from=critic_from, learning_rate=rate))

    def alone(self, episodes: int) -> Funnel:
        """The control: the same PPO, with a new critic."""
        return _funnel(self._refine(self._pool(SuccessFirstReward, self.tasks), episodes))

    def _refine(self, pool: Pool, episodes: int, **changes: Any) -> list[Metrics]:
        out = self.out / "ppo"
        return self._ppo(pool, episodes, out=out, seed=self.seed, validation=self.validation, **changes)

    def _ppo(self, pool: Pool, episodes: int, **arguments: Any) -> list[Metrics]:
        if self.settings.critic == "auto":
            # PPO's default reads the actor's hidden states, so RSR would move its values.
            arguments["critic"] = "model" if self.policy.model.adapter is None else "adapter"
        ppo = PPO(self.policy, pool, **self.settings.only(PPOSettings) | arguments)
        ppo.archive.stage = self.name + " warm-up" * (arguments["out"].name == "warmup")
        return ppo.learn(episodes)

    def _mixed(self) -> Sequence[Task]:
        """With no more tasks than episodes, every recovery task is played."""
        if not self.recoveries:
            return self.tasks
        room = min(len(self.tasks), max(0, self.settings.episodes - len(self.recoveries)))
        return [*random.Random(self.seed).sample(self.tasks, room), *self.recoveries]

    def _pool(self, reward: type[FamilyDenseReward | SuccessFirstReward], tasks: Sequence[Task]) -> Pool:
        def wrap(env: Env) -> Env:
            shaped: Any = reward(env, self.typical)
            shaped.tasks = tasks
            return shaped  # type: ignore[no-any-return]

        return wrapped(self.target, wrap)


def recoveries(target: Env | Pool, episodes: Sequence[Episode], count: int, seed: int) -> list[Task]:
    """Tasks that start where up to `count` failures in the target harness went wrong."""
    harnesses = (env.get_wrapper_attr("harness") for env in envs_of(target))
    places = {(harness.name, harness.profile) for harness in harnesses}
    failed = [
        episode
        for episode in episodes
        if episode.valid and not episode.verdict.success
        if (episode.origin.harness, episode.origin.profile) in places
    ]
    if not (failed := random.Random(seed).sample(failed, min(count, len(failed)))):
        return []
    tasks = from_failures(target, failed)
    # Each process has tried them itself, and all must go on with the same.
    agreed = set.intersection(*distributed.gather([{task.id for task in tasks}]))
    console.print(f"{len(agreed)} of {len(failed)} failures became tasks")
    return [task for task in tasks if task.id in agreed]


def _funnel(*histories: Sequence[Metrics]) -> Funnel:
    tried = invalid = passed = 0
    for history in histories:
        for before, batch in zip([0, *(each["episodes"] for each in history)], history, strict=False):
            size, lost = int(batch["episodes"] - before), int(batch["invalid"])
            tried, invalid = tried + size, invalid + lost
            passed += round(batch["success"] * (size - lost))
    counts = {"tried": tried, "valid": tried - invalid, "passed": passed}
    return Funnel(tried, counts, {"invalid": invalid} if invalid else {})
