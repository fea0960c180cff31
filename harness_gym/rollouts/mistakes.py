"""Finding the step that lost an episode's reward, by forking along it."""

import logging
import numbers
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness_gym.console import plain, progress
from harness_gym.episodes import Episode, episode_path, make_folder, read_episode, save_episode
from harness_gym.episodes.chances import Chances
from harness_gym.episodes.files import episode_files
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
from harness_gym.tasks.replay import HOW_TO_IGNORE

_AT_ONCE = 8
_FEW = 3

_log = logging.getLogger("harness_gym")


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
        out: A folder in which the episode is saved with its chances as they come. If its file is below
            that folder, it is saved there. The same call then goes on from them.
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
    folder, earlier = (None, None) if out is None else _stored(episode, make_folder(out))
    with closing(Reuse(Path(), [task], players[:1], 0)) as reuse, closing(Stream(env_or_pool)) as stream:
        origin = reuse.origin(task, players[0])
        made_by = Digester()([repr(origin), ignore])
        tries, successes = _counts(earlier, made_by, len(episode.calls))
        played, errors = int(tries.sum()), list[str | None]()
        with progress("Forks", max_rollouts, played) as advance:
            while True:
                posterior = Posterior(tries, successes)
                found = replace(episode, chances=(chances := posterior.chances(origin.model, made_by)))
                if folder and tries.any():
                    save_episode(found, folder)
                if tries.any() and chances.confidence >= confidence:
                    return found
                if played >= max_rollouts:
                    _log.warning(
                        "It is not yet sure after %d rollouts. To go on, raise max_rollouts.", played
                    )
                    return found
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
                    failed = f"{len(errors)} forks of {episode!r} failed."
                    raise InfraError(f"{failed} The last: {errors[-1]} {HOW_TO_IGNORE}")


def _stored(episode: Episode, out: Path) -> tuple[Path, Chances | None]:
    """The folder of the episode's own file, if that is below `out`, with the chances that it has."""
    path = episode_path(out, episode.task_id, episode.sample)
    for file in (file for file in episode_files(out) if file.name == path.name):
        if digest_of(stored := read_episode(file)) == digest_of(episode):
            return file.parent, stored.chances
    if path.exists():
        raise UsageError(f"{path} is another episode, which would be lost. Pass another `out`.")
    return out, None


def _counts(earlier: Chances | None, made_by: str, steps: int) -> NDArray[np.int64]:
    """The tries and the successes at each step."""
    if earlier and earlier.made_by == made_by:
        return np.array([(step.tries, step.successes) for step in earlier.steps]).T
    if earlier:
        _log.warning("This replaces what another policy, env or task showed: %s", plain(earlier.finding))
    return np.zeros((2, steps), np.int64)
