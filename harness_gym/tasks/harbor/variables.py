"""`${NAME}` in a task's files. A task gets only those of the user's variables that the user has listed."""

import os
import re
from collections.abc import Mapping
from typing import Any

from harness_gym.errors import UsageError

SHARED = "HARNESS_GYM_TASK_VARIABLES"

_MAX_CHARACTERS = 64 << 10
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_HARBORS = re.compile(rf"\$\{{({_NAME})(?::-(.*))?\}}")
_COMPOSES = re.compile(rf"\$(?:\$|({_NAME})|\{{({_NAME})(?:(:?[-+?])((?:[^{{}}]|\{{[^{{}}]*\}})*+))?\}})")
_ASSIGNMENT = re.compile(rf"""\s*(?:export\s+)?({_NAME})\s*=\s*(?:"([^"]*)"|'([^']*)'|(.*))""")


def shared() -> dict[str, str]:
    """A name that is listed but not set is empty."""
    return {name: os.environ.get(name, "") for name in os.environ.get(SHARED, "").replace(",", " ").split()}


def resolve(env: Mapping[str, str]) -> dict[str, str]:
    """As Harbor does for task.toml: only a value that is one whole template is replaced."""
    resolved = dict(env)
    for key, value in env.items():
        if match := _HARBORS.fullmatch(value):
            name, default = match.groups()
            resolved[key] = _required(name, shared()) if default is None else shared().get(name) or default
    return resolved


def interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    """As Compose does, for every text in a document."""
    if isinstance(value, dict):
        return {key: interpolate(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [interpolate(item, variables) for item in value]
    if not isinstance(value, str):
        return value
    added = 0

    def replace(match: re.Match[str]) -> str:
        nonlocal added
        text = _expand(match[1] or match[2], match[3], match[4], variables) if match[0] != "$$" else "$"
        added += len(text)
        if added > _MAX_CHARACTERS:
            raise UsageError(f"its variables make a value longer than {_MAX_CHARACTERS >> 10} KiB")
        return text

    return _COMPOSES.sub(replace, value)


def parse_env_file(text: str, variables: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    known = dict(variables)
    for match in filter(None, map(_ASSIGNMENT.match, text.splitlines())):
        name, double, single, bare = match.groups()
        value = double if bare is None else bare.partition(" #")[0].strip()
        found[name] = known[name] = interpolate(value, known) if single is None else single
    return found


def _expand(name: str, operator: str | None, word: str, variables: Mapping[str, str]) -> str:
    if operator is None or operator.endswith("?"):
        return _required(name, variables)
    is_set = bool(variables.get(name)) if operator.startswith(":") else name in variables
    if operator.endswith("-"):
        return variables[name] if is_set else str(interpolate(word, variables))
    return str(interpolate(word, variables)) if is_set else ""


def _required(name: str, variables: Mapping[str, str]) -> str:
    if name not in variables:
        raise UsageError(f"it asks for your variable {name}. If the agent may see that, list it in {SHARED}")
    return variables[name]
