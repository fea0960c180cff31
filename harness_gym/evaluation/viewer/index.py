"""What the page's script knows of every episode without unpacking it."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from harness_gym.console import plain
from harness_gym.evaluation.summary import Summary
from harness_gym.evaluation.viewer.contents import Contents, Source
from harness_gym.evaluation.viewer.marks import alerts, marks_of
from harness_gym.evaluation.viewer.packs import Place

Json: TypeAlias = dict[str, Any]

_MAX_VALUE = 120


def index(contents: Contents, places: Mapping[Summary, Place]) -> Json:
    """Many episodes have the same metadata, so an entry has only its place in a list."""
    found, episodes = alerts(contents.sources), []
    metadata: dict[str, int] = {}
    for source in contents.sources:
        for episode in source.episodes:
            entry = _entry(episode) | places[episode]._asdict()
            entry |= {"id": contents.ids[episode], "source": source.id, "alerts": found.get(episode)}
            entry["metadata"] = metadata.setdefault(json.dumps(_values(episode.metadata)), len(metadata))
            episodes.append({key: value for key, value in entry.items() if value is not None})
    sources = [_source(source) for source in contents.sources]
    return {"sources": sources, "metadata": list(map(json.loads, metadata)), "episodes": episodes}


def _source(source: Source) -> Json:
    named = {"id": source.id, "name": plain(source.name)}
    if group := source.group:
        return named | {"suite": plain(group.suite), "model": plain(group.model), "harness": group.harness}
    return named


def _entry(episode: Summary) -> Json:
    origin, training = episode.origin, episode.training
    return {
        "task": plain(episode.task[0]),
        "sample": episode.sample,
        "status": "invalid" if not episode.valid else "passed" if episode.success else "failed",
        "score": _number(episode.score),
        "reward": _number(episode.reward),
        "advantage": _number(episode.advantage),
        "steps": episode.steps,
        "harness": plain(origin.harness),
        "gist": plain(episode.gist),
        "marks": marks_of(episode),
        **({key: getattr(training, key) for key in ("batch", "purpose", "played")} if training else {}),
    }


def _number(value: float | None) -> float | None:
    return round(float(value), 6) if value is not None and math.isfinite(value) else None


def _values(metadata: Mapping[str, Any]) -> dict[str, list[str]]:
    """A task with a list, such as its tags, counts under each of them."""

    def shown(value: object) -> str:
        words = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return plain(words[:_MAX_VALUE]) or '""'

    lists = {key: value if isinstance(value, list) else [value] for key, value in metadata.items()}
    return {plain(str(key)): sorted(set(map(shown, values))) for key, values in lists.items()}
