"""An episode's fields as JSON. They are checked on the way in, so that no later reader meets a wrong type."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from harness_gym.episodes.call import Call
from harness_gym.episodes.chances import Chances
from harness_gym.episodes.episode import Episode, Origin, Training
from harness_gym.messages import CallKind, FinishReason
from harness_gym.verdict import Outcome, stored_verdict

MISSHAPEN = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError
"""What reading JSON of another shape raises."""


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Verdict(_Strict):
    model_config = ConfigDict(allow_inf_nan=False)
    success: bool
    score: float
    checks: dict[str, bool]


class _Origin(_Strict):
    harness: str
    profile: str
    policy: str
    task_hash: str
    digests: dict[str, str] = {}
    harness_version: str | float
    policy_version: str | float | None = None
    settings: dict[str, Any] = {}
    tool_kinds: dict[str, str] = {}


class _Fields(_Strict):
    task_id: str
    sample: int
    outcome: Outcome
    error: str | None
    logs: dict[str, str]
    seconds: float
    retries: int = 0
    task_tools: dict[str, list[str]] = {}
    verdict: _Verdict
    origin: _Origin


class _Extras(BaseModel):
    """They are written only if an episode has them."""

    model_config = ConfigDict(allow_inf_nan=False)
    metadata: dict[str, Any] = {}
    seed: int | None = None
    training: Training | None = None
    chances: Chances | None = None


class _Part(_Strict):
    type: str
    text: str | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if self.type == "text" and self.text is None:
            raise ValueError("a part of type 'text' needs 'text'")
        return self


class _Named(_Strict):
    name: str


class _FunctionCall(_Named):
    arguments: str


class _ToolCall(_Strict):
    id: str
    function: _FunctionCall


class _Message(_Strict):
    role: str
    content: str | list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None


class _Tool(_Strict):
    function: _Named


class _Usage(_Strict):
    prompt_tokens: int
    completion_tokens: int


class CallFields(_Strict):
    reward: float = 0.0
    kind: CallKind = "main"
    user_message: str | None = None
    finish_reason: FinishReason = "stop"
    usage: _Usage | None = None


class Body(_Strict):
    """What an episode's file holds besides its fields."""

    calls: list[CallFields]
    parts: list[_Message | list[_Tool]]


def fields_of(episode: Episode) -> dict[str, Any]:
    extras = _Extras(**{name: getattr(episode, name) for name in _Extras.model_fields})
    return _own_fields(episode) | extras.model_dump(exclude_defaults=True)


def _own_fields(episode: Episode) -> dict[str, Any]:
    fields = {name: getattr(episode, name) for name in _Fields.model_fields}
    return fields | {"verdict": asdict(episode.verdict), "origin": asdict(episode.origin)}


def digest_of(episode: Episode) -> str:
    """Equal for an episode and its export, and not for two models' tries at one task."""
    return hashlib.sha256(json.dumps(_own_fields(episode), default=int).encode()).hexdigest()[:12]


def episode_from(record: Mapping[str, Any], calls: Iterable[Call]) -> Episode:
    fields = {name: record[name] for name in _Fields.model_validate(record).model_fields_set}
    fields |= {"verdict": stored_verdict(**record["verdict"]), "origin": Origin(**record["origin"])}
    return Episode(**fields, **dict(_Extras.model_validate(record)), calls=tuple(calls))
