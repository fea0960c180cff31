"""What a family generates, and the checks that it is graded by."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from harness_gym.benchmarks.seeded import Draw
from harness_gym.tasks import End, Step
from harness_gym.tasks.blame import TooLargeError

Check: TypeAlias = Callable[[End], bool]


@dataclass(kw_only=True, slots=True)
class Chore:
    """A task without its id. Every file but those in `may_change` must come through untouched."""

    instruction: str
    files: Mapping[str, str]
    solution: list[Step]
    checks: Mapping[str, Check]
    may_change: Collection[str] = ()

    def verify(self, end: End) -> dict[str, bool]:
        checks = {**self.checks, "others_intact": self._others_intact}
        return {name: _passes(check, end) for name, check in checks.items()}

    def _others_intact(self, end: End) -> bool:
        others = (path for path in self.files if path not in self.may_change)
        return all(end.read_text(path) == self.files[path] for path in others)


def _passes(check: Check, end: End) -> bool:
    try:
        return bool(check(end))
    except (OSError, TooLargeError):
        return False


def as_lines(text: str) -> list[str]:
    """Without blank lines and the spaces around lines, in which correct ways of working differ."""
    return [line.strip() for line in text.splitlines() if line.strip()]


def filled(draw: Draw, paths: Iterable[str]) -> dict[str, str]:
    """A file at each path, no two with the same contents."""
    return {path: f"{draw.word()} {draw.word()}\n" for path in paths}


def holds(contents: Mapping[str, str]) -> Check:
    """Each of these files has these lines."""
    return lambda end: all(as_lines(end.read_text(path)) == as_lines(text) for path, text in contents.items())


def absent(paths: Collection[str]) -> Check:
    return lambda end: not any(map(end.exists, paths))


def states_number(text: str, number: int) -> bool:
    """Whether the text has this number and no other."""
    return {float(found) for found in re.findall(r"-?\d+(?:\.\d+)?", text)} == {number}


def answer_picks(word: str, candidates: Collection[str], are_files: bool = True) -> Check:
    """The answer names this candidate and no other. A password that it takes for a file's name is none."""
    words = re.compile("[a-z]+" if are_files else r"[a-z]++(?!\.txt)")
    return lambda end: set(words.findall(end.answer.lower())).intersection(candidates) == {word}
