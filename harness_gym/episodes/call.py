"""The record of one model call."""

from dataclasses import dataclass

from harness_gym.messages import CallKind, Observation, Reply


@dataclass(frozen=True)
class Call:
    """One step of an episode: what the harness asked, what the model replied, and the reward that followed.

    Attributes:
        observation: The `messages` and `tools` that the harness sent. A screenshot is kept only as an image
            in a message.
        reply: The model's reply, with its usage and, from a local policy, its token ids.
        reward: The reward of this step, as the outermost wrapper gave it.
        kind: "main", or the kind of a side call, such as "compaction", "subagent" or "outside".
        user_message: The instruction or follow-up that was sent since the last main call, or None.
    """

    observation: Observation
    reply: Reply
    reward: float = 0.0
    kind: CallKind = "main"
    user_message: str | None = None

    @property
    def token_count(self) -> int:
        """How many sampled tokens it has recorded. Only those can be learned from."""
        return len(self.reply.tokens.sampled) if self.reply.tokens else 0
