"""Opening an env in the middle of a recorded episode."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gymnasium as gym

from harness_gym.envs.recording import core_of
from harness_gym.episodes import Episode
from harness_gym.episodes.analysis.steps import steps_of
from harness_gym.errors import InfraError, UsageError
from harness_gym.messages import Observation, Reply, text_of
from harness_gym.pool import Env, Pool, envs_of
from harness_gym.rollouts.jobs import Fork
from harness_gym.rollouts.replaying import Retracing
from harness_gym.tasks import Task, TaskSource, load_tasks, task_hash
from harness_gym.tasks.registry import SPLITS, SUITES
from harness_gym.tasks.replay import HOW_TO_IGNORE, Move, ReplayError, Start, results_in
from harness_gym.wrappers.base import Wrapper

_BUNDLED_ID = re.compile(rf"((?:{'|'.join(SUITES)})/[\w-]+)/({'|'.join(SPLITS)})(-\d+)?")


def fork(
    episode: Episode,
    step: int,
    *,
    env: Env | Pool | None = None,
    tasks: TaskSource | None = None,
    ignore: str | None = None,
    **arguments: Any,
) -> Any:
    """An env in which every `reset` replays the episode, and returns the observation of `calls[step]`.

    It has the episode's harness, profile and limits, and the steps that the episode had left.
    `reset` raises `InfraError` if a tool's result is not the recorded one.

    Args:
        step: How many replies to replay. A negative one counts from the end, as an index does.
        env: An env or a pool to play in, with its home, config and wrappers. Closing the fork leaves it open.
        tasks: Where the episode's task is. One of `env` or of a bundled suite is found without it.
        ignore: A regular expression for what may differ in the tools' results, besides times and the names of
            new commits, processes and temporary files.
        arguments: Without `env`, for `gym.make`. With `num_envs` they are for `gym.make_vec`, and a pool is
            returned.
    """
    check_forkable(episode, ignore)
    if env is None:
        task = forked_task(
            task_of(episode, [] if tasks is None else load_tasks(tasks)), episode, step, ignore
        )
        return env_like(episode, task, step % len(episode.calls), **arguments)
    if arguments:
        raise UsageError(
            f"A fork in a live env has that env's settings, so leave out {', '.join(arguments)}."
        )
    task = live_task(env, episode, tasks)
    forked, start = forked_task(task, episode, step, ignore), Fork(episode, step % len(episode.calls), ignore)
    forks = [Forked(each, task, forked, start) for each in envs_of(env) if start.fits(core_of(each, "fork"))]
    return Pool(lambda each=each: each for each in forks) if isinstance(env, Pool) else forks[0]


class Forked(Wrapper):
    """The replay goes through the wrappers and has the episode's seed, so their faults come as they did."""

    def __init__(self, env: Env, task: Task, forked: Task, start: Fork) -> None:
        super().__init__(env)
        self.tasks, self._task, self._start = [forked], task, start

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        episode, step, ignore = self._start
        seed, self._core.next_task = seed if episode.seed is None else episode.seed, self._task
        observation, info = self.env.reset(seed=seed, options={**(options or {}), "task": self._task})
        past = Retracing(self._core, episode.calls, step, ignore)
        try:
            while recorded := past.recorded(observation, info):
                observation, _, _, _, info = self.env.step(past.renamed(replace(recorded.reply, tokens=None)))
                if "outcome" in info and not info["valid"]:
                    raise InfraError(info["error"])
        except ReplayError as error:
            self._core.abandon()
            raise ReplayError(f"{error} {HOW_TO_IGNORE}") from None
        return observation, info

    def close(self) -> None:
        self._core.abandon()


def env_like(episode: Episode, task: Task, steps_gone: int = 0, **arguments: Any) -> Any:
    """A new env or pool, with all the settings that an episode records."""
    origin, settings = episode.origin, episode.origin.settings
    specs = [spec for spec in gym.registry.values() if spec.name == origin.harness]
    if not specs:
        raise UsageError(f"No env has the harness {origin.harness!r}. Register it with hg.register_harness.")
    if "home" in settings and "home" not in arguments:
        raise UsageError(f"{episode!r} ran with a home, which episodes do not keep. Pass it as home=.")
    recorded: dict[str, Any] = {
        "profile": None if "home" in arguments else origin.profile,
        "max_steps": float(settings.get("max_steps") or "inf") - steps_gone,
        "context_window": settings["context_window"],
        "time_limit": None if task.time_limit else float(settings.get("time_limit") or "inf"),
    }
    env: Any = (gym.make_vec if "num_envs" in arguments else gym.make)(
        specs[-1].id, tasks=task, **recorded | arguments
    )
    core = getattr(env, "envs", [env])[0].unwrapped
    if "home" in arguments and core.harness.profile != origin.profile:
        env.close()
        raise UsageError(f"{episode!r} ran in {origin.profile}, and this home is {core.harness.profile}.")
    if "config" not in arguments and core.settings["config"] != settings["config"]:
        env.close()
        raise UsageError(f"{episode!r} ran with a config, which episodes do not keep. Pass it as config=.")
    return env


def live_task(env_or_pool: Env | Pool, episode: Episode, tasks: TaskSource | None) -> Task:
    """The episode's task, if these envs can replay it."""
    envs, origin = envs_of(env_or_pool), episode.origin
    if not any(Fork(episode, 0).fits(core_of(env, "A fork")) for env in envs):
        raise UsageError(
            f"{episode!r} ran in {origin.harness} ({origin.profile}). Pass an env of that harness, with the "
            "same profile or home, and the same config."
        )
    return task_of(episode, envs[0].get_wrapper_attr("tasks") if tasks is None else load_tasks(tasks))


def check_forkable(episode: object, ignore: str | None) -> None:
    if not isinstance(episode, Episode):
        raise UsageError(
            f"Pass episodes from hg.rollout or hg.load_episodes, not a {type(episode).__name__}."
        )
    try:
        re.compile("" if ignore is None else ignore)
    except (re.error, TypeError) as error:
        raise UsageError(f"ignore must be a regular expression, but {ignore!r} is none: {error}.") from None


def task_of(episode: Episode, tasks: list[Task]) -> Task:
    """One of these, or else of a bundled suite."""
    task = next(
        (task for task in itertools.chain(tasks, _bundled(episode)) if task.id == episode.task_id), None
    )
    if task is None:
        raise UsageError(
            f"The task of {episode!r} is not at hand. Pass it, or its suite, as tasks= or --tasks."
        )
    if task_hash(task) != episode.origin.task_hash:
        raise UsageError(f"{episode!r} was not played on task {task.id!r} as it is now. Pass the old one.")
    return task


def forked_task(task: Task, episode: Episode, step: int, ignore: str | None) -> Task:
    """The task, with a start at `calls[step]`. Its solution is for the old start, and may no longer work."""
    count = len(episode.calls)
    if not isinstance(step, int) or not -count <= step < count:
        raise UsageError(f"step must be the index of one of the {count} calls of {episode!r}, not {step!r}.")
    step %= count
    moves = [
        Move(reply, after.kind, results_in(after.observation))
        for reply, after in zip(replies_of(episode), episode.calls[1 : step + 1], strict=False)
    ]
    if task._start:
        moves, ignore = [*task._start.moves, *moves], ignore or task._start.ignore
    start = Start(episode.origin.harness, episode.origin.profile, tuple(moves), ignore)
    source = {"task_id": episode.task_id, "sample": episode.sample, "step": step}
    metadata = {**task.metadata, "forked_from": source}
    return replace(task, id=f"{task.id}@{start.digest()}", _start=start, metadata=metadata)


def replies_of(episode: Episode) -> list[Reply]:
    """As the harness got them. Their usage stays, since harnesses compact by it."""
    replies = [replace(call.reply, tokens=None) for call in episode.calls]
    if "ParseToolCalls" in str(episode.origin.settings.get("wrappers")).split(","):
        for i, step in enumerate(steps_of(episode.calls)):
            if step.uses and "tool_calls" not in replies[i].message:
                text = text_of(replies[i].message).partition("<tool_call>")[0].strip() or None
                calls = [use.call for use in step.uses]
                replies[i] = replace(
                    replies[i], message={"role": "assistant", "content": text, "tool_calls": calls}
                )
    return replies


def _bundled(episode: Episode) -> Iterator[Task]:
    if found := _BUNDLED_ID.fullmatch(episode.task_id):
        yield from load_tasks(f"{found[1]}:{found[2]}")
