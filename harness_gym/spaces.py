"""The observation and action spaces. They are not `spaces.Dict`, so a batch is a tuple of observations."""

from typing import Any

import numpy as np
from gymnasium.spaces import Space

from harness_gym.errors import UsageError
from harness_gym.messages import Action, Observation, to_reply

_WORDS = ["copy", "done", "file", "find", "hello", "list", "name", "read", "sort", "write"]


class _ChatSpace(Space[Any]):
    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ObservationSpace(_ChatSpace):
    """Dicts with `messages` and `tools`, in the OpenAI chat shape."""

    def sample(self, mask: Any = None, probability: Any = None) -> Observation:
        return {"messages": [{"role": "user", "content": _sentence(self.np_random)}], "tools": []}

    def contains(self, x: Any) -> bool:
        match x:
            case {"messages": list(messages), "tools": list(tools)}:
                return all(isinstance(m, dict) and isinstance(m.get("role"), str) for m in messages) and all(
                    isinstance(tool, dict) and "function" in tool for tool in tools
                )
        return False


class ActionSpace(_ChatSpace):
    """Plain text, an OpenAI assistant message, or a `Reply`."""

    def sample(self, mask: Any = None, probability: Any = None) -> Action:
        return _sentence(self.np_random)

    def contains(self, x: Any) -> bool:
        try:
            to_reply(x)
        except UsageError:
            return False
        return True


def _sentence(random: np.random.Generator) -> str:
    return " ".join(random.choice(_WORDS, size=random.integers(1, 8)))
