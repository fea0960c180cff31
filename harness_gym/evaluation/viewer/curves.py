"""The learning curves that trainers leave in `metrics.jsonl`."""

import functools
import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness_gym import storage
from harness_gym.console import plain
from harness_gym.errors import UsageError
from harness_gym.evaluation.folder import Stamp, stamp_of
from harness_gym.evaluation.viewer.charts import Curve

_VERSION = 1
_log = logging.getLogger("harness_gym")


def curve_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob("metrics.jsonl"), key=lambda path: (path.parent.name != "sft", path))


def read_curves(folder: Path) -> Iterator[Curve]:
    for path in curve_files(folder):
        name = folder.resolve().name if path.parent == folder else str(path.parent.relative_to(folder))
        yield from _curves_in(path, name, stamp_of(path))


@functools.lru_cache(maxsize=64)
def _curves_in(path: Path, name: str, stamp: Stamp) -> list[Curve]:
    """It is read again only with another `stamp`. A file that cannot be read costs only its curves."""
    try:
        history = list(_history(path))
        x = "episodes" if history and "episodes" in history[0] else "step"
        history.insert(0, {x: 0} | _take_start(history[0] if history else {}))
        keys = dict.fromkeys(key for entry in history for key in entry if key not in (x, "version"))
        points = {
            key: [(e[x], e[key]) for e in history if _is_number(e[x]) and _is_number(e.get(key))]
            for key in sorted(keys, key=lambda key: key not in ("success", "validation_success", "reward"))
        }
    except (UsageError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        _log.warning("No curves from %s", plain(f"{path} ({type(error).__name__}: {error})"))
        return []
    return [Curve(f"{name}: {key.replace('_', ' ')}", x, points[key]) for key in points if points[key]]


def _take_start(first: dict[str, Any]) -> dict[str, Any]:
    """What was measured before any training comes with the first batch."""
    keys = [key for key in first if key.startswith("start_validation_")]
    return {key.removeprefix("start_"): first.pop(key) for key in keys}


def _history(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines(keepends=True):
        try:
            record = json.loads(line)
        except ValueError:
            if line.strip() and line.endswith(b"\n"):
                raise
            continue  # It is blank, or a trainer is still writing it.
        storage.check_header(record, "metrics", _VERSION, path)
        yield record


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100 and math.isfinite(value)
