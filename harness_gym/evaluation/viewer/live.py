"""The report of a run that is still going on. It does work only when a page asks."""

import os
import secrets
import threading
from collections.abc import Sequence
from pathlib import Path

from harness_gym.console import plain
from harness_gym.episodes import DamagedEpisodeError, Episode
from harness_gym.episodes.display import fragments
from harness_gym.errors import UsageError
from harness_gym.evaluation.folder import Folder, Stamp, stamp_of
from harness_gym.evaluation.summary import Summary
from harness_gym.evaluation.viewer.contents import Contents
from harness_gym.evaluation.viewer.document import data_of
from harness_gym.evaluation.viewer.index import Json
from harness_gym.evaluation.viewer.packs import Packer, packed_pictures

_RECORDS = {"eval.json", "metrics.jsonl", "run.json", "stage.json"}
"""All that the page reads besides episodes."""


class LiveReport:
    def __init__(self, root: Path, ks: Sequence[int]) -> None:
        self.title, self._ks = root.resolve().name, ks
        self._folder, self._packer, self._lock = Folder(root), Packer(), threading.Lock()
        self._state: object = None
        self._with_pictures: dict[str, Summary] = {}
        self._data = data_of(Contents(self.title, None, [], [], ks), {}) | {"revision": "empty"}

    def data(self) -> Json:
        """As of now. Its `revision` changes when anything else in it does."""
        with self._lock:
            try:
                self._refresh()
            except (UsageError, OSError) as error:  # What was read before stays, and the next look may work.
                problem = plain(str(error))
                if self._data.get("problem") != problem:
                    self._state = None
                    self._data = self._data | {"problem": problem, "revision": secrets.token_hex(8)}
            return self._data

    def pack(self, name: str) -> bytes | None:
        """Pictures would fill the memory, so they are read when their episode is opened, and all of them."""
        if summary := self._with_pictures.get(name):
            try:
                return packed_pictures(summary.episode(), summary.behaviour["images"])
            except DamagedEpisodeError:
                return None
        return self._packer.packs.get(name)

    def _refresh(self) -> None:
        root = self._folder.root
        if not root.exists():
            raise UsageError(f"There is no folder {root} yet. The report starts when a run makes it.")
        self._folder.read(self._pack)
        self._packer.flush()
        state = list(self._folder.episodes.values()), _stamps_of_records(root)
        if state != self._state:
            self._packer.keep_only(self._folder.episodes.values())
            contents = Contents(self.title, root, *self._folder.grouped(), self._ks)
            self._data = data_of(contents, self._packer.places) | {"revision": secrets.token_hex(8)}
            self._with_pictures = {f"pictures-{id}": e for e, id in contents.ids.items()}
            self._state = state

    def _pack(self, summary: Summary, episode: Episode) -> None:
        self._packer.add(summary, fragments(episode, inline_pictures=False))


def _stamps_of_records(root: Path) -> dict[Path, Stamp]:
    paths = (
        Path(folder, name) for folder, _, names in os.walk(root) for name in _RECORDS.intersection(names)
    )
    return {path: stamp_of(path) for path in paths}
