"""The smallest parts of a page. Whatever comes from an episode goes through `text`."""

import html

from harness_gym.console import plain
from harness_gym.transcript import shorten

_MAX_CHARACTERS = 20_000


def text(value: object) -> str:
    """Anything, as markup that shows it as plain text."""
    return html.escape(plain(shorten(str(value), _MAX_CHARACTERS).replace("\r\n", "\n")))


def tag(words: object, tone: str = "") -> str:
    return f'<span class="{f"tag {tone}".strip()}">{text(words)}</span>'


def fold(title: str, markup: str, style: str = "") -> str:
    return f'<details class="{f"fold {style}".strip()}"><summary>{text(title)}</summary>{markup}</details>'


def folded(title: str, words: str, style: str = "") -> str:
    return fold(title, f"<pre>{text(words)}</pre>", style)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def interval_bar(mean: float, low: float, high: float) -> str:
    """A share as a bar, with its interval as a line over it."""
    return (
        f'<svg class="bar" aria-hidden="true"><rect class="track" width="100%" height="100%"/>'
        f'<rect width="{max(mean, 0):.1%}" height="100%"/>'
        f'<line x1="{low:.1%}" x2="{high:.1%}" y1="50%" y2="50%"/></svg>'
    )
