"""Recorded calls played again through an env's wrappers, which so end up as they were then."""

from collections.abc import Sequence
from typing import Any

from harness_gym.envs.env import HarnessEnv
from harness_gym.episodes import Call
from harness_gym.episodes.analysis.steps import images_in, last_reply_in
from harness_gym.messages import Observation, Reply
from harness_gym.tasks.replay import Move, Replay, ReplayError, results_in


class Retracing:
    """Follows recorded calls, and gives the replies of the first `steps`. Then the policy takes over.

    Args:
        is_resumed: It can start afresh, so even a picture that differs is a reason to give up.
    """

    def __init__(
        self,
        core: HarnessEnv,
        calls: Sequence[Call],
        steps: int,
        ignore: str | None = None,
        is_resumed: bool = False,
    ) -> None:
        self._core, self._calls, self._steps, self._step = core, calls[: steps + 1], steps, -1
        self._replay, self._is_resumed = Replay(ignore, core.harness.keeps_order), is_resumed

    def recorded(self, observation: Observation, info: dict[str, Any]) -> Call | None:
        """Take what the env has given, at its end too. Returns the call whose reply is due, if one is."""
        self._step += 1
        if self._step < len(self._calls) and (problem := self._difference(observation, info)):
            raise ReplayError(f"The replay differs after {self._step} of its replies: {problem}.")
        return self._calls[self._step] if self._step < self._steps else None

    def renamed(self, reply: Reply) -> Reply:
        return self._replay.renamed(reply)

    def _difference(self, observation: Observation, info: dict[str, Any]) -> str | None:
        call, core = self._calls[self._step], self._core
        if "outcome" in info:
            return f"the episode ended as {info['outcome']}" if info["valid"] else None
        if self._is_resumed and _new_images(observation) != _new_images(call.observation):
            return "a picture is another"
        if not self._step:
            return None
        if call.user_message and core.user_message and call.user_message != core.user_message:
            return "the user said something else"
        # The record knows by now which calls were a false start.
        kind = call.kind if core.history.may_be_false_start else info["call"]
        move = Move(self._calls[self._step - 1].reply, call.kind, results_in(call.observation))
        return self._replay.difference(move, kind, observation)


def _new_images(observation: Observation) -> list[str]:
    messages = observation["messages"]
    return [url for message in messages[last_reply_in(messages) + 1 :] for url in images_in(message)]
