"""Episode files: finding, reading and writing them. docs/reference/formats.md describes the format."""

import fcntl
import gzip
import itertools
import json
import logging
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pydantic

from harness_gym import storage
from harness_gym.console import plain
from harness_gym.episodes.atif.importer import UNWRITTEN, from_atif
from harness_gym.episodes.atif.trial import RESULT, TRAJECTORY, missing_trajectories, trial_of
from harness_gym.episodes.episode import Episode
from harness_gym.episodes.paths import ATIF_SUFFIX, episode_stem, make_folder
from harness_gym.episodes.schema import MISSHAPEN, Body, digest_of, episode_from, fields_of
from harness_gym.episodes.stored_calls import CallWriter, read_calls
from harness_gym.errors import UsageError, problems

VERSION = 4
SUFFIX = ".episode.json.gz"
MAX_BYTES = 512 << 20
OUTDATED = ".outdated"
"""The folder, beside episodes, of those that were made before an edit."""

_CHUNK = 1 << 16
_UNPACKED = SUFFIX.removesuffix(".gz")

_log = logging.getLogger("harness_gym")


def load_episodes(path: str | os.PathLike[str]) -> list[Episode]:
    """The episode in a file, or all those in a folder and the folders below it, by task and sample.

    ATIF trajectories load too. In a folder, a damaged file is left out with a warning.
    """
    path = Path(path).expanduser()
    episodes = [read_episode(path)] if path.is_file() else (e for _, e in read_each(episode_files(path)))
    return sorted(episodes, key=lambda episode: (episode.task_id, episode.sample))


def episode_files(path: Path) -> list[Path]:
    """Our own come first. An unpacked copy of a file that is also there is left out."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UsageError(f"There is no file or folder {path}. Pass the `out` of a rollout.")
    # Hidden files are half written, or copies' metadata, such as macOS leaves.
    files = {file for file in path.rglob("[!.]*") if file.name.lower().endswith((".json", SUFFIX))}
    files = {file for file in files if OUTDATED not in file.relative_to(path).parts}
    ours = {
        file
        for file in files
        if file.name.lower().endswith((SUFFIX, _UNPACKED)) and file.with_name(f"{file.name}.gz") not in files
    }
    atif = {f for f in files if f.name.lower() == TRAJECTORY or f.name.lower().endswith(ATIF_SUFFIX)}
    atif |= missing_trajectories(file for file in files if file.name == RESULT)
    return sorted(ours) + sorted(atif)


def read_each(files: Iterable[Path]) -> Iterator[tuple[Path, Episode]]:
    """One at a time, so that a run need not fit in memory."""
    reader = FolderReader()
    return ((file, episode) for file in files if (episode := reader.read(file)))


class FolderReader:
    """Takes a folder's files in the order of `episode_files`. A file may be read again."""

    def __init__(self) -> None:
        self._digests: set[str] = set()
        self._tries: dict[tuple[str, ...], dict[Path, int]] = {}

    def read(self, file: Path) -> Episode | None:
        """None for a damaged file, and for the export of an episode that is there itself."""
        try:
            episode = read_episode(file)
        except DamagedEpisodeError as error:
            if os.path.lexists(file):  # A run that goes on may have removed it.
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


class DamagedEpisodeError(UsageError):
    """A file that is cut short or garbled."""


def episode_path(folder: Path, task_id: str, sample: int) -> Path:
    return folder / (episode_stem(task_id, sample) + SUFFIX)


def save_episode(episode: Episode, folder: str | os.PathLike[str]) -> Path:
    writer = CallWriter()
    record = {
        **storage.header("episode", VERSION),
        **fields_of(episode),
        "calls": [writer.record(call) for call in episode.calls],
        "parts": writer.parts,
    }
    path = episode_path(make_folder(folder), episode.task_id, episode.sample)
    storage.write_atomically(path, gzip.compress(json.dumps(record, default=int).encode(), compresslevel=6))
    return path


def save_as_next_sample(episode: Episode, folder: Path) -> Path:
    with (make_folder(folder) / ".lock").open("w") as lock:  # Envs and processes may share the folder.
        fcntl.flock(lock, fcntl.LOCK_EX)
        free = next(n for n in itertools.count() if not episode_path(folder, episode.task_id, n).exists())
        return save_episode(replace(episode, sample=free), folder)


def read_episode(path: Path) -> Episode:
    """A Harbor trial counts by its result, also if its agent wrote no trajectory, or half of one."""
    try:
        return _read_episode(path)
    except DamagedEpisodeError as error:
        if path.name != TRAJECTORY or not trial_of(path):
            raise
        episode = _read_episode(path, UNWRITTEN)
        if path.exists():
            _log.warning("Counted without its steps: %s", plain(str(error)))
        return episode


def _read_episode(path: Path, stand_in: Any = None) -> Episode:
    try:
        record = stand_in or _read_json(path)
        if "format" not in record and ("steps" in record or path.name.lower() == TRAJECTORY):
            return from_atif(record, path, _read_json)
        _check_header(record, path)
        Body.model_validate(record)
        return episode_from(record, read_calls(record["calls"], record["parts"]))
    except UsageError:
        raise
    except pydantic.ValidationError as invalid:
        raise _damaged(path, problems(invalid, invalid.title.strip("_"), most=1)) from None
    except (OSError, *MISSHAPEN) as error:
        raise _damaged(path, f"{type(error).__name__}: {error}") from error


def _check_header(record: Any, path: Path) -> None:
    """Only a later version stops a whole folder from being read."""
    try:
        storage.check_header(record, "episode", VERSION, path)
    except UsageError as error:
        if type(record.get("version")) is int and record["version"] > VERSION:
            raise
        raise DamagedEpisodeError(str(error)) from None


def _damaged(path: Path, problem: str) -> DamagedEpisodeError:
    ours = ".episode." in path.name
    advice = " A rollout into the same folder plays that episode again." if ours else ""
    return DamagedEpisodeError(f"Cannot read the episode in {path} ({problem}).{advice}")


def _read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            # One read would reserve all that it asks for.
            chunks = iter(partial(stream.read, _CHUNK), b"")
            data = b"".join(itertools.islice(chunks, MAX_BYTES // _CHUNK + 1))
        if len(data) <= MAX_BYTES:
            return json.loads(data)
    except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise _damaged(path, f"{type(error).__name__}: {error}") from error
    raise DamagedEpisodeError(f"{path} holds more than {MAX_BYTES >> 20} MiB, the limit for one episode.")
