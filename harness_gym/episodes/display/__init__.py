"""An episode as HTML, the same in a notebook and in a report. It needs no script."""

from importlib import resources

from harness_gym.episodes.display.fragments import fragments
from harness_gym.episodes.display.markup import count, interval_bar, text

__all__ = ["STYLE", "count", "for_notebook", "fragments", "interval_bar", "text"]

STYLE = resources.files(__name__).joinpath("episode.css").read_text("utf-8")


def for_notebook(markup: str) -> str:
    """Jupyter would typeset whatever stands between dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
