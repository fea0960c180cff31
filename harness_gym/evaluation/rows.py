"""Episodes as rows, in which every key has one type, so that pandas, Arrow and `datasets` take them."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from harness_gym.console import progress
from harness_gym.episodes import Episode
from harness_gym.episodes.analysis.steps import steps_of
from harness_gym.episodes.analysis.tool_calls import ToolCallReader
from harness_gym.episodes.files import episode_files, read_each
from harness_gym.errors import UsageError
from harness_gym.evaluation.tables import Row
from harness_gym.messages import Usage, text_of

Source: TypeAlias = str | os.PathLike[str] | Episode | Iterable[Episode]

_EXACT_IN_A_FLOAT = 2**53


def episode_rows(episodes: Source) -> list[Row]:
    """A flat dict for each episode, which `pandas.DataFrame`, Arrow and `Dataset.from_list` take as it is.

    Args:
        episodes: Episodes, or the folder of a rollout, an evaluation, a training run or a Harbor job.
    """
    return _uniform([_episode_row(episode, file) for file, episode in _each(episodes)])


def step_rows(episodes: Source) -> list[Row]:
    """A flat dict for each model call, with its reply, its tools and their results.

    Args:
        episodes: As for `episode_rows`. The key `episode` is the index of the episode's row there.
    """
    found = enumerate(_each(episodes))
    return _uniform([{"episode": i} | row for i, (_, episode) in found for row in _step_rows(episode)])


def _each(source: Source) -> Iterator[tuple[Path | None, Episode]]:
    if isinstance(source, str | os.PathLike):
        files = episode_files(Path(source).expanduser())
        with progress("Reading episodes", len(files)) as advance:
            for found in read_each(files):
                yield found
                advance(1)
        return
    for episode in source if isinstance(source, Iterable) else [source]:
        if not isinstance(episode, Episode):
            raise UsageError(f"Pass episodes or one folder, not a {type(episode).__name__}.")
        yield None, episode


def _identity(episode: Episode) -> Row:
    origin, training = episode.origin, episode.training
    return {
        "task_id": episode.task_id,
        "sample": episode.sample,
        "policy": origin.policy,
        "policy_version": origin.policy_version,
        "harness": origin.harness,
        "stage": training and training.stage,
        "batch": training and training.batch,
        "purpose": training and training.purpose,
        "valid": episode.valid,
        "success": episode.verdict.success if episode.valid else None,
    }


def _episode_row(episode: Episode, file: Path | None) -> Row:
    usages = [call.reply.usage for call in episode.calls if call.reply.usage]
    replies = [call.reply.message for call in episode.calls if call.kind == "main"]
    return {
        **_identity(episode),
        "score": float(episode.verdict.score) if episode.valid else None,
        "reward": float(episode.reward) if episode.valid else None,
        "advantage": episode.advantage,
        "failed_checks": [name for name, passed in episode.verdict.checks.items() if not passed],
        "outcome": episode.outcome,
        "error": episode.error,
        "steps": len(episode.calls),
        **_tokens(usages),
        "seconds": float(episode.seconds),
        "retries": episode.retries,
        "instruction": next((call.user_message for call in episode.calls if call.user_message), None),
        "answer": text_of(replies[-1]) if replies else None,
        "harness_version": str(episode.origin.harness_version),
        "profile": episode.origin.profile,
        "file": file and str(file),
        **{f"metadata.{key}": value for key, value in episode.metadata.items()},
    }


def _step_rows(episode: Episode) -> Iterator[Row]:
    reader, identity = ToolCallReader(episode), _identity(episode)
    advantages = dict(enumerate(episode.training.advantages if episode.training else ()))
    for number, step in enumerate(steps_of(episode.calls)):
        call, reply = step.call, step.call.reply
        yield {
            **identity,
            "step": number,
            "kind": call.kind,
            "reward": float(call.reward),
            "advantage": advantages.get(number),
            "user_message": call.user_message,
            "reasoning": reply.message.get("reasoning_content"),
            "text": text_of(reply.message),
            "tools": [use.name for use in step.uses],
            "arguments": [use.call["function"]["arguments"] for use in step.uses],
            "results": [use.output if use.result else None for use in step.uses],
            "failed_calls": sum(reader.read(step, use).failed for use in step.uses),
            "finish_reason": reply.finish_reason,
            **_tokens([reply.usage] if reply.usage else []),
            "logprob": float(reply.tokens.logprobs.sum()) if reply.tokens else None,
        }


def _tokens(usages: list[Usage]) -> Row:
    names = "prompt_tokens", "completion_tokens"
    return {name: sum(int(getattr(usage, name)) for usage in usages) if usages else None for name in names}


def _uniform(rows: list[Row]) -> list[Row]:
    """Arrow takes the keys of the first row, and one type for each."""
    columns = {key: [row.get(key) for row in rows] for key in dict.fromkeys(k for row in rows for k in row)}
    values = zip(*map(_of_one_type, columns.values()), strict=True)
    return [dict(zip(map(_encodable, columns), each, strict=True)) for each in values]


def _of_one_type(values: list[Any]) -> list[Any]:
    """A column whose values have nothing else in common becomes text, as JSON where they are not text."""
    types = {_type_of(value) for value in values if value is not None}
    if types == {int, float}:
        return [value if value is None else float(value) for value in values]
    if len(types) > 1 or object in types:
        values = [v if isinstance(v, str | None) else json.dumps(v, ensure_ascii=False) for v in values]
    return list(map(_encodable, values))


def _type_of(value: object) -> type:
    if isinstance(value, list) and all(isinstance(item, str | None) for item in value):
        return list
    is_too_large = isinstance(value, int) and abs(value) > _EXACT_IN_A_FLOAT
    return object if is_too_large or isinstance(value, list | dict) else type(value)


def _encodable(value: Any) -> Any:
    """A model can write half of a surrogate pair, which UTF-8 cannot hold."""
    if isinstance(value, list):
        return list(map(_encodable, value))
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
