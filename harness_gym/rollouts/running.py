"""A rollout from start to end."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Literal, TypeVar

from harness_gym.console import progress
from harness_gym.envs.stats import Stats, sum_up
from harness_gym.episodes import Episode, episode_path, make_folder, save_episode
from harness_gym.errors import InfraError, UsageError, whole_number
from harness_gym.messages import Policy
from harness_gym.pool import Env, Pool
from harness_gym.rollouts.folder_lock import reserved
from harness_gym.rollouts.jobs import Backlog, Job, jobs_for, share_out
from harness_gym.rollouts.journal import Journal, journal_path
from harness_gym.rollouts.player import Player, players_in, side_by_side
from harness_gym.rollouts.reuse import Reuse
from harness_gym.tasks import TaskSource, load_tasks

T = TypeVar("T")

RETRIES = 3
_FEW = 3


def rollout(
    env_or_pool: Env | Pool,
    policy: Policy | Literal["solution"],
    *,
    tasks: TaskSource | None = None,
    samples: int = 1,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    retries: int = RETRIES,
    title: str = "Episodes",
) -> list[Episode]:
    """Play every task `samples` times, and return the episodes in that order.

    Args:
        policy: Called with each observation, from one thread per env. "solution" plays each task's solution.
        tasks: By default, those of the env.
        samples: How many episodes each task gets.
        seed: Decides each task's `reset`, which its samples share. A policy's randomness is its own.
        out: A folder that gets each episode as it ends. Valid episodes already there are not played again,
            unless something that made them has been edited. Those that were under way go on.
        retries: How often an invalid episode is played again. If most stay invalid, `InfraError` is raised.
        title: What the progress display calls this work.
    """
    return play_all(lambda episode: episode, env_or_pool, policy, tasks, samples, seed, out, retries, title)


def play_all(
    keep: Callable[[Episode], T],
    env_or_pool: Env | Pool,
    policy: Policy | Literal["solution"],
    tasks: TaskSource | None,
    samples: int,
    seed: int,
    out: str | os.PathLike[str] | None,
    retries: int = RETRIES,
    title: str = "Episodes",
    tasks_may_change: bool = False,
    draws_anew: bool = False,
    repeats: Mapping[str, int] | None = None,
) -> list[T]:
    """A rollout of which only what `keep` returns stays in memory.

    With `tasks_may_change`, a task that has another hash is played again, where otherwise it is refused.
    With `draws_anew`, each sample has a seed of its own. `repeats` multiplies the samples, by task id.
    """
    if not callable(policy) and policy != "solution":
        raise UsageError(
            f"A policy is a function of the observation, or 'solution'; for {policy!r} see hg.load_policy."
        )
    samples, retries = whole_number("samples", samples), whole_number("retries", retries, 0)
    players = players_in(env_or_pool, policy)
    chosen = players[0].tasks if tasks is None else load_tasks(tasks)
    if policy == "solution":
        for task in chosen:
            players[0].core.solution(task)
    jobs = jobs_for(chosen, samples, seed, draws_anew, repeats)

    def play(player: Player, job: Job, following: Job | None) -> tuple[Episode, T]:
        episode = player.play(job, following, retries)
        return episode, keep(episode)

    if out is None:
        return _play_missing(jobs, {}, set(), play, players, seed, title)
    folder = make_folder(out)
    reuse = Reuse(folder, chosen, players, seed)

    def play_and_save(player: Player, job: Job, following: Job | None) -> tuple[Episode, T]:
        journal = Journal(journal_path(folder, job.task.id, job.sample), reuse.origin(job.task, player))
        episode = player.play(job, following, retries, None if policy == "solution" else journal)
        save_episode(episode := reuse.stamped(episode, player), folder)
        journal.clear()
        return episode, keep(episode)

    with reserved(folder, (task.id for task in chosen)), closing(reuse):
        stored = {job: keep(episode) for job, episode in reuse.stored(jobs, tasks_may_change)}
        for job in stored:  # A kill may have come just after its episode was saved.
            journal_path(folder, job.task.id, job.sample).unlink(missing_ok=True)
        # The few that a provider always refuses may be all that is left of a run that otherwise went well.
        tried = {job for job in jobs if stored and episode_path(folder, job.task.id, job.sample).exists()}
        return _play_missing(jobs, stored, tried, play_and_save, players, seed, title)


def _play_missing(
    jobs: list[Job],
    episodes: dict[Job, T],
    tried_before: set[Job],
    play: Callable[[Player, Job, Job | None], tuple[Episode, T]],
    players: list[Player],
    seed: int,
    title: str,
) -> list[T]:
    kinds = {player: player.kind for player in players}
    cores = {kind: player.core for player, kind in kinds.items()}
    shares = share_out(jobs, cores, seed)
    backlogs = {
        kind: Backlog((job for job in share if job not in episodes), [p for p in players if kinds[p] == kind])
        for kind, share in shares.items()
    }
    health = Health(jobs, len(players))

    def stats() -> Stats:
        return sum_up(player.core.activity for player in players)

    before = stats()
    with progress(title, len(jobs), len(episodes), lambda: str(stats().since(before))) as advance:

        def work(player: Player) -> None:
            for job, following in backlogs[kinds[player]].of(player):
                episode, episodes[job] = play(player, job, following)
                advance(1)
                if job not in tried_before:
                    health.note(episode)
            player.leave()

        side_by_side(work, [player for backlog in backlogs.values() for player in backlog.players])
    return [episodes[job] for job in jobs]


class Health:
    """Stops a run whose latest episodes are mostly invalid. A few tasks that fail fast stop nothing."""

    def __init__(self, jobs: Sequence[Job], players: int) -> None:
        self._window = min(len(jobs), max(10, 2 * players))
        self._few_tasks = min(_FEW, len({job.task for job in jobs}))
        self._latest: deque[Episode] = deque(maxlen=self._window)
        self._lock = threading.Lock()

    def note(self, episode: Episode) -> None:
        with self._lock:
            self._latest.append(episode)
            if episode.valid:
                return
            invalid, seen = [each for each in self._latest if not each.valid], len(self._latest)
        most = len(invalid) > self._window / 2 and len(invalid) >= _FEW
        if most and len({each.task_id for each in invalid}) >= self._few_tasks:
            [(error, count)] = Counter(each.error for each in invalid).most_common(1)
            raise InfraError(
                f"The rollout stopped, since {len(invalid)} of its last {seen} episodes were invalid. Mend "
                f"the cause and run it again; with `out` it resumes. {count} of them said: {error}"
            )
