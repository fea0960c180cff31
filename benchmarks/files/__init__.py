"""The `files` suite: generated file chores, from one command to a release in ten steps."""

from collections.abc import Callable
from functools import cache

from harness_gym.benchmarks.files import basics, editing, projects, questions
from harness_gym.benchmarks.files.chore import Chore
from harness_gym.benchmarks.seeded import Draw, Suite
from harness_gym.tasks import Task

__all__ = ["FAMILIES", "load"]

FAMILIES: dict[str, Callable[[Draw], Chore]] = {
    "write": basics.write,
    "copy": basics.copy,
    "rename": basics.rename,
    "delete": basics.delete,
    "append": editing.append,
    "merge": editing.merge,
    "sort": editing.sort,
    "dedupe": editing.dedupe,
    "count": questions.count,
    "find": questions.find,
    "total": questions.total,
    "config": editing.config,
    "replace": projects.replace,
    "organize": projects.organize,
    "chain": questions.chain,
    "release": projects.release,
}


@cache
def _task(family: str, split: str, task_id: str) -> Task:
    chore = FAMILIES[family](Draw(split, seed=task_id))
    return Task(
        id=task_id,
        instruction=chore.instruction,
        files=chore.files,
        verify=chore.verify,
        solution=chore.solution,
        metadata={"family": family, "split": split},
    )


load = Suite("files", FAMILIES, {"train": 400, "validation": 64, "test": 64}, _task).load
