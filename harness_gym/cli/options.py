"""What several commands share."""

from typing import Annotated

import typer

from harness_gym.errors import unknown
from harness_gym.registration import ENVS

Profile = Annotated[str, typer.Option(help="lean or stock.")]
TASKS_HELP = "A suite such as files:test, a folder of tasks, package.module:name, or path/to/file.py:name."


def env_id(name: str) -> str:
    """The id of one of our envs, from any letter case and with or without its version."""
    for known in ENVS:
        if name.lower().removesuffix("-v0").replace("-", "") == known.lower().removesuffix("-v0"):
            return known
    raise unknown("env", name, ENVS)
