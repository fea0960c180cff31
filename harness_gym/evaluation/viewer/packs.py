"""Episodes as gzipped JSON, which the browser unpacks only to show or to search them.

A pack holds the distinct pieces of some episodes' markup, and for each episode the places of its own. An
episode's pictures are a pack apart, so that a search need not unpack them.
"""

import gzip
import hashlib
import json
from bisect import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from harness_gym.episodes import Episode
from harness_gym.episodes.analysis.screens import screens_of
from harness_gym.episodes.analysis.steps import steps_of
from harness_gym.episodes.display.pictures import thumbnails
from harness_gym.evaluation.summary import Summary

PACK_SIZE = 32
MAX_SCREENSHOTS = 1500
"""In a single file."""


class Place(NamedTuple):
    pack: str
    place: int


class Packer:
    """A pack is named after what it holds, so a name never stands for anything else."""

    def __init__(self) -> None:
        self.packs: dict[str, bytes] = {}
        self.places: dict[Summary, Place] = {}
        self._pieces: dict[str, int] = {}
        self._waiting: dict[Summary, list[int]] = {}

    def add(self, episode: Summary, markup: Iterable[str]) -> None:
        self._waiting[episode] = [self._pieces.setdefault(piece, len(self._pieces)) for piece in markup]
        if len(self._waiting) == PACK_SIZE:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            pack = _packed({"pieces": list(self._pieces), "episodes": list(self._waiting.values())})
            name = hashlib.sha256(pack).hexdigest()[:12]
            self.packs[name] = pack
            self.places |= {episode: Place(name, place) for place, episode in enumerate(self._waiting)}
            self._pieces, self._waiting = {}, {}

    def keep_only(self, episodes: Iterable[Summary]) -> None:
        self.places = {episode: self.places[episode] for episode in episodes}
        self.packs = {name: self.packs[name] for name, _ in self.places.values()}


def packed_pictures(episode: Episode, most: int) -> bytes:
    return _packed(thumbnails(screens_of(steps_of(episode.calls)), most))


def screenshots_allowed(counts: Sequence[int]) -> list[int]:
    """How many each episode may show: the same cap for all, and when even one each is too many, the first."""
    caps = range(2, min(max(counts, default=0), MAX_SCREENSHOTS) + 1)
    cap = 1 + bisect(caps, MAX_SCREENSHOTS, key=lambda cap: sum(min(count, cap) for count in counts))
    left, allowed = MAX_SCREENSHOTS, []
    for count in counts:
        allowed.append(min(count, cap, left))
        left -= allowed[-1]
    return allowed


def _packed(value: object) -> bytes:
    return gzip.compress(json.dumps(value).encode(), compresslevel=5, mtime=0)
