"""The record of one episode."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from harness_gym.episodes.call import Call
from harness_gym.episodes.chances import Chances
from harness_gym.episodes.conversation import conversation_of
from harness_gym.transcript import transcript
from harness_gym.verdict import Outcome, Verdict


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What produced an episode. A rollout uses this to tell whether a stored episode can be reused.

    Attributes:
        harness: The harness's name, such as "OpenClaw".
        harness_version: Its version.
        profile: "lean" or "stock". With a home, it is that folder's name and the start of its digest.
        settings: The env's `max_steps`, `time_limit` and `context_window`, digests of its `config` and
            `home`, the names of its `wrappers`, and a loaded policy's `temperature` and `max_tokens`.
        task_hash: A hash of the task's instruction, starting state and tools.
        digests: Digests of the code and values that the other fields do not show, such as the verifier. Only
            a rollout with `out` records them.
        policy: The policy's `name`.
        policy_version: The policy's `version` at the start, if it has one. Each call's tokens have their own.
        tool_kinds: The `tool_kinds` that were given to `register_harness`. It is empty for our own harnesses.
    """

    harness: str
    harness_version: str
    profile: str
    settings: Mapping[str, float | str | None] = field(default_factory=dict)
    task_hash: str
    digests: Mapping[str, str] = field(default_factory=dict, compare=False)
    policy: str
    policy_version: int | None = None
    tool_kinds: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def model(self) -> str:
        """The policy's name, with its version if it has one."""
        return model_name(self.policy, self.policy_version)


def model_name(policy: str, version: int | None) -> str:
    return policy if version is None else f"{policy} v{version}"


@dataclass(frozen=True, kw_only=True)
class Training:
    """An episode's place in a run of PPO or GRPO.

    Attributes:
        stage: The trainer's name, such as "GRPO".
        batch: The number of its batch, from 1. A validation has that of the batch before it, or 0.
        purpose: "update", or "validation".
        played: How many episodes the batch or the validation had. Past the disk's budget, fewer are kept.
        advantages: For each call, the mean advantage of its tokens, or None if it had none. It is empty for
            an episode that the policy's update did not get, such as an invalid one.
    """

    stage: str
    batch: int
    purpose: Literal["update", "validation"] = "update"
    played: int
    advantages: tuple[float | None, ...] = ()


@dataclass(frozen=True, kw_only=True, repr=False)
class Episode:
    """The record of one try at a task. In a notebook it is shown step by step.

    Its calls share the messages that they have in common, so copy an observation before you change it.

    Attributes:
        task_id: The id of the task.
        sample: Which try at the task this is, counting from 0.
        calls: One for each step.
        outcome: How the episode ended, such as "finished" or "step_limit".
        verdict: What the verifier found.
        origin: The harness, settings and policy that produced the episode.
        error: What went wrong, if anything did.
        logs: The end of the harness's log, and the verifier's output or traceback.
        seconds: The time from the reset to the verdict.
        retries: How many invalid tries came before this one.
        task_tools: The names of the task's own tools, each with the first 200 characters of its errors. Most
            harnesses do not mark such errors in the conversation.
        metadata: The task's `metadata`, as JSON values.
        seed: The seed of its `reset`, if that had one.
        training: Its place in a run, if a trainer kept it.
        chances: What `hg.find_mistake` found.
    """

    task_id: str
    sample: int
    calls: tuple[Call, ...]
    outcome: Outcome
    verdict: Verdict
    origin: Origin
    error: str | None = None
    logs: Mapping[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    retries: int = 0
    task_tools: Mapping[str, list[str]] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None
    training: Training | None = None
    chances: Chances | None = None

    @property
    def valid(self) -> bool:
        """False when something outside broke, so that the episode says nothing about the policy."""
        return self.outcome != "infra_error"

    @property
    def reward(self) -> float:
        """The sum of the calls' rewards. An imported trial without calls has 1 for a success, and else 0."""
        return sum(call.reward for call in self.calls) if self.calls else float(self.verdict.success)

    @property
    def advantage(self) -> float | None:
        """The mean of its calls' advantages, if a trainer kept it and learned from it."""
        known = [each for each in self.training.advantages if each is not None] if self.training else []
        return fmean(known) if known else None

    def render(self) -> str:
        """The conversation and the result, as plain text."""
        return f"{transcript(conversation_of(self.calls, with_side_calls=True))}\n\n{self!r}"

    def _repr_html_(self) -> str:
        from harness_gym.episodes.display import STYLE, for_notebook, fragments

        return for_notebook(f'<style>{STYLE}</style><div class="hg">{"".join(fragments(self))}</div>')

    def __repr__(self) -> str:
        steps = len(self.calls)
        return f"<Episode {self.task_id!r} #{self.sample}: {self.outcome}, {steps=}, reward={self.reward:g}>"
