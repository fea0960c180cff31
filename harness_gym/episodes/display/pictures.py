"""Screenshots, made small enough for a page, with a mark wherever the model pointed."""

import base64
import io
from collections.abc import Iterator, Sequence

from PIL import Image

from harness_gym.episodes.analysis.screens import Screen
from harness_gym.episodes.display.markup import tag, text

_LONGEST_SIDE = 1280
_MAX_PIXELS = 40_000_000
_UNREADABLE = OSError, ValueError, SyntaxError, Image.DecompressionBombError


def thumbnails(screens: Sequence[Screen], most: int) -> list[str | None]:
    """For each a data URL of our own encoding, or None if it is no picture or not among the `most`."""
    kept = spread(len(screens), most)
    return [_thumbnail(screen.url) if place in kept else None for place, screen in enumerate(screens)]


def figure(screen: Screen, source: str | None) -> str:
    """`source` is the attribute that says where the picture is."""
    try:
        width, height = _opened(screen.url).size
    except _UNREADABLE:
        source = None
    if not source:
        return tag("image left out")
    marks = "".join(_marks(screen, screen.scale or width, screen.scale or height))
    done = [
        f"{tool} at " + " to ".join(f"({x:g}, {y:g})" for x, y in points) + f" in step {step}"
        for step, tool, points in screen.gestures
    ]
    return (
        f'<figure class="shot"><div><img alt="screenshot" width="{width}" height="{height}" {source}>'
        f"<svg>{marks}</svg></div><figcaption>{text(', then '.join(done))}</figcaption></figure>"
    )


def spread(count: int, kept: int) -> set[int]:
    """`kept` of `count` places, evenly apart, the last among them.

    >>> sorted(spread(10, 4))
    [0, 3, 6, 9]
    """
    kept = min(kept, count)
    return {count - 1 - round(i * (count - 1) / max(kept - 1, 1)) for i in range(kept)}


def _marks(screen: Screen, width: int, height: int) -> Iterator[str]:
    """They are placed in percent, so they keep their size when the picture is enlarged."""
    for number, gesture in enumerate(screen.gestures, 1):
        (x, y), (end_x, end_y) = (
            (f"{x / width:.2%}", f"{y / height:.2%}") for x, y in (gesture.points[0], gesture.points[-1])
        )
        if len(gesture.points) > 1:
            yield f'<line x1="{x}" y1="{y}" x2="{end_x}" y2="{end_y}"/>'
        yield f'<circle class="ring" cx="{x}" cy="{y}" r="11"/><circle cx="{end_x}" cy="{end_y}" r="3"/>'
        if len(screen.gestures) > 1:
            yield f'<text x="{x}" y="{y}" dx="13" dy="-7">{number}</text>'


def _opened(url: str) -> Image.Image:
    if not url.startswith("data:"):
        raise ValueError("Nothing is fetched.")
    data = base64.b64decode(url.partition(",")[2])
    image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "GIF", "WEBP"])
    if image.width * image.height > _MAX_PIXELS:
        raise ValueError("It is too large.")
    return image


def _thumbnail(url: str) -> str | None:
    try:
        small = _opened(url).convert("RGB")
    except _UNREADABLE:
        return None
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    small.save(encoded := io.BytesIO(), "WEBP", quality=65, method=1)
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
