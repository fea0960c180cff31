"""The replies of an episode under way, kept as they come, so that a crash does not cost them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from harness_gym import storage
from harness_gym.episodes import Call, Origin
from harness_gym.episodes.paths import episode_stem
from harness_gym.episodes.schema import MISSHAPEN, Body
from harness_gym.episodes.stored_calls import CallWriter, read_calls

_VERSION = 1


def journal_path(folder: Path, task_id: str, sample: int) -> Path:
    return folder / f".{episode_stem(task_id, sample)}.replies.jsonl"


class Journal:
    """Its first line says what made the replies. Each further one has a call, and the parts that it adds."""

    def __init__(self, path: Path, origin: Origin) -> None:
        self._path, self._writer = path, CallWriter()
        self._heading = _line(storage.header("replies", _VERSION) | {"origin": asdict(origin)})

    def resume(self) -> list[Call]:
        """The calls of an earlier try, unless something that made them has changed. New ones follow them."""
        calls: list[Call] = []
        with suppress(OSError, *MISSHAPEN):
            heading, *lines = self._path.read_bytes().splitlines(keepends=True)
            records = [
                json.loads(line) for line in lines if heading == self._heading and line.endswith(b"\n")
            ]
            parts = [part for record in records for part in record["parts"]]
            Body.model_validate({"calls": records, "parts": parts})
            calls = list(read_calls(records, parts))
        self._writer = CallWriter()
        if calls:
            storage.write_atomically(self._path, self._heading + self._lines(calls))
        return calls

    def add(self, call: Call) -> None:
        is_first = not self._writer.parts
        with self._path.open("wb" if is_first else "ab") as file:
            file.write(self._heading * is_first + self._lines([call]))

    def clear(self) -> None:
        self._writer = CallWriter()
        self._path.unlink(missing_ok=True)

    def _lines(self, calls: Iterable[Call]) -> bytes:
        lines = []
        for call in calls:
            known = len(self._writer.parts)
            lines.append(_line(self._writer.record(call) | {"parts": self._writer.parts[known:]}))
        return b"".join(lines)


def _line(record: object) -> bytes:
    return json.dumps(record, default=int).encode() + b"\n"
