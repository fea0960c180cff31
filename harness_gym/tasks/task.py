"""A task: what the agent is asked, what it starts with, and how it is graded."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Self

from harness_gym.errors import UsageError
from harness_gym.tasks.end import End
from harness_gym.tasks.solution import Answer, Step
from harness_gym.verdict import Verdict


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """One piece of work for an agent.

    Args:
        id: Unique among the tasks of an env.
        instruction: The user's message to the harness.
        verify: Called with the `End` of the episode, after the harness has stopped.
        verify_time_limit: Seconds that `verify` may take before the episode fails.
        files: Contents by path, relative to `workdir`.
        setup: A bash command that runs after the files are written and before the harness starts.
        workdir: Where the agent works, inside the sandbox.
        network: Whether the sandbox can reach the network.
        solution: Steps that solve the task. An `Answer` is added if the last step is none.
        metadata: Anything else; we do not read it.
    """

    id: str
    instruction: str
    verify: Callable[[End], bool | float | Mapping[str, bool] | Verdict] = field(repr=False)
    verify_time_limit: float = field(default=300, repr=False)
    files: Mapping[str, str | bytes] = field(default_factory=dict, repr=False)
    setup: str | None = field(default=None, repr=False)
    workdir: str = field(default="/workspace", repr=False)
    network: bool = field(default=False, repr=False)
    solution: Sequence[Step] | None = field(default=None, repr=False)
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise UsageError(f"Task {self.id!r}: {problem}.")
        if self.solution is not None and not (self.solution and isinstance(self.solution[-1], Answer)):
            object.__setattr__(self, "solution", [*self.solution, Answer()])

    def __deepcopy__(self, memo: object) -> Self:
        # Gymnasium deep-copies the arguments of `make`, and a verifier may hold what cannot be copied.
        return self

    def _problem(self) -> str | None:
        if not all(isinstance(text, str) and text.strip() for text in (self.id, self.instruction)):
            return "id and instruction must be strings that are not empty"
        if not callable(self.verify):
            return "verify must be a function of the episode's end, such as lambda end: end.exists('out.txt')"
        if not isinstance(self.verify_time_limit, int | float) or not 0 < self.verify_time_limit < 1e9:
            return "verify_time_limit must be a finite number of seconds above 0"
        if not isinstance(self.setup, str | None):
            return "setup must be a shell command"
        workdir = PurePosixPath(self.workdir)
        if not workdir.is_absolute() or len(workdir.parts) < 2 or ".." in workdir.parts:
            return f"workdir must be an absolute path below /, not {self.workdir!r}"
        if not isinstance(self.files, Mapping):
            return "files must be a dict from path to contents"
        for path, content in self.files.items():
            if not isinstance(path, str) or not path or path.startswith("/") or ".." in path.split("/"):
                return f"the path {path!r} in files must be a string, relative to workdir and inside it"
            if not isinstance(content, str | bytes):
                return f"the contents of {path!r} must be str or bytes, not {type(content).__name__}"
        steps = () if self.solution is None else self.solution
        if not isinstance(steps, list | tuple) or not all(isinstance(step, Step) for step in steps):
            return "solution must be a list of hg.Run, hg.Read, hg.Write and hg.Answer steps"
        return None


def task_hash(task: Task) -> str:
    """A digest of all that the agent is given, which tells whether a stored episode is of this task."""
    given = task.instruction, sorted(task.files.items()), task.setup, task.workdir, task.network
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:16]
