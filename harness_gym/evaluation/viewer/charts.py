"""Small charts. Shapes stretch to fill their card, and labels keep their size."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness_gym.episodes.display import text
from harness_gym.evaluation.behaviour import MEASURES
from harness_gym.evaluation.tables import Row, label

LEAST_SAMPLE = 10
"""A share of fewer cases is given in numbers, and not drawn."""

_MAX_POINTS, _MAX_DOTS = 500, 30
_MEANINGS = {
    "self_verification": "checked its last change",
    "tool_coverage": "abilities that it used",
    "failed_calls": "of calls with a result",
    "then_repeats": "after a failed call",
    "then_changes_course": "after a failed call",
    "then_gives_up": "after a failed call",
    "next_try_works": "after a failed call",
    "recovery": "passed despite a failed call",
    "malformed_calls": "of all calls",
    "false_success_claims": "of failures with an answer",
}


@dataclass(frozen=True)
class Curve:
    title: str
    x: str
    points: Sequence[tuple[float, float]]
    bands: Sequence[tuple[float, float]] = ()
    """An interval for each point."""
    names: Sequence[str] = ()
    """Of points that are evenly apart, in place of numbers on the axis."""

    @property
    def is_rate(self) -> bool:
        return bool(self.bands) or self.title.endswith("success")


def line_chart(curve: Curve) -> str:
    """Of a single point, only its value."""
    points = _thinned(curve.points)
    xs, ys = [x for x, _ in points], [y for _, y in points]
    first, last = min(xs), max(xs)
    low, high = (0, 1) if curve.is_rate else (min(0, *ys), max(0, *ys) or (0 if min(ys) else 1))
    style = ".0%" if curve.is_rate else ".2g" if high - low < 100 else ",.0f"

    caption = f"<figcaption>{text(curve.title)} <b>{curve.points[-1][1]:{style}}</b></figcaption>"
    if len(points) == 1:
        return f'<figure class="chart single" data-key="{text(curve.title)}">{caption}</figure>'

    def at(x: float, y: float) -> tuple[str, str]:
        across = (x - first) / (last - first) if last > first else 0.5
        return f"{100 * across:.2f}", f"{100 * (high - y) / (high - low):.2f}"

    edges = list(zip(xs, curve.bands, strict=False))
    outline = [at(x, band[0]) for x, band in edges] + [at(x, band[1]) for x, band in reversed(edges)]
    dots = "".join(
        '<circle cx="{}%" cy="{}%" r="3">'.format(*at(x, y)) + f"<title>{x:g}: {y:.4g}</title></circle>"
        for x, y in (points if len(points) <= _MAX_DOTS else ())
    )
    across = [f"{first:,.6g}", curve.x, f"{last:,.6g}"]
    return (
        f'<figure class="chart" data-key="{text(curve.title)}">{caption}'
        + _axis("y", [f"{y:{style}}" for y in (high, (low + high) / 2, low)])
        + '<svg><svg viewBox="0 0 100 100" preserveAspectRatio="none">'
        '<path class="grid" d="M0 0H100M0 50H100M0 100H100"/>'
        f'<polygon class="band" points="{" ".join(map(",".join, outline))}"/>'
        f'<polyline class="line" points="{" ".join(",".join(at(*point)) for point in points)}"/>'
        f"</svg>{dots}</svg>{_axis('x', curve.names or across)}</figure>"
    )


def before_and_after(before: Row, after: Row) -> str:
    """Two rows of the behaviour table. Each measure has its counts, and a dot where those are enough."""
    lines = []
    for key in (key for key in MEASURES if before[key] is not None or after[key] is not None):
        rows = {"before": before, "after": after}
        xs = {when: f"{row[key]:.1%}" for when, row in rows.items() if row[f"{key}_of"] >= LEAST_SAMPLE}
        line = '<line class="line" x1="{}" x2="{}" y1="50%" y2="50%"/>'
        drawing = (
            '<svg><line class="grid" x2="100%" y1="50%" y2="50%"/>'
            + (line.format(*xs.values()) if len(xs) > 1 else "")
            + "".join(f'<circle class="{when}" cx="{x}" cy="50%" r="4"/>' for when, x in xs.items())
            + "</svg>"
        )
        name = f"{label(key)} <small>{_MEANINGS[key]}</small>"
        cells = "".join(f"<td>{_share(row, key)}</td>" for row in rows.values())
        lines.append(f"<tr><td>{name}</td><td>{drawing if xs else '<small>too few</small>'}</td>{cells}")
    head = f"<th></th><th></th><th>○ {text(before['model'])}</th><th>● {text(after['model'])}</th>"
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(lines)}</tbody></table>"


def _share(row: Row, key: str) -> str:
    part, whole = row[f"{key}_count"], row[f"{key}_of"]
    rate = f"{row[key]:.0%} " if whole >= LEAST_SAMPLE else ""
    return f"{rate}<small>{part:,} of {whole:,}</small>" if whole else "<small>no case</small>"


def _axis(name: str, labels: Sequence[str]) -> str:
    return f'<div class="{name}">{"".join(f"<span>{text(words)}</span>" for words in labels)}</div>'


def _thinned(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Of a long run, the means of neighbours."""
    size = -(-len(points) // _MAX_POINTS)
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return [(run[-1][0], sum(y for _, y in run) / len(run)) for run in runs]
