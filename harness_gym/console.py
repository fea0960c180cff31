"""What we show while work goes on. It all goes to stderr, so that stdout holds only results."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_SECONDS_BETWEEN_LOG_LINES = 30
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    r"""Untrusted text with nothing left in it that a terminal would obey.

    >>> print(plain("\x1b[2Jhello"))
    \x1b[2Jhello
    """
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`. A terminal shows a bar; a log or a notebook gets a line now and then."""
    if console.is_terminal:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(*columns, TimeElapsedColumn(), console=console, transient=True) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda count: bar.advance(task, count)
        return

    lock, last_line = threading.Lock(), time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_line
        with lock:
            done += count
            if time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
                last_line = time.monotonic()
                console.print(f"{title}: {done}/{total}")

    yield advance
