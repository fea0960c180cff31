"""Finding the step that lost an episode's reward, by forking along it."""

import numbers
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness_gym.console import progress
from harness_gym.episodes import Episode, episode_path, make_folder, read_episode, save_episode
from harness_gym.episodes.chances import Chances
from harness_gym.episodes.schema import digest_of
from harness_gym.errors import InfraError, UsageError, whole_number
from harness_gym.messages import Policy
from harness_gym.pool import Env, Pool
from harness_gym.rollouts.chances import Posterior
from harness_gym.rollouts.digests import Digester
from harness_gym.rollouts.forks import check_forkable, live_task
from harness_gym.rollouts.jobs import Fork, Job
from harness_gym.rollouts.player import players_in
from harness_gym.rollouts.reuse import Reuse
from harness_gym.rollouts.stream import Stream
from harness_gym.tasks import TaskSource

_AT_ONCE = 8
_FEW = 3


def find_mistake(
    env_or_pool: Env | Pool,
    episode: Episode,
    policy: Policy,
    *,
    tasks: TaskSource | None = None,
    confidence: float = 0.95,
    max_rollouts: int = 128,
    ignore: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Episode:
    """Fork along a failed episode, and return it with its `chances`: those of success before each step.

    Each rollout replays the episode up to a step, and lets the policy go on. It begins where it tells most
    about the step after which the chance falls furthest.

    Args:
        env_or_pool: One like the episode's. A pool plays up to 8 rollouts at once, but needs more of them.
        tasks: Where the episode's task is. By default it is the env's, or of a bundled suite.
        confidence: It stops once it is this sure of the step.
        max_rollouts: Or else after this many.
        ignore: A regular expression for what else may differ in the tools' results.
        out: A folder in which the episode is saved with its chances as they come, such as its own. The same
            call then goes on from them.
    """
    check_forkable(episode, ignore)
    whole_number("max_rollouts", max_rollouts)
    if not isinstance(confidence, numbers.Real) or not 0 < float(confidence) <= 1:
        raise UsageError(f"confidence must be above 0 and at most 1, such as 0.95, not {confidence!r}.")
    if not callable(policy):
        raise UsageError(f"A policy is a function of the observation; for {policy!r} see hg.load_policy.")
    if not episode.valid or episode.verdict.success or not episode.calls:
        raise UsageError(f"{episode!r} is no failure that a policy played, so it has no mistake to find.")
    task = live_task(env_or_pool, episode, tasks)
    players = [player for player in players_in(env_or_pool, policy) if Fork(episode, 0).fits(player.core)]
    folder = None if out is None else make_folder(out)

    with closing(Reuse(folder or Path(), [task], players[:1], 0)) as reuse:
        origin = reuse.origin(task, players[0])
        made_by = Digester()([repr(origin), ignore])
        earlier = _stored_chances(episode, folder) if folder else None
        tries, successes = np.zeros((2, len(episode.calls)), np.int64)
        for step, chance in enumerate(earlier.steps if earlier and earlier.made_by == made_by else ()):
            tries[step], successes[step] = chance.tries, chance.successes
        played, errors = int(tries.sum()), list[str | None]()

        with closing(Stream(env_or_pool)) as stream, progress("Forks", max_rollouts, played) as advance:
            while True:
                posterior = Posterior(tries, successes)
                chances = posterior.chances(origin.model, made_by)
                if folder and tries.any():
                    save_episode(replace(episode, chances=chances), folder)
                if (tries.any() and chances.confidence >= confidence) or played >= max_rollouts:
                    return replace(episode, chances=chances)
                steps = posterior.most_telling(min(len(players), _AT_ONCE, max_rollouts - played))
                jobs = [Job(task, i, 0, fork=Fork(episode, step, ignore)) for i, step in enumerate(steps)]
                for step, future in zip(steps, stream.submit(jobs, policy), strict=True):
                    if (branch := future.result()).valid:
                        tries[step] += 1
                        successes[step] += branch.verdict.success
                    else:
                        errors.append(branch.error)
                    played += 1
                    advance(1)
                if len(errors) >= min(_FEW, max_rollouts) and len(errors) > tries[steps].max():
                    raise InfraError(f"{len(errors)} forks of {episode!r} failed. The last: {errors[-1]}")


def _stored_chances(episode: Episode, folder: Path) -> Chances | None:
    if not (path := episode_path(folder, episode.task_id, episode.sample)).exists():
        return None
    if digest_of(stored := read_episode(path)) != digest_of(episode):
        raise UsageError(f"{path} is another episode, which would be lost. Pass another `out`.")
    return stored.chances
