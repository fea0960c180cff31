"""The names that a run gives to the versions of its policy, such as "after SFT"."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness_gym.evaluation.groups import Group, natural


def by_stage(groups: Sequence[Group], root: Path | None) -> dict[Group, Group]:
    """Each group, and the same under the names that a reader knows. Stages come first, in their order."""
    stages, others = {}, {}
    for group in groups:
        file = group.episodes[0].file
        if root and file and (stage := _stage_in(file.absolute().parent, group)):
            name, run = stage
            where = f" of {run.relative_to(root.absolute())}" if root.absolute() in run.parents else ""
            stages[group] = replace(group, model=name, suite=f"test tasks{where}")
        elif file and file.parent.name == "teacher" and (file.parent.parent / "run.json").exists():
            others[group] = replace(group, suite=group.suite.removesuffix("teacher") + "examples for SFT")
        else:
            others[group] = group

    def order(group: Group) -> tuple[object, ...]:
        return natural(stages[group].suite), natural(str(group.origin.policy_version))

    return {group: stages[group] for group in sorted(stages, key=order)} | others


def is_stage(group: Group) -> bool:
    """Whether `by_stage` has named it after one."""
    return not group.cell and group.model != group.origin.model


def _stage_in(folder: Path, group: Group) -> tuple[str, Path] | None:
    """Its name, and the folder of its run. A version that the run does not name goes by its number."""
    if folder.parent.name == "scores" and (run := _record(folder.parent.parent / "run.json")):
        stages = found if isinstance(found := run.get("stages"), dict) else {}
        names = [name for name, version in stages.items() if str(version) == folder.name]
        name = " and ".join(names) + " (the same weights)" * (len(names) > 1)
        return name or f"version {folder.name}", folder.parent.parent
    if folder.name == "scores" and (rsi := _rsi_above(folder)):
        match _record(folder.parent / "stage.json"):
            case {"stage": {"name": str(name)}}:
                seed = folder.parent.parent
                if seed != rsi and len(list(rsi.glob("seed-*"))) > 1:
                    name += f", {seed.name.replace('-', ' ')}"
            case _:  # It is written once the stage has been scored.
                name = f"version {group.origin.policy_version}"
        return name, rsi.parent if (rsi.parent / "run.json").exists() else rsi
    return None


def _rsi_above(folder: Path) -> Path | None:
    return next((above for above in folder.parents[1:3] if (above / "rsi.json").exists()), None)


def _record(path: Path) -> dict[str, Any]:
    """A record that cannot be read costs only its names."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    is_ours = isinstance(record, dict) and str(record.get("format")).startswith("harness-gym/")
    return record if is_ours else {}
