"""The pictures of an episode, each with the places on it at which the model then pointed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness_gym.episodes.analysis.steps import Step, images_in
from harness_gym.messages import text_of

_SCALE = re.compile(r"x and y go from 0 at the top left corner of the screen to ([1-9][0-9]{0,5}) ")
_FAR = 1e9


class Gesture(NamedTuple):
    """A drag has two points, and anything else one."""

    step: int
    tool: str
    points: list[tuple[float, float]]


@dataclass
class Screen:
    """`scale` is the coordinate of its right and bottom edges, or None if points are in pixels."""

    url: str
    scale: int | None
    gestures: list[Gesture] = field(default_factory=list)


def screens_of(steps: Sequence[Step]) -> list[Screen]:
    """In the order of the steps: those that a request brought, and then those in its reply's results."""
    prompts = (text_of(said) for step in steps[:1] for said in step.news if said["role"] == "system")
    scale = int(stated[1]) if (stated := _SCALE.search("".join(prompts))) else None
    screens: list[Screen] = []
    latest: dict[int, Screen] = {}

    def show(thread: int, urls: Iterator[str]) -> None:
        for url in urls:
            latest[thread] = Screen(url, scale)
            screens.append(latest[thread])

    for number, step in enumerate(steps, 1):
        show(step.thread, (url for said in step.news for url in images_in(said)))
        for use in step.uses if step.thread in latest else ():
            if points := _points(use.arguments() or {}):
                latest[step.thread].gestures.append(Gesture(number, use.name, points))
        show(step.thread, (url for use in step.uses if use.result for url in images_in(use.result)))
    return screens


def _points(arguments: Mapping[str, Any]) -> list[tuple[float, float]]:
    """As our own GUI tools take them, or as Anthropic's computer tool does."""
    pairs: list[Any] = [[arguments.get(f"{prefix}{axis}") for axis in "xy"] for prefix in ("", "to_")]
    pairs += [arguments.get(key, []) for key in ("start_coordinate", "coordinate")]
    return [(x, y) for x, y in filter(_is_point, pairs)]


def _is_point(pair: Any) -> bool:
    is_pair = isinstance(pair, list) and len(pair) == 2
    return is_pair and all(type(value) in (int, float) and abs(value) < _FAR for value in pair)
