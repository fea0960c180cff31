"""Finding the tasks in a folder. One that cannot be run does not keep the others from loading."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from harness_gym.console import plain
from harness_gym.errors import UsageError
from harness_gym.tasks.harbor import task_toml, task_yaml
from harness_gym.tasks.harbor.folder import Folder
from harness_gym.tasks.task import Task
from harness_gym.transcript import shorten

Reader = Callable[[str, Folder], Task]

# A folder that has lost its task.toml is still reported.
_READERS: dict[str, Reader] = {
    "task.toml": task_toml.read,
    "task.yaml": task_yaml.read,
    "instruction.md": task_toml.read,
}
_MAX_DEPTH = 4
_NAMED = 10

_log = logging.getLogger("harness_gym")


def load_folder(path: Path, on_skip: Callable[[str, str], object] | None) -> list[Task]:
    root = Path(os.path.abspath(path))  # noqa: PTH100 (A link's own name is the task's.)
    found = dict(_find(root, _MAX_DEPTH))
    if not found:
        raise UsageError(f"There is no folder with a task.toml or task.yaml in {path}.")
    names = Counter(folder.name for folder in found)
    tasks, skipped = [], {}
    for folder, read in found.items():
        id = folder.name if names[folder.name] == 1 else folder.relative_to(root).as_posix()
        try:
            tasks.append(read(id, Folder(folder.resolve())))
        except (ValueError, OSError, RecursionError) as error:
            skipped[id] = plain(" ".join(shorten(str(error), 500).split()))
            if on_skip:
                on_skip(id, skipped[id])
    if not tasks:
        raise UsageError(f"No task in {path} can be run:\n{_listed(skipped)}")
    if skipped and not on_skip:
        _log.warning(
            "Skipped %d of the %d tasks in %s:\n%s", len(skipped), len(found), path, _listed(skipped)
        )
    return tasks


def _find(folder: Path, depth: int) -> Iterator[tuple[Path, Reader]]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder, task_toml.read  # Which says why it cannot be read.
        return
    names = {entry.name.lower() for entry in entries}
    if read := next((read for name, read in _READERS.items() if name in names), None):
        yield folder, read
    elif depth:
        for entry in entries:
            if not entry.name.startswith(".") and os.path.isdir(entry):  # noqa: PTH112 (It never raises.)
                yield from _find(Path(entry), depth - 1)


def _listed(skipped: Mapping[str, str]) -> str:
    lines = [f"  {plain(id)}: {reason}" for id, reason in list(skipped.items())[:_NAMED]]
    if len(skipped) > _NAMED:
        lines.append(f"  and {len(skipped) - _NAMED} more. To see all: hg.load_tasks(path, on_skip=print)")
    return "\n".join(lines)
