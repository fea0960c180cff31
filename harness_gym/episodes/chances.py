"""What forks along a failed episode have shown."""

from dataclasses import dataclass

from harness_gym.console import plain

_LIKELY = 0.8


@dataclass(frozen=True)
class Chance:
    """The chance that a policy succeeds if it takes over before one step.

    Attributes:
        tries: How many rollouts began at this step.
        successes: How many of them succeeded.
        mean: The estimate, which also draws on the rollouts of the other steps.
        low: The lower end of its 95% interval.
        high: The upper end.
    """

    tries: int
    successes: int
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        tried = f"{self.successes} of {self.tries} rollouts" if self.tries else "no rollout from here"
        return f"{self.mean:.0%} [{self.low:.0%}, {self.high:.0%}], {tried}"


@dataclass(frozen=True)
class Chances:
    """The chance of success before each step of an episode. Print it for a table.

    Attributes:
        policy: The policy that took over.
        steps: A `Chance` for each of the episode's calls.
        mistake: The index of the call after which the chance falls most, or None if it never falls by 10
            points.
        confidence: The probability that `mistake` is right.
        made_by: A digest of the policy, the env and the task. Only the same ones add to these rollouts.
    """

    policy: str
    steps: tuple[Chance, ...]
    mistake: int | None
    confidence: float
    made_by: str = ""

    @property
    def finding(self) -> str:
        """In a sentence, with steps counted from 1, as the viewer shows them."""
        found = "No step lost the reward: the policy seldom succeeds from any of them"
        if self.mistake is not None:
            lost = "lost" if self.confidence > _LIKELY else "may have lost"
            found = f"Step {self.mistake + 1} {lost} the reward"
        tries = sum(step.tries for step in self.steps)
        return f"{found} ({self.confidence:.0%} sure, after {tries} rollouts of {self.policy})."

    def __str__(self) -> str:
        lines = [f"Before step {number}: {chance}" for number, chance in enumerate(self.steps, 1)]
        return "\n".join([*lines, plain(self.finding)])
