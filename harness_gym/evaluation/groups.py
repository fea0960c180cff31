"""Episodes sorted into the rows of a table."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness_gym.episodes import Origin
from harness_gym.episodes.atif.trial import trial_of
from harness_gym.evaluation.eval_json import Cell, read_cell
from harness_gym.evaluation.summary import Summary, TaskKey


@dataclass(eq=False)
class Group:
    """One model in one harness on one suite. `origin` is that of its first episode."""

    model: str
    suite: str
    origin: Origin
    cell: Cell | None = None
    episodes: list[Summary] = field(default_factory=list)

    @property
    def harness(self) -> str:
        return f"{self.origin.harness} {self.origin.harness_version} ({self.origin.profile})"

    @property
    def place(self) -> str:
        return self.harness + (f" on {self.suite}" if self.suite else "")

    @functools.cached_property
    def tasks(self) -> dict[TaskKey, list[Summary]]:
        """The valid episodes of each task that has any."""
        tasks: dict[TaskKey, list[Summary]] = {}
        for episode in self.episodes:
            if episode.valid:
                tasks.setdefault(episode.task, []).append(episode)
        return tasks

    @functools.cached_property
    def settings(self) -> dict[str, set[str]]:
        """Every value that each setting has in its episodes."""
        settings = {"judge": {str(self.cell.judge)}} if self.cell else {}
        for episode in self.episodes:
            for key, value in episode.origin.settings.items():
                settings.setdefault(key, set()).add(str(value))
        return settings


def gather(episodes: Iterable[tuple[Summary, str, Cell | None]]) -> list[Group]:
    """Each episode comes with the name of its suite, and its cell."""
    groups: dict[tuple[object, ...], Group] = {}
    for episode, suite, cell in episodes:
        origin = episode.origin
        model = cell.model if cell else origin.model
        group = Group(model, suite, origin, cell)
        group = groups.setdefault((model, suite, group.harness, cell and cell.order), group)
        group.episodes.append(episode)
    for group in groups.values():
        group.episodes.sort(key=lambda episode: (natural(episode.task[0]), episode.sample))
    return list(groups.values())


def gather_folder(root: Path, episodes: Iterable[Summary]) -> list[Group]:
    """Of episodes that were read from files below `root`."""
    cell_of = functools.cache(read_cell)

    def labelled(episode: Summary) -> tuple[Summary, str, Cell | None]:
        assert episode.file
        cell = cell_of(episode.file.parent)
        return episode, cell.suite if cell else _suite(root, episode.file, episode.origin), cell

    return sorted(
        gather(map(labelled, episodes)),
        key=lambda g: (g.cell.order if g.cell else 0, natural(g.suite), natural(g.model), g.harness),
    )


def pairs(groups: Sequence[Group]) -> Iterator[tuple[Group, Group]]:
    """Each group, after the first and the latest before it that played some of its tasks in its harness.

    Likewise after those in which its model played with another home.
    """
    for place, group in enumerate(groups):
        earlier = [other for other in groups[:place] if _share_tasks(other, group)]
        same_harness = [other for other in earlier if other.harness == group.harness]
        other_homes = [other for other in earlier if _differ_in_home(other, group)]
        for others in same_harness, other_homes:
            for other in dict.fromkeys(others[:1] + others[-1:]):
                yield (group, other) if _is_later_version(other, group) else (other, group)


def _is_later_version(a: Group, b: Group) -> bool:
    """The names of folders need not follow the order of training. An evaluation has the user's order."""
    first, second = a.origin.policy_version, b.origin.policy_version
    is_one_policy = a.origin.policy == b.origin.policy and not (a.cell or b.cell)
    return is_one_policy and isinstance(first, int) and isinstance(second, int) and first > second


def _share_tasks(a: Group, b: Group) -> bool:
    other_suite = a.cell and b.cell and a.suite != b.suite
    return not other_suite and not a.tasks.keys().isdisjoint(b.tasks)


def _differ_in_home(a: Group, b: Group) -> bool:
    """And in nothing else: they are two versions of one agent."""
    then, now = ((g.model, g.origin.harness, g.origin.harness_version) for g in (a, b))
    return then == now and a.harness != b.harness and all("home" in g.origin.settings for g in (a, b))


def _suite(root: Path, file: Path, origin: Origin) -> str:
    """An episode does not know its suite, so its folder stands in. Training has one for each version."""
    folder = (trial_of(file) or file.absolute()).parent
    if folder.name == str(origin.policy_version):
        folder = folder.parent
    return (
        str(folder.relative_to(root.absolute()))
        if root.absolute() in folder.parents
        else folder.resolve().name
    )


def natural(text: str) -> list[tuple[int, str]]:
    return [(len(part) if i % 2 else 0, part) for i, part in enumerate(re.split(r"([0-9]+)", text))]
