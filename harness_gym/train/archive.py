"""The episodes that a trainer has played, on the disk and within a budget. Nothing here loads torch."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from harness_gym import ranks
from harness_gym.console import say_once
from harness_gym.episodes import Episode, Training, save_episode
from harness_gym.episodes.files import SUFFIX
from harness_gym.errors import UsageError

_FOLDER = re.compile(r"batch-(\d+)(-validation)?")


class _Batch(NamedTuple):
    number: int
    is_validation: bool

    def __str__(self) -> str:
        return f"batch-{self.number:04}" + "-validation" * self.is_validation


@dataclass
class Archive:
    """Past the budget, every batch keeps equally many groups. Only its last one is ever split.

    Which ones go is drawn from their names alone, so the rest is a fair sample whatever they hold.
    """

    out: Path | None
    stage: str
    megabytes: float

    def keep(
        self,
        number: int,
        episodes: Sequence[Episode],
        advantages: Mapping[int, Sequence[float | None]],
        purpose: Literal["update", "validation"] = "update",
    ) -> None:
        """They replace what an earlier try at the run left from here on. `advantages` go by `id(episode)`."""
        if self.out is None or not ranks.is_main():
            return
        batch = _Batch(number, purpose == "validation")
        place = Training(stage=self.stage, batch=number, purpose=purpose, played=len(episodes))
        try:
            names = set()
            for episode in episodes if self.megabytes else ():
                training = replace(place, advantages=tuple(advantages.get(id(episode), ())))
                names.add(save_episode(replace(episode, training=training), self._folder(batch)).name)
            self._files[batch] = self._listed(batch)
            self._remove(batch, [name for name in self._files[batch] if name not in names])
            for later in [each for each in self._files if each > batch and not batch.is_validation]:
                self._remove(later, list(self._files[later]))
            if self.megabytes:
                self._fit()
        except OSError as error:
            raise UsageError(
                f"Cannot keep episodes in {self.out / 'episodes'}: {error.strerror}. Mend that, or lower "
                "episodes_mb, and run again."
            ) from None

    @cached_property
    def _files(self) -> dict[_Batch, dict[str, int]]:
        found = (_FOLDER.fullmatch(path.name) for path in self.out.glob("episodes/*/")) if self.out else ()
        batches = (_Batch(int(match[1]), bool(match[2])) for match in found if match)
        return {batch: sizes for batch in batches if (sizes := self._listed(batch))}

    def _folder(self, batch: _Batch) -> Path:
        assert self.out
        return self.out / "episodes" / str(batch)

    def _listed(self, batch: _Batch) -> dict[str, int]:
        """The size of each file, from the last to go to the first."""

        def place(name: str) -> tuple[bytes, int, str]:
            return hashlib.sha256(os.fsencode(f"{batch}{_task(name)}")).digest(), len(name), name

        sizes = {path.name: path.stat().st_size for path in self._folder(batch).glob(f"[!.]*{SUFFIX}")}
        return {name: sizes[name] for name in sorted(sizes, key=place)}

    def _fit(self) -> None:
        def fullness(batch: _Batch) -> tuple[int, int, int]:
            """Once each batch is down to one episode, every second batch goes, and so on."""
            groups = len(set(map(_task, self._files[batch])))
            return groups, len(self._files[batch]) * (groups == 1), -(batch.number & -batch.number)

        excess = sum(sum(sizes.values()) for sizes in self._files.values()) - self.megabytes * 1e6
        if excess <= 0:
            return
        say_once(f"Episodes now fill episodes_mb = {self.megabytes:g}, so each batch keeps a sample.")
        ranking = {batch: fullness(batch) for batch in self._files}
        while excess > 0:
            sizes = self._files[fullest := max(ranking, key=ranking.__getitem__)]
            *others, last = sizes
            group = [name for name in others if _task(name) == _task(last)]
            names = [last] if group == others else [*group, last]
            excess -= sum(sizes[name] for name in names)
            self._remove(fullest, names)
            del ranking[fullest]
            if sizes:
                ranking[fullest] = fullness(fullest)

    def _remove(self, batch: _Batch, names: Sequence[str]) -> None:
        for name in names:
            (self._folder(batch) / name).unlink(missing_ok=True)
            del self._files[batch][name]
        if not self._files[batch]:
            del self._files[batch]
            with suppress(OSError):  # Whatever else it holds is not ours.
                self._folder(batch).rmdir()


def _task(name: str) -> str:
    """What the files of one task share."""
    return name.removesuffix(SUFFIX).rpartition(".")[0]
