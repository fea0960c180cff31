"""Every request repeats the history before it, so an episode keeps each distinct part once."""

import hashlib
import itertools
import json
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from harness_gym.messages import Message, Observation


class Change(NamedTuple):
    """A request has the first `kept` messages of the request `after`, and then the parts `added`."""

    after: int | None
    kept: int
    added: list[int]
    tools: int


class SharedParts:
    """A table of private copies of messages and tool lists, and the requests that were made of them."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self._indices: dict[bytes, int] = {}
        self._latest: dict[tuple[int, ...], tuple[int, Sequence[Message]]] = {}
        """The last request of each conversation, by its opening. Side calls interleave with the main ones."""
        self._previous: tuple[int | None, Sequence[Message]] = None, []
        self._numbers, self._tools = itertools.count(), -1

    def index(self, part: object) -> int:
        text = json.dumps(part)
        digest = hashlib.sha256(text.encode()).digest()  # As a key, the text would hold each image twice.
        if digest not in self._indices:
            self._indices[digest] = len(self.parts)
            self.parts.append(json.loads(text))
        return self._indices[digest]

    def add(self, observation: Observation) -> Change:
        """The next request, which must not change afterwards."""
        opening, change, _ = self._compare(observation)
        self._previous = self._latest[opening] = next(self._numbers), observation["messages"]
        return change

    def copy(self, observation: Observation) -> Observation:
        """The next request, made of the table's parts."""
        opening, change, earlier = self._compare(observation)
        messages = [*earlier[: change.kept], *(self.parts[index] for index in change.added)]
        self._previous = self._latest[opening] = next(self._numbers), messages
        return {"messages": messages, "tools": self.parts[change.tools]}

    def _compare(self, observation: Observation) -> tuple[tuple[int, ...], Change, Sequence[Message]]:
        messages, tools = observation["messages"], observation["tools"]
        opening = tuple(map(self.index, messages[:2]))
        after, earlier = self._latest.get(opening, self._previous)
        if messages[: len(earlier)] == earlier:
            kept = len(earlier)
        else:
            differing = itertools.compress(itertools.count(), map(operator.ne, earlier, messages))
            kept = next(differing, min(len(earlier), len(messages)))
        if self._tools < 0 or tools != self.parts[self._tools]:
            self._tools = self.index(tools)
        return opening, Change(after, kept, list(map(self.index, messages[kept:])), self._tools), earlier
