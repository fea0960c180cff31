"""`harness-gym install`"""

from typing import Annotated

import gymnasium as gym
import typer

from harness_gym.cli.options import env_id, env_ids


def install(
    harnesses: Annotated[list[str] | None, typer.Argument(help="Such as openclaw. By default, all.")] = None,
) -> None:
    """Install now what would be installed on first use, as for a machine that will go offline."""
    for chosen in [env_id(name) for name in harnesses or env_ids()]:
        gym.make(chosen).close()
        print(f"{chosen} is installed.")
