"""Episode files from a loop of your own."""

import os
from dataclasses import replace
from typing import Any

from harness_gym.envs.recording import Recording
from harness_gym.episodes import Episode, make_folder, save_as_next_sample
from harness_gym.messages import Action, Observation, to_reply
from harness_gym.spaces import ActionSpace, ObservationSpace
from harness_gym.wrappers.base import Env, Stepped, Wrapper, check_space

_UNKNOWN = "unknown"


class RecordEpisodes(Wrapper):
    """Saves each episode that ends, with the rewards of the wrappers inside this one.

    Args:
        out: The folder. An episode is saved as the next free sample of its task, so envs and processes may
            share one.
        policy: The name to record for the policy, or a policy that has a `name` and a `version`. By default
            both are read from the replies, as those of `hg.load_policy` have them.
    """

    def __init__(self, env: Env, out: str | os.PathLike[str], *, policy: object = _UNKNOWN) -> None:
        super().__init__(env, out=out, policy=policy)
        check_space(self, env.observation_space, ObservationSpace)
        check_space(self, env.action_space, ActionSpace)
        self._folder, self._policy = make_folder(out).absolute(), policy
        self._recording: Recording | None = None

    def reset(self, **arguments: Any) -> tuple[Observation, dict[str, Any]]:
        self._recording = None
        observation, info = self.env.reset(**arguments)
        self._recording = Recording(self.env, self._core.task, self._policy, arguments.get("seed"))
        self._recording.asked(observation, info)
        return observation, info

    def step(self, action: Action) -> Stepped:
        reply = to_reply(action)
        observation, reward, terminated, truncated, info = self.env.step(
            action if isinstance(action, str) else reply
        )
        if (terminated or truncated) and "outcome" not in info:  # A wrapper inside cut it short.
            observation, last_reward, _, _, last_info = super().finish()
            reward, info = float(reward) + float(last_reward), info | last_info
        if self._recording:
            self._recording.replied(reply, reward)
            self._recording.asked(observation, info)
            if "outcome" in info:
                self._save(self._recording, info)
        return observation, reward, terminated, truncated, info

    def finish(self) -> Stepped:
        _, reward, _, _, info = result = super().finish()
        if self._recording:
            self._recording.add_to_last_reward(reward)
            self._save(self._recording, info)
        return result

    def _save(self, recording: Recording, info: dict[str, Any]) -> None:
        self._recording = None
        save_as_next_sample(self._signed(recording.episode(info, sample=0)), self._folder)

    def _signed(self, episode: Episode) -> Episode:
        origin, replies = episode.origin, [call.reply for call in episode.calls]
        if origin.policy == _UNKNOWN:
            origin = replace(origin, policy=next((r.model for r in replies if r.model), origin.policy))
        if origin.policy_version is None:
            versions = (reply.tokens.version for reply in replies if reply.tokens)
            origin = replace(origin, policy_version=next(versions, None))
        return replace(episode, origin=origin)
