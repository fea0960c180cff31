"""`harness-gym install`"""

import pkgutil
from typing import Annotated

import typer

from harness_gym.cli.options import env_id
from harness_gym.registration import ENVS


def install(
    harnesses: Annotated[
        list[str] | None, typer.Argument(help="Such as openclaw. By default, all that are not proprietary.")
    ] = None,
) -> None:
    """Install harnesses now. All but Claude Code would also install themselves on first use."""
    from harness_gym.sandbox import LocalSandbox

    LocalSandbox().prepare([])
    for chosen in [env_id(name) for name in harnesses or ENVS]:
        runtimes = pkgutil.resolve_name(ENVS[chosen]).harness_type.runtimes
        if not harnesses and any(runtime.terms for runtime in runtimes):
            continue
        for runtime in runtimes:
            if runtime.terms:
                print(f"{runtime.name} is proprietary. Using it is subject to the terms at {runtime.terms}")
            runtime.ensure(requested=True)
        print(f"{chosen} is installed.")
