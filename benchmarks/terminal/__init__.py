"""The `terminal` suite: generated engineering work, from a script in four steps to a rebase in seventy."""

from collections.abc import Callable
from functools import cache

from harness_gym.benchmarks.seeded import Draw, Suite
from harness_gym.benchmarks.terminal import (
    bugfix,
    build,
    config,
    deploy,
    logs,
    migrate,
    recovery,
    rewriting,
    script,
    service,
    trace,
    upgrade,
)
from harness_gym.benchmarks.terminal.job import Job
from harness_gym.tasks import Task

__all__ = ["FAMILIES", "load"]

FAMILIES: dict[str, Callable[[Draw], Job]] = {
    "logs": logs.logs,
    "script": script.script,
    "migrate": migrate.migrate,
    "deploy": deploy.deploy,
    "rescue": recovery.rescue,
    "bisect": recovery.bisect,
    "purge": rewriting.purge,
    "service": service.service,
    "config": config.config,
    "build": build.build,
    "bugfix": bugfix.bugfix,
    "trace": trace.trace,
    "upgrade": upgrade.upgrade,
    "rebase": rewriting.rebase,
}


@cache
def _task(family: str, split: str, task_id: str) -> Task:
    job = FAMILIES[family](Draw(split, seed=task_id))
    return Task(
        id=task_id,
        instruction=job.instruction,
        files=job.files,
        setup=job.checked_setup(),
        verify=job.verify,
        solution=job.solution,
        metadata={"family": family, "split": split},
    )


load = Suite("terminal", FAMILIES, {"train": 100, "validation": 32, "test": 32}, _task).load
