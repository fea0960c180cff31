"""The episodes below a folder, whose files may come, change and go while a run goes on."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from harness_gym.console import progress
from harness_gym.episodes import Episode
from harness_gym.episodes.atif.trial import RESULT, TRAJECTORY, trial_of
from harness_gym.episodes.files import FolderReader, episode_files
from harness_gym.evaluation.groups import Group, gather_folder
from harness_gym.evaluation.summary import Summary

Stamp: TypeAlias = tuple[int, ...]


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
        self._reader = FolderReader()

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
                if episode := self._reader.read(file):
                    self.episodes[file] = Summary.of(episode, file)
                    each(self.episodes[file], episode)
                self._stamps[file] = stamps[file]
                advance(1)

    def grouped(self) -> tuple[list[Group], list[Summary]]:
        """The rows of the tables, and the episodes that count in none."""
        episodes = self.episodes.values()
        unscored = [episode for episode in episodes if not episode.is_scored]
        return gather_folder(self.root, (episode for episode in episodes if episode.is_scored)), unscored


def _stamp_with_trial(file: Path) -> Stamp:
    trial = trial_of(file) if file.name.lower() == TRAJECTORY else None
    return stamp_of(file) + (stamp_of(trial / RESULT) if trial else ())
