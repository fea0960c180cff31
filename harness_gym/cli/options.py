"""What several commands share."""

from collections.abc import Iterable
from typing import Annotated

import typer

from harness_gym import _ENVS
from harness_gym.errors import unknown

Profile = Annotated[str, typer.Option(help="lean or stock.")]
TASKS_HELP = "A suite such as files:test, package.module:name, or path/to/file.py:name."


def env_id(name: str) -> str:
    """The id of one of our envs, from any letter case and with or without its version."""
    for known in env_ids():
        if name.lower() in (known.lower(), known.lower().rpartition("-v")[0]):
            return known
    raise unknown("env", name, env_ids())


def env_ids() -> Iterable[str]:
    return _ENVS.keys()
