"""A stored episode is reused only if nothing that made it has changed."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from harness_gym.console import plain
from harness_gym.envs.recording import metadata_of, shaping_wrappers
from harness_gym.episodes import (
    DamagedEpisodeError,
    Episode,
    Origin,
    episode_path,
    read_episode,
    save_episode,
)
from harness_gym.episodes.files import OUTDATED, episode_files, read_each
from harness_gym.errors import UsageError
from harness_gym.rollouts.digests import Digester
from harness_gym.rollouts.jobs import Job
from harness_gym.rollouts.player import Player
from harness_gym.sandbox.container import Build, to_container
from harness_gym.sandbox.custom import CustomSandbox, fingerprint
from harness_gym.tasks import Task, task_hash

_OF_A_TASK = (
    "verify",
    "verify_time_limit",
    "max_steps",
    "state",
    "tools",
    "mcp",
    "site",
    "follow_ups",
    "image",
)
_LIMITS = "image", "cpus", "memory_mb", "disk_mb", "storage_mb", "processes"
_UNREADABLE = {"task_hash": "the task", "home": "the home", "config": "config"}

_log = logging.getLogger("harness_gym")


class OtherRunError(UsageError):
    """A folder's episodes were played by another policy, or with other settings."""


class Reuse:
    """Of one rollout into one folder. Make it before anything is played, and close it afterwards."""

    def __init__(self, folder: Path, tasks: Sequence[Task], players: Sequence[Player], seed: int) -> None:
        self._folder, self._tasks, self._digest = folder, tasks, Digester()
        self._of_player = {player: self._digests(_makers_in(player) | {"seed": seed}) for player in players}
        scripted = isinstance(players[0].policy, str)
        self._of_task = {
            task.id: self._digests(_makers_of(task) | {"solution": task.solution if scripted else None})
            for task in tasks
        }

    def close(self) -> None:
        self._digest.forgive_drift()

    def origin(self, task: Task, player: Player) -> Origin:
        return self._stamped(player.origin(task), task.id, player)

    def stamped(self, episode: Episode, player: Player) -> Episode:
        return replace(episode, origin=self._stamped(episode.origin, episode.task_id, player))

    def stored(self, jobs: Sequence[Job], tasks_may_change: bool) -> Iterator[tuple[Job, Episode]]:
        """Those that still stand. Episodes from before an edit are set aside; another run's are refused."""
        wanted, outdated, unchecked = set(jobs), [], 0
        for job in itertools.chain(jobs, self._further_samples(jobs)):
            episode = _read(path := self._path(job))
            if not episode or not episode.valid:
                continue
            then = episode.origin
            now = min(self._origins(job.task), key=lambda now: (now != then, len(_changes(then, now))))
            changes = _changes(then, now)
            steps = {"max_steps": now.settings["max_steps"]}
            edited = replace(then, task_hash=now.task_hash, settings={**then.settings, **steps})
            if now != (edited if tasks_may_change else then):
                raise OtherRunError(
                    f"{self._folder} holds episodes of another run (for {job.task.id!r}, "
                    f"{'; '.join(changes)}). Set that back, or pass another `out`."
                )
            if changes:
                outdated.append((path, then, changes))
            elif job in wanted:
                unchecked += not then.digests
                yield job, self._relabelled(episode, job.task)
        _set_aside(outdated)
        yield from self._brought_back(jobs)
        if unchecked:
            _log.warning(
                "Reusing %d episodes in %s that have no digests of their code. If you have edited a "
                "verifier, a tool or the policy since, pass another `out`.",
                unchecked,
                plain(str(self._folder)),
            )

    def _further_samples(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Of an earlier rollout that took more. A report of the folder would count them."""
        for last in {job.task: job for job in jobs}.values():
            further = (replace(last, sample=sample) for sample in itertools.count(last.sample + 1))
            yield from itertools.takewhile(lambda job: self._path(job).exists(), further)

    def _brought_back(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Episode]]:
        """Those that were set aside for an edit that has been undone."""
        for job in jobs if (self._folder / OUTDATED).exists() else ():
            path = self._path(job)
            for origin in () if path.exists() else self._origins(job.task):
                if episode := _read(aside := _aside(path, origin)):
                    aside.replace(path)
                    yield job, self._relabelled(episode, job.task)
                    break

    def _relabelled(self, episode: Episode, task: Task) -> Episode:
        """New metadata changes nothing that was played, but reports sort by it."""
        if episode.metadata != (metadata := metadata_of(task)):
            save_episode(episode := replace(episode, metadata=metadata), self._folder)
        return episode

    def _origins(self, task: Task) -> list[Origin]:
        return [self.origin(task, player) for player in self._unlike_players]

    @cached_property
    def _unlike_players(self) -> list[Player]:
        unlike = {repr((p.origin(self._tasks[0]), digests)): p for p, digests in self._of_player.items()}
        return list(unlike.values())

    def _stamped(self, origin: Origin, task_id: str, player: Player) -> Origin:
        return replace(origin, digests=self._of_task[task_id] | self._of_player[player])

    def _digests(self, makers: Mapping[str, object]) -> dict[str, str]:
        return _digests(makers, self._digest)

    def _path(self, job: Job) -> Path:
        return episode_path(self._folder, job.task.id, job.sample)


def tasks_digest(tasks: Iterable[Task]) -> str:
    """Tells whether a score on these tasks still stands."""
    digest = Digester()
    return digest({task.id: [task_hash(task), _digests(_makers_of(task), digest)] for task in tasks})


@contextmanager
def while_training(tasks: Iterable[Task]) -> Iterator[None]:
    """These tasks may share a counter or a cache with those that are played meanwhile. That is no edit."""
    digest = Digester()
    for task in tasks:
        _digests(_makers_of(task), digest)
    try:
        yield
    finally:
        digest.forgive_drift()


def set_aside_edited(tasks: Iterable[Task], folders: Iterable[Path]) -> None:
    """For episodes that no rollout will look at, but a report of their folder would count."""
    by_id, digest = {task.id: task for task in tasks}, Digester()
    digests_of = cache(lambda id: _digests(_makers_of(by_id[id]), digest))
    outdated = []
    for path, episode in read_each(file for folder in folders for file in episode_files(folder)):
        then, task = episode.origin, by_id.get(episode.task_id)
        is_same_task = task and then.task_hash == task_hash(task)
        if is_same_task and (changes := _changes(then, _with_task(then, digests_of(episode.task_id)))):
            outdated.append((path, then, changes))
    _set_aside(outdated)


def _with_task(origin: Origin, digests: Mapping[str, str]) -> Origin:
    others = {name: digest for name, digest in origin.digests.items() if name not in _OF_A_TASK}
    return replace(origin, digests={**others, **digests})


def set_aside_all_but(tasks: Iterable[Task], folder: Path) -> None:
    """Leave in and below the folder only episodes of these tasks, as they are now."""
    digest, outdated = Digester(), []
    current = {task.id: (task_hash(task), _digests(_makers_of(task), digest)) for task in tasks}
    for path, episode in read_each(episode_files(folder)):
        then = episode.origin
        hashed, digests = current.get(episode.task_id, ("", None))
        now = replace(then if digests is None else _with_task(then, digests), task_hash=hashed)
        if changes := _changes(then, now):
            outdated.append((path, then, changes))
    _set_aside(outdated)


def _makers_of(task: Task) -> dict[str, object]:
    """What `task_hash` leaves out. Of servers only functions count, since a URL's port may differ by run."""
    functions = {name: tools for name, tools in task.servers.items() if isinstance(tools, Sequence)}
    build = to_container(task.image).image if task.image else None
    dockerfile = build.context / build.dockerfile if isinstance(build, Build) else None
    return {name: getattr(task, name) for name in _OF_A_TASK} | {
        "tools": list(task.tools) or None,
        "mcp": {name: list(functions[name]) for name in functions if name in task.mcp} or None,
        "follow_ups": task.follow_ups if callable(task.follow_ups) else None,
        "image": dockerfile.read_bytes() if dockerfile and dockerfile.is_file() else None,
    }


def _makers_in(player: Player) -> dict[str, object]:
    backend: Any = player.core.harness.backend
    # Defaults are left out, so that a run may go on in another back end.
    limits = {
        field.name: getattr(backend, field.name)
        for field in (dataclasses.fields(backend) if dataclasses.is_dataclass(backend) else ())
        if field.name in _LIMITS and getattr(backend, field.name) != field.default
    }
    return {
        "policy": player.policy,
        "base_url": getattr(player.policy, "base_url", None),
        "wrappers": shaping_wrappers(player.env) or None,
        "sandbox": fingerprint(backend) if isinstance(backend, CustomSandbox) else limits or None,
        "harness": type(player.core.harness),
        "registration": player.core.harness.registration,
    }


def _digests(makers: Mapping[str, object], digest: Digester) -> dict[str, str]:
    return {name: digest(maker) for name, maker in makers.items() if maker is not None}


def _changes(then: Origin, now: Origin) -> list[str]:
    """Each in a few words, and none that only follows from another."""
    before, after = _flat(then), _flat(now)
    changes = {
        name: f"{_UNREADABLE[name]} changed"
        if name in _UNREADABLE
        else f"{name} was {before.get(name)!r}, is {after.get(name)!r}"
        for name in before | after
        if before.get(name) != after.get(name)
    }
    for name in {**then.digests, **now.digests} if then.digests else ():
        if then.digests.get(name) != now.digests.get(name):
            changes.setdefault(name, f"{name} changed")
    if "home" in changes:
        changes.pop("profile", None)
    if changes.get("policy") == "policy changed" and changes.keys() & {
        "base_url",
        "temperature",
        "max_tokens",
    }:
        del changes["policy"]
    return list(changes.values())


def _flat(origin: Origin) -> dict[str, object]:
    compared = (field.name for field in dataclasses.fields(origin) if field.compare)
    return {**{name: getattr(origin, name) for name in compared if name != "settings"}, **origin.settings}


def _set_aside(outdated: Sequence[tuple[Path, Origin, list[str]]]) -> None:
    for path, origin, _ in outdated:
        aside = _aside(path, origin)
        aside.parent.mkdir(parents=True, exist_ok=True)
        path.replace(aside)
    for folder in dict.fromkeys(path.parent for path, _, _ in outdated):
        reasons = [changes for path, _, changes in outdated if path.parent == folder]
        _log.warning(
            "Not reusing %d episodes: %s. They are kept in %s",
            len(reasons),
            "; ".join(dict.fromkeys(itertools.chain(*reasons))),
            plain(str(folder / OUTDATED)),
        )


def _aside(path: Path, origin: Origin) -> Path:
    return path.parent / OUTDATED / Digester()(_flat(origin) | {"digests": dict(origin.digests)}) / path.name


def _read(path: Path) -> Episode | None:
    try:
        return read_episode(path) if path.exists() else None
    except DamagedEpisodeError:
        kept = path.replace(path.with_name(f"{path.name}.damaged"))
        _log.warning("An episode's file is damaged, so it is played again. The file is now %s", kept)
        return None
