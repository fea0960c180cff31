"""The episodes below a folder, whose files may come, change and go while a run goes on."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from harness_gym.console import plain, progress
from harness_gym.episodes import DamagedEpisodeError, Episode, read_episode
from harness_gym.episodes.atif.trial import RESULT, TRAJECTORY, trial_of
from harness_gym.episodes.files import episode_files
from harness_gym.episodes.paths import ATIF_SUFFIX
from harness_gym.episodes.schema import digest_of
from harness_gym.evaluation.groups import Group, gather_folder
from harness_gym.evaluation.summary import Summary

Stamp: TypeAlias = tuple[int, ...]

_log = logging.getLogger("harness_gym")


def stamp_of(file: Path) -> Stamp:
    """It changes when the file does, and is empty if there is none."""
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return ()


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.episodes: dict[Path, Summary] = {}
        self._stamps: dict[Path, Stamp] = {}
        self._digests: set[str] = set()
        self._tries: dict[tuple[str, ...], dict[Path, int]] = {}

    def read(self, each: Callable[[Summary, Episode], None] = lambda *_: None) -> None:
        """Forget the files that are gone, and read those that are new or have changed."""
        stamps = {file: _stamp_with_trial(file) for file in episode_files(self.root)}
        for file in [file for file, stamp in self._stamps.items() if stamps.get(file) != stamp]:
            del self._stamps[file]
            self.episodes.pop(file, None)
        fresh = [file for file in stamps if file not in self._stamps]
        if not fresh:
            return
        with progress("Reading episodes", len(fresh)) as advance:
            for file in fresh:
                if episode := self._episode_in(file):
                    self.episodes[file] = Summary.of(episode, file)
                    each(self.episodes[file], episode)
                self._stamps[file] = stamps[file]
                advance(1)

    def grouped(self) -> tuple[list[Group], list[Summary]]:
        """The rows of the tables, and the episodes that count in none."""
        episodes = self.episodes.values()
        unscored = [episode for episode in episodes if not episode.is_scored]
        return gather_folder(self.root, (episode for episode in episodes if episode.is_scored)), unscored

    def _episode_in(self, file: Path) -> Episode | None:
        """None for a damaged file, and for the export of an episode that is there itself."""
        try:
            episode = read_episode(file)
        except DamagedEpisodeError as error:
            if file.exists():
                _log.warning("Left out: %s", plain(str(error)))
            return None
        if not file.name.lower().endswith(ATIF_SUFFIX):
            self._digests.add(digest_of(episode))
        elif digest_of(episode) in self._digests:
            return None
        if file.name.lower() != TRAJECTORY:
            return episode
        # Harbor does not number its tries. A trial names its task only once it has a result.
        tries = self._tries.setdefault((episode.task_id, episode.origin.harness, episode.origin.policy), {})
        return replace(episode, sample=tries.setdefault(file, len(tries)))


def _stamp_with_trial(file: Path) -> Stamp:
    trial = trial_of(file) if file.name.lower() == TRAJECTORY else None
    return stamp_of(file) + (stamp_of(trial / RESULT) if trial else ())
