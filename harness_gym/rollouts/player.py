"""Playing episodes in one env."""

import logging
import random
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

from harness_gym import background
from harness_gym.console import plain
from harness_gym.envs.ending import Ending, result_info
from harness_gym.envs.recording import Recording, core_of, origin_of
from harness_gym.envs.runner import AbandonedError
from harness_gym.episodes import Episode, Origin
from harness_gym.errors import InfraError
from harness_gym.messages import Action, Policy, to_reply
from harness_gym.pool import Env, Pool
from harness_gym.rollouts.jobs import Job
from harness_gym.rollouts.journal import Journal
from harness_gym.rollouts.replaying import Retracing
from harness_gym.tasks import Task
from harness_gym.tasks.grade import Grade
from harness_gym.tasks.replay import ReplayError
from harness_gym.verdict import FAILED

T = TypeVar("T")

PAUSES = 1.0, 5.0, 20.0, 60.0
"""Seconds before each retry, so that an engine or a server has time to come back. The last repeats."""

_log = logging.getLogger("harness_gym")
_jitter = random.Random()


class Player:
    """It plays until another thread stops it."""

    def __init__(self, env: Any, policy: Policy | Literal["solution"]) -> None:
        self.env: Env = env
        self.core = core_of(env, "rollout")
        self.policy = policy
        self._in_env, self._stopped = threading.Lock(), threading.Event()

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for players in which a task is the same task."""
        return self.core.harness.name, self.core.harness.profile, *self.core.settings.values()

    @property
    def tasks(self) -> list[Task]:
        """The env's, or those that a wrapper has put in their place."""
        return list(self.env.get_wrapper_attr("tasks"))

    def origin(self, task: Task) -> Origin:
        return origin_of(self.env, task, self.policy)

    def play(self, job: Job, following: Job | None, retries: int, journal: Journal | None = None) -> Episode:
        """The first valid try, or else the last. A fork whose replay differs is not tried again."""
        for tried in range(retries + 1):
            self.core.next_task = following.task if following else None
            episode, differs = self._try(job, journal)
            if differs and not job.fork:
                _log.warning(
                    "Task %r #%d starts afresh. %s", job.task.id, job.sample, plain(episode.error or "")
                )
                episode, differs = self._try(job, journal)
            if episode.valid:
                break
            again = ", and will be played again" * (tried < retries and not differs)
            _log.warning("%r is invalid%s: %s", episode, again, plain(episode.error or ""))
            self.leave()
            if not again:
                break
            self._stopped.wait(PAUSES[min(tried, len(PAUSES) - 1)] * _jitter.uniform(1, 1.25))
        return replace(episode, retries=tried)

    def leave(self) -> None:
        """Give back the sandbox. What the policy left running must not compete with an update."""
        self.use(self.core.abandon)

    def ask_to_stop(self) -> None:
        self._stopped.set()

    def stop(self) -> None:
        """Return once this player is out of its env for good. It may still be waiting for the policy."""
        self.ask_to_stop()
        while not self._in_env.acquire(timeout=0.1):
            self.core.abandon()
        self._in_env.release()
        self.core.abandon()  # Its last call may have been a reset.

    def _try(self, job: Job, journal: Journal | None) -> tuple[Episode, bool]:
        """An episode, and whether it is invalid since its own replay differs."""
        recording, differs = Recording(self.env, job.task, self.policy, job.reset_seed), False
        if fork := job.fork:
            calls = list(fork.episode.calls)
            past = Retracing(self.core, calls, fork.step, fork.ignore)
        else:
            calls = journal.resume() if journal else []
            past = Retracing(self.core, calls, len(calls), is_resumed=True)
        try:
            info = self._play(job, recording, past, journal)
        except InfraError as error:
            self.use(self.core.activity.end, valid=False)
            info = result_info(Ending("infra_error", str(error)), Grade(FAILED))
            differs = bool(calls) and isinstance(error, ReplayError)
        if journal and not info["valid"]:
            journal.clear()
        return recording.episode(info, job.sample), differs

    def _play(
        self, job: Job, recording: Recording, past: Retracing, journal: Journal | None
    ) -> dict[str, Any]:
        policy = _scripted(self.core.solution(job.task)) if isinstance(self.policy, str) else self.policy
        options = {"task": job.task, **({"solution": True} if isinstance(self.policy, str) else {})}
        observation, info = self.use(self.env.reset, seed=job.reset_seed, options=options)
        recorded, has_ended = past.recorded(observation, info), False
        while not has_ended:
            sent: Action
            if recorded:  # The record keeps what the model saw.
                recording.asked(recorded.observation, info)
                reply, sent = recorded.reply, past.renamed(recorded.reply)
            else:
                recording.asked(observation, info)
                reply = to_reply(action := policy(observation))
                # Tool calls get the ids that they lack just once, so the record is what the harness saw.
                sent = action if isinstance(action, str) else reply
                if journal:
                    self.use(journal.add, recording.call_with(reply))
            observation, reward, terminated, truncated, info = self.use(self.env.step, sent)
            recording.replied(reply, reward)
            recorded, has_ended = past.recorded(observation, info), terminated or truncated
        if "outcome" not in info:  # A wrapper cut the episode short.
            _, last_reward, _, _, info = self.use(self.env.get_wrapper_attr("finish"))
            recording.add_to_last_reward(last_reward)
        return info

    def use(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        with self._in_env:
            if self._stopped.is_set():
                raise AbandonedError
            return method(*args, **kwargs)


def players_in(env_or_pool: Env | Pool, policy: Policy | Literal["solution"]) -> list[Player]:
    if isinstance(env_or_pool, Pool):
        env_or_pool.drain()
    return [Player(env, policy) for env in getattr(env_or_pool, "envs", [env_or_pool])]


def side_by_side(work: Callable[[Player], None], players: list[Player]) -> None:
    """The first error, or Ctrl-C, stops all players. A lone one stays on this thread, for debuggers."""
    try:
        if len(players) == 1:
            return work(players[0])
        background.at_once((partial(work, player) for player in players), fail_fast=True)
    except BaseException:
        stop_all(players)
        raise


def stop_all(players: list[Player]) -> None:
    for player in players:
        player.ask_to_stop()
    background.at_once(player.stop for player in players)


def _scripted(actions: list[Any]) -> Policy:
    """The last action is the answer, and stands if the harness asks again."""
    remaining = iter(actions)
    return lambda _: next(remaining, actions[-1])
