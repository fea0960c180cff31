"""Playing recorded replies again: what may differ in their results, and what shows a divergence."""

import hashlib
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness_gym.errors import InfraError
from harness_gym.messages import CallKind, Message, Observation, Reply, text_of, tool_call

_VARIES = re.compile(
    r"""
    \d{4}-\d\d-\d\d[T\ ]\d\d:\d\d(:\d\d([.,]\d+)?)?                                      # ISO times
    | \b((Mon|Tue|Wed|Thu|Fri|Sat|Sun),?\ )?[A-Z][a-z]{2}\ +\d\d?\ \d\d:\d\d(:\d\d)?     # ls -l, date
    | \b\d\d:\d\d:\d\d\b
    | (?<![\w.])\d+(m\d+)?(\.\d+)?\ ?(ms|s|secs?|seconds?)\b                             # durations
    | Chunk\ ID:\ \w+ | Original\ token\ count:\ \d+                                     # Codex
    """,
    re.VERBOSE,
)
_NAME = re.compile(r"/tmp/tmp[.\w]{6,}|\b(?:[0-9a-f]{40}|[0-9a-f]{7,12}|\d+)\b")
"""Whatever may be the name of a temporary file, a commit or a process."""
_ABBREVIATED = 7
_OF_COMMITS = re.compile(r"\b(git|commit|HEAD)\b|^\[\S+ (\(root-commit\) )?[0-9a-f]{7,12}\]", re.MULTILINE)
_OF_PROCESSES = re.compile(
    r"\$[!$]|/proc/|\b((\w+_)?p?pid(s|of|_?file)?|p?kill|pgrep|ps|wait|jobs|session_id)\b", re.IGNORECASE
)
_PROCESS_LABEL = re.compile(
    r"(\b(\w+_)?p?pid|\bsession ID|\bprocess|^\[\d+\][+-]?)[\"' :=(]*$", re.IGNORECASE
)
_SHOWN = 60

HOW_TO_IGNORE = "If that may differ, pass a pattern for it as ignore=."


class ReplayError(InfraError):
    """Recorded replies did not lead to the state that they led to then."""


@dataclass(frozen=True)
class Move:
    """A reply, with the kind of the call that came next and the tools' results in it."""

    reply: Reply
    kind: CallKind
    results: Sequence[str]


@dataclass(frozen=True)
class Start:
    """`reset` plays the moves. `ignore` is a pattern for what else may differ in a result."""

    harness: str
    profile: str
    moves: Sequence[Move]
    ignore: str | None = None

    def digest(self) -> str:
        said = [meaning_of(move.reply.message) for move in self.moves]
        return hashlib.sha256(ascii((self.harness, self.profile, said)).encode()).hexdigest()[:10]


class Replay:
    """One playing of recorded moves.

    New commits, processes and temporary files get other names each time. It learns which stands for which,
    holds every later result to that, and puts the new names into the replies.

    Args:
        keeps_order: Whether a command's two streams reach the harness in the order they were written in.
    """

    def __init__(self, ignore: str | None, keeps_order: bool) -> None:
        self._ignore, self._keeps_order = ignore, keeps_order
        self._names: dict[str, str] = {}
        self._commits: dict[str, str] = {}
        """By the start of the recorded hash, since git shows it at several lengths."""

    def renamed(self, reply: Reply) -> Reply:
        message = reply.message.copy()
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                tool_call(call["function"]["name"], self._renamed(call["function"]["arguments"]), call["id"])
                for call in calls
            ]
        if isinstance(message["content"], str):
            message["content"] = self._renamed(message["content"])
        return replace(reply, message=message)

    def difference(self, move: Move, kind: CallKind, observation: Observation) -> str | None:
        """How the call after a move differs from the recorded one."""
        if kind != move.kind:
            return f"a {kind} call came next, and not a {move.kind} call"
        asked = " ".join(call["function"]["arguments"] for call in move.reply.message.get("tool_calls", []))
        for results in itertools.zip_longest(move.results, results_in(observation), fillvalue=""):
            then, now = (_VARIES.sub("*", re.sub(self._ignore or "$^", "", result)) for result in results)
            if not self._agree(then, now, asked):
                first = next((i for i, (a, b) in enumerate(itertools.zip_longest(then, now)) if a != b), 0)
                at = max(first - _SHOWN // 2, 0)
                return f"a tool gave {now[at : at + _SHOWN]!r}, and not {then[at : at + _SHOWN]!r}"
        return None

    def _agree(self, then: str, now: str, asked: str) -> bool:
        old, new = then.splitlines(), now.splitlines()
        waiting: defaultdict[str, deque[int]] = defaultdict(deque)
        for place, line in enumerate(new):
            waiting[_shape(line)].append(place)
        places = [alike.popleft() for line in old if (alike := waiting[_shape(line)])]
        if not len(old) == len(places) == len(new) or _streams(places) > (1 if self._keeps_order else 2):
            return False
        of_commits, of_processes = (
            bool(_OF_COMMITS.search(f"{asked}\n{then}")),
            bool(_OF_PROCESSES.search(asked)),
        )
        return all(
            self._is_same(name, other, of_commits, of_processes)
            for line, place in zip(old, places, strict=True)
            for name, other in zip(_NAME.finditer(line), _NAME.findall(new[place]), strict=True)
        )

    def _is_same(self, found: re.Match[str], new: str, of_commits: bool, of_processes: bool) -> bool:
        old = found[0]
        if _may_be_hashes(old, new) and (of_commits or old[:_ABBREVIATED] in self._commits):
            known = self._commits.setdefault(old[:_ABBREVIATED], new)
            self._commits[old[:_ABBREVIATED]] = max(known, new, key=len)
            return known[:_ABBREVIATED] == new[:_ABBREVIATED]
        if old == new:
            return True
        is_process = _has_process_label(found) or (of_processes and not _before(found).strip())
        if (old.isdecimal() and new.isdecimal() and is_process) or old[0] == new[0] == "/":
            self._names.setdefault(old, new)
        return self._names.get(old) == new

    def _renamed(self, text: str) -> str:
        of_processes = _OF_PROCESSES.search(text)

        def new_name(found: re.Match[str]) -> str:
            old, start = found[0], found[0][:_ABBREVIATED]
            if not (commit := self._commits.get(start, start)).startswith(start):
                return commit[: len(old)]
            return self._names.get(old, old) if of_processes or not old.isdecimal() else old

        return _NAME.sub(new_name, text)


def meaning_of(message: Message) -> tuple[str, list[object]]:
    """What was said and done, without the ids that each tool call gets at random."""
    return text_of(message), [call["function"] for call in message.get("tool_calls", [])]


def results_in(observation: Observation) -> tuple[str, ...]:
    """The text of the tools' results since the last reply."""
    latest = itertools.takewhile(lambda m: m["role"] != "assistant", reversed(observation["messages"]))
    return tuple(text_of(message) for message in latest if message["role"] == "tool")[::-1]


def gist_of(result: str) -> list[str]:
    """Equal for results that differ only as those of a replay may."""

    def steady(found: re.Match[str]) -> str:
        return found[0] if found[0].isdecimal() and not _has_process_label(found) else "#"

    return sorted(_NAME.sub(steady, line) for line in _VARIES.sub("*", result).splitlines())


def _shape(line: str) -> str:
    return "\n".join(_NAME.split(line))


def _before(found: re.Match[str]) -> str:
    return found.string[max(found.start() - 40, 0) : found.start()]


def _has_process_label(found: re.Match[str]) -> bool:
    return bool(_PROCESS_LABEL.search(_before(found)))


def _may_be_hashes(old: str, new: str) -> bool:
    """Two different numbers are seldom both a hash, and far more often a real difference."""
    are_long = len(old) == len(new) >= _ABBREVIATED and "/" not in old + new
    return are_long and (old == new or not (old + new).isdecimal())


def _streams(places: Sequence[int]) -> int:
    """Into how few rising sequences they can be dealt. It stops counting at three."""
    ends: list[int] = []
    for place in places:
        fitting = next((i for i, end in enumerate(ends) if end < place), len(ends))
        ends[fitting : fitting + 1] = [place]
        if len(ends) > 2:
            break
    return len(ends)
