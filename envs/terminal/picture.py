"""The screen as an image."""

import functools
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont
from pyte.screens import Char

_CELL_WIDTH, _CELL_HEIGHT, _FONT_SIZE = 8, 16, 13
_FONTS = ["DejaVuSansMono.ttf", "LiberationMono-Regular.ttf", "Menlo.ttc"]
_COLOURS = {
    "black": "000000",
    "red": "e05555",
    "green": "55c055",
    "brown": "d0b040",
    "blue": "5c8cf0",
    "magenta": "c868c8",
    "cyan": "50c0c0",
    "white": "e5e5e5",
}


def picture(cells: list[list[Char]]) -> NDArray[np.uint8]:
    return np.concatenate([np.concatenate([_tile(cell) for cell in row], axis=1) for row in cells])


@functools.lru_cache(maxsize=4096)
def _tile(cell: Char) -> NDArray[np.uint8]:
    ink, paper = _colour(cell.fg, "white"), _colour(cell.bg, "black")
    if cell.reverse:
        ink, paper = paper, ink
    tile = Image.new("RGB", (_CELL_WIDTH, _CELL_HEIGHT), paper)
    draw = ImageDraw.Draw(tile)
    for shift in range(1 + cell.bold):
        draw.text((_CELL_WIDTH // 2 + shift, 12), cell.data[:4], ink, _font(), anchor="ms")
    if cell.underscore:
        draw.line([0, _CELL_HEIGHT - 2, _CELL_WIDTH, _CELL_HEIGHT - 2], ink)
    return np.asarray(tile)


def _colour(name: str, default: str) -> tuple[int, ...]:
    """pyte gives a name or six hex digits."""
    try:
        return ImageColor.getrgb("#" + _COLOURS.get(name.removeprefix("bright"), name))[:3]
    except ValueError:
        return _colour(default, default)


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, _FONT_SIZE)
    return ImageFont.load_default(_FONT_SIZE - 2)
