"""What a page is about: its episodes, by where they came from, each under an id that stays."""

import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness_gym.evaluation.groups import Group, natural
from harness_gym.evaluation.summary import Summary
from harness_gym.evaluation.viewer.stages import by_stage


@dataclass(frozen=True)
class Source:
    """A row of the scores, or a trainer. Only the first has a `group`."""

    id: str
    name: str
    episodes: Sequence[Summary]
    group: Group | None = None


@dataclass
class Contents:
    title: str
    root: Path | None
    groups: Sequence[Group]
    unscored: Sequence[Summary]
    ks: Sequence[int]

    @functools.cached_property
    def sources(self) -> list[Source]:
        return [*self._scored(), *self._unscored()]

    @functools.cached_property
    def ids(self) -> dict[Summary, str]:
        """Of every episode, in the order of the list. They do not move as a run grows."""
        names = {e: self._name(source, e) for source in self.sources for e in source.episodes}
        return dict(zip(names, _ids(names.values()), strict=True))

    def _scored(self) -> Iterable[Source]:
        named = by_stage(self.groups, self.root)
        harnesses = Counter(suite for suite, _ in {(group.suite, group.harness) for group in named.values()})
        ids = _ids((group.model, group.suite, group.harness) for group in named)
        for id, group in zip(ids, named.values(), strict=True):
            parts = (
                group.model,
                group.harness * (harnesses[group.suite] > 1),
                group.suite * (len(harnesses) > 1),
            )
            yield Source(id, " · ".join(filter(None, parts)), group.episodes, group)

    def _unscored(self) -> Iterable[Source]:
        trainers: dict[tuple[str, str], list[Summary]] = {}
        for episode in self.unscored:
            assert episode.training
            trainers.setdefault((self._trainer(episode), episode.training.stage), []).append(episode)
        stages = Counter(stage for _, stage in trainers)
        keys = sorted(trainers, key=lambda key: natural(key[0]))
        for id, (where, stage) in zip(_ids(keys), keys, strict=True):
            name = f"{stage} in {where}" if stages[stage] > 1 and where else stage
            yield Source(id, name, sorted(trainers[where, stage], key=_in_batches))

    def _trainer(self, episode: Summary) -> str:
        """Its folder, without the `episodes/batch-0001` below that."""
        if not (self.root and episode.file):
            return episode.origin.policy
        folders = episode.file.parts[len(self.root.parts) : -1]
        own = itertools.dropwhile(lambda name: name.startswith("batch-"), reversed(folders))
        return "/".join(reversed(list(own))).removesuffix("episodes").rstrip("/")

    def _name(self, source: Source, episode: Summary) -> object:
        if self.root and episode.file:
            return episode.file.parts[len(self.root.parts) :]
        return source.id, _in_batches(episode), episode.task[1]


def _in_batches(episode: Summary) -> tuple[object, ...]:
    batch = (episode.training.batch, episode.training.purpose) if episode.training else ()
    return *batch, natural(episode.task[0]), episode.sample


def _ids(names: Iterable[object]) -> list[str]:
    """Equal names are told apart by their order."""
    seen: Counter[object] = Counter()
    ids = []
    for name in map(ascii, names):
        ids.append(hashlib.sha256(f"{name}{seen[name]}".encode()).hexdigest()[:12])
        seen[name] += 1
    return ids
