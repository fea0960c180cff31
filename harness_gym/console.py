"""What we show while work goes on. It all goes to stderr, so that stdout holds only results."""

import functools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TextColumn,
    TimeElapsedColumn,
)
from rich.text import Text

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_SECONDS_BETWEEN_LOG_LINES = 30
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    r"""Untrusted text with nothing left in it that a terminal would obey.

    >>> print(plain("\x1b[2Jhello"))
    \x1b[2Jhello
    """
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


@functools.cache
def say_once(note: str) -> None:
    """However many envs come upon it."""
    console.print(plain(note))


@contextmanager
def progress(
    title: str, total: int, done: int = 0, detail: Callable[[], str] = str
) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`. A terminal shows a bar; a log or a notebook gets a line now and then."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(20), MofNCompleteColumn()
    bar = Progress(
        *columns, TimeElapsedColumn(), _Detail(detail), console=console, transient=True, refresh_per_second=2
    )
    task, ended = bar.add_task(title, total=total, completed=done), threading.Event()

    def log_lines() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LOG_LINES):
            console.print(f"{title}: {bar.tasks[0].completed:.0f}/{total}  {detail()}".rstrip())

    with ExitStack() as at_end:
        # A bar refers to itself, so it would keep what `detail` knows of, such as a model, in memory.
        at_end.callback(setattr, bar, "columns", ())
        if console.is_terminal:
            at_end.enter_context(bar)
        else:
            at_end.callback(ended.set)
            threading.Thread(target=log_lines, name="harness-gym-progress", daemon=True).start()
        yield lambda count: bar.advance(task, count)


class _Detail(ProgressColumn):
    def __init__(self, text: Callable[[], str]) -> None:
        super().__init__()
        self._text = text

    def render(self, task: Task) -> Text:
        return Text(self._text())
