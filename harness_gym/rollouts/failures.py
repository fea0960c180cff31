"""Failed episodes as new tasks, which start in the state that the mistake left."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from harness_gym.console import plain, progress
from harness_gym.episodes import Episode
from harness_gym.episodes.analysis.steps import steps_of
from harness_gym.episodes.analysis.tool_calls import ToolCallReader
from harness_gym.errors import InfraError, UsageError, unknown
from harness_gym.messages import Action
from harness_gym.pool import Env, Pool
from harness_gym.rollouts.forks import check_forkable, forked_task, replies_of, task_of
from harness_gym.rollouts.player import Player, players_in, side_by_side
from harness_gym.tasks import Task, TaskSource, load_tasks
from harness_gym.tasks.replay import ReplayError
from harness_gym.verdict import Verdict

Where: TypeAlias = Callable[[Episode], int | None]

_log = logging.getLogger("harness_gym")


def from_failures(
    env_or_pool: Env | Pool,
    episodes: Iterable[Episode],
    *,
    tasks: TaskSource | None = None,
    at: Literal["end", "first_error"] | Where = "end",
    ignore: str | None = None,
    on_skip: Callable[[Episode, str], object] | None = None,
) -> list[Task]:
    """A task for each failed episode, whose `reset` replays the episode up to and including its mistake.

    Each is tried here first. It is kept if the tools give the recorded results, the rest of the episode gets
    the recorded verdict, and the task is not solved already. It keeps its solution if that still works.

    Args:
        tasks: Those of the episodes. By default the env's.
        at: Where a task starts: "end" is before the last reply, and "first_error" after the first tool call
            that failed. Or a function from an episode to a step, or to None to leave it out.
        ignore: A regular expression for what may differ in the tools' results, besides
            times and the names of new commits, processes and temporary files.
        on_skip: Gets each failure that gave no task, and the reason. By default a warning counts them.
    """
    if not callable(at) and at not in _PLACES:
        raise unknown("place to start at", at, _PLACES)
    players = players_in(env_or_pool, "solution")
    originals = players[0].tasks if tasks is None else load_tasks(tasks)
    trials: dict[str, _Trial] = {}
    skipped: list[tuple[Episode, str]] = []
    for episode in [episodes] if isinstance(episodes, Episode) else episodes:
        check_forkable(episode, ignore)
        if not episode.valid or episode.verdict.success:
            continue
        step = at(episode) if callable(at) else _PLACES[at](episode)
        if step is None:
            skipped.append((episode, "no step to start at"))
            continue
        task = forked_task(task_of(episode, originals), episode, step, ignore)
        if not any(player.core.can_start(task) for player in players):
            origin = episode.origin
            raise UsageError(f"{episode!r} needs an env of {origin.harness} in the {origin.profile} profile.")
        if task.id in trials:
            skipped.append((episode, "the same start as another"))
        trials.setdefault(task.id, _Trial(episode, step, task))

    _run(list(trials.values()), players)
    skipped += [(trial.episode, trial.objection) for trial in trials.values() if trial.objection]
    if on_skip:
        for episode, reason in skipped:
            on_skip(episode, reason)
    elif skipped:
        counts = ", ".join(f"{reason} ({n})" for reason, n in Counter(r for _, r in skipped).most_common())
        _log.warning("Some failures gave no task: %s. To see which, pass on_skip=print.", counts)
    return [trial.task for trial in trials.values() if not trial.objection]


def _end(episode: Episode) -> int | None:
    step = max((i for i, call in enumerate(episode.calls) if call.kind == "main"), default=0)
    has_acted = any("tool_calls" in reply.message for reply in replies_of(episode)[:step])
    return step if has_acted and episode.outcome != "context_limit" else None


def _first_error(episode: Episode) -> int | None:
    reader, steps = ToolCallReader(episode), steps_of(episode.calls)[:-1]
    failed = (i for i, step in enumerate(steps) for use in step.uses if reader.read(step, use).failed)
    return next((i + 1 for i in failed), None)


_PLACES: dict[str, Where] = {"end": _end, "first_error": _first_error}


@dataclass
class _Trial:
    episode: Episode
    step: int
    task: Task
    objection: str | None = None

    def run(self, player: Player) -> None:
        try:
            self.objection = self._objection(player)
            if (
                self.task.solution is not None
                and not self.objection
                and not self._is_solved_by_solution(player)
            ):
                self.task = replace(self.task, solution=None)
        except InfraError as error:
            _log.info("%s", plain(str(error)))
            self.objection = "the replay differs" if isinstance(error, ReplayError) else "an infra error"

    def _objection(self, player: Player) -> str | None:
        rest = replies_of(self.episode)[self.step :]
        # The other endings would have to be waited for, or wreck the sandbox.
        repeats = self.episode.outcome in ("finished", "step_limit")
        if repeats and self._verdict(player, rest) != self.episode.verdict:
            return "the verdict differs"
        changes_more = not repeats or any("tool_calls" in reply.message for reply in rest)
        return "solved already" if changes_more and self._verdict(player, []).success else None

    def _is_solved_by_solution(self, player: Player) -> bool:
        try:
            return self._verdict(player, player.core.solution(self.task), solution=True).success
        except UsageError:  # It is not for this harness.
            return False

    def _verdict(self, player: Player, actions: Sequence[Action], solution: bool = False) -> Verdict:
        """It plays inside the wrappers, which must neither record this nor change it."""
        _, info = player.use(player.core.reset, options={"task": self.task, "solution": solution})
        for action in actions:
            if "outcome" not in info:
                info = player.use(player.core.step, action)[-1]
        info = player.use(player.core.finish)[-1]
        if not info["valid"]:
            raise InfraError(info["error"])
        return Verdict(info["is_success"], info["score"], info["checks"])


def _run(trials: list[_Trial], players: list[Player]) -> None:
    claimed: dict[str, Player] = {}
    with progress("Replays", len(trials)) as advance:

        def work(player: Player) -> None:
            for trial in trials:
                if player.core.can_start(trial.task) and claimed.setdefault(trial.task.id, player) is player:
                    trial.run(player)
                    advance(1)
            player.leave()

        side_by_side(work, players)
