"""`harness-gym view`"""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import harness_gym as hg
from harness_gym.console import console, plain
from harness_gym.errors import UsageError


def view(
    run: Annotated[
        Path, typer.Argument(help="The folder of a rollout, an eval, a training run or a Harbor job.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="By default RUN/report.html. For the tables alone: .md, .csv, .json.")
    ] = None,
    k: Annotated[list[int] | None, typer.Option(min=1, help="For pass@k. Repeat it for several.")] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Serve the report on 127.0.0.1, and keep it current until Ctrl-C.")
    ] = False,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="For --watch. By default 8760, or any that is free.")
    ] = None,
) -> None:
    """Write a run's report as one HTML file, or serve it live.

    It has the tables, the learning curves and every episode. Its path or its address is printed.
    """
    run = run.expanduser()
    if watch and out:
        raise UsageError("--watch writes no file. Leave out either it or --out.")
    if port is not None and not watch:
        raise UsageError("--port is for --watch. Add that, or leave it out.")
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(run, sorted(set(k or ())), port)
    else:
        default = run.with_name(f"{run.name}.html") if run.is_file() else run / "report.html"
        print(plain(str(hg.Report(run, k=k).save(out or default))))


def _watch(run: Path, ks: list[int], port: int | None) -> None:
    from harness_gym.evaluation.viewer.live import LiveReport
    from harness_gym.evaluation.viewer.server import listening

    report = LiveReport(run, ks)
    with listening(report, port) as server:
        if problem := report.data().get("problem"):
            console.print(problem)
        print(f"http://127.0.0.1:{server.server_port}/", flush=True)
        console.print(plain(f"Watching {run}. Ctrl-C stops it."))
        server.serve_forever()
