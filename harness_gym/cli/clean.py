"""`harness-gym clean`"""

import shutil
from typing import Annotated

import typer


def clean(
    runtimes: Annotated[
        bool, typer.Option("--runtimes", help="Also remove the installed programs and their downloads.")
    ] = False,
) -> None:
    """Remove what killed runs left behind. Episodes, checkpoints and live sandboxes are never touched."""
    from harness_gym.errors import UsageError
    from harness_gym.sandbox.runtimes import cache_dir
    from harness_gym.sandbox.scratch import live_processes, sweep

    print(f"Cleaned up after {sweep()} killed runs.")
    if runtimes:
        if live := live_processes():
            raise UsageError(f"{live} runs still use the installed programs. Let them end, then try again.")
        for marker in (cache_dir() / "runtimes").glob("*/.installed"):
            marker.unlink()  # First, so that an interrupted removal leaves nothing that looks whole.
        for name in "runtimes", "downloads":
            shutil.rmtree(cache_dir() / name, ignore_errors=True)
        print(f"Removed the programs in {cache_dir()}. They install again on first use.")
