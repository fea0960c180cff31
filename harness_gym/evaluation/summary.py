"""What stays in memory of an episode, so that a report of any run fits there."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

from harness_gym.episodes import Episode, Origin, Training, read_episode
from harness_gym.episodes.analysis.steps import ToolUse
from harness_gym.evaluation.behaviour import behaviour_of
from harness_gym.messages import Usage, text_of

TaskKey: TypeAlias = tuple[str, str]
"""An id and a hash, since two suites may use one id for different tasks."""

_GIST_MOVES, _GIST_CHARACTERS = 6, 60


@dataclass(frozen=True, kw_only=True, eq=False)
class Summary:
    source: Path | Episode
    origin: Origin
    task: TaskKey
    sample: int
    outcome: str
    valid: bool
    success: bool
    score: float
    reward: float
    advantage: float | None
    steps: int
    retries: int
    error: str | None
    usage: Usage | None
    behaviour: Counter[str]
    metadata: Mapping[str, Any]
    training: Training | None
    has_mistake: bool
    gist: str
    """Its first moves, in a line."""

    @classmethod
    def of(cls, episode: Episode, file: Path | None) -> Self:
        usages = [call.reply.usage for call in episode.calls if call.reply.usage]
        usage = Usage(sum(u.prompt_tokens for u in usages), sum(u.completion_tokens for u in usages))
        moves = itertools.islice(_moves(episode), _GIST_MOVES)
        return cls(
            source=file or episode,
            origin=episode.origin,
            task=(episode.task_id, episode.origin.task_hash),
            sample=episode.sample,
            outcome=episode.outcome,
            valid=episode.valid,
            success=episode.verdict.success,
            score=episode.verdict.score,
            reward=episode.reward,
            advantage=episode.advantage,
            steps=len(episode.calls),
            retries=episode.retries,
            error=episode.error,
            usage=usage if usages else None,
            behaviour=+behaviour_of(episode),
            metadata=episode.metadata,
            training=episode.training,
            has_mistake=bool(episode.chances and episode.chances.mistake is not None),
            gist=" → ".join(" ".join(move[:_GIST_CHARACTERS].split()) for move in moves),
        )

    @property
    def file(self) -> Path | None:
        return self.source if isinstance(self.source, Path) else None

    @property
    def is_scored(self) -> bool:
        """A trainer chooses its tasks and keeps only a sample."""
        return not self.training

    def episode(self) -> Episode:
        episode = read_episode(self.source) if isinstance(self.source, Path) else self.source
        return replace(episode, sample=self.sample)


def _moves(episode: Episode) -> Iterator[str]:
    for call in episode.calls:
        uses = [ToolUse(entry) for entry in call.reply.message.get("tool_calls") or []]
        if call.kind == "main" and not uses:
            yield f"“{text_of(call.reply.message).strip()}”"
        for use in uses if call.kind == "main" else ():
            yield " ".join([use.name, *map(str, (use.arguments() or {}).values())])
