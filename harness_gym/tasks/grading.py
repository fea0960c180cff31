"""Running a task's verifier, whatever the policy has done to it."""

import logging
import traceback
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from harness_gym import background
from harness_gym.console import plain
from harness_gym.errors import InfraError
from harness_gym.sandbox import SandboxLostError
from harness_gym.tasks.end import End
from harness_gym.tasks.task import Task
from harness_gym.verdict import FAILED, Verdict, to_verdict

_log = logging.getLogger("harness_gym")


@dataclass(frozen=True)
class Grade:
    verdict: Verdict
    error: str | None = None
    log: str = ""


def grade(task: Task, end: End, abandoned: Future[Any]) -> Grade:
    """A verifier that raises or hangs fails the episode, or a policy could escape a bad score by breaking it.

    Only `InfraError` gets through, and the error that another thread may set on `abandoned`.
    """
    result = background.in_thread(lambda: to_verdict(task.verify(end)))
    wait([result, abandoned], task.verify_time_limit, FIRST_COMPLETED)
    if abandoned.done():
        abandoned.result()
    if not result.done():
        return _loud(task, f"verify took more than its verify_time_limit of {task.verify_time_limit:g} s", "")
    error = result.exception()
    if error is None:
        return Grade(result.result())
    if isinstance(error, InfraError):
        raise error
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, AssertionError | OSError | SandboxLostError):
        return Grade(FAILED, log=trace)
    return _loud(task, f"verify raised {type(error).__name__}: {str(error)[:1000]}", trace)


def _loud(task: Task, problem: str, trace: str) -> Grade:
    _log.error("%s", plain(f"Task {task.id!r} scores 0 because {problem}\n{trace[-4000:]}"))
    return Grade(FAILED, problem, trace)
