"""Keeping an episode while it is played."""

import json
import time
from dataclasses import replace
from typing import Any, SupportsFloat

import gymnasium as gym

from harness_gym.envs.env import HarnessEnv
from harness_gym.envs.history import as_auxiliary
from harness_gym.episodes import Call, Episode, Origin, SharedParts
from harness_gym.errors import UsageError
from harness_gym.messages import Observation, Reply
from harness_gym.spaces import ActionSpace, ObservationSpace
from harness_gym.tasks import Task, task_hash
from harness_gym.verdict import Verdict

_CHANGE_NOTHING = {"OrderEnforcing", "PassiveEnvChecker", "RecordEpisodes", "RecordEpisodeStatistics"}


def core_of(env: object, user: str) -> HarnessEnv:
    core = getattr(env, "unwrapped", None)
    if not isinstance(core, HarnessEnv):
        raise UsageError(f"{user} needs one of our envs from gym.make, not {env!r}.")
    return core


def shaping_wrappers(env: gym.Env[Any, Any]) -> list[gym.Env[Any, Any]]:
    """Those that may change an episode, from the innermost."""
    if not isinstance(env, gym.Wrapper):
        return []
    return shaping_wrappers(env.env) + ([] if type(env).__name__ in _CHANGE_NOTHING else [env])


def origin_of(env: gym.Env[Any, Any], task: Task, policy: object) -> Origin:
    core = core_of(env, "Recording")
    name = getattr(policy, "name", None) or getattr(policy, "__qualname__", type(policy).__qualname__)
    shaping = ",".join(type(wrapper).__name__ for wrapper in shaping_wrappers(env))
    sampling = {key: getattr(policy, key) for key in ("temperature", "max_tokens") if hasattr(policy, key)}
    sampling |= getattr(policy, "format_settings", {})
    steps = {} if (limit := core.max_steps_of(task)) == core.max_steps else {"max_steps": limit}
    return Origin(
        harness=core.harness.name,
        harness_version=core.harness.version,
        profile=core.harness.profile,
        settings={**core.settings, **steps, "wrappers": shaping, **sampling},
        tool_kinds=dict(core.harness.tool_kinds),
        task_hash=task_hash(task),
        policy=policy if isinstance(policy, str) else str(name),
        policy_version=getattr(policy, "version", None),
    )


def metadata_of(task: Task) -> dict[str, Any]:
    """As it will be once it is stored. What JSON cannot hold becomes text."""

    def simplified(value: Any) -> object:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    def stored(value: object) -> Any:
        try:
            return json.loads(json.dumps(value, default=simplified), parse_constant=lambda _: None)
        except (TypeError, ValueError):  # A key that is no text, or a circle.
            return str(value)

    return {str(key): stored(value) for key, value in task.metadata.items()}


class Recording:
    def __init__(self, env: gym.Env[Any, Any], task: Task, policy: object, seed: int | None) -> None:
        self._core, self._task, self._seed = core_of(env, "Recording"), task, seed
        if not (isinstance(env.observation_space, ObservationSpace) and env.action_space == ActionSpace()):
            raise UsageError(
                "An episode is made of messages and replies, so leave out the wrappers that give standard "
                "spaces. To keep such episodes, put RecordEpisodes inside those wrappers."
            )
        self._origin = origin_of(env, task, policy)
        self._calls: list[Call] = []
        self._is_corrected = False
        self._shared, self._started = SharedParts(), time.monotonic()

    def asked(self, observation: Observation, info: dict[str, Any]) -> None:
        """Call it before the policy can change the observation."""
        if self._core.history.had_false_start and not self._is_corrected:
            self._calls, self._is_corrected = as_auxiliary(self._calls), True
        opens = info["call"] != "auxiliary" and all(call.kind == "auxiliary" for call in self._calls)
        said = self._core.user_message or (self._task.instruction if opens else None)  # For a fork.
        self._asked = self._shared.copy(observation), info["call"], said

    def call_with(self, reply: Reply, reward: SupportsFloat = 0.0) -> Call:
        observation, kind, said = self._asked
        return Call(observation, reply, float(reward), kind, said)

    def replied(self, reply: Reply, reward: SupportsFloat) -> None:
        self._calls.append(self.call_with(reply, reward))

    def add_to_last_reward(self, reward: SupportsFloat) -> None:
        self._calls[-1:] = [replace(call, reward=call.reward + float(reward)) for call in self._calls[-1:]]

    def episode(self, last_info: dict[str, Any], sample: int) -> Episode:
        return Episode(
            task_id=self._task.id,
            sample=sample,
            calls=tuple(self._calls),
            outcome=last_info["outcome"],
            verdict=Verdict(last_info["is_success"], last_info["score"], last_info["checks"]),
            origin=self._origin,
            error=last_info["error"],
            logs=self._core.logs,
            task_tools=self._core.task_tools,
            seconds=time.monotonic() - self._started,
            metadata=metadata_of(self._task),
            seed=self._seed,
        )
