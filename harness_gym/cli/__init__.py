"""The `harness-gym` command."""

import os
import sys
from typing import Annotated

import typer

from harness_gym import __version__
from harness_gym.cli.clean import clean
from harness_gym.cli.doctor import doctor
from harness_gym.cli.eval import evaluate
from harness_gym.cli.export import export
from harness_gym.cli.find_mistake import find_mistake
from harness_gym.cli.install import install
from harness_gym.cli.kubernetes import image, manifest
from harness_gym.cli.run import run
from harness_gym.cli.serve import serve
from harness_gym.cli.train import train
from harness_gym.cli.view import view
from harness_gym.console import console, plain
from harness_gym.errors import HarnessGymError

app = typer.Typer(
    help="Train LLM agents inside the real harnesses they will be used in.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run)
app.command("eval")(evaluate)
for _command in train, export, serve, view, find_mistake, doctor, install, image, manifest, clean:
    app.command()(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"harness-gym {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    # Before torch loads: its threads would spin while they wait, on the cores that harnesses need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    sys.path.append("")  # So that "module:name" finds a module in the working directory.
    try:
        app()
    except HarnessGymError as error:
        console.print(f"Error: {plain(str(error))}")
        sys.exit(1)
