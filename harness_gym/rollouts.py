"""Playing a policy on tasks, and keeping the episodes."""

import logging
import os
import random
import threading
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from harness_gym import background
from harness_gym.console import plain, progress
from harness_gym.envs.attempt import AbandonedError, Ending
from harness_gym.envs.env import result_info
from harness_gym.envs.recording import Recording, core_of, origin_of
from harness_gym.episodes import Episode, Origin, episode_path, make_folder, read_episode, save_episode
from harness_gym.errors import InfraError, UsageError
from harness_gym.messages import Policy, to_reply
from harness_gym.pool import Env, Pool
from harness_gym.tasks import Task, TaskSource, load_tasks
from harness_gym.tasks.grading import Grade
from harness_gym.verdict import FAILED

T = TypeVar("T")

_MAX_INVALID_IN_A_ROW = 3
_log = logging.getLogger("harness_gym")


def rollout(
    env_or_pool: Env | Pool,
    policy: Policy | Literal["solution"],
    *,
    tasks: TaskSource | None = None,
    samples: int = 1,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    title: str = "Episodes",
) -> list[Episode]:
    """Play every task `samples` times, and return the episodes in that order.

    Args:
        policy: Called with each observation, from one thread per env. "solution" plays each task's solution.
        tasks: By default, those of the env.
        seed: Decides the seed of each episode's `reset`. A policy's randomness is its own.
        out: A folder that gets each episode as it ends. Valid episodes already there are not played again.
        title: What the progress display calls this work.
    """
    if not callable(policy) and policy != "solution":
        raise UsageError(
            f"A policy is a function of the observation, or 'solution'; for {policy!r} see hg.load_policy."
        )
    if not isinstance(samples, int) or samples < 1:
        raise UsageError(f"samples must be a whole number of at least 1, not {samples!r}.")
    if isinstance(env_or_pool, Pool):
        env_or_pool.drain()
    players = [_Player(env, policy) for env in getattr(env_or_pool, "envs", [env_or_pool])]
    chosen = players[0].core.tasks if tasks is None else load_tasks(tasks)
    if policy == "solution":
        for task in chosen:
            players[0].core.solution(task)
    jobs = [_Job(task, sample, seed) for task in chosen for sample in range(samples)]
    folder = None if out is None else make_folder(out)
    episodes = _stored(jobs, folder, players) if folder else {}
    shares = _share_out(jobs, list(dict.fromkeys(player.kind for player in players)), seed)
    waiting = {kind: deque(job for job in share if job not in episodes) for kind, share in shares.items()}

    with progress(title, len(jobs), len(episodes)) as advance:

        def work(player: _Player) -> None:
            invalid: set[str] = set()
            while job := _next(waiting[player.kind]):
                episodes[job] = player.play(job)
                if folder:
                    save_episode(episodes[job], folder)
                advance(1)
                invalid = set() if episodes[job].valid else invalid | {job.task.id}
                if invalid:
                    _log.warning("%r is invalid: %s", episodes[job], plain(episodes[job].error or ""))
                if len(invalid) == _MAX_INVALID_IN_A_ROW:
                    raise InfraError(
                        f"{len(invalid)} tasks in a row were invalid. The last: {episodes[job].error}"
                    )

        _in_threads(work, [player for player in players if waiting[player.kind]])
    return [episodes[job] for job in jobs]


@dataclass(frozen=True)
class _Job:
    task: Task
    sample: int
    seed: int

    @property
    def reset_seed(self) -> int:
        return zlib.crc32(ascii((self.seed, self.task.id, self.sample)).encode())


class _Player:
    """Plays episodes in one env, until another thread stops it."""

    def __init__(self, env: Any, policy: Policy | Literal["solution"]) -> None:
        self.env: Env = env
        self.core = core_of(env, "rollout")
        self.policy = policy
        self._in_env, self._stopped = threading.Lock(), False

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for players in which a task is the same task."""
        return self.core.harness.name, self.core.harness.profile, *self.core.settings.values()

    def origin(self, task: Task) -> Origin:
        return origin_of(self.env, task, self.policy)

    def play(self, job: _Job) -> Episode:
        recording = Recording(self.env, job.task, self.policy)
        try:
            info = self._play(job, recording)
        except InfraError as error:
            info = result_info(Ending("infra_error", str(error)), Grade(FAILED))
        self._use(self.core.abandon)  # What the policy left running must not compete with an update.
        return recording.episode(info, job.sample)

    def stop(self) -> None:
        """Return once this player is out of its env for good. It may still be waiting for the policy."""
        self._stopped = True
        while True:
            self.core.abandon()
            if self._in_env.acquire(timeout=0.1):
                return self._in_env.release()

    def _play(self, job: _Job, recording: Recording) -> dict[str, Any]:
        policy = _scripted(self.core.solution(job.task)) if isinstance(self.policy, str) else self.policy
        observation, info = self._use(self.env.reset, seed=job.reset_seed, options={"task": job.task})
        while True:
            recording.asked(observation, info)
            action = policy(observation)
            reply = to_reply(action)
            # Tool calls get the ids that they lack just once, so the record is what the harness saw.
            sent = action if isinstance(action, str) else reply
            observation, reward, terminated, truncated, info = self._use(self.env.step, sent)
            recording.replied(reply, reward)
            if terminated or truncated:
                break
        if "outcome" not in info:  # A wrapper cut the episode short.
            _, last_reward, _, _, info = self._use(self.env.get_wrapper_attr("finish"))
            recording.add_to_last_reward(last_reward)
        return info

    def _use(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        with self._in_env:
            if self._stopped:
                raise AbandonedError
            return method(*args, **kwargs)


def _share_out(jobs: list[_Job], kinds: list[T], seed: int) -> dict[T, list[_Job]]:
    """Equal shares, decided beforehand, or the fastest harness would play most.

    Each task's samples go round the kinds. The order of tasks is drawn, so that it ties no family to a kind.
    """
    draw = random.Random(seed)
    place = {job.task: draw.random() for job in jobs}
    turns = {job: seed + turn for turn, job in enumerate(sorted(jobs, key=lambda job: place[job.task]))}
    return {kind: [job for job in jobs if turns[job] % len(kinds) == i] for i, kind in enumerate(kinds)}


def _scripted(actions: list[Any]) -> Policy:
    """The last action is the answer, and stands if the harness asks again."""
    remaining = iter(actions)
    return lambda _: next(remaining, actions[-1])


def _next(waiting: deque[_Job]) -> _Job | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None


def _in_threads(work: Callable[[_Player], None], players: list[_Player]) -> None:
    """The first error, or Ctrl-C, stops all players."""
    try:
        if len(players) == 1:
            return work(players[0])
        futures = [background.in_thread(partial(work, player)) for player in players]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
    except BaseException:
        for player in players:
            player.stop()
        raise


def _stored(jobs: list[_Job], folder: Path, players: list[_Player]) -> dict[_Job, Episode]:
    episodes = {}
    for job in jobs:
        path = episode_path(folder, job.task.id, job.sample)
        if not path.exists() or not (episode := read_episode(path)).valid:
            continue
        if not any(episode.origin == player.origin(job.task) for player in players):
            then, now = vars(episode.origin), vars(players[0].origin(job.task))
            changes = "; ".join(
                f"{key} was {then[key]!r}, is {now[key]!r}" for key in now if then[key] != now[key]
            )
            raise UsageError(f"{folder} holds episodes of another run ({changes}). Pass another `out`.")
        episodes[job] = episode
    return episodes
