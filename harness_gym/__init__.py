"""Train LLM agents inside the real harnesses they will be used in.

Importing this package registers its envs with Gymnasium. Everything else loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from harness_gym import registration as _registration

if TYPE_CHECKING:
    from harness_gym import train, wrappers
    from harness_gym.envs.harnesses.custom import register_harness
    from harness_gym.episodes import Episode, load_episodes, save_atif, save_chat
    from harness_gym.errors import HarnessGymError, InfraError
    from harness_gym.evaluation import Report, episode_rows, evaluate, step_rows
    from harness_gym.messages import Reply, Tokens, Usage, call
    from harness_gym.policy import ChatFormat, load_policy
    from harness_gym.pool import Pool
    from harness_gym.rollouts import find_mistake, fork, from_failures, rollout
    from harness_gym.sandbox import (
        CustomSandbox,
        DockerSandbox,
        KubernetesSandbox,
        LocalSandbox,
        check_sandbox,
    )
    from harness_gym.tasks import Act, Answer, Page, Read, Run, Task, Tests, Use, Write, load_tasks
    from harness_gym.verdict import Verdict
    from harness_gym.wire.tool_syntax import Syntax, register_syntax

__version__ = "0.1.0"

__all__ = [
    "Act",
    "Answer",
    "ChatFormat",
    "CustomSandbox",
    "DockerSandbox",
    "Episode",
    "HarnessGymError",
    "InfraError",
    "KubernetesSandbox",
    "LocalSandbox",
    "Page",
    "Pool",
    "Read",
    "Reply",
    "Report",
    "Run",
    "Syntax",
    "Task",
    "Tests",
    "Tokens",
    "Usage",
    "Use",
    "Verdict",
    "Write",
    "call",
    "check_sandbox",
    "episode_rows",
    "evaluate",
    "find_mistake",
    "fork",
    "from_failures",
    "load_episodes",
    "load_policy",
    "load_tasks",
    "register_harness",
    "register_syntax",
    "rollout",
    "save_atif",
    "save_chat",
    "step_rows",
    "train",
    "wrappers",
]

_NAMES_BY_MODULE = {
    "envs.harnesses.custom": ["register_harness"],
    "episodes": ["Episode", "load_episodes", "save_atif", "save_chat"],
    "errors": ["HarnessGymError", "InfraError"],
    "evaluation": ["Report", "episode_rows", "evaluate", "step_rows"],
    "messages": ["Reply", "Tokens", "Usage", "call"],
    "policy": ["ChatFormat", "load_policy"],
    "pool": ["Pool"],
    "rollouts": ["find_mistake", "fork", "from_failures", "rollout"],
    "sandbox": ["CustomSandbox", "DockerSandbox", "KubernetesSandbox", "LocalSandbox", "check_sandbox"],
    "tasks": ["Act", "Answer", "Page", "Read", "Run", "Task", "Tests", "Use", "Write", "load_tasks"],
    "verdict": ["Verdict"],
    "wire.tool_syntax": ["Syntax", "register_syntax"],
}


def __getattr__(name: str) -> Any:
    if name in ("train", "wrappers"):
        return importlib.import_module(f"harness_gym.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"harness_gym.{module}"), name)
    raise AttributeError(f"module 'harness_gym' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


for _id, _entry_point in _registration.ENVS.items():
    _registration.register(_id, _entry_point)
